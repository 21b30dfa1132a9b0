"""VMs that are made from a template and deleted with their disks. A slice is one VM, or a managed group of them."""

import hashlib
from collections.abc import Mapping, Sequence

from launcher.base_output import Base
from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common import naming
from launcher.common.errors import UsageError
from launcher.common.records import encode
from launcher.google import api
from launcher.google.api import Json
from launcher.machines import catalog, compute_api, guests, vms
from launcher.machines.cloud import MetadataEdit, ReleaseCall
from launcher.machines.compute import request as bodies
from launcher.machines.compute_api import ENDING, GROUPS, HALTED, error_text
from launcher.machines.config import ComputeConfig
from launcher.machines.disposable import DisposableMachines, joined, save_at
from launcher.machines.inventory import in_parallel
from launcher.machines.limit_jobs import DELETE_GROUP, DELETE_VM
from launcher.machines.race import Stage, Standing

RESIZE = "resizeRequests/all"  # below a group of GPU VMs: its one request for them
STATES = {Stage.ABSENT: MachineState.MISSING, Stage.ENDED: MachineState.PREEMPTED, Stage.READY: MachineState.READY}


class ComputeMachines(DisposableMachines):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.zone_path = f"projects/{cluster.project}/zones/{cluster.zone}"
        self.are_groups = cluster.hosts_per_slice > 1
        self._inserts: dict[str, str] = {}  # the operation of each single VM, which alone tells why it was refused

    def parts(self) -> list[str]:
        """A single VM is named as the first of a group would be. Hosts read their numbers from these names."""
        names = [f"{self.cluster.name}-{number}" for number in range(self.cluster.slices)]
        return [f"{self.zone_path}/{f'{GROUPS}/{it}' if self.are_groups else f'instances/{it}-001'}" for it in names]

    paths = parts

    def request(self, config: ComputeConfig, base: Base) -> Json:
        """Pulumi declares the template and the policies. Neither can change, so their names hold a digest."""
        cluster, labels = self.cluster, self.labels_for(config)
        template = bodies.template(config, self.subnetwork(base), base.worker_account, self.data_disk(config)[1])
        digest = hashlib.sha256(encode([cluster.zone, template, labels, config.mount_bucket])).hexdigest()[:12]
        name, region = f"tpus-{cluster.owner}-{digest}", catalog.region_of(cluster.zone)
        policies = f"projects/{cluster.project}/regions/{region}/resourcePolicies"
        return {
            "template": template,
            "template_path": f"projects/{cluster.project}/global/instanceTemplates/{name}",
            "topology": (topology := bodies.topology(config)),
            "policies": [f"{policies}/{name}-{number}" for number in range(cluster.slices if topology else 0)],
            "labels": labels,
            "queue_seconds": config.queue_hours * 3600,
        }

    def submit(self, part: str, request: Json, metadata: Mapping[str, str]) -> None:
        collection, _, name = part.rpartition("/")
        doing, size = f"create {name}", self.cluster.hosts_per_slice
        if self.are_groups:
            policy = request["policies"][self.parts().index(part)] if request["policies"] else None
            compute_api.change(doing, "POST", collection, bodies.group(name, request, policy, size))
            if not policy:
                path, _, own_name = f"{part}/{RESIZE}".rpartition("/")
                lasts = request["template"]["scheduling"]["maxRunDuration"]
                compute_api.change(
                    doing, "POST", path, {"name": own_name, "resizeBy": size, "requestedRunDuration": lasts}
                )
            return
        entries = bodies.metadata(dict(metadata), self.cluster.kind)
        body: Json = {"name": name, "metadata": {"items": vms.metadata_items(entries)}}
        if request["template"]["machineType"] in bodies.ONE_THREAD_PER_CORE:
            body["advancedMachineFeatures"] = {"threadsPerCore": 1}
        if self.cluster.flex_start:
            seconds = min(max(round(request["queue_seconds"]), bodies.SHORTEST_VM_WAIT), bodies.LONGEST_VM_WAIT)
            body["params"] = {"requestValidForDuration": {"seconds": seconds}}
        with api.calling(doing):
            operation = api.send("POST", "compute", collection, body, sourceInstanceTemplate=request["template_path"])
        self._inserts[part] = f"{self.zone_path}/operations/{operation['name']}"

    def _vms(self, part: str) -> list[Json]:
        if not self.are_groups:
            return [vm] if (vm := compute_api.look_up(part)) else []
        ours, prefix = f'labels.{naming.OWNER_LABEL} = "{self.cluster.owner}"', f"{part.rpartition('/')[2]}-"
        with api.calling("list the VMs"):
            listed = api.items("compute", f"{self.zone_path}/instances", "items", filter=ours)
        return sorted((vm for vm in listed if vm["name"].startswith(prefix)), key=lambda vm: vm["name"])

    def standing(self, part: str) -> Standing:
        return self._look(part)[0]

    def _look(self, part: str) -> tuple[Standing, list[Json]]:
        group = compute_api.look_up(part) if self.are_groups else None
        members = self._vms(part) if group or not self.are_groups else []
        if group:
            return self._standing_of_group(part, group, [vm["status"] for vm in members]), members
        if members:
            word = members[0]["status"]
            stage = {"PENDING": Stage.WAITING, "RUNNING": Stage.READY}.get(word, Stage.GRANTED)
            return Standing(Stage.ENDED if word in (*ENDING, *HALTED) else stage, word), members
        operation = (compute_api.look_up(self._inserts[part]) if part in self._inserts else None) or {"status": "DONE"}
        if operation["status"] != "DONE":
            return Standing(Stage.WAITING, "PENDING"), []
        return Standing(Stage.ABSENT, "not found", error_text(operation)), []

    def _standing_of_group(self, part: str, group: Json, words: Sequence[str]) -> Standing:
        """A pod that has lost a VM stays FAILED. One with a hardware fault is REACTIVATING, and heals by itself."""
        status, size = group.get("status", {}), self.cluster.hosts_per_slice
        topology = compute_api.topology_state(group)
        word = topology or ", ".join(dict.fromkeys(words)) or "WAITING"
        if list(words) == ["RUNNING"] * size and topology in ("", "ACTIVE", "ACTIVE_DEGRADED"):
            return Standing(Stage.READY, word)
        if topology == "REACTIVATING":
            return Standing(Stage.GRANTED, word)
        if topology in ("FAILED", "DEACTIVATING") or {*ENDING, *HALTED}.intersection(words):
            return Standing(Stage.ENDED, word)
        if self.cluster.kind == "tpu":
            cause = error_text(status.get("bulkInstanceOperation", {}).get("lastProgressCheck", {}))
            is_filling = group.get("targetSize", 0) >= size  # it shrinks as flex-start VMs reach their end
        else:
            resize = compute_api.look_up(f"{part}/{RESIZE}") or {}
            said, actions = resize.get("status", {}), group.get("currentActions", {})
            cause = error_text(said) or error_text(said.get("lastAttempt", {}))
            is_creating = actions.get("creating") or actions.get("creatingWithoutRetries")
            is_filling = resize.get("state") in ("CREATING", "ACCEPTED") or bool(is_creating)
        if len(words) < size and not is_filling:
            return Standing(Stage.ENDED, f"down to {len(words)} of {size} VMs", cause)
        return Standing(Stage.GRANTED, word) if set(words) - {"PENDING"} else Standing(Stage.WAITING, word, cause)

    def _observe(self) -> Observed:
        return joined(self.cluster, in_parallel(self._seen, self.parts()))

    def _seen(self, part: str) -> Observed:
        (stage, word, cause), members = self._look(part)
        size, starts = self.cluster.hosts_per_slice, [(vm["id"], vm.get("lastStartTimestamp")) for vm in members]
        ends = (save_at(vm.get("labels", {}), api.instant(vm.get("lastStartTimestamp"))) for vm in members)
        return Observed(
            state=STATES.get(stage, MachineState.PENDING),
            detail=f"{word} ({cause})" if cause else word,
            generation=hashlib.sha256(encode(starts)).hexdigest()[:16] if stage > Stage.WAITING else "",
            hosts=tuple(vms.host(index, vm) for index, vm in enumerate(members)) if len(members) == size else (),
            billing=sum(vm["status"] in compute_api.BILLING for vm in members) / size,
            save_at=min(filter(None, ends), default=None),
        )

    def release_call(self) -> ReleaseCall:
        targets = [part.removeprefix(self.zone_path) for part in self.parts()]
        url, permission = f"https://compute.googleapis.com/compute/v1/{self.zone_path}", DELETE_VM
        return ReleaseCall("DELETE", url, targets, DELETE_GROUP if self.are_groups else permission, targets)

    def _vm_paths(self) -> list[str]:
        members = in_parallel(self._vms, self.parts())
        return [f"{self.zone_path}/instances/{vm['name']}" for of_slice in members for vm in of_slice]

    def host_keys(self) -> list[str]:
        paths = self._vm_paths()
        return vms.host_keys(paths, self.cluster.stack) if paths else []

    def proxy_commands(self, hosts: Sequence[Host]) -> list[list[str]] | None:
        return None if self.cluster.external_ips else guests.tunnels(self.cluster, [host.name for host in hosts])

    def edit_metadata(self, edit: MetadataEdit) -> None:
        in_parallel(lambda path: vms.edit_metadata(path, self.cluster.stack, edit), self._vm_paths())

    def check_stoppable(self) -> None:
        stack, what = self.cluster.stack, "a flex-start VM" if self.cluster.flex_start else "a TPU on Compute Engine"
        raise UsageError(
            f"{self.cluster.accelerator} cannot be stopped or started, as it is {what}. "
            f"Use `tpus down -s {stack}` and `tpus up -s {stack}` instead. Checkpoints stay in the bucket."
        )

    def start(self) -> None:
        self.check_stoppable()

    stop = start
