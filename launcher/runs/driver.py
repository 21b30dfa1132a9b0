"""A run's real machines: the cloud's API and SSH, as the watcher uses them."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, MachineState, Observed
from launcher.common.errors import BrokenMachine, LauncherError
from launcher.common.progress import log, phase
from launcher.history.events import Spec
from launcher.history.queue import RunQueue
from launcher.history.state import Submission
from launcher.history.status import Status, Stop
from launcher.machines import connect, lifecycle, machines_of, traits_of
from launcher.machines.interface import Move
from launcher.project import packages
from launcher.runs import notify
from launcher.ssh.connection import KeyRefused, Unreachable, WrongHostKey
from launcher.ssh.fleet import Fleet, FleetError, HostFailure
from launcher.ssh.inspection import Answer, EarlyInspection, inspect, known_lock
from launcher.ssh.link import Refused

PREPARE_TIMEOUT = 3600.0
SAVE_TIMEOUT = 6 * 3600.0
SAVE_TRIES = 3


def _booted_badly(failure: HostFailure) -> bool:
    return isinstance(failure, WrongHostKey) or (isinstance(failure, Refused) and "the startup script" in str(failure))


class StackDriver:
    def __init__(self, cluster: Cluster, current: bool = False, up: Callable[[], Cluster] | None = None) -> None:
        """`current` says that `cluster` has just been read from its stack, and is not a run's copy.

        `up` brings the stack up with Pulumi. Only the `train --up` that recorded the run has it.
        """
        self.cluster, self.bucket, self.up = cluster, open_bucket(cluster.store), up
        self.after_destroy: Callable[[Cluster], None] = lambda _: None
        self.kept_urls: dict[str, str] = {}
        self.inspected: list[Answer] = []
        self.fleet: Fleet | None = None
        self.early: EarlyInspection | None = None
        self.port: int | None = None  # from the latest inspection, until a job takes it
        self.current = current
        self.has_looked = False  # for the hosts, or at the cloud
        self.superseded = self.admitted = self.prepared = False
        self.may_add_key = True  # this computer's SSH key, to hosts that refuse it when they are polled
        self.generation = ""
        self.finding = threading.Lock()  # the watcher and the log's follower share one fleet

    @property
    def has_reached_hosts(self) -> bool:
        return bool(self.inspected)

    @property
    def queue(self) -> RunQueue:
        return RunQueue.of(self.cluster.store, self.cluster.owner)

    def close(self) -> None:
        fleet, early, self.fleet, self.early = self.fleet, self.early, None, None
        if fleet:
            fleet.close()
            if early:  # it may still be connecting
                early.wait()
                fleet.close()

    def inspect_early(self, packages_key: str) -> None:
        if fleet := self.hosts():
            self.early = EarlyInspection(fleet, packages_key)

    def inspect(self, packages_key: str = "") -> tuple[Fleet, list[Answer]]:
        """Reach every host, or raise."""
        outcomes = self.early.outcomes() if self.early else None
        fleet, self.fleet, self.early, self.has_looked = self.fleet, None, None, True
        self.fleet, answers = connect.connect(self.cluster, inspect(packages_key), fleet, outcomes=outcomes)
        self.inspected, self.port = answers, answers[0]["port"]
        return self.fleet, answers

    def answered_early(self) -> bool:
        """Whether every host answered the early inspection, and was free."""
        outcomes = self.early.outcomes() if self.early else {}
        return bool(outcomes) and not any(isinstance(each, HostFailure) for each in outcomes.values())

    def latest(self) -> Cluster | None:
        return lifecycle.published(self.bucket.url, self.cluster.owner)

    def _locate(self, cluster: Cluster) -> Cluster:
        latest = self.latest()
        return latest if latest and latest.lease.id == cluster.lease.id else cluster

    def follow(self, cluster: Cluster) -> None:
        if cluster.lease.id != self.cluster.lease.id:
            self.close()
            self.cluster, self.generation = cluster, ""
            self.current = self.has_looked = self.superseded = self.admitted = False

    def _refresh(self) -> None:
        published = self.latest()
        self.current = True
        if published and published.lease.id == self.cluster.lease.id:
            self.cluster = published
        elif published and published.lease.opened > self.cluster.lease.opened:
            self.superseded = True

    def observe(self) -> Observed:
        self._refresh()
        self.has_looked = True
        if self.superseded:
            return Observed(state=MachineState.MISSING, detail="destroyed")
        observed = machines_of(self.cluster).observe()
        if observed.state == MachineState.READY and observed.generation != self.generation:
            pins = connect.known_pins(self.cluster)
            if self.generation or not pins or pins.generation != observed.generation:
                self.close()
                with suppress(LauncherError):
                    self.fleet = connect.fleet_from(self.cluster, connect.fresh_pins(self.cluster))
            self.generation = observed.generation if self.hosts() else ""
        return observed

    def hosts(self) -> Fleet | None:
        """The hosts as last known. The cloud is asked only if this computer has never reached them."""
        with self.finding:
            if self.fleet is None and not self.superseded:
                first, self.has_looked = not self.has_looked, True
                if not self.current:
                    self._refresh()
                with suppress(LauncherError):
                    pins = connect.known_pins(self.cluster)
                    if pins := pins or (connect.fresh_pins(self.cluster) if first and not self.superseded else None):
                        self.fleet = connect.fleet_from(self.cluster, pins)
            return self.fleet

    def _each(self, op: str, timeout: float = 30, **arguments: object) -> dict[int, object]:
        fleet = self.hosts()
        return fleet.each(lambda link: link.call(op, timeout, **arguments)) if fleet else {}

    def poll(self, run: str, attempt: int) -> Mapping[int, Status | None]:
        answers = self.early.statuses(run, attempt) if self.early else {}
        answers = answers or self._each("status", run=run, attempt=attempt)
        if (
            self.may_add_key
            and not self.admitted
            and any(isinstance(answer, KeyRefused) for answer in answers.values())
        ):
            with suppress(LauncherError):
                connect.let_in(self.cluster)
                self.admitted = True
        found = {index: answer for index, answer in answers.items() if not isinstance(answer, HostFailure)}
        return msgspec.convert(found, dict[int, Status | None])

    @contextmanager
    def _preparing(self, packages_key: str = "") -> Iterator[Fleet]:
        try:
            yield self.fleet if self.fleet and self.port else self.inspect(packages_key)[0]
        except FleetError as error:
            if any(map(_booted_badly, error.failures.values())):
                raise BrokenMachine(str(error), error.refused) from error
            raise

    def complete(self, spec: Spec, earlier: Spec | None) -> Spec:
        with self._preparing(spec.packages.key) as fleet:
            versions, ask = {}, {"vault": self.cluster.vault, "names": list(spec.secrets)}
            if spec.secrets:
                versions = fleet.all("Fetching secrets", lambda link: link.call("secret_versions", 300, **ask), [0])[0]
            lock = spec.lock or (None if earlier else known_lock(self.inspected))
            lock = lock or packages.resolve(fleet, self.cluster, spec.packages, spec.bundle, spec.secrets, earlier)
        return msgspec.structs.replace(spec, lock=lock, secrets=versions)

    def save_cut_off(self, run: str) -> None:
        with self._preparing() as fleet:
            fleet.all("Saving to the bucket", lambda link: link.call("save_cut_off", SAVE_TIMEOUT, run=run))

    def prepare(self, launch: Mapping[str, object]) -> int:
        with self._preparing() as fleet:
            return self._prepare(fleet, launch)

    def _prepare(self, fleet: Fleet, launch: Mapping[str, object]) -> int:
        port, self.port, self.prepared = self.port, None, True
        place = {
            "store": self.bucket.url,
            "platform": traits_of(self.cluster).platform,
            "count": len(fleet.links),
            "port": port,
        }
        launch = {name: value for name, value in launch.items() if value is not None}
        launch |= {**place, "mount": self.cluster.mount_bucket, "coordinator": fleet.hosts[0].internal_address}
        launch |= {"slices": connect.slices_of(self.cluster, fleet)}
        fleet.all(
            "Preparing", lambda link: link.call("prepare", PREPARE_TIMEOUT, launch={**launch, "index": link.index})
        )
        return len(fleet.links)

    def go(self) -> None:
        answers, self.prepared = self._each("go"), False
        if failures := {index: answer for index, answer in answers.items() if isinstance(answer, HostFailure)}:
            log.warning("%s", FleetError("Confirming the start", failures, len(answers)))

    def cancel_start(self) -> None:
        """A waiting supervisor gives up when its connection closes."""
        if self.prepared and self.fleet:
            self.fleet.close()
        self.prepared = False

    def signal(self, run: str, attempt: int, stop: Stop) -> None:
        self._each("stop", run=run, attempt=attempt, cause=stop.cause, grace=stop.grace)

    def save(self, run: str, attempt: int, patterns: tuple[str, ...], tries: int = SAVE_TRIES) -> set[int]:
        """A host that does not answer has not saved, which is let pass only once the cloud has taken it."""
        for _ in range(tries):
            answers = self._each("save", SAVE_TIMEOUT, run=run, attempt=attempt, patterns=patterns)
            answers = answers or {host.index: Unreachable("its address is not known") for host in self.cluster.hosts}
            failures = {index: answer for index, answer in answers.items() if isinstance(answer, HostFailure)}
            if failures and self.observe().state not in (MachineState.READY, MachineState.UNKNOWN):
                failures = {index: failure for index, failure in failures.items() if isinstance(failure, Refused)}
            if not failures:
                return {index for index, answer in answers.items() if answer is True}
        raise FleetError("Saving to the bucket", failures, len(answers))

    def provision(self, check_turn: Callable[[], None]) -> None:
        """A watcher that has taken the run over sends the requests that the interrupted `up` stored."""
        if self.up:
            self.close()
            self.cluster = self.up()
        else:
            self.replace("", None, check_turn)

    def replace(self, discard: str, move: Move | None, check_turn: Callable[[], None]) -> None:
        self.close()
        if discard and machines_of(self.cluster).observe().generation == discard:
            lifecycle.discard_machines(self.cluster)
        self.cluster = lifecycle.replace_machines(self.cluster, bool(discard), move, check_turn, self._locate)
        self.generation = ""

    def stop_waiting(self) -> None:
        machines_of(self.cluster).stop_waiting()

    def release(self, destroy: bool) -> None:
        """Short of `destroy`, machines that can keep their disks are only stopped, as when the cloud releases them."""
        self.close()
        name, machines = self.cluster.stack, machines_of(self.cluster)
        if destroy or not machines.traits.keeps_disk:
            with phase(f"{'Deleting' if machines.traits.is_ours else 'Leaving'} the machines of {name}"):
                lifecycle.delete_machines(self.cluster, tries_again=True)
            log.info("%s", lifecycle.down_text(name, self.cluster))
            self.after_destroy(self.cluster)
        else:
            with phase(f"Stopping {name}"):
                lifecycle.park_machines(self.cluster, "budget")
            log.info("%s is stopped. Its disks still bill. Remove them with: tpus down -s %s", name, name)

    def park(self) -> None:
        self.close()
        with phase(f"Releasing the machines of {self.cluster.stack}"):
            lifecycle.park_machines(self.cluster, "idle")

    def notify(self, submission: Submission, title: str, body: str) -> None:
        """This computer may lack the variable that `train` read a URL from, and then uses the cloud watcher's copy."""
        names = submission.spec.notify
        if submission.opened.entry and not self.kept_urls and not all(map(os.environ.get, names)):
            with suppress(LauncherError, OSError):
                self.kept_urls = self.queue.urls(submission.opened.entry)
        notify.send(
            names, lambda name: self.kept_urls.get(name) or notify.look_up(self.cluster.vault, name), title, body
        )
