"""TPU nodes, one for each slice, plain or behind one queued request. A preempted one cannot be restarted."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from launcher.base_output import Base
from launcher.cluster import GONE, Host, MachineState, Observed
from launcher.common import naming
from launcher.common.errors import LauncherError, UsageError
from launcher.google import api
from launcher.google.api import Json
from launcher.google.login import SCOPES
from launcher.machines import tpu_api
from launcher.machines.cloud import MetadataEdit, ReleaseCall, Survey
from launcher.machines.config import ComputeConfig
from launcher.machines.disposable import DisposableMachines, joined, save_at
from launcher.machines.found import Found
from launcher.machines.inventory import in_parallel
from launcher.machines.limit_jobs import DELETE_TPU
from launcher.machines.race import Stage, Standing
from launcher.machines.tpu import nodes

IN_LINE = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES")


class TpuMachines(DisposableMachines):
    @property
    def _request_path(self) -> str:
        return tpu_api.path_of(self.cluster.project, self.cluster.zone, self.cluster.name, queued=True)

    @property
    def _node_paths(self) -> list[str]:
        """Several are named as a queued request names them."""
        cluster = self.cluster
        names = (
            [f"{cluster.name}-{number}" for number in range(cluster.slices)] if cluster.slices > 1 else [cluster.name]
        )
        return [tpu_api.path_of(cluster.project, cluster.zone, name) for name in names]

    def parts(self) -> list[str]:
        return [self._request_path] if self.cluster.queued else self._node_paths

    def paths(self) -> list[str]:
        return [self._request_path, *self._node_paths]

    def _seen(self, path: str) -> Observed:
        seen = nodes.observed(node := tpu_api.look_up(path), self.cluster.spot)
        if node is None:
            return seen
        return replace(seen, save_at=save_at(node.get("labels", {}), api.instant(node.get("createTime"))))

    def _observe(self) -> Observed:
        """Google may replace a lost slice by itself, for as long as the request that has several is alive."""
        cluster = self.cluster
        seen = joined(cluster, in_parallel(self._seen, self._node_paths))
        is_unmade = seen.state in (MachineState.MISSING, MachineState.PENDING) and not seen.billing
        may_wait = cluster.queued and (is_unmade or (cluster.slices > 1 and seen.state in GONE))
        if may_wait and (request := tpu_api.look_up(self._request_path)):
            word, cause = tpu_api.request_state(request), tpu_api.request_failure(request)
            state, detail = (
                tpu_api.REQUEST_STATES.get(word, MachineState.UNKNOWN),
                f"{word} ({cause})" if cause else word,
            )
            if is_unmade:
                return Observed(state=state, detail=detail, has_times=False)
            return replace(seen, state=state, detail=f"{seen.detail}, with the request {detail}")
        return seen

    def standing(self, part: str) -> Standing:
        if not self.cluster.queued:
            seen = self._seen(part)
            stages = {MachineState.MISSING: Stage.ABSENT, MachineState.PREEMPTED: Stage.ENDED}
            return Standing(
                Stage.READY if seen.state is MachineState.READY else stages.get(seen.state, Stage.GRANTED), seen.detail
            )
        if (request := tpu_api.look_up(part)) is None:
            return Standing(Stage.ABSENT)
        word = tpu_api.request_state(request)
        if tpu_api.REQUEST_STATES.get(word) is MachineState.PREEMPTED:
            return Standing(Stage.ENDED, word, tpu_api.request_failure(request))
        if word != "ACTIVE":
            return Standing(Stage.WAITING if word in IN_LINE else Stage.GRANTED, word)
        states = {seen.state for seen in in_parallel(self._seen, self._node_paths)}
        if states == {MachineState.READY}:
            return Standing(Stage.READY, word)
        return Standing(Stage.ENDED if states <= set(GONE) else Stage.GRANTED, word)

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
            "service_account": {"email": base.worker_account, "scope": list(SCOPES)},  # IAM does the restricting
            "tags": [naming.WORKER_TAG],
        }
        tier = "spot" if config.spot else "reserved" if config.reserved else "on-demand"
        request = {"node": node, "labels": self.labels_for(config), "tier": tier}
        if config.flex_start:
            request |= {"tier": "flex-start", "run_seconds": config.run_seconds}
        return request | {"queue_seconds": config.queue_hours * 3600}

    def submit(self, part: str, request: Json, metadata: Mapping[str, str]) -> None:
        node, tier = request["node"] | {"labels": request["labels"], "metadata": dict(metadata)}, request["tier"]
        parent, collection, name = part.rsplit("/", 2)
        if tier == "reserved" or (tier == "spot" and not self.cluster.queued):
            node |= {"scheduling_config": {tier: True}}
        if not self.cluster.queued:
            return tpu_api.change(f"create {name}", "POST", f"{parent}/{collection}", node, nodeId=name)

        # Only the API's alpha version has flex-start, and it has another word for several slices.
        service, several = (
            ("tpu/v2alpha1", "multi_node_params") if tier == "flex-start" else ("tpu", "multislice_params")
        )
        count = self.cluster.slices
        names: Json = {several: {"node_count": count, "node_id_prefix": name}} if count > 1 else {"node_id": name}
        body: Json = {
            "tpu": {"node_spec": [{"parent": parent, "node": node, **names}]},
            "queueing_policy": {"valid_until_duration": f"{max(round(request['queue_seconds']), 60)}s"},
            **{"spot": {"spot": {}}, "reserved": {"guaranteed": {}}}.get(tier, {}),
        }
        if tier == "flex-start":
            body |= {
                "provisioning_model": "FLEX_START",
                "run_duration": {"max_run_duration": f"{request['run_seconds']}s"},
            }
        doing = f"queue for {node['accelerator_type']}"
        with api.calling(doing):
            operation = api.send("POST", service, f"{parent}/{collection}", body, queuedResourceId=name)
        tpu_api.finish(operation, doing, service)

    def release_call(self) -> ReleaseCall:
        zone_path = self._request_path.rsplit("/", 2)[0]
        resources = [part.removeprefix(zone_path) for part in self.parts()]
        targets = [resource + "?force=true" * self.cluster.queued for resource in resources]
        return ReleaseCall("DELETE", f"https://tpu.googleapis.com/v2/{zone_path}", targets, DELETE_TPU, resources)

    def survey(
        self, config: ComputeConfig, found: Sequence[Found], in_state: Collection[str], zone_in_use: str
    ) -> Survey:
        def is_known(tpu: Found) -> bool:
            return tpu.is_among(in_state) or tpu.zone == zone_in_use

        def fits(tpu: Found) -> bool:
            wanted = ("node", self.cluster.name, self.cluster.lease.id, config.accelerator, config.spot, False)
            if (tpu.kind, tpu.name, tpu.lease, tpu.accelerator, tpu.spot, tpu.queued) != wanted:
                return False
            if is_known(tpu):
                return tpu.condition is not MachineState.PREEMPTED
            return tpu.zone in config.zones and tpu.condition in (MachineState.READY, MachineState.PENDING)

        chosen = max(filter(fits, found), key=is_known, default=None)
        kept = [chosen] if chosen else []
        return Survey(chosen.zone if chosen else "", kept, [item for item in found if item not in kept])

    def host_keys(self) -> list[str]:
        return nodes.host_keys(self.cluster, self._node_paths)

    def proxy_commands(self, hosts: Sequence[Host]) -> list[list[str]] | None:
        return None if self.cluster.external_ips else nodes.tunnels(self.cluster, self._node_paths, hosts)

    def edit_metadata(self, edit: MetadataEdit) -> None:
        in_parallel(lambda path: nodes.edit_metadata(path, self.cluster.stack, edit), self._node_paths)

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
        doing, word, path = f"{verb} {self.cluster.name}", "", self._node_paths[0]
        for _ in api.rounds(tpu_api.OPERATION_TIMEOUT):
            word = nodes.get(path, self.cluster.stack).get("state", "")
            if word == goal:
                return
            if word == origin:
                self.check_stoppable()
                tpu_api.change(doing, "POST", f"{path}:{verb}", {})
            elif tpu_api.NODE_STATES.get(word) is MachineState.PREEMPTED:
                break
        raise LauncherError(f"Could not {doing}: it is {word}. Replace it with: tpus up -s {self.cluster.stack}")
