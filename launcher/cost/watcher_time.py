"""What the cloud watcher costs. Cloud Run bills each start of its job by the second, for at least a minute."""

from launcher.bucket.base import Bucket
from launcher.common.records import Record

VCPUS, MEMORY_MIB = 1, 512
HOURLY = round(VCPUS * 0.0648 + MEMORY_MIB / 1024 * 0.0072, 4)  # list prices of October 2026, before the free tier
SHORTEST = 60.0  # seconds


class WatcherTime(Record, frozen=True, kw_only=True):
    """One start of the cloud watcher, which it rewrites every minute."""

    start: float
    end: float
    hourly: float

    def hours(self, since: float) -> float:
        return max(0.0, max(self.end, self.start + SHORTEST) - max(self.start, since)) / 3600


def folder(owner: str | None) -> str:
    return f"watcher-time/{owner}/" if owner else "watcher-time/"


def read(bucket: Bucket, owner: str | None) -> list[WatcherTime]:
    """Of one stack, or of all."""
    return bucket.load_all(bucket.items(folder(owner)), WatcherTime)
