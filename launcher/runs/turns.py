"""Whose turn it is in a stack's queue, and what becomes of the machines when a run is done with them."""

from collections.abc import Sequence
from typing import NamedTuple

from launcher.bucket.base import Bucket
from launcher.cluster import Lease
from launcher.cost import ledger, spans
from launcher.cost.records import Release
from launcher.history.journal import Journal, histories
from launcher.history.queue import Entry, RunQueue
from launcher.history.state import History
from launcher.host.layout import LeaseKeys
from launcher.host.limits import save_before
from launcher.runs.checkpoints import finding

LEAST_SHARE = 0.25  # a sweep's run starts only with this fraction of an even share: less would go on setup
DESTROYED = "the stack was destroyed"
OUT_OF_BUDGET = "the budget was used up"


class Turn(NamedTuple):
    entry: Entry
    journal: Journal  # of a run that is open, or of a sweep's run that is to go on with a new share
    share: float | None = None  # of a sweep's budget


def lease_end(bucket: Bucket, lease: Lease, now: float) -> str:
    """Why no queued run can use the lease any more, or nothing. A budget or the idle limit does not end a queue."""
    release = bucket.load(LeaseKeys(lease.id).release, Release)
    if release and release.cause == "destroy":
        return DESTROYED
    if lease.deadline and now >= save_before(lease.opened, lease.deadline):
        return "the stack reached its maxHours"
    return ""


def next_turn(queue: RunQueue, entries: Sequence[Entry], now: float, closing: History | None = None) -> Turn | None:
    """The first run that is due. `closing` is the one that has the stack and is about to give it up."""
    for entry in (entry for entry in entries if entry.due <= now and entry.runs):
        if entry.is_sweep:
            if turn := _turn_in_sweep(queue, entry, now, closing):
                return turn
        elif closing is None or entry.runs[0] != closing.spec.run:
            if (journal := queue.journal_of(entry, entry.runs[0])) and not journal.history.submission.closed:
                return Turn(entry, journal)
            queue.remove(entry.name)  # whoever closed the run did not get to it
    return None


def _turn_in_sweep(queue: RunQueue, entry: Entry, now: float, closing: History | None) -> Turn | None:
    """Runs that wait come first, and then those that used up their share and have a checkpoint to go on from."""
    known = {history.spec.run: history for history in [*histories(queue.data), *filter(None, [closing])]}
    runs = [known[run] for run in entry.runs if run in known and known[run].submission.opened.entry == entry.name]

    def is_here(history: History) -> bool:
        submission = history.submission
        return not (submission.queued or submission.closed) and submission.spec.cluster.owner == queue.owner

    def can_go_on(history: History) -> bool:
        finished = history.submission.finished
        is_done = history.submission.closed or history is closing
        return bool(
            is_done and finished and finished.cause == "budget" and finding.latest(queue.data, history.spec.run)[0]
        )

    begun = [history for history in runs if history is not closing and is_here(history)]
    wanting = begun or [each for each in runs if each.submission.is_waiting] or list(filter(can_go_on, runs))
    share = None
    if entry.budget and wanting and not begun:
        free = entry.budget - _spent_or_promised(queue.data, runs, now)
        if free < (least := LEAST_SHARE * entry.budget / len(entry.runs)):
            return None
        share = max(least, free / len(wanting))
    for history in wanting:  # a summary can lag, so the journal has the last word
        if journal := queue.journal_of(entry, history.spec.run):
            latest = closing if history is closing else journal.history
            if latest.submission.is_waiting or is_here(latest) or can_go_on(latest):
                return Turn(entry, journal, share)
    return None


def _spent_or_promised(bucket: Bucket, runs: Sequence[History], now: float) -> float:
    """The shares of the runs under way, and what the others cost. So the budget holds whatever dies."""
    total, billed = 0.0, dict[str, list[spans.Span]]()
    for submission in (each for history in runs for each in history.submissions if not each.queued):
        cluster, budget = submission.spec.cluster, submission.spec.budget
        if budget and submission.finished:
            if cluster.lease.id not in billed:
                billed[cluster.lease.id] = spans.spans(ledger.read(bucket, cluster.stack, cluster.lease.id), now)
            until = submission.closed.at if submission.closed else now
            spent = spans.total(billed[cluster.lease.id], budget.rate, submission.spec.since, until)
            total += budget.usd if spent is None else spent
        elif budget:
            total += budget.usd
    return total
