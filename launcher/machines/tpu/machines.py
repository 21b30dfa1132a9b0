"""A TPU node, plain or behind a queued request. A preempted one cannot be restarted, so it is deleted and made anew."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence

from google.api_core import exceptions
from msgspec.structs import replace

from launcher.base_output import Base
from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common import naming
from launcher.common.errors import LauncherError, StackNotUp, Unavailable, UsageError
from launcher.common.progress import log
from launcher.google import api
from launcher.google.api import Json
from launcher.machines import endpoints, guests, inventory, tpu_api
from launcher.machines.cloud import CloudMachines, ReleaseCall, Survey
from launcher.machines.config import ComputeConfig
from launcher.machines.found import Found
from launcher.machines.interface import Guard, Move
from launcher.machines.limit_jobs import DELETE_TPU
from launcher.machines.tpu import queue

KEY_TIMEOUT = 180.0  # seconds of trying to add a key while others change the node


def _hosts(node: Json) -> tuple[Host, ...]:
    name = node["name"].rpartition("/")[2]
    workers = node.get("networkEndpoints", [])[:: len(node.get("networkConfigs", ())) or 1]
    return tuple(
        endpoints.host(
            index, f"{name}-w-{index}", worker.get("ipAddress", ""), worker.get("accessConfig", {}).get("externalIp")
        )
        for index, worker in enumerate(workers)
    )


def _tpus_among(found: Sequence[Found]) -> list[Found]:
    """Each TPU once: a queued request until it is granted, and then its node. A granted one with no node is dead."""
    requests = [item for item in found if item.kind == "queued" and item.state != "ACTIVE"]
    waiting = {item.zone for item in requests}
    return requests + [item for item in found if item.kind == "node" and item.zone not in waiting]


class TpuMachines(CloudMachines):
    def _path(self, queued: bool = False) -> str:
        return tpu_api.path_of(self.cluster.project, self.cluster.zone, self.cluster.name, queued)

    def paths(self) -> list[str]:
        return [self._path(queued=True), self._path()]

    def _node(self) -> Json:
        node = tpu_api.look_up(self._path())
        if node is None:
            raise StackNotUp(f"{self.cluster.name} is gone. Create it again with: tpus up -s {self.cluster.stack}")
        return node

    def _observe(self) -> Observed:
        return replace(self._seen_node_or_request(), has_times=False)

    def _seen_node_or_request(self) -> Observed:
        node = tpu_api.look_up(self._path())
        seen = Observed(state=MachineState.MISSING, detail="not found") if node is None else self._seen(node)
        may_wait = (
            self.cluster.queued and seen.state in (MachineState.MISSING, MachineState.PENDING) and not seen.billing
        )
        if may_wait and (request := tpu_api.look_up(self._path(queued=True))):
            word, cause = tpu_api.request_state(request), tpu_api.request_failure(request)
            detail = f"{word} ({cause})" if cause else word
            return Observed(state=tpu_api.REQUEST_STATES.get(word, MachineState.UNKNOWN), detail=detail)
        return seen

    def _seen(self, node: Json) -> Observed:
        word, health, hosts = node.get("state", ""), node.get("health", "HEALTHY"), _hosts(node)
        state, detail = tpu_api.node_condition(word, self.cluster.spot, MachineState.UNKNOWN), word
        if state is MachineState.READY and (health == "UNHEALTHY_MAINTENANCE" or not hosts):
            state = MachineState.PENDING
        if health not in ("HEALTH_UNSPECIFIED", "HEALTHY"):
            detail += f" ({health}: {node.get('healthDescription', '')})"
        # The API has no start time, but a node that was stopped comes back with new addresses.
        addresses = hashlib.sha256(repr([(host.address, host.port) for host in hosts]).encode()).hexdigest()[:8]
        generation = f"{node.get('id', 0)}-{addresses}"
        return Observed(state=state, detail=detail, generation=generation, hosts=hosts, billing=float(word == "READY"))

    def request(self, config: ComputeConfig, base: Base) -> Json:
        """Google's API takes field names in snake case too, which is how Pulumi spells them."""
        disk, mode = self.data_disk(config)
        node = {
            "accelerator_type": config.accelerator,
            "runtime_version": config.runtime_version,
            "network_config": {
                "network": base.network,
                "subnetwork": self.subnetwork(base),
                "enable_external_ips": config.external_ips,
            },
            "data_disks": [{"source_disk": disk, "mode": mode}] if config.disk else [],
            "service_account": {"email": base.worker_account, "scope": list(api.SCOPES)},  # IAM does the restricting
            "tags": [naming.WORKER_TAG],
        }
        tier = "spot" if config.spot else "reserved" if config.reserved else "on-demand"
        return {"node": node, "labels": self.labels, "tier": tier, "queue_seconds": config.queue_hours * 3600}

    def create(self, request: Json, metadata: Mapping[str, str]) -> None:
        node, tier = request["node"] | {"labels": request["labels"], "metadata": dict(metadata)}, request["tier"]
        if self.cluster.queued:
            queue.submit(self._path(queued=True), node, tier, request["queue_seconds"])
            queue.wait(self._path(queued=True), request["queue_seconds"], self.cluster.lease.deadline, log.info)
        else:
            body = node if tier == "on-demand" else node | {"scheduling_config": {tier: True}}
            collection, _, name = self._path().rpartition("/")
            tpu_api.change(f"create {name}", "POST", collection, body, nodeId=name)

    def release_call(self) -> ReleaseCall:
        zone_path, collection, name = self._path(self.cluster.queued).rsplit("/", 2)
        resource = f"/{collection}/{name}"
        target = resource + "?force=true" * self.cluster.queued
        return ReleaseCall("DELETE", f"https://tpu.googleapis.com/v2/{zone_path}", [target], DELETE_TPU, [resource])

    def survey(
        self, config: ComputeConfig, found: Sequence[Found], in_state: Collection[str], zone_in_use: str
    ) -> Survey:
        def is_known(tpu: Found) -> bool:
            return tpu.is_among(in_state) or tpu.zone == zone_in_use

        def fits(tpu: Found) -> bool:
            if (tpu.lease, tpu.accelerator, tpu.queued) != (self.cluster.lease.id, config.accelerator, config.queued):
                return False
            if not config.queued and tpu.spot != config.spot:
                return False
            if is_known(tpu):
                return tpu.condition is not MachineState.PREEMPTED
            return tpu.zone in config.zones and tpu.condition in (MachineState.READY, MachineState.PENDING)

        chosen = max(filter(fits, _tpus_among(found)), key=is_known, default=None)
        zone = chosen.zone if chosen else ""
        kept = [item for item in found if item.zone == zone and item.kind in ("node", "queued")]
        return Survey(zone, kept, [item for item in found if item not in kept])

    def replace(self, guard: Guard, move: Move | None) -> Cluster:
        """A TPU that is on its way up, as after a watcher died in mid-replacement, is awaited and not made twice."""
        stored = self.stored_requests()
        by_zone = {request.cluster.zone: request for request in stored.zones}
        for tpu in _tpus_among(self.find(list(by_zone))):
            is_alive = tpu.condition in (MachineState.READY, MachineState.PENDING)
            if is_alive and tpu.lease == self.cluster.lease.id and (request := by_zone.get(tpu.zone)):
                if tpu.kind == "queued":
                    self.create_from(stored, request, guard)  # it keeps its place in line
                    return request.cluster
                if inventory.becomes_ready(tpu):
                    return request.cluster
        return self.create_anywhere(stored, guard)

    def discard(self) -> None:
        inventory.delete(self.find())

    def stop_waiting(self) -> None:
        if self.cluster.queued and not self.observe().billing:
            self.discard()

    def _attributes(self, key: str) -> list[str | None]:
        """One guest attribute of every worker, from a single call. Like gcloud, it takes any namespace."""
        workers = []
        with api.calling("read the hosts' guest attributes"), api.unless_missing():
            answer = api.RETRY(api.send)("POST", "tpu", f"{self._path()}:getGuestAttributes", {})
            workers = answer.get("guestAttributes", [])
        values = [guests.attribute(worker, key) for worker in workers]
        if len(values) == len(self.cluster.hosts) and all(values):
            return values
        word = self._node().get("state", "")
        if tpu_api.NODE_STATES.get(word) in (MachineState.PREEMPTED, MachineState.STOPPED):
            raise Unavailable(f"{self.cluster.name} is {word}. Bring it back with: tpus up -s {self.cluster.stack}")
        return values if len(values) == len(self.cluster.hosts) else [None] * len(self.cluster.hosts)

    def host_keys(self) -> list[str]:
        return guests.await_host_keys(lambda: self._attributes(guests.KEY_TYPE))

    def proxy_commands(self, hosts: Sequence[Host]) -> list[list[str]] | None:
        if self.cluster.external_ips:
            return None
        for _ in api.rounds(guests.KEY_TIMEOUT, longest_pause=3):
            known = self._attributes("hostname")
            names = [known[host.index] or "" for host in hosts]
            if all(re.fullmatch(r"[a-z][-a-z0-9]*", name) for name in names):  # the hosts write them
                return guests.tunnels(self.cluster, names)
        raise Unavailable("The hosts have not published their VM names, which IAP needs. Try again in a minute.")

    def authorize(self, public_key: str) -> None:
        """Metadata is written whole, with no guard against another writer, so the result is read back."""
        doing = f"add your SSH key to {self.cluster.name}"
        for _ in api.rounds(KEY_TIMEOUT):
            metadata = self._node().get("metadata", {})
            keys = endpoints.with_key(metadata.get("ssh-keys", ""), self.cluster.user, public_key)
            if keys == metadata.get("ssh-keys"):
                return
            changed = {"metadata": metadata | {"ssh-keys": keys}}
            with api.calling(doing):
                try:
                    operation = api.send("PATCH", "tpu", self._path(), changed, updateMask="metadata")
                except exceptions.Conflict:
                    continue
            tpu_api.finish(operation, doing)
        raise Unavailable(f"Could not {doing}: something else keeps changing it. Try again.")

    def check_stoppable(self) -> None:
        cluster = self.cluster
        reasons = {
            "it is a pod, and Google stops only TPUs with one host": len(cluster.hosts) > 1,
            "Google cannot restart a spot TPU": cluster.spot,
            "it belongs to a queued request, which Google cannot pause": cluster.queued,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            raise UsageError(
                f"{cluster.accelerator} cannot be stopped or started: {reason}. Use `tpus down -s {cluster.stack}` and "
                f"`tpus up -s {cluster.stack}` instead. Checkpoints stay in the bucket."
            )

    def start(self) -> None:
        self._switch("start", origin="STOPPED", goal="READY")

    def stop(self) -> None:
        self.check_stoppable()
        self._switch("stop", origin="READY", goal="STOPPED")

    def _switch(self, verb: str, origin: str, goal: str) -> None:
        doing, word = f"{verb} {self.cluster.name}", ""
        for _ in api.rounds(tpu_api.OPERATION_TIMEOUT):
            word = self._node().get("state", "")
            if word == goal:
                return
            if word == origin:
                self.check_stoppable()
                tpu_api.change(doing, "POST", f"{self._path()}:{verb}", {})
            elif tpu_api.NODE_STATES.get(word) is MachineState.PREEMPTED:
                break
        raise LauncherError(f"Could not {doing}: it is {word}. Replace it with: tpus up -s {self.cluster.stack}")
