"""`up`: leaving a stack with running machines, whatever it had before."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from launcher.base_output import Base
from launcher.cluster import DEFER_VARIABLE, LEASE_VARIABLE, Cluster
from launcher.common import clock
from launcher.common.errors import LauncherError, Unavailable, UsageError, bookkeeping
from launcher.common.home import local_bucket
from launcher.common.phrases import counted
from launcher.common.progress import log, phase
from launcher.common.records import encode
from launcher.common.steps import Step, describe, perform
from launcher.common.units import instant, per_hour
from launcher.history.queue import RunQueue
from launcher.host.limits import save_before
from launcher.machines import lifecycle, machines_of, traits_of
from launcher.machines.config import BaseConfig, ComputeConfig, parse
from launcher.machines.planned import next_lease, planned_cluster
from launcher.machines.stray_keys import refuse_stray_keys
from launcher.pulumi.engine import LOCK_TIMEOUT
from launcher.pulumi.errors import Locked, PulumiFailed
from launcher.pulumi.stack import PulumiStack
from launcher.pulumi.updates import Change, Updates
from launcher.runs.ownership import UNASKED, Consent
from launcher.stacks.config import compute_config
from launcher.stacks.latest_run import LatestRun
from launcher.stacks.limits_text import limits, spelled_out


def log_up(cluster: Cluster) -> None:
    hosts = counted(len(cluster.hosts), "host")
    hosts += f" in {cluster.slices} slices" if cluster.slices > 1 else ""
    where = f"{cluster.accelerator} in {cluster.zone}" if cluster.zone else "on this computer"
    log.info("%s is up: %s, %s, at %s.", cluster.stack, hosts, where, per_hour(cluster.price.hourly))
    for line in limits(cluster, clock.now()):
        log.info("%s", spelled_out(line))


class _Update:
    def __init__(self, stack: PulumiStack, settings: dict[str, Any]) -> None:
        stack.project.check_program()
        self.stack, self.settings, self.state = stack, settings, stack.state()
        self.updates = Updates(stack, settings, self.state.salt)

    def repairs(self) -> Iterator[Step]:
        def clear_pending() -> None:
            self.updates.refresh()
            self.state = self.stack.state()

        if not self.state.export:
            yield Step(f"create the Pulumi stack {self.stack.name}", self.stack.ensure_exists)
        if self.state.interrupted:
            text = f"clear what an interrupted update left pending: {', '.join(self.state.interrupted)}"
            yield Step(text, clear_pending, "Repairing the state of an interrupted update")


class BaseUpdate(_Update):
    def __init__(self, stack: PulumiStack) -> None:
        parse((settings := stack.settings())["config"], stack.name)
        super().__init__(stack, settings)

    def steps(self) -> Iterator[Step]:
        yield from self.repairs()
        text = "run pulumi up for the bucket, secrets, accounts and network"
        yield Step(text, self._update, f"Updating {self.stack.name}")

    def _update(self) -> None:
        from launcher.google.errors import explained

        try:
            self.updates.up({})
        except PulumiFailed as error:
            raise explained(f"update {self.stack.name}", error.reason) from error
        log.info("%s is up, with the bucket %s.", self.stack.name, self.stack.base().store)


class ComputeUpdate(_Update):
    """Its `preparations` bill nothing. `cluster` is known after them, and `apply` then makes those machines."""

    def __init__(
        self, stack: PulumiStack, settings: dict[str, Any] | None = None, deferred_until: float | None = None
    ) -> None:
        """`settings` are by default those in the stack's file.

        With `deferred_until`, its `steps` make all but the machines, for a queued run that is due then.
        """
        self.deferred_until = deferred_until
        settings = settings or stack.settings()
        refuse_stray_keys(settings)
        self.config: ComputeConfig = compute_config(stack, settings)
        super().__init__(stack, settings)

    @cached_property
    def _base(self) -> Base | None:
        return self.stack.base(self.config.base) if traits_of(self.config).is_cloud else None

    @cached_property
    def present(self) -> Cluster | None:
        return lifecycle.current(self.state.cluster) if self.state.cluster else None

    @cached_property
    def cluster(self) -> Cluster:
        """What the update is going to make, unless the zone turns out to be full."""
        bucket, place = self._base.store if self._base else local_bucket(), ("", "")
        if self._base:
            from launcher.machines.zones import candidates

            allowed = candidates(self.config, self._base)
            chosen = next((each for each in allowed if self.present and each.place == self.present.place), allowed[0])
            place = chosen.zone, chosen.accelerator
        earlier = self.state.lease if self.state.store == bucket else None
        lease = next_lease(earlier, bucket, self.config.max_hours, starts=self.deferred_until)
        return planned_cluster(self.config, self.stack.name, self.stack.owner, lease, self._base, *place)

    def preparations(self, consent: Consent = UNASKED) -> Iterator[Step]:
        """An update must not take the machines from under a job, or with files that the bucket lacks."""
        yield from self.repairs()
        if self.present:
            self._check_queue(self.present)
        run = LatestRun.on(self.stack, self.present) if self.present else None
        if not run or not (run.is_running or run.unsaved_attempt()):
            return
        keeps_disks = False
        if not self._is_switch:
            changes = self.updates.preview()
            if not self.takes_machines(changes):
                return
            loses_disk = any(each.type.endswith(":Disk") and each.action in ("replace", "delete") for each in changes)
            keeps_disks = traits_of(self.config).keeps_disk and not loses_disk
        if run.is_running:
            raise UsageError(
                f"This update would replace the machines of {run.label}. "
                f"Wait for it, or let it save and stop with: tpus kill {run.journal.run} -s {self.stack.name}"
            )
        yield from run.save_steps("tpus up", consent.force, keeps_disks)

    @property
    def _is_switch(self) -> bool:
        """Whether the machines become other resources in Pulumi's state, which takes two updates."""
        applied = parse(self.state.applied_config) if self.state.applied_config else self.config
        return _resources_of(applied) != _resources_of(self.config)

    def _check_queue(self, present: Cluster) -> None:
        """Nor may it strand the runs that are open."""
        entries, name = [], self.stack.name
        with bookkeeping("look at the stack's queue"):
            entries = [each for each in RunQueue.of(present.store, present.owner).entries() if each.runs]
        if not entries:
            return
        if present.watcher and not self.cluster.watcher:
            raise UsageError(
                f"Run {entries[0].runs[0]} counts on the watcher of {name}. "
                f"Set `watcher: false` once no run is open, which `tpus status -s {name}` shows."
            )
        lease, last = self.cluster.lease, entries[-1]
        if lease.deadline and last.due >= save_before(lease.opened, lease.deadline):
            raise UsageError(
                f"{name} would reach its maxHours at {instant(lease.deadline)}, too early for its queued run "
                f"{last.runs[0]}. Raise maxHours, or take that run out with: tpus kill {last.runs[0]}"
            )

    def takes_machines(self, changes: Sequence[Change]) -> bool:
        """Whether a preview shows that the present machines are going to be deleted.

        It cannot see what a new config does to machines that a watcher made or moved, which Pulumi has yet to adopt.
        """
        present, known = self.present, self.state.cluster
        if self._is_switch:
            return present is not None
        if (
            self._base
            and self.config.is_plain
            and present
            and known
            and (present.zone != known.zone or not self.state.machines)
        ):
            applied = parse(self.state.applied_config)
            in_place = ["idle_minutes", "hourly_rate", "watcher", "warnings"]
            in_place += [] if traits_of(self.config).holds_deadline else ["max_hours"]
            same = replace(self.config, **{key: getattr(applied, key, None) for key in in_place})
            return same != applied
        return any(change.machine and change.action in ("replace", "delete") for change in changes)

    def steps(self) -> Iterator[Step]:
        if present := self.present:
            yield Step("note in the bucket when the present machines billed", partial(lifecycle.update_ledger, present))
        env = {LEASE_VARIABLE: encode(self.cluster.lease).decode()}
        if self._base and self._is_switch:
            yield from self._switching_steps(env)
        if self._base and not self.config.is_plain:
            from launcher.stacks import requesting

            yield requesting.step(self.updates, self.config, self.cluster, bool(self.deferred_until))
        elif self._base:
            from launcher.stacks.placement import Placement

            placement = Placement(self.updates, self.config, self._base, self.state, self.cluster)
            yield from placement.deferring_steps() if self.deferred_until else placement.steps()
        elif self.deferred_until:
            text = f"run pulumi up for all of {self.stack.name} but its hosts"
            yield Step(text, partial(self.updates.up, env | {DEFER_VARIABLE: "1"}), f"Preparing {self.stack.name}")
        else:
            hosts = counted(self.config.hosts, "local host")
            text = f"run pulumi up for {hosts}, at {per_hour(self.config.price().hourly)}"
            yield Step(text, partial(self.updates.up, env), f"Starting {hosts}")
        if hours := self.config.max_hours:
            origin = "the run is due" if self.deferred_until else "the stack came up"
            yield Step(f"have the machines released {hours:g} hours after {origin}")
        if minutes := self.config.idle_minutes:
            yield Step(f"have the machines released after {minutes:g} idle minutes")

    def _switching_steps(self, env: dict[str, str]) -> Iterator[Step]:
        """Pulumi would make the new machines before it deletes the old, and so an update without any comes first."""
        name = self.stack.name
        if self.config.existing or (self.present and self.present.existing):
            raise UsageError(f"`existing` cannot change while {name} is up. First run: tpus down -s {name}")

        def remove() -> None:
            self.updates.up(env | {DEFER_VARIABLE: "1"})
            self.state = self.stack.state()

        # Between plain TPUs and plain GPU VMs, the placement deletes those of the other kind by itself.
        if "requested" in (_resources_of(self.config), _resources_of(parse(self.state.applied_config))):
            yield Step("delete the present machines", remove, "Deleting the present machines")

    def apply(self) -> Cluster:
        try:
            perform(self.steps())
        except LauncherError as error:
            if self.state.is_empty and not isinstance(error, Unavailable):
                self._undo_empty_lease()
            raise
        cluster = self.stack.cluster()
        machines = machines_of(cluster)
        if machines.can_be_started(observed := machines.observe()):  # Pulumi does not notice machines that are stopped
            with phase("Starting the stopped machines"):
                machines.start()
            observed = machines.observe()
        lifecycle.update_ledger(cluster, observed)
        log_up(cluster)
        return cluster

    def _undo_empty_lease(self) -> None:
        """After a first `up` that was refused, so that maxHours does not run while there are no machines."""
        with bookkeeping("remove what the failed update made"):
            state = self.stack.state()
            is_empty = not state.machines if self.config.is_plain else not state.cluster and self._has_no_machines()
            if state.lease and is_empty:
                with phase("Removing what the failed update made"):
                    Updates(self.stack, self.settings, state.salt).destroy()

    def _has_no_machines(self) -> bool:
        from launcher.machines.cloud import cloud_machines

        return not cloud_machines(self.cluster).find()


def _resources_of(config: ComputeConfig | BaseConfig) -> str:
    if isinstance(config, BaseConfig):
        return ""
    if config.existing:
        return f"{config.zones[0]}/{config.existing}"
    return config.kind if config.is_plain or not config.is_cloud else "requested"


def after_earlier_update[T](call: Callable[[], T]) -> T:
    """Wait for an update that has outlived its launcher on this computer, if one holds the lock, and call again."""
    try:
        return call()
    except Locked as lock:
        if not lock.is_launchers:
            raise
        with phase("Waiting for an earlier update on this computer"):
            if not lock.wait(LOCK_TIMEOUT):
                raise
    return call()


def plan_up(stack: PulumiStack, consent: Consent = UNASKED) -> list[str]:
    if stack.is_base:
        return describe(BaseUpdate(stack).steps())
    update = ComputeUpdate(stack)
    return describe([*update.preparations(consent), *update.steps()])


def bring_up(stack: PulumiStack, consent: Consent = UNASKED, protect_run: bool = True) -> Cluster:
    """`protect_run` is off for a caller that has already stopped the stack's last run and seen to its files."""

    def attempt() -> Cluster:
        update = ComputeUpdate(stack)
        perform(update.preparations(consent) if protect_run else update.repairs())
        return update.apply()

    return after_earlier_update(attempt)


def up_base_or_compute(stack: PulumiStack, consent: Consent) -> None:
    if stack.is_base:
        perform(BaseUpdate(stack).steps())
    else:
        bring_up(stack, consent)
