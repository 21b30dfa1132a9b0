"""Giving a stack's machines up, and making sure that they are gone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, Lease
from launcher.common import clock
from launcher.common.errors import LauncherError, StackNotUp, Unavailable, UsageError, bookkeeping
from launcher.common.progress import log, phase
from launcher.common.steps import Step, describe, perform
from launcher.cost import metering
from launcher.machines import leftovers, lifecycle, traits_of
from launcher.machines.config import ComputeConfig, parse
from launcher.machines.found import Found, note_unmetered
from launcher.pulumi import state_file
from launcher.pulumi.engine import LOCK_TIMEOUT, Locked, PulumiFailed
from launcher.pulumi.stack import PulumiStack
from launcher.pulumi.state import State
from launcher.pulumi.updates import Updates, applied_settings
from launcher.runs.ownership import UNASKED, Consent
from launcher.stacks.ending import cancel_steps
from launcher.stacks.listing import known_projects, states_up
from launcher.stacks.outage import retrying

OUTAGE_TIMEOUT = 3 * 60.0  # seconds of trying again while Google or Pulumi's state gives no answer


def plan_down(stack: PulumiStack, consent: Consent = UNASKED) -> list[str]:
    return describe(_Teardown(stack, stack.salvaged_state(), consent).steps())


def take_down(stack: PulumiStack, consent: Consent = UNASKED) -> None:
    """Destroy the stack, then remove by label whatever is left. Raises unless no machine is known to remain.

    After an outage too long to wait out, the error is `Unavailable`, and calling again later finishes the work.
    """
    try:
        perform(_Teardown(stack, retrying(stack.salvaged_state, OUTAGE_TIMEOUT), consent).steps())
    except KeyboardInterrupt:
        log.warning("Interrupted, so machines may be left. Finish with: tpus down -s %s", stack.name)
        raise


def _unless_interrupted(step: Step) -> None:
    with suppress(KeyboardInterrupt):
        step.act()


@dataclass
class _Teardown:
    stack: PulumiStack
    state: State
    consent: Consent
    failure: LauncherError | None = None  # of the first destroy
    config: ComputeConfig | None = field(init=False, default=None)

    def steps(self) -> Iterator[Step]:
        stack, state = self.stack, self.state
        settings = applied_settings(stack, state)
        with suppress(UsageError):  # a mistake in the file must not keep machines running
            config = parse(settings["config"])
            self.config = config if isinstance(config, ComputeConfig) else None
        if state.base or (settings["config"] and not state.lease and stack.is_base):
            raise UsageError(
                f"{stack.name} is a base stack: it has no machines, and holds your runs and checkpoints. "
                "Choose a stack with -s STACK."
            )
        self.updates = Updates(stack, settings, state.salt)
        run = yield from cancel_steps(stack, self._cluster, "tpus down", self.consent)
        for step in run.save_steps("tpus down", self.consent.force) if run else ():
            yield Step(step.text, partial(_unless_interrupted, step))  # Ctrl-C skips the wait for the save
        yield from self._kept_disk_steps()
        if state.lease or self._cluster:
            yield Step("tell watchers not to bring the machines back", self._announce)
        if (damage := state.damage) and damage.backup:
            text = f"restore the damaged state file {damage.file} from its backup {damage.backup}"
            yield Step(text, partial(self._restore, Path(damage.file), damage.backup))
        if stack.project.has_own_program:  # a destroy would take the user's other resources too
            if cluster := self._cluster:
                yield Step(
                    f"delete the machines of {stack.name}",
                    partial(lifecycle.delete_machines, cluster),
                    "Deleting the machines",
                )
        elif not state.is_empty:
            yield Step(f"run pulumi destroy on {stack.name}", self._destroy, f"Destroying {stack.name}")
        text = "delete any machine with the stack's label that is left, and confirm that none is"
        yield Step(text, partial(retrying, self._confirm, OUTAGE_TIMEOUT))

    @cached_property
    def _cluster(self) -> Cluster | None:
        """The bucket's copy stands in for a state that is lost, and is newer than the backup of a damaged one."""
        if self.state.damage:
            return self.stack.published() or self.state.cluster
        if self.state.cluster:
            return lifecycle.current(self.state.cluster)
        return None if self.state.lease else self.stack.published()

    def _kept_disk_steps(self) -> Iterator[Step]:
        """Name the disks that a move to another zone kept. The destroy deletes them, with all that bears the label."""
        machines = self._cluster or self.config
        if not machines or not traits_of(machines).keeps_disk:
            return

        found: list[Found] = []
        with bookkeeping("look for disks that were kept when a run moved"):
            found = self._find()
        for disk in (item for item in found if item.is_kept_disk):
            text = f"the disk {disk.name} in {disk.zone}, which was kept when a run moved, and the files on it"
            yield Step(f"delete {text}", partial(log.warning, "This deletes %s.", text))

    def _announce(self) -> None:
        if cluster := self._cluster:
            lifecycle.announce_destroy(cluster)
        with bookkeeping("record the destroy in the bucket"):
            if self.state.store and self.state.lease and not (cluster and cluster.lease.id == self.state.lease.id):
                metering.announce_release(open_bucket(self.state.store), self.state.lease, clock.now(), "destroy")

    def _restore(self, file: Path, backup: Path) -> None:
        """So that Pulumi can delete the stack's other resources, such as the jobs that hold its limits."""
        try:
            state_file.restore(file, backup)
        except OSError as error:  # the disk may still be full
            self._delete_leftovers()
            raise LauncherError(f"The machines are gone. {self.state.damage} That failed just now: {error}") from error
        log.warning("Pulumi's state file %s was damaged, and is restored from its backup %s.", file, backup)

    def _destroy(self) -> None:
        if self._ledger and not self.state.cluster and self.state.machines:
            with bookkeeping("record what the machines cost"):
                note_unmetered(self.stack.name, *self._ledger, self._find())
        try:
            self.updates.destroy()
        except LauncherError as error:
            self.failure = error

    @cached_property
    def _projects(self) -> list[str] | None:
        """The GCP projects to search: none for local hosts. None where nothing tells."""
        if self.state.lease and not self._cluster:
            return [self.state.project] if self.state.project else []
        if cluster := self._cluster:
            return [cluster.project] if cluster.project and traits_of(cluster).is_ours else []
        if self.config and not (traits_of(self.config).is_cloud and traits_of(self.config).is_ours):
            return []
        if self.config:
            with suppress(StackNotUp, Unavailable):
                return [self.stack.base(self.config.base).project]
        else:
            with suppress(UsageError):
                if not self.stack.bucket_url().startswith("gs://"):
                    return []
        return known_projects(states_up(self.stack.project, self.stack.backend).values()) or None

    @property
    def _applied_config(self) -> dict[str, str]:
        """Only the config of the last `up` tells where machines can be. The file, or a backup, may name other zones."""
        return {} if self.state.damage else self.state.applied_config

    @property
    def _ledger(self) -> tuple[str, Lease] | None:
        return (self.state.store, self.state.lease) if self.state.store and self.state.lease else None

    def _find(self) -> list[Found]:
        name, owner = self.stack.name, self.stack.owner
        with phase("Asking Google what is left"):
            found = [leftovers.find_leftovers(name, owner, each, self._applied_config) for each in self._projects or ()]
        return [item for items in found for item in items]

    def _delete_leftovers(self) -> None:
        """After a destroy that succeeded, the ledger is closed for good."""
        name, ledger = self.stack.name, self._ledger if self.failure else None
        with phase("Confirming that no machine is left", quiet=True):
            for project in self._projects or [""]:
                leftovers.delete_leftovers(name, self.stack.owner, project, self._applied_config, ledger)
        if self._projects is None:
            raise LauncherError(
                f"Could not confirm that {name} has no machines: no base stack is up, and nothing else "
                "names its GCP project. Run `export GOOGLE_CLOUD_PROJECT=PROJECT`, then tpus down again."
            )

    def _confirm(self) -> None:
        """Machines go first, since they bill while a lock is waited for."""
        self._delete_leftovers()
        if isinstance(self.failure, Locked):
            log.info("%s", self.failure)
            with phase("Waiting for the lock"):
                self.updates.destroy_when_unlocked(LOCK_TIMEOUT if self.failure.is_held_here else 0)
            self._delete_leftovers()
        elif self.failure:
            self._destroy_the_rest()
        if self.state.interrupted and self.stack.state().interrupted:
            self.updates.refresh()
        if self.state.damage or not self.state.lease:
            self._withdraw()
        if self.state.damage and not self.state.damage.backup:
            log.warning("%s", self.state.damage)
        log.info("%s", lifecycle.down_text(self.stack.name, self._cluster))
        if self.state.store and self.state.store.startswith("gs://"):
            disk = f", and the disk {self.config.disk}" if self.config and self.config.disk else ""
            log.info("Still billing, for storage: %s%s.", self.state.store, disk)

    def _destroy_the_rest(self) -> None:
        from launcher.google.errors import Failure, classify

        try:
            with phase("Destroying the rest"):
                self.updates.destroy(refresh=True)
        except PulumiFailed as error:
            if classify(error.reason) is Failure.TRANSIENT:
                raise Unavailable(f"The machines of {self.stack.name} are gone, but {error}") from error
            raise

    def _withdraw(self) -> None:
        """End the records and limits of machines that the state had lost, as after `pulumi stack rm --force`."""
        with bookkeeping("record the destroy in the bucket"):
            if (cluster := self.stack.published()) and not self.stack.salvaged_state().lease:
                lifecycle.delete_machines(cluster)
