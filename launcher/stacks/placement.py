"""`up` for a plain TPU or plain GPU VMs: keep what fits, delete the rest, and have Pulumi create what lacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from launcher.base_output import Base
from launcher.cluster import DEFER_VARIABLE, LEASE_VARIABLE, ZONE_VARIABLE, Cluster, MachineState
from launcher.common.errors import LauncherError, Unavailable
from launcher.common.progress import log, phase
from launcher.common.records import encode
from launcher.common.steps import Step
from launcher.common.units import duration, per_hour
from launcher.google.errors import explained
from launcher.machines import inventory, lifecycle, zones
from launcher.machines.cloud import Survey, cloud_machines
from launcher.machines.config import ComputeConfig
from launcher.machines.found import Found
from launcher.pulumi.errors import PulumiFailed
from launcher.pulumi.state import State
from launcher.pulumi.updates import Updates, Watch

QUOTA_TIMEOUT = 180.0  # seconds for a node to be listed once it has been asked for


def _expecting_a_node(find: Callable[[], list[Found]]) -> Watch:
    """Google's provider takes a refusal for quota, a 429, for a passing error, and retries it for 40 minutes."""
    due = QUOTA_TIMEOUT

    def check(waited: float) -> None:
        nonlocal due
        if waited > due:
            due = waited + QUOTA_TIMEOUT
            with suppress(Unavailable):
                if not find():
                    late = f"Google has not accepted the request after {duration(waited)}"
                    raise PulumiFailed("up", f"{late}, which almost always means that the quota is used up.")
                due = float("inf")

    return check


class Placement:
    def __init__(self, updates: Updates, config: ComputeConfig, base: Base, state: State, planned: Cluster) -> None:
        self.updates, self.config, self.base, self.state, self.planned = updates, config, base, state, planned
        self.zones = zones.allowed_zones(config, base)
        self.present = lifecycle.current(state.cluster) if state.cluster else None
        self.machines = cloud_machines(planned)
        self.found = self._find()
        self.survey = self._survey(self.found)

    def _find(self) -> list[Found]:
        return self.machines.find([*self.config.zones, *([self.present.zone] if self.present else [])])

    def _survey(self, found: list[Found]) -> Survey:
        return self.machines.survey(self.config, found, self.state.paths, self.present.zone if self.present else "")

    @property
    def strays(self) -> list[Found]:
        """What stays and is not in Pulumi's state, since a watcher or an interrupted update made it."""
        return [item for item in self.survey.kept if not item.is_among(self.state.paths)]

    def _clearing_steps(self) -> Iterator[Step]:
        if self.survey.doomed:
            names = ", ".join(f"{each.name} in {each.zone} ({each.state})" for each in self.survey.doomed)
            yield Step(
                f"delete {names}", lambda: self._clear(lambda found: self._survey(found).doomed), f"Deleting {names}"
            )

    def deferring_steps(self) -> Iterator[Step]:
        """All but the machines, which a watcher makes from the requests that this stores."""
        yield from self._clearing_steps()
        name = self.planned.stack
        yield Step(f"run pulumi up for all of {name} but its machines", self._prepare, f"Preparing {name}")

    def _prepare(self) -> None:
        try:
            self._up(self.survey.zone or self.zones[0], more={DEFER_VARIABLE: "1"})
        except PulumiFailed as error:
            raise explained(f"update {self.planned.stack}", error.reason) from error

    def steps(self) -> Iterator[Step]:
        survey, accelerator = self.survey, self.config.accelerator
        yield from self._clearing_steps()
        for item in survey.kept:
            if item.condition is MachineState.PENDING:
                text = f"{item.name}, which is {item.state}"
                yield Step(f"wait for {text}, and replace it if it fails", self._await_kept, f"Waiting for {text}")
        if self.strays:
            yield Step(f"adopt {self.strays[0].name} in {survey.zone}, which is not in Pulumi's state", self._place)
        elif survey.zone:
            yield Step(f"run pulumi up, with the {accelerator} in {survey.zone}", self._place)
        else:
            places = ", else in ".join(f"{zone} at {per_hour(self.config.price(zone).hourly)}" for zone in self.zones)
            yield Step(f"create {accelerator} in {places}", self._place)

    def _clear(self, doomed: Callable[[list[Found]], list[Found]]) -> None:
        """The ledger's entry for the deleted machines belongs to the lease in the state, which may have ended."""
        cloud_machines(replace(self.planned, lease=self.state.lease or self.planned.lease)).clear(doomed, self.zones)
        self.found = self._find()
        self.survey = self._survey(self.found)

    def _await_kept(self) -> None:
        if not all(map(inventory.becomes_ready, self.survey.kept)):
            self._clear(list)

    def _place(self) -> None:
        if self.survey.zone:
            return self._update_in_place()
        far = [zones.transfer_warning(self.base, zone) for zone in self.config.zones if zone not in self.zones]
        zones.create_in_first(
            [self.config.candidate(zone) for zone in self.zones],
            create=lambda candidate: self._create(candidate.zone),
            is_anything_left=lambda: any(not item.is_kept_disk for item in self._find()),
            clear=self._clear_after_failure,
            not_tried=far,
        )

    def _update_in_place(self) -> None:
        if strays := self.strays:
            log.info("Adopting %s in %s, which is not in Pulumi's state.", strays[0].name, strays[0].zone)
            cloud_machines(self.planned).note_unmetered(strays)
        try:
            with phase(f"Updating {self.planned.stack}"):
                self._up(self.survey.zone)
        except PulumiFailed as error:
            raise explained(f"update {self.planned.stack}", error.reason) from error

    def _up(self, zone: str, watch: Watch | None = None, more: Mapping[str, str] | None = None) -> None:
        """Pulumi first looks at the cloud if its state holds a machine that is gone, or one that must be started."""
        held = [item for item in self.found if item.path in self.state.paths and item.is_machine]
        is_stale = len(held) != len(self.state.machines) or any(item.is_halted for item in held)
        env = {LEASE_VARIABLE: encode(self.planned.lease).decode(), ZONE_VARIABLE: zone, **(more or {})}
        self.updates.up(env, refresh=is_stale, watch=watch)

    def _create(self, zone: str, tries: int = 3) -> None:
        if warning := zones.transfer_warning(self.base, zone):
            log.warning("%s.", warning)
        try:
            self._up(zone, _expecting_a_node(self._find))
        except PulumiFailed as error:
            # Cloud Scheduler refuses a job while it sets a region up for another. No machine has been asked for yet.
            if tries == 1 or "Error creating Job: googleapi: Error 409" not in error.reason:
                raise
            self._create(zone, tries - 1)
        except KeyboardInterrupt:
            self._after_interrupt()
            raise

    def _clear_after_failure(self, zone: str) -> None:
        self.state = self.updates.stack.state()
        self._clear(lambda found: [item for item in found if item.zone == zone and not item.is_kept_disk])
        if self.state.interrupted or self.state.paths:  # such as the disks of VMs that were refused
            self.updates.refresh()
            self.state = self.updates.stack.state()

    def _after_interrupt(self) -> None:
        try:
            for item in self._find():
                if item.is_machine:
                    log.warning("%s is %s in %s, and bills when it is ready.", item.name, item.state, item.zone)
        except LauncherError as error:
            log.warning("%s", error)
        name = self.planned.stack
        log.info("Interrupted. Continue with `tpus up -s %s`, or remove everything with `tpus down -s %s`.", name, name)
