"""Releasing a stack's machines only after the last run of its queue."""

from collections.abc import Sequence

from launcher.common.records import Record, encode
from launcher.history.queue import Entry
from launcher.history.state import History, Submission
from launcher.host.layout import StackKeys
from launcher.runs import turns
from launcher.runs.observer import Driver


class Owed(Record, frozen=True, kw_only=True):
    """A teardown that a run with --down has left to others. It lapses with the last of their entries."""

    entries: tuple[str, ...]


def owe_down(driver: Driver, entries: Sequence[Entry]) -> None:
    owed = Owed(entries=tuple(entry.name for entry in entries))
    driver.bucket.write(StackKeys(driver.cluster.owner).down, encode(owed))


def is_down_owed(driver: Driver, only_by: str = "") -> bool:
    """By any entry of the queue, or by the one that is named."""
    owed = driver.bucket.load(StackKeys(driver.cluster.owner).down, Owed)
    if owed is None or only_by:
        return bool(owed and only_by in owed.entries)
    return any(entry.name in owed.entries for entry in driver.queue.entries())


def is_to_destroy(driver: Driver, submission: Submission) -> bool:
    """A run that was started by hand, while others wait for a later time, leaves the machines as its user made them."""
    entry = submission.opened.entry
    return submission.spec.down or bool(entry and is_down_owed(driver, "" if submission.is_from_queue else entry))


def release_unless_needed(driver: Driver, now: float, destroy: bool, closing: History | None = None) -> bool:
    """False if the machines stay up for the next run. For one that is due only later, the lease stays without them."""
    queue, own = driver.queue, closing.submission.opened.entry if closing else ""
    entries = [entry for entry in queue.entries() if entry.is_sweep or entry.name != own]
    ended = turns.lease_end(driver.bucket, driver.cluster.lease, now) if entries else ""
    is_next_due = not ended and turns.next_turn(queue, entries, now, closing) is not None
    if is_next_due or (not ended and any(entry.due > now for entry in entries)):
        if destroy:
            owe_down(driver, entries)
        if not is_next_due:
            driver.park()
        return not is_next_due
    driver.release(destroy)
    queue.abandon(ended or turns.OUT_OF_BUDGET, now, entries)  # last, so that a release that is cut short is repeated
    return True
