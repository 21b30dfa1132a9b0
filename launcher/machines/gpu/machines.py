"""GPU VMs on Compute Engine. Each is stopped, started and preempted by itself, and keeps its disk."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence

from launcher.base_output import Base
from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common import clock, naming
from launcher.common.errors import LauncherError, Released, Unavailable
from launcher.common.progress import log, phase
from launcher.common.units import instant
from launcher.google import api
from launcher.google.api import Json
from launcher.machines import compute_api, guests, vms
from launcher.machines.cloud import CloudMachines, MetadataEdit, ReleaseCall, Survey
from launcher.machines.compute_api import ENDING, STARTING
from launcher.machines.config import ComputeConfig
from launcher.machines.found import KEPT_DISK, Found
from launcher.machines.gpu import request as bodies
from launcher.machines.interface import Guard, Move
from launcher.machines.inventory import in_parallel
from launcher.machines.limit_jobs import STOP_VM

BY_GOOGLE = {"preempted", "hostError", "terminateOnHostMaintenance"}  # the last words of operations' types
ON_PURPOSE = {"stop", "suspend", "deferredStop", "guestTerminate"}
# Where the VMs differ, the first of these that any is in counts for all.
PRECEDENCE = [MachineState[name] for name in ("UNKNOWN", "STOPPED", "PREEMPTED", "PENDING", "READY")]


def _termination_time(vm: Json) -> float:
    return api.instant(vm.get("scheduling", {}).get("terminationTime"))


def _is_expired(vm: Json) -> bool:
    return 0 < _termination_time(vm) <= clock.now()


class GpuMachines(CloudMachines):
    @property
    def _zone_path(self) -> str:
        return f"projects/{self.cluster.project}/zones/{self.cluster.zone}"

    def path(self, name: str, collection: str = "instances") -> str:
        """A VM and its boot disk have the same name."""
        return f"{self._zone_path}/{collection}/{name}"

    def paths(self) -> list[str]:
        return [
            self.path(host.name, collection) for collection in ("instances", "disks") for host in self.cluster.hosts
        ]

    def _each[T](self, action: Callable[[str], T]) -> list[T]:
        return in_parallel(action, [host.name for host in self.cluster.hosts])

    def _observe(self) -> Observed:
        ours = f'labels.{naming.OWNER_LABEL} = "{self.cluster.owner}"'
        with api.calling("list the VMs"):
            listed = {
                vm["name"]: vm for vm in api.items("compute", f"{self._zone_path}/instances", "items", filter=ours)
            }
        found = self._each(lambda name: listed.get(name) or compute_api.look_up(self.path(name)))
        present = {vm["name"]: vm for vm in found if vm is not None}
        if not present:
            return Observed(state=MachineState.MISSING, detail="not found")
        states = self._each(lambda name: self._state(present[name]) if name in present else MachineState.PREEMPTED)
        words = ["not found" if vm is None else vm["status"] for vm in found]
        starts = repr([(int(vm["id"]), vm.get("lastStartTimestamp", "")) for vm in present.values()])
        share = 1 / len(found)
        changes = [
            (api.instant(vm[field]), step)
            for vm in present.values()
            for field, step in (("lastStartTimestamp", share), ("lastStopTimestamp", -share))
            if vm.get(field)
        ]
        settled = len(present) == len(found) and not any(word in ENDING for word in words)
        return Observed(
            state=min(states, key=PRECEDENCE.index),
            detail=words[0] if len(set(words)) == 1 else ", ".join(f"host {i} {w}" for i, w in enumerate(words)),
            generation=hashlib.sha256(starts.encode()).hexdigest()[:16],
            hosts=tuple(self.cluster.hosts[i] if vm is None else vms.host(i, vm) for i, vm in enumerate(found)),
            billing=sum(word in compute_api.BILLING for word in words) / len(words),
            since=max((at for at, _ in changes), default=None) if settled else None,
            changes=tuple(changes) if settled else (),
        )

    def _state(self, vm: Json) -> MachineState:
        if vm["status"] == "RUNNING":
            return MachineState.READY
        if vm["status"] in STARTING:
            return MachineState.PENDING
        if vm["status"] not in (*ENDING, *compute_api.HALTED):
            return MachineState.UNKNOWN
        # A VM's status does not say who stopped it. Its operations since it last started do.
        with api.calling(f"find out why {vm['name']} stopped"):
            listed = api.items("compute", f"{self._zone_path}/operations", "items", filter=f'targetId = "{vm["id"]}"')
        started = api.instant(vm.get("lastStartTimestamp"))
        kinds = {op["operationType"].rpartition(".")[2] for op in listed if api.instant(op["insertTime"]) >= started}
        if "stop" in kinds or _is_expired(vm):
            return MachineState.STOPPED
        if kinds & BY_GOOGLE or (self.cluster.spot and not kinds & ON_PURPOSE):
            return MachineState.PREEMPTED
        return MachineState.STOPPED

    def request(self, config: ComputeConfig, base: Base) -> Json:
        subnetwork, deadline = self.subnetwork(base), self.cluster.lease.deadline
        vm = bodies.instance(config, self._zone_path, subnetwork, base.worker_account, self.data_disk(config), deadline)
        labels = {"labels": self.labels}
        return {"disk": bodies.disk(config, self._zone_path) | labels, "instance": vm | labels}

    def create(self, request: Json, metadata: Mapping[str, str]) -> None:
        """VMs and disks that exist are kept, and VMs that are stopped are started."""

        def create_one(host: Host) -> None:
            if compute_api.look_up(self.path(host.name)) is None:
                disk, doing = self.path(host.name, "disks"), f"create {host.name}"
                compute_api.ensure_disk(disk, request["disk"], doing)
                body = request["instance"] | {
                    "name": host.name,
                    "disks": [{"boot": True, "autoDelete": False, "source": disk}, *request["instance"]["disks"]],
                    "metadata": {"items": vms.metadata_items(bodies.metadata(dict(metadata), host.index))},
                }
                compute_api.change(doing, "POST", f"{self._zone_path}/instances", body)
            self._start(host.name)

        in_parallel(create_one, self.cluster.hosts)

    def release_call(self) -> ReleaseCall:
        names = [f"/instances/{host.name}" for host in self.cluster.hosts]
        targets = [f"{name}/stop?discardLocalSsd=true" for name in names]
        return ReleaseCall(
            "POST", f"https://compute.googleapis.com/compute/v1/{self._zone_path}", targets, STOP_VM, names
        )

    def survey(
        self, config: ComputeConfig, found: Sequence[Found], in_state: Collection[str], zone_in_use: str
    ) -> Survey:
        """A boot disk outlasts a change of machine type or of lease, and keeps its VM in its zone."""
        names = {host.name for host in self.cluster.hosts}

        def is_known(item: Found) -> bool:
            return item.path in in_state or item.zone == zone_in_use

        def is_current(item: Found) -> bool:
            return (item.lease, item.accelerator) == (self.cluster.lease.id, config.accelerator)

        def fixes_the_zone(item: Found) -> bool:
            if item.kind == "disk" and (item.is_kept_disk or not zone_in_use):  # no machine has ever used it
                return False
            if is_known(item):
                return item.zone in config.zones or item.accelerator == config.accelerator
            return item.kind == "vm" and item.zone in config.zones and is_current(item)

        parts = [item for item in found if item.kind in ("vm", "disk")]
        chosen = max(filter(fixes_the_zone, parts), key=is_known, default=None)
        zone = chosen.zone if chosen else ""

        def stays(item: Found) -> bool:
            """Pulumi decides about what its state holds. It can import the rest only as it is."""
            can_be_imported = item.name in names and (item.kind == "disk" or is_current(item))
            return item.zone == zone and (item.path in in_state or can_be_imported)

        kept = list(filter(stays, parts))
        return Survey(zone, kept, [item for item in found if item not in kept and not item.is_kept_disk])

    def replace(self, guard: Guard, move: Move | None) -> Cluster:
        """With `move`, VMs that fail to come back once more are all stopped, and then made anew in another zone."""
        stored = self.stored_requests()
        by_place = {request.cluster.place: request for request in stored.zones}
        found = self.find([request.cluster.zone for request in stored.zones])
        places = [item.place for item in found if item.kind == "vm"]  # a user's `up` may have made them elsewhere
        if any(in_parallel(compute_api.look_up, self.paths())):
            places.insert(0, self.cluster.place)
        if (here := next((by_place[place] for place in places if place in by_place), None)) is None:
            return self.create_anywhere(stored, guard, last=self.cluster.place if move else "")
        try:
            with phase("Starting the preempted VMs"):
                self.create_from(stored, here, guard)
        except LauncherError as error:
            if move is None or isinstance(error, Released):
                raise
            guard.check()
            with phase("Stopping the other VMs, so that they do not bill while the run waits"):
                self.stop()
            if isinstance(error, Unavailable) or len(by_place) == 1 or not self._keep_disks(move):
                raise
            log.info("%s\nThe run moves to another zone or accelerator.", error)
            return self.create_anywhere(stored, guard, last=self.cluster.place)
        return here.cluster

    def _keep_disks(self, move: Move) -> bool:
        """Copy the boot disks that must outlast a move. False if that failed.

        A copy has a name of its own, which leaves the original's free for when the run comes back to this zone.
        """
        cluster = self.cluster
        try:
            for index in move.keep:
                if source := compute_api.look_up(self.path(cluster.hosts[index].name, "disks")):
                    name = f"{KEPT_DISK}{cluster.owner}-{move.tag}-host-{index}"
                    body = {"sourceDisk": source["selfLink"], "type": source["type"], "labels": source["labels"]}
                    compute_api.ensure_disk(self.path(name, "disks"), body, f"copy the disk {source['name']}")
                    kept = f"it is kept as {name} in {cluster.zone} until the stack is down"
                    log.warning("The disk of host %d may hold files that the bucket lacks, so %s.", index, kept)
        except LauncherError as error:
            log.warning("The run stays in %s, since a move would lose files. %s", cluster.zone, error)
            return False
        return True

    def discard(self) -> None:
        self.stop()

    def host_keys(self) -> list[str]:
        return vms.host_keys([self.path(host.name) for host in self.cluster.hosts], self.cluster.stack)

    def proxy_commands(self, hosts: Sequence[Host]) -> list[list[str]] | None:
        return None if self.cluster.external_ips else guests.tunnels(self.cluster, [host.name for host in hosts])

    def edit_metadata(self, edit: MetadataEdit) -> None:
        self._each(lambda name: vms.edit_metadata(self.path(name), self.cluster.stack, edit))

    def start(self) -> None:
        self._each(self._start)

    def _start(self, name: str) -> None:
        for _ in api.rounds(compute_api.OPERATION_TIMEOUT):
            vm = vms.get(self.path(name), self.cluster.stack)
            if vm["status"] == "RUNNING":
                return
            if _is_expired(vm):
                raise Released(
                    f"{name} reached its maxHours at {instant(_termination_time(vm))}. "
                    f"Raise or remove maxHours, then run: tpus up -s {self.cluster.stack}"
                )
            if vm["status"] in compute_api.HALTED:
                verb = "resume" if vm["status"] == "SUSPENDED" else "start"
                compute_api.change(f"start {name}", "POST", f"{self.path(name)}/{verb}")
        raise Unavailable(f"Could not start {name}: it did not come up in time. See its state with: tpus status")

    def stop(self) -> None:
        self._each(self._stop)

    def _stop(self, name: str) -> None:
        """Also asks it of a VM that Google stopped, so that `observe` finds the stop to be on purpose."""
        doing = f"stop {name}"
        with api.calling(doing), api.unless_missing():
            operation = api.send("POST", "compute", f"{self.path(name)}/stop", discardLocalSsd="true")
            compute_api.finish(operation, self.path(name), doing)
