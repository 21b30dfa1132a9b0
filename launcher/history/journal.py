"""A run's events in the bucket. Each is created only if absent, so of two writers one loses before it acts."""

from contextlib import suppress
from itertools import count, takewhile

from launcher.bucket.base import Bucket
from launcher.common.errors import Unavailable, UsageError, suggestion
from launcher.common.naming import check_name
from launcher.common.records import decode, encode
from launcher.history.events import Claim, Closed, Event, Opened, Summary, Watching
from launcher.history.state import History
from launcher.host.layout import RunKeys, StackKeys

KEPT_CLAIMS = 500  # so that listing them takes one request


class Journal:
    def __init__(self, bucket: Bucket, run: str) -> None:
        self.bucket, self.run, self.keys = bucket, check_name(run), RunKeys(run)
        self.history = History()

    @property
    def next_number(self) -> int:
        return len(self.history.events)

    def refresh(self) -> History:
        """Read the events that are new. It costs one request when there are none."""
        if not self.history.events:
            self.history = History(self._listed_events())
            return self.history
        while (data := self.bucket.read(key := self.keys.event(self.next_number))) is not None:
            self.history.add(decode(data, Event, self.bucket.locate(key)))  # type: ignore[arg-type]
        return self.history

    def _listed_events(self) -> list[Event]:
        """All at once, up to any gap: a listing may miss an event that is written meanwhile."""
        listed = {item.key: item for item in self.bucket.items(self.keys.events)}
        keys = takewhile(listed.__contains__, map(self.keys.event, count()))
        return self.bucket.load_all([listed[key] for key in keys], Event)  # type: ignore[arg-type]

    def append(self, event: Event) -> bool:
        """False if someone else wrote the next event first; the history then holds theirs."""
        if not self.bucket.create(self.keys.event(self.next_number), encode(event)):
            self.refresh()
            return False
        self.history.add(event)
        if isinstance(event, Opened | Watching | Closed):  # a takeover makes up for a summary that was not written
            with suppress(Unavailable, OSError):
                self.bucket.write(self.keys.summary, encode(Summary(events=tuple(self.history.events))))
        return True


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


def _last_claim(bucket: Bucket, owner: str) -> tuple[int, str | None]:
    prefix = StackKeys(owner).claims
    items = bucket.items(prefix)
    claims = bucket.load_all(items[-1:], Claim)
    return int(items[-1].key[len(prefix) :]) if items else 0, claims[0].run if claims else None


def latest_run(bucket: Bucket, owner: str) -> str | None:
    """The last run to have been given the stack."""
    return _last_claim(bucket, owner)[1]


def _if_holds(bucket: Bucket, run: str | None, owner: str) -> Journal | None:
    if run is None or not (journal := Journal(bucket, run)).refresh().events:
        return None
    submission = journal.history.submission
    return journal if submission.spec.cluster.owner == owner and not (submission.closed or submission.queued) else None


def holding(bucket: Bucket, owner: str) -> Journal | None:
    """The journal of the run that has the stack, if it has not closed."""
    return _if_holds(bucket, latest_run(bucket, owner), owner)


def holder(bucket: Bucket, owner: str) -> str | None:
    """That run's name."""
    journal = holding(bucket, owner)
    return journal.run if journal else None


def claim(bucket: Bucket, owner: str, run: str) -> str | None:
    """Give the stack to `run`, or return the run that has it. Claims are numbered, so of two launchers one loses."""
    prefix = StackKeys(owner).claims
    while True:
        number, other = _last_claim(bucket, owner)
        if other == run:
            return None
        if _if_holds(bucket, other, owner):
            return other
        if bucket.create(f"{prefix}{number + 1:09}", encode(Claim(run=run))):
            if number > KEPT_CLAIMS:
                bucket.delete(f"{prefix}{number - KEPT_CLAIMS:09}")
            return None
