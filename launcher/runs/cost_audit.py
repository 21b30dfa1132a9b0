"""A bucket's ledger and runs, brought up to date with the cloud."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Self

from msgspec.structs import replace

from launcher.bucket.base import Bucket
from launcher.cluster import Cluster, MachineState
from launcher.common import clock
from launcher.common.errors import bookkeeping
from launcher.cost import budget, ledger
from launcher.cost import report as pricing
from launcher.cost.metering import LIMITS, STEP
from launcher.cost.records import LIMIT_LAG, LedgerEntry
from launcher.cost.timeline import Points
from launcher.cost.types import CostReport
from launcher.history.journal import Journal
from launcher.history.state import Attempt, History
from launcher.history.status import Curve
from launcher.host.bucket import Item
from launcher.host.layout import RunKeys, StackKeys
from launcher.machines import machines_of
from launcher.project.root import Project

AT_ONCE = 8  # runs or stacks that are asked after in parallel


def by_lease(entries: Iterable[LedgerEntry]) -> dict[str, list[LedgerEntry]]:
    leases = defaultdict(list)
    for entry in entries:
        leases[entry.lease.id].append(entry)
    return dict(leases)


def settled(project: Project, bucket: Bucket, runs: Sequence[History]) -> list[History]:
    """The runs, with the verdicts of those that ended while nobody was watching."""

    def settle(history: History) -> History:
        from launcher.runs.session import Session

        journal = Journal(bucket, history.spec.run)
        journal.history = history
        with bookkeeping(f"check on run {journal.run}"), Session(project, journal) as session:
            session.settle()
        return journal.history

    with ThreadPoolExecutor(AT_ONCE) as pool:
        pending = [
            None if history.submission.finished or history.submission.queued else pool.submit(settle, history)
            for history in runs
        ]
        return [future.result() if future else history for future, history in zip(pending, runs, strict=True)]


def is_unwatched(bucket: Bucket, history: History) -> bool:
    """Whether the run needs recovering, with no watcher at work and none that will start."""
    if history.state != "recovering":
        return False
    from launcher.runs.status import watch_of

    return not watch_of(bucket, history).is_covered


def curves(bucket: Bucket, runs: Iterable[History], every: bool = False) -> dict[str, dict[int, Points]]:
    """Loss curves by run id and attempt. Short of `every`, only the live attempts', whose steps no event has yet."""
    found: dict[str, dict[int, Points]] = defaultdict(dict)
    wanted = [
        (attempt, item)
        for history in runs
        for attempt in history.attempts
        if (every or not attempt.ended) and (item := _curve_item(bucket, attempt))
    ]
    loaded = bucket.load_all([item for _, item in wanted], Curve)
    if len(loaded) < len(wanted):  # a host went before it stored one, so the rest cannot be told apart by position
        loaded = [next(iter(bucket.load_all([item], Curve)), Curve(points=())) for _, item in wanted]
    for (attempt, _), curve in zip(wanted, loaded, strict=True):
        found[attempt.spec.id][attempt.number] = curve.points
    return found


def _curve_item(bucket: Bucket, attempt: Attempt) -> Item | None:
    """An ended attempt's curve never changes, so it is not listed, and a copy on this computer stays good."""
    keys, ended = RunKeys(attempt.spec.run), attempt.ended
    if ended:
        host = ended.progress_host
        return None if host is None else Item(keys.progress(attempt.number, host), 0, ended.at)
    stored = {item.key: item for item in bucket.items(keys.progress(attempt.number, 0).rpartition("/")[0] + "/")}
    by_host = (stored.get(keys.progress(attempt.number, host)) for host in range(attempt.started.hosts))
    return next(filter(None, by_host), None)


@dataclass
class Audit:
    """Asks the cloud about the leases that may still bill. What it cannot confirm becomes an upper bound."""

    bucket: Bucket
    runs: Sequence[History]
    notes: list[str] = field(default_factory=list)

    def check(self, leases: dict[str, list[LedgerEntry]]) -> dict[str, list[LedgerEntry]]:
        newest = {entries[-1].owner: lease for lease, entries in sorted(leases.items(), key=lambda each: each[1][0].at)}
        doubtful = [
            lease
            for lease, (*_, last) in leases.items()
            if last.share or (last.cause != "destroy" and newest[last.owner] == lease)
        ]
        with ThreadPoolExecutor(AT_ONCE) as pool:
            return leases | dict(zip(doubtful, pool.map(lambda id_: self._check(leases[id_]), doubtful), strict=True))

    def _check(self, entries: list[LedgerEntry]) -> list[LedgerEntry]:
        last, reason = entries[-1], "its stack is being made or destroyed"
        published = self.bucket.load(StackKeys(last.owner).cluster, Cluster)
        if published and published.lease.id != last.lease.id:  # its machines went before the next ones came
            return self._bounded(entries, published.lease.opened) if last.share else entries
        known = (submission.spec.cluster for history in self.runs for submission in history.submissions if last.share)
        if cluster := published or next((each for each in known if each.lease.id == last.lease.id), None):
            observed = machines_of(cluster).observe()
            reason = observed.detail
            if observed.state is not MachineState.UNKNOWN:
                with bookkeeping("record what the machines cost"):
                    budget.reconcile(self.bucket, cluster, observed, clock.now())
                    entries = ledger.read(self.bucket, last.stack, last.lease.id)
                if entries[-1].cause == "overdue":
                    self.notes.append(f"{last.stack} bills past its deadline. End it with: tpus down -s {last.stack}")
                if observed.billing == entries[-1].share:
                    return entries
                reason = "the ledger could not be written"
        if not last.share:
            return entries
        self.notes.append(f"The cloud could not confirm whether {last.stack} still bills: {reason}")
        return self._bounded(entries, clock.now())

    def _bounded(self, entries: list[LedgerEntry], latest: float) -> list[LedgerEntry]:
        """With an end that is not stored: a limit that has passed, else `latest`."""
        last, cause = entries[-1], "unconfirmed"
        release = ledger.earliest_release(self.bucket, last.lease, clock.now())
        if release and release.cause in LIMITS:
            latest, cause = min(latest, release.at + LIMIT_LAG), release.cause
        at = max(min(latest, clock.now()), last.at + STEP)
        return [*entries, replace(last, at=at, share=0.0, cause=cause, exact=False)]


@dataclass
class RunLedger:
    """All that the bucket knows of one run's time and money."""

    history: History
    leases: dict[str, list[LedgerEntry]]
    curves: dict[int, Points]
    notes: list[str] = field(default_factory=list)
    unwatched: bool = False

    @classmethod
    def read(cls, bucket: Bucket, history: History) -> Self:
        used = {(submission.spec.cluster.stack, submission.spec.cluster.lease.id) for submission in history.submissions}
        found, *entries = bucket.together(
            partial(curves, bucket, [history], every=True), *(partial(ledger.read, bucket, *each) for each in used)
        )
        return cls(history, by_lease(chain(*entries)), found[history.spec.id])

    @classmethod
    def audited(cls, project: Project, bucket: Bucket, history: History) -> Self:
        """Asks the hosts and the cloud first, unless the run has closed."""
        run_ledger = cls.read(bucket, *settled(project, bucket, [history]))
        if not run_ledger.history.submission.closed:
            run_ledger.leases = Audit(bucket, [run_ledger.history], run_ledger.notes).check(run_ledger.leases)
            run_ledger.unwatched = is_unwatched(bucket, run_ledger.history)
        return run_ledger

    def cost(self, since: float | None = None, now: float | None = None) -> CostReport:
        report = pricing.report(
            self.leases, [self.history], {self.history.spec.id: self.curves}, now or clock.now(), since
        )
        total = pricing.added(report.runs)
        runs = tuple(replace(run, unwatched=self.unwatched) for run in report.runs)
        return replace(report, total_usd=total.usd, total=total, stacks=(), runs=runs, notes=tuple(self.notes))
