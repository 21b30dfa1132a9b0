"""A run's events in the bucket. Each is created only if absent, so of two writers one loses before it acts."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, takewhile

from launcher.bucket.base import Bucket
from launcher.common import clock
from launcher.common.errors import Unavailable, UsageError, suggestion
from launcher.common.meanwhile import meanwhile
from launcher.common.naming import check_name
from launcher.common.records import decode, encode
from launcher.history.events import Closed, Event, Opened, Summary, Watching
from launcher.history.state import History
from launcher.host.layout import RunKeys

JUST_NOW = 2.0  # seconds for which a command goes by what it has read, as it does anyway while it waits for SSH


class Journal:
    def __init__(self, bucket: Bucket, run: str) -> None:
        self.bucket, self.run, self.keys = bucket, check_name(run), RunKeys(run)
        self.history = History()
        self.read_at = -math.inf  # when the history was last known to be whole
        self._overlaps = False
        self._writes: list[Future[None]] = []

    @property
    def is_just_read(self) -> bool:
        return clock.steady() - self.read_at < JUST_NOW

    @property
    def next_number(self) -> int:
        return len(self.history.events)

    def refresh(self) -> History:
        """Read the events that are new. It costs one request when there are none."""
        asked = clock.steady()
        if self.history.events:
            while (data := self.bucket.read(key := self.keys.event(self.next_number))) is not None:
                self.history.add(decode(data, Event, self.bucket.locate(key)))  # type: ignore[arg-type]
        else:
            self.history = History(self._listed_events())
        self.read_at = asked
        return self.history

    def _listed_events(self) -> list[Event]:
        """All at once, up to any gap: a listing may miss an event that is written meanwhile."""
        listed = {item.key: item for item in self.bucket.items(self.keys.events)}
        keys = takewhile(listed.__contains__, map(self.keys.event, count()))
        return self.bucket.load_all([listed[key] for key in keys], Event)  # type: ignore[arg-type]

    def append(self, event: Event) -> bool:
        """False if someone else wrote the next event first; the history then holds theirs."""
        self._flush()
        if not self.bucket.create(self.keys.event(self.next_number), encode(event)):
            self.refresh()
            return False
        self.history.add(event)
        self.read_at = clock.steady()
        if isinstance(event, Opened | Watching | Closed):  # a takeover makes up for a summary that was not written
            self.alongside(partial(self._summarise, Summary(events=tuple(self.history.events))))
        return True

    def _summarise(self, summary: Summary) -> None:
        with suppress(Unavailable, OSError):
            self.bucket.write(self.keys.summary, encode(summary))

    def alongside(self, write: Callable[[], None]) -> None:
        """Make a write that belongs to the latest event. While `overlapping`, only the next event waits for it."""
        if self._overlaps:
            self._writes.append(meanwhile(write))
        else:
            write()

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """The block's end waits for those writes too."""
        self._overlaps = True
        try:
            yield
        finally:
            self._overlaps = False
            self._flush()

    def _flush(self) -> None:
        while self._writes:
            self._writes.pop().result()


def open_journal(bucket: Bucket, run: str) -> Journal:
    """The journal of a run that exists."""
    journal = Journal(bucket, run)
    if not journal.refresh().events:
        raise UsageError(f"No run {run} in {bucket.url}.{suggestion(run, run_names(bucket))} List runs with: tpus runs")
    return journal


def run_names(bucket: Bucket) -> list[str]:
    return [item.key[len(RunKeys.SUMMARIES) : -len(".json")] for item in bucket.items(RunKeys.SUMMARIES)]


def summarised(bucket: Bucket) -> list[History]:
    """Every run in the bucket, as of when it last opened or closed. It takes one request."""
    return [History(summary.events) for summary in bucket.load_all(bucket.items(RunKeys.SUMMARIES), Summary)]


def histories(bucket: Bucket) -> list[History]:
    """Every run in the bucket, oldest first. Only those that are under way cost a request each."""
    found = summarised(bucket)
    for history in found:
        if not (history.submission.closed or history.submission.queued):
            journal = Journal(bucket, history.spec.run)
            journal.history = history
            journal.refresh()
    return sorted(found, key=lambda history: history.submission.opened.at)
