"""Stored records of when a stack's machines billed, and of why they were given up."""

from launcher.cluster import Lease, Price, ReleaseCause
from launcher.common.records import Record

LIMIT_LAG = 120.0  # seconds; the cloud's schedule has a resolution of a minute, and the request takes a moment


class LedgerEntry(Record, frozen=True, kw_only=True):
    """From `at` until the lease's next entry, `share` of the machines billed at `price`."""

    at: float
    stack: str
    owner: str
    lease: Lease
    accelerator: str
    price: Price
    share: float
    cause: str  # requested, created, started, repriced, preempted, or a ReleaseCause
    exact: bool = True  # False where billing ended at or before `at`, and nobody saw when


class ReleaseOrder(Record, frozen=True, kw_only=True):
    """Asks the cloud's scheduled check to release the machines once `at` has passed."""

    at: float


class Release(Record, frozen=True, kw_only=True):
    """Written before machines are given up on purpose, so that a watcher does not bring them back."""

    at: float
    cause: ReleaseCause


class HostUptime(Record, frozen=True, kw_only=True):
    """From when to when one of a TPU's hosts has been up. Google's API tells neither."""

    since: float
    at: float
    slice: int = 0
    place: str = ""  # of the candidate that it belongs to, where the stack has several
