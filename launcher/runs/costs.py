"""What stacks and runs have cost."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.common import clock
from launcher.common.errors import StackNotUp, UsageError
from launcher.common.meanwhile import meanwhile
from launcher.cost import ledger, removed_runs, watcher_time
from launcher.cost import report as pricing
from launcher.cost.records import LedgerEntry
from launcher.cost.timeline import Curves
from launcher.cost.types import CostReport
from launcher.history.journal import histories
from launcher.history.state import History
from launcher.project.root import Project
from launcher.pulumi.stack import PulumiStack, bucket_urls
from launcher.runs import cost_audit


def cost(project: Project, stack: str | None = None, since: float | None = None) -> CostReport:
    """One stack, or every stack in every bucket that the project has used."""
    buckets, name, owner = scope(project, stack)
    reading = meanwhile(lambda: [each for bucket in buckets for each in watcher_time.read(bucket, owner)])
    report, times = cost_and_runs(project, buckets, name, owner, since)[0], reading.result()
    return replace(
        report,
        watcher_hours=sum(each.hours(since or 0) for each in times),
        watcher_usd=sum(each.hours(since or 0) * each.hourly for each in times),
    )


def cost_and_runs(
    project: Project, buckets: Sequence[Bucket], name: str = "", owner: str | None = None, since: float | None = None
) -> tuple[CostReport, list[tuple[Bucket, History]]]:
    """What the machines cost, and the runs that it was worked out from, oldest first, each with its bucket."""
    leases: dict[str, list[LedgerEntry]] = {}
    runs: list[tuple[Bucket, History]] = []
    curves: dict[str, Curves] = {}
    notes: list[str] = []
    removed: list[History] = []
    for bucket in buckets:
        # Settling a run may add to the ledger, but only for a lease that the audit reads again.
        present, entries = bucket.together(partial(histories, bucket), partial(ledger.read, bucket, name))
        removed += [each for each in removed_runs.read(bucket, present) if _is_wanted(each, owner, since)]
        found = [each for each in present if _is_wanted(each, owner, since)]
        found = cost_audit.settled(project, bucket, found)
        audit = cost_audit.Audit(bucket, found, notes)
        leases |= audit.check(cost_audit.by_lease(entry for entry in entries if owner in (None, entry.owner)))
        curves |= cost_audit.curves(bucket, found)
        runs += [(bucket, history) for history in found]
    runs.sort(key=lambda run: run[1].submission.opened.at)
    report = pricing.report(leases, [history for _, history in runs], curves, clock.now(), since, owner, removed)
    left = {(each.spec.run, each.spec.cluster.stack) for bucket, each in runs if cost_audit.is_unwatched(bucket, each)}
    marked = tuple(replace(run, unwatched=run.end is None and (run.run, run.stack) in left) for run in report.runs)
    return replace(report, runs=marked, notes=tuple(notes)), runs


def _is_wanted(history: History, owner: str | None, since: float | None) -> bool:
    closed = history.submission.closed
    if closed and since and closed.at < since:
        return False
    return any(owner in (None, submission.spec.cluster.owner) for submission in history.submissions)


def scope(project: Project, name: str | None) -> tuple[Sequence[Bucket], str, str | None]:
    """The buckets to read, and the name and owner of the stack. It may be gone from Pulumi and from the project."""
    if name is None:
        return [open_bucket(url) for url in bucket_urls(project)], "", None
    stack = PulumiStack(project, name)
    try:
        stack = PulumiStack.select(project, name)
        if stack.config_file.exists() and stack.is_base:
            return [open_bucket(stack.bucket_url())], "", None
        return [open_bucket(stack.bucket_url())], stack.name, stack.owner
    except (UsageError, StackNotUp):
        buckets = [
            bucket for bucket in map(open_bucket, bucket_urls(project)) if stack.name in bucket.folders("costs/")
        ]
        if not buckets:
            raise
        return buckets, stack.name, stack.owner


def cost_of_run(project: Project, bucket: Bucket, history: History, since: float | None = None) -> CostReport:
    """A report on one run, whose total is the run's."""
    return cost_audit.RunLedger.audited(project, bucket, history).cost(since)
