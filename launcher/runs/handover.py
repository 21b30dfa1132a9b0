"""Releasing a stack's machines only after the last run of its queue."""

from launcher.history.events import Spec
from launcher.history.state import History
from launcher.host.layout import LeaseKeys
from launcher.runs import turns
from launcher.runs.observer import Driver


def is_down_owed(driver: Driver) -> bool:
    """Whether a run with --down has left the teardown to the runs after it."""
    return driver.bucket.exists(LeaseKeys(driver.cluster.lease.id).down)


def is_to_destroy(driver: Driver, spec: Spec) -> bool:
    return spec.down or is_down_owed(driver)


def owe_down(driver: Driver) -> None:
    driver.bucket.write(LeaseKeys(driver.cluster.lease.id).down, b"")


def forgive_down(driver: Driver) -> None:
    driver.bucket.delete(LeaseKeys(driver.cluster.lease.id).down)


def release_unless_needed(driver: Driver, now: float, destroy: bool, closing: History | None = None) -> bool:
    """False if the machines stay up for the next run. For one that is due only later, the lease stays without them."""
    queue, entries = driver.queue, driver.queue.entries()
    ended = turns.lease_end(driver.bucket, driver.cluster.lease, now) if entries else ""
    is_next_due = not ended and turns.next_turn(queue, entries, now, closing) is not None
    if is_next_due or (not ended and any(entry.due > now for entry in entries)):
        if destroy:
            owe_down(driver)
        if not is_next_due:
            driver.park()
        return not is_next_due
    driver.release(destroy)
    if entries:
        forgive_down(driver)
    queue.abandon(ended or turns.OUT_OF_BUDGET, now, entries)  # last, so that a release that is cut short is repeated
    return True
