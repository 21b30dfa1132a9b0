"""A TPU or a VM that someone else made. The only change ever made to it through Google's API is one more SSH key.

A release ends only the stack's use of it. From then on it counts as missing, so its cost is no longer counted.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from launcher.base_output import Base
from launcher.bucket import open_bucket
from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common import clock
from launcher.common.errors import LauncherError, NoCapacity, StackNotUp, UsageError
from launcher.common.progress import log
from launcher.cost import ledger
from launcher.google import api
from launcher.google.api import Json
from launcher.google.login import SCOPES
from launcher.host.layout import LeaseKeys
from launcher.machines import compute_api, guests, tpu_api, vms
from launcher.machines.cloud import CloudMachines, MetadataEdit, ReleaseCall
from launcher.machines.config import ComputeConfig
from launcher.machines.found import Found
from launcher.machines.interface import Guard, Move
from launcher.machines.settings import refuse
from launcher.machines.tpu import nodes


class ExistingMachine(CloudMachines):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.is_node = (cluster.kind, cluster.api) == ("tpu", "tpu")
        vm_path = f"projects/{cluster.project}/zones/{cluster.zone}/instances/{cluster.name}"
        self.path = tpu_api.path_of(cluster.project, cluster.zone, cluster.name) if self.is_node else vm_path

    def described(self) -> Json | None:
        return api.look_up("tpu" if self.is_node else "compute", self.path)

    def _observe(self) -> Observed:
        cluster = self.cluster
        if ledger.earliest_release(open_bucket(cluster.store), cluster.lease, clock.now()):
            return Observed(state=MachineState.MISSING, detail="left to its owner")
        return self.seen(self.described())

    def seen(self, machine: Json | None) -> Observed:
        """Only its owner can bring it back, so a stop or a deletion counts as a preemption."""
        seen = nodes.observed(machine, self.cluster.spot) if self.is_node or not machine else _seen_vm(machine)
        if seen.state is MachineState.READY and len(seen.hosts) != len(self.cluster.hosts):
            return Observed(state=MachineState.PREEMPTED, detail=f"it now has {len(seen.hosts)} hosts")
        is_lost = seen.state in (MachineState.STOPPED, MachineState.MISSING)
        return replace(seen, state=MachineState.PREEMPTED) if is_lost else seen

    def account(self, machine: Json) -> tuple[str, list[str]]:
        """The service account that its hosts act as, and their scopes."""
        account: Json = machine.get("serviceAccount") or next(iter(machine.get("serviceAccounts", [])), {})
        scopes = account.get("scope") or account.get("scopes") or (SCOPES if self.is_node else ())
        return account.get("email") or ("the default account" if self.is_node else ""), list(scopes)

    def check(self, config: ComputeConfig) -> Observed:
        """Raises with the remedy unless the machine is what the config says, and can be logged in to."""
        name, zone = self.cluster.name, self.cluster.zone
        if (machine := self.described()) is None:
            what = "TPU" if self.is_node else "VM"
            more = " For a TPU that is a VM of Compute Engine, set api to compute." if self.is_node else ""
            refuse("existing", f"project {self.cluster.project} has no {what} {name} in {zone}. Check all three.{more}")
        has, wanted = machine.get("acceleratorType"), config.accelerator
        if not self.is_node:
            has, wanted = machine["machineType"].rpartition("/")[2], config.shape.machine_type or ""
        if has and has != wanted:
            refuse("accelerator", f"{name} is a {has}, and not a {wanted}. Correct it, or for a VM set machineType.")
        tier = machine.get("schedulingConfig") or machine.get("scheduling", {})
        is_spot = bool(tier.get("spot") or tier.get("preemptible") or tier.get("provisioningModel") == "SPOT")
        if is_spot != config.spot and config.hourly_rate is None:
            problem = f"{name} is {'spot' if is_spot else 'not spot'}, which decides its price."
            refuse("spot", f"{problem} Set spot to {str(is_spot).lower()}, or set hourlyRate.")
        if self._is_on(machine, "enable-oslogin"):
            remedy = "Ask its owner to set its metadata enable-oslogin to FALSE."
            refuse("existing", f"{name} has OS Login on, and so ignores SSH keys. {remedy}")
        seen = self.seen(machine)
        if seen.state is not MachineState.READY:
            raise StackNotUp(
                f"{name} is not running: it is {seen.detail}. Try again once its owner has brought it back."
            )
        workers = machine.get("networkEndpoints") or machine.get("networkInterfaces", [])
        if config.external_ips and not any(each.get("accessConfig") or each.get("accessConfigs") for each in workers):
            refuse("externalIps", f"{name} has no external address. Set it to false, to reach it through IAP.")
        return seen

    def _is_on(self, machine: Json, key: str) -> bool:
        """A VM takes a setting that its own metadata lacks from the project's, which not every user may read."""
        metadata = machine.get("metadata", {}) if self.is_node else compute_api.metadata_of(machine)
        if key not in metadata and not self.is_node:
            with suppress(LauncherError):
                project = compute_api.look_up(f"projects/{self.cluster.project}") or {}
                metadata = compute_api.metadata_of({"metadata": project.get("commonInstanceMetadata", {})})
        return metadata.get(key, "").lower() in ("true", "y", "yes", "1")

    def replace(self, guard: Guard, move: Move | None) -> Cluster:
        name, detail = self.cluster.name, self.observe().detail
        raise NoCapacity(f"Only its owner can bring {name} back, so the run waits. The cloud reports: {detail}.")

    def host_keys(self) -> list[str]:
        if self.is_node:
            return nodes.host_keys(self.cluster, [self.path])
        vm = vms.get(self.path, self.cluster.stack)
        if self._is_on(vm, "enable-guest-attributes") and (key := vms.published_key(self.path)):
            return guests.await_host_keys(lambda: [key])
        return [self._first_key_seen(vm)]

    def _first_key_seen(self, vm: Json) -> str:
        """A VM publishes its key only if it was made to. Otherwise the first that it shows is trusted, as by ssh."""
        from launcher.ssh.login import offered_key

        bucket, key = open_bucket(self.cluster.store), LeaseKeys(self.cluster.lease.id).host_keys + str(vm["id"])
        if not self.cluster.external_ips:
            raise LauncherError(
                f"{vm['name']} publishes no SSH host key, and has no external address at which to ask it for one. "
                "Ask its owner to set the metadata enable-guest-attributes to TRUE, and to restart its guest agent."
            )
        if (known := bucket.read(key)) is None:
            log.warning(
                "%s publishes no SSH host key, so the one that it shows now is trusted from here on.", vm["name"]
            )
            bucket.create(key, offered_key(vms.host(0, vm)).encode())
            known = bucket.read(key)
        return guests.await_host_keys(lambda: [(known or b"").decode()])[0]

    def proxy_commands(self, hosts: Sequence[Host]) -> list[list[str]] | None:
        if self.cluster.external_ips:
            return None
        cluster = self.cluster
        return nodes.tunnels(cluster, [self.path], hosts) if self.is_node else guests.tunnels(cluster, [cluster.name])

    def edit_metadata(self, edit: MetadataEdit) -> None:
        (nodes if self.is_node else vms).edit_metadata(self.path, self.cluster.stack, edit)

    def limits_failure(self) -> str | None:
        """The hosts stop a job at its limits by themselves. The cloud's check only starts the cloud watcher."""
        return super().limits_failure() if self.cluster.watcher else None

    def check_replaceable(self) -> None:
        pass

    def check_stoppable(self) -> None:
        stack = self.cluster.stack
        raise UsageError(
            f"{self.cluster.name} was not made by {stack}, which therefore never stops or starts it. "
            f"To stop using it, run: tpus down -s {stack}"
        )

    def start(self) -> None:
        self.check_stoppable()

    stop = start

    def discard(self) -> None:
        pass

    def find(self, zones: Sequence[str] = ()) -> list[Found]:
        return []

    def paths(self) -> list[str]:
        return []

    def request(self, config: ComputeConfig, base: Base) -> Json:
        return {}

    def create(self, request: Json, metadata: Mapping[str, str]) -> None:
        self.check_stoppable()

    def release_call(self) -> ReleaseCall:
        return ReleaseCall("", "", [], "", [])


def _seen_vm(vm: Json) -> Observed:
    word = vm["status"]
    state = MachineState.PENDING if word in compute_api.STARTING else MachineState.PREEMPTED
    return Observed(
        state=MachineState.READY if word == "RUNNING" else state,
        detail=word,
        generation=f"{vm['id']}-{api.instant(vm.get('lastStartTimestamp')):.0f}",
        hosts=(vms.host(0, vm),),
        billing=float(word == "RUNNING"),
    )
