"""The events of runs that `clean` has removed, from which their cost is still worked out."""

from collections.abc import Iterable

from msgspec.structs import replace

from launcher.bucket.base import Bucket
from launcher.common.records import encode
from launcher.history.events import Opened, Summary
from launcher.history.state import History

PREFIX = "removed-runs/"


def _key(history: History) -> str:
    """A name is free again once its run is removed, so the key also says when the run began."""
    return f"{PREFIX}{history.spec.run}-{history.events[0].at:.3f}.json"


def keep(bucket: Bucket, history: History) -> None:
    """Without the values of its variables."""
    events = (replace(e, spec=replace(e.spec, env={})) if isinstance(e, Opened) else e for e in history.events)
    bucket.write(_key(history), encode(Summary(events=tuple(events))))


def read(bucket: Bucket, present: Iterable[History]) -> list[History]:
    """A run whose removal was cut short is still among `present`, and must not count twice."""
    keys = set(map(_key, present))
    items = [item for item in bucket.items(PREFIX) if item.key not in keys]
    return [History(summary.events) for summary in bucket.load_all(items, Summary)]
