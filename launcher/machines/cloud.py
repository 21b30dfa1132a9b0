"""What machines in Google Cloud have in common: they are found by label, and made from stored requests."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from launcher.base_output import Base
from launcher.cluster import Cluster, MachineState, Observed
from launcher.common import naming
from launcher.common.errors import LauncherError, Released, Unavailable, bookkeeping
from launcher.common.progress import log
from launcher.google import api
from launcher.google.api import Json
from launcher.machines import catalog, endpoints, inventory, lifecycle, limit_checks, machines_of, requests, zones
from launcher.machines.config import ComputeConfig
from launcher.machines.found import Found, note_unmetered
from launcher.machines.interface import Guard, Machines
from launcher.machines.requests import Request, Requests
from launcher.ssh.identity import public_key

type MetadataEdit = Callable[[dict[str, str]], dict[str, str]]


class Survey(NamedTuple):
    """What becomes of the stack's resources that exist, under a config."""

    zone: str  # where the machines stay; empty if they are to be made afresh
    kept: list[Found]
    doomed: list[Found]


class ReleaseCall(NamedTuple):
    """The requests by which the cloud's scheduled check releases the machines: `method` on each zone and target."""

    method: str
    zone_url: str
    targets: list[str]
    permission: str  # that those requests need
    resources: list[str]  # after a zone's URL, as the targets are; each is missing or TERMINATED once it is released

    @property
    def urls(self) -> list[str]:
        return [self.zone_url + target for target in self.targets]


class CloudMachines(Machines):
    @abstractmethod
    def paths(self) -> list[str]:
        """Of every resource that these machines can have in their zone."""

    @abstractmethod
    def request(self, config: ComputeConfig, base: Base) -> Json:
        """All that Google is told to make these machines, except their metadata."""

    @abstractmethod
    def create(self, request: Json, metadata: Mapping[str, str]) -> None:
        """Send the request, and wait until the machines run."""

    @abstractmethod
    def release_call(self) -> ReleaseCall: ...

    @abstractmethod
    def edit_metadata(self, edit: MetadataEdit) -> None:
        """Give each machine the metadata that `edit` makes of its own, unless that is no change."""

    def survey(
        self, config: ComputeConfig, found: Sequence[Found], in_state: Collection[str], zone_in_use: str
    ) -> Survey:
        """Sort out what exists before an update that is to leave the stack with this cluster's machines.

        `in_state` are the paths in Pulumi's state. `zone_in_use` is where the machines last were, which may be where a
        watcher has moved them. Only machines that can be resources of Pulumi's Google provider need this.
        """
        raise NotImplementedError

    @abstractmethod
    def _observe(self) -> Observed: ...

    def observe(self) -> Observed:
        try:
            return self._observe()
        except LauncherError as error:
            return Observed(state=MachineState.UNKNOWN, detail=str(error))

    def authorize(self, public_key: str) -> None:
        self.edit_metadata(lambda entries: self._with_key(entries, public_key))

    def _with_key(self, entries: dict[str, str], key: str) -> dict[str, str]:
        return entries | {"ssh-keys": endpoints.with_key(entries.get("ssh-keys", ""), self.cluster.user, key)}

    def metadata_for(self, stored: Requests, request: Request) -> dict[str, str]:
        """With this computer's key added to those of the last `up`."""
        return self._with_key(stored.metadata | request.metadata, public_key())

    def apply_metadata(self, stored: Requests, request: Request) -> None:
        """Bring the settings of machines that run up to date, and let this computer in."""
        settings = {key: value for key, value in (stored.metadata | request.metadata).items() if key != "ssh-keys"}
        self.edit_metadata(lambda entries: self._with_key(entries | settings, public_key()))

    @property
    def labels(self) -> dict[str, str]:
        cluster = self.cluster
        ours = {naming.ACCELERATOR_LABEL: cluster.accelerator, naming.LEASE_LABEL: cluster.lease.id}
        return naming.labels(cluster.stack, cluster.owner) | ours

    def subnetwork(self, base: Base) -> str:
        """The base's subnet, or the stack's own in another region."""
        cluster, region = self.cluster, catalog.region_of(self.cluster.zone)
        own = (
            f"projects/{base.project}/regions/{region}/subnetworks/{naming.machine_name(cluster.stack, cluster.owner)}"
        )
        return base.subnetwork if region == base.region else own

    def data_disk(self, config: ComputeConfig) -> tuple[str, str]:
        """The path and the mode of the disk that the config attaches. Several hosts can share one only to read it."""
        path = f"projects/{self.cluster.project}/zones/{self.cluster.zone}/disks/{config.disk}"
        return path, "READ_ONLY" if config.hosts > 1 else "READ_WRITE"

    def limits_failure(self) -> str | None:
        return limit_checks.failure(self.cluster)

    def hurry_check(self) -> None:
        with api.calling("run the check of the stack's limits"):
            api.send("POST", "cloudscheduler", f"{self.stored_requests().limit_jobs[0]}:run", {})

    def find(self, zones: Sequence[str] = ()) -> list[Found]:
        """The stack's resources everywhere. Only its own zone and `zones` must answer."""
        return inventory.find_near(self.cluster.project, self.cluster.owner, [self.cluster.zone, *zones])

    def note_unmetered(self, found: Sequence[Found]) -> None:
        """Record those that run although the ledger says that nothing bills."""
        cluster = self.cluster
        note_unmetered(cluster.stack, cluster.store, cluster.lease, found)

    def clear(self, doomed: Callable[[list[Found]], list[Found]] = list, zones: Sequence[str] = ()) -> None:
        """Delete the resources that `doomed` picks until it picks none, and keep the ledger right.

        It takes several looks, since a VM's disk shows only once the VM is gone.
        """
        for _ in range(3):
            found = self.find(zones)
            if not (chosen := doomed(found)):
                return
            self.note_unmetered(chosen)
            inventory.delete(chosen)
            if not any(item.is_machine and item not in chosen for item in found):
                lifecycle.end_billing(self.cluster, "replaced")
        raise Unavailable(f"Machines of {self.cluster.stack} keep appearing. See them with: tpus list")

    def delete(self) -> None:
        """The jobs that hold the limits go last, once nothing is left for them to release."""
        cluster, stored = self.cluster, None
        with bookkeeping("read the stack's stored requests"):
            stored = requests.load(cluster)
        places = [request.cluster for request in stored.zones] if stored else []
        paths = [path for place in places for path in cloud_machines(place).paths()]
        if self.traits.is_ours:
            inventory.delete_stack(cluster.project, cluster.owner, paths, _name_kept_disks, up_to=cluster.lease)
        for job in stored.limit_jobs if stored else ():
            with bookkeeping("delete a job that held the limits"), api.calling(f"delete {job}"), api.unless_missing():
                api.send("DELETE", "cloudscheduler", job)

    def stored_requests(self) -> Requests:
        if stored := requests.load(self.cluster):
            return stored
        name = self.cluster.stack
        raise LauncherError(
            f"The machines of {name} cannot be replaced after a preemption, since their last `up` stored no requests "
            f"for them. Store those with: tpus up -s {name}"
        )

    def check_replaceable(self) -> None:
        self.stored_requests()

    def require_limits(self, stored: Requests) -> None:
        if not all(api.look_up("cloudscheduler", job) for job in stored.limit_jobs[:1]):
            raise Released(
                f"The check of the limits of {self.cluster.stack} has ended, so its machines are not brought back."
            )

    def create_from(self, stored: Requests, request: Request, guard: Guard) -> None:
        """Make the machines of one request."""
        guard.check()
        self.require_limits(stored)
        guard.announce(request.cluster)
        cloud_machines(request.cluster).create(request.body, self.metadata_for(stored, request))

    def create_anywhere(self, stored: Requests, guard: Guard, last: str = "") -> Cluster:
        """Delete what is left of the machines, and make new ones in the first place that has them.

        The accelerator that they had is tried first, and the place `last` at the end.
        """
        order = sorted(stored.preferring(self.cluster), key=lambda each: each.cluster.place == last)
        by_place, names = {each.cluster.place: each for each in order}, [each.cluster.zone for each in order]

        def clear(in_zone: str = "") -> None:
            """All but the disks that an earlier move kept."""
            guard.check()
            self.clear(lambda found: [it for it in found if in_zone in ("", it.zone) and not it.is_kept_disk], names)

        clear()
        made = zones.create_in_first(
            [each.cluster for each in order],
            create=lambda cluster: self.create_from(stored, by_place[cluster.place], guard),
            is_anything_left=lambda: any(not item.is_kept_disk for item in self.find(names)),
            clear=clear,
        )
        # A user's `up` may have made machines meanwhile. Pulumi knows of those, so ours give way.
        if any(item.is_machine and item.zone != made.zone for item in self.find(names)):
            clear(made.zone)
            raise Unavailable(f"An update is making machines for {self.cluster.stack} in another zone.")
        return made


def _name_kept_disks(doomed: list[Found]) -> None:
    for disk in (item for item in doomed if item.is_kept_disk):
        log.warning("Deleting the disk %s in %s, which was kept when a run moved, and its files.", disk.name, disk.zone)


def cloud_machines(cluster: Cluster) -> CloudMachines:
    machines = machines_of(cluster)
    assert isinstance(machines, CloudMachines)
    return machines
