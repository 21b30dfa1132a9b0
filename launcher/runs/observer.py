"""Gathering what `decide` needs, from the hosts, the cloud and the bucket."""

from collections.abc import Callable, Mapping
from typing import Protocol

from launcher.bucket.base import Bucket
from launcher.cluster import Cluster, MachineState, Observed, ReleaseCause
from launcher.common.clock import Clock
from launcher.cost import budget, ledger
from launcher.cost.records import Release
from launcher.history.claims import holder
from launcher.history.events import Cancel, Spec
from launcher.history.queue import RunQueue
from launcher.history.state import Attempt, History, Submission
from launcher.history.status import HostView, Status, Stop
from launcher.host.layout import LeaseKeys, RunKeys
from launcher.machines.interface import Move
from launcher.runs import turns
from launcher.runs.actions import Begin
from launcher.runs.checkpoints import finding
from launcher.runs.decide import Observation, Place, Timeouts
from launcher.runs.symptoms import TERMINATED, succeeded

NOT_ASKED = Observed(state=MachineState.UNKNOWN, detail="not asked")
ENTRY_DELAY = 600.0  # seconds that may pass between recording a queued run and its entry, as in a large sweep


class Driver(Protocol):
    """The machines that a run is on. Every call can be repeated."""

    cluster: Cluster
    bucket: Bucket
    superseded: bool  # the stack has been destroyed and made again since the run began

    @property
    def queue(self) -> RunQueue: ...

    @property
    def has_reached_hosts(self) -> bool:
        """Whether all the hosts have at some time answered this process."""

    def latest(self) -> Cluster | None:
        """The stack's machines now, of whichever lease. None if it is down."""

    def follow(self, cluster: Cluster) -> None:
        """Turn to these machines if they are of another lease, as when a queued run has got its turn."""

    def observe(self) -> Observed:
        """Ask the cloud, and bring `cluster` up to date."""

    def poll(self, run: str, attempt: int) -> Mapping[int, Status | None]:
        """The answers of the hosts that SSH reaches."""

    def provision(self, check_turn: Callable[[], None]) -> None:
        """Bring the stack up for a run that asked for that, or raise."""

    def complete(self, spec: Spec, earlier: Spec | None) -> Spec:
        """The spec with its lock and its secrets' versions, which a host looks up. `earlier` is what is resumed."""

    def prepare(self, launch: Mapping[str, object]) -> int:
        """Get every host ready to start, or raise. Returns their number."""

    def go(self) -> None: ...

    def cancel_start(self) -> None: ...

    def signal(self, run: str, attempt: int, stop: Stop) -> None:
        """Tell the hosts that SSH reaches to stop the job."""

    def save(self, run: str, attempt: int, patterns: tuple[str, ...]) -> set[int]:
        """Have the hosts that still exist bring the bucket up to date, or raise. Returns those that did."""

    def save_cut_off(self, run: str) -> None:
        """Reach every host, and have those whose disks outlasted the last attempt finish its save, or raise."""

    def replace(self, discard: str, move: Move | None, check_turn: Callable[[], None]) -> None:
        """Bring the machines back, or raise. Those that keep their disks leave their zone only with `move`.

        `check_turn` is called before each change, and raises if another watcher has taken the run over.
        """

    def stop_waiting(self) -> None:
        """Withdraw a queued request that `replace` is waiting on."""

    def release(self, destroy: bool) -> None: ...

    def park(self) -> None:
        """Release the machines, and keep the lease for a queued run."""

    def notify(self, submission: Submission, title: str, body: str) -> None: ...


def view_hosts(
    bucket: Bucket, attempt: Attempt, answers: Mapping[int, Status | None], now: float
) -> tuple[HostView, ...]:
    """Each host's own answer where it has one, and else what it last told the bucket."""
    keys, indices = RunKeys(attempt.spec.run), range(attempt.started.hosts)
    beats: dict[str, tuple[Status, float]] = {}
    wanted = {
        keys.status(attempt.number, i) for i in indices if (told := answers.get(i)) is None or told.state == "lost"
    }
    if wanted:
        items = [item for item in bucket.items(keys.statuses(attempt.number)) if item.key in wanted]
        statuses = bucket.load_all(items, Status)
        beats = {item.key: (status, item.modified) for item, status in zip(items, statuses, strict=False)}
    views = []
    for index in indices:
        status, at = beats.get(keys.status(attempt.number, index), (None, attempt.started.at))
        if index in answers and not (status and status.state == "exited"):
            views.append(HostView(index=index, reachable=True, status=answers[index]))
        else:
            views.append(HostView(index=index, reachable=index in answers, status=status, silent=max(0, now - at)))
    return tuple(views)


class Observer:
    """Asks the hosts every time, and the cloud only now and then while they are well."""

    def __init__(self, driver: Driver, clock: Clock, timeouts: Timeouts) -> None:
        self.driver, self.clock, self.timeouts = driver, clock, timeouts
        self.machines, self.asked_at = NOT_ASKED, -float("inf")
        self.seen_billing: float | None = None
        self.release: ReleaseCause | None = None
        self.spent = 0.0
        self.hosts: tuple[HostView, ...] = ()
        self.attempt = 0  # that `hosts` belong to
        self.is_well = False  # the job runs on every host, and has not been told to stop
        self.is_fresh = False

    def poll(self, submission: Submission) -> None:
        """Ask the hosts."""
        attempt, hosts = submission.live, tuple[HostView, ...]()
        if attempt:
            answers = self.driver.poll(submission.spec.run, attempt.number)
            hosts = view_hosts(self.driver.bucket, attempt, answers, self.clock.now())
        self.hosts, self.attempt = hosts, attempt.number if attempt else 0
        self.is_well = bool(attempt and not attempt.stopping) and all(
            h.reachable and h.status and h.status.state == "running" and not h.status.cause for h in hosts
        )

    def observe(self, submission: Submission, fresh: bool = False) -> Observation:
        """The hosts' answers to the last `poll`, with what the cloud and the bucket say after it."""
        driver, attempt, spec, hosts = self.driver, submission.live, submission.spec, self.hosts
        self.is_fresh = True
        if succeeded(hosts):
            return Observation(lease=driver.cluster.lease, machines=self.machines, hosts=hosts)
        every = self.timeouts.ask_cloud / (1 if self.is_well else 8)
        self.is_fresh = fresh or self.clock.now() - self.asked_at >= every
        if self.is_fresh:
            self._ask_cloud(submission, hosts)
        age = None
        terminated = any(host.status and host.status.code == TERMINATED and not host.status.cause for host in hosts)
        if attempt and terminated:
            written = finding.last_write(driver.bucket, spec.run)
            age = self.clock.now() - written if written and written > attempt.started.at else None
        return Observation(
            lease=driver.cluster.lease,
            machines=self.machines,
            hosts=hosts,
            release=self.release,
            cancel=self.cancel(submission),
            spent=self.spent,
            checkpoint_age=age,
        )

    def place(self, history: History, passive: bool) -> Place:
        """Where a queued run stands. A `passive` watcher gives no run its turn, and so need not look for it."""
        driver, submission, now = self.driver, history.submission, self.clock.now()
        if cancel := self.cancel(submission):
            return Place(cancel=cancel)
        if not driver.queue.holds(history):
            is_new = now - submission.opened.at < ENTRY_DELAY
            return Place(dropped="" if is_new else "its place in the queue is gone")
        if passive or now < submission.spec.since or holder(driver.bucket, driver.cluster.owner):
            return Place()
        cluster = driver.latest()
        if ended := turns.lease_end(driver.bucket, cluster.lease, now) if cluster else turns.DESTROYED:
            return Place(dropped="" if len(submission.opened.owners) > 1 else ended)
        turn = turns.next_turn(driver.queue, driver.queue.entries(), now)
        is_ours = turn and turn.journal.run == submission.spec.run
        return Place(turn=Begin(cluster, turn.share) if cluster and turn and is_ours else None)

    def is_destroyed(self) -> bool:
        """Whether the run's stack was destroyed, and the cloud confirms that its machines are gone."""
        driver = self.driver
        state = driver.observe().state
        if driver.superseded:
            return True
        release = driver.bucket.load(LeaseKeys(driver.cluster.lease.id).release, Release)
        return state == MachineState.MISSING and release is not None and release.cause == "destroy"

    def is_saving(self) -> bool:
        """Whether a host that showed signs of life at the last look was uploading the job's files."""
        return any(h.status and h.status.state == "saving" and h.silent < self.timeouts.stale for h in self.hosts)

    def cancel(self, submission: Submission) -> Cancel | None:
        cancel = self.driver.bucket.load(RunKeys(submission.spec.run).cancel, Cancel)
        return cancel if cancel and cancel.opened == submission.number else None

    def _ask_cloud(self, submission: Submission, hosts: tuple[HostView, ...]) -> None:
        """The release is read after the machines, since it is written before they go."""
        driver, spec = self.driver, submission.spec
        machines = driver.observe()
        cluster, now = driver.cluster, self.clock.now()
        if not driver.superseded:
            budget.reconcile(driver.bucket, cluster, machines, now, hosts, self.seen_billing)
        self.spent = budget.spent(driver.bucket, cluster, spec.budget, spec.since, now) if spec.budget else 0.0
        # The budget's order assumes that the machines never stop billing, so a preemption can make it early.
        unspent = spec.budget is None or self.spent < 0.99 * spec.budget.usd
        unspent |= machines.state == MachineState.UNKNOWN  # the ledger may have missed such a preemption, too
        unspent &= machines.state != MachineState.STOPPED or submission.replacing is not None
        release = ledger.earliest_release(driver.bucket, cluster.lease, now, budget_order=not unspent)
        self.release = release.cause if release else "destroy" if driver.superseded else None
        self.machines, self.asked_at = machines, now
        if machines.billing == 1:
            self.seen_billing = now
