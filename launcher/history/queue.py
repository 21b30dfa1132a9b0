"""A stack's queue: an entry for each open run, in the order in which they get the machines.

The cloud's check starts the cloud watcher for an entry that nobody attends to. Entries name the code that it runs and
the secret that it reads, so they are in the requests bucket, where jobs cannot write.
"""

import os
from collections.abc import Sequence
from functools import partial
from typing import Self

from launcher.bucket import open_bucket, open_requests_bucket
from launcher.bucket.base import Bucket
from launcher.common.errors import Unavailable, bookkeeping
from launcher.common.records import Record, encode
from launcher.history.events import Closed, Finished, Verdict
from launcher.history.journal import Journal
from launcher.history.presence import Presence
from launcher.history.state import History
from launcher.secrets import notify_urls

HEAD_START = 120.0  # seconds before an entry is due at which the cloud watcher is started, since it takes a while
MOST_ENTRIES = 1000  # so that listing them takes one request


class Entry(Record, frozen=True, kw_only=True):
    name: str  # entries sort by it
    at: float  # when it was written
    due: float  # no run of it starts earlier; 0 for one that was never queued
    runs: tuple[str, ...]  # one, a sweep's, or none where `verify` tests the cloud watcher
    code: str = ""  # the digest of the launcher that wrote it, which the cloud watcher runs
    notify: str = ""  # where the URLs of --notify are kept
    is_sweep: bool = False  # the queues of a sweep's stacks all hold its entry, and the first to be free takes a run
    budget: float | None = None  # of the whole sweep


class Report(Record, frozen=True, kw_only=True):
    """Why the cloud watcher could not serve an entry. For `verify`, no problem means that it could."""

    at: float
    problem: str = ""


def entry_name(due: float) -> str:
    """Pass 0 for a run that starts at once, and so comes before all that wait."""
    return f"{int(due * 1000):013}-{os.urandom(4).hex()}"


class QueueKeys:
    """In the requests bucket."""

    BEATS = "queues/beats/"

    def __init__(self, owner: str) -> None:
        self.entries = f"queues/{owner}/"
        self.reports = f"reports/{owner}/"  # by entry, and what each failed start of the cloud watcher said last
        self.beat_prefix = f"{owner}-"


class RunQueue:
    def __init__(self, data: Bucket, requests: Bucket, owner: str) -> None:
        self.data, self.bucket, self.owner, self.keys = data, requests, owner, QueueKeys(owner)

    @classmethod
    def of(cls, bucket_url: str, owner: str) -> Self:
        return cls(open_bucket(bucket_url), open_requests_bucket(bucket_url), owner)

    def entries(self) -> list[Entry]:
        try:
            return self.bucket.load_all(self.bucket.items(self.keys.entries), Entry)
        except Unavailable as error:
            if getattr(error.__cause__, "code", None) == 404:  # a base that predates the requests bucket
                return []
            raise

    def add(self, entry: Entry) -> None:
        self.bucket.write(self.keys.entries + entry.name, encode(entry))

    def remove(self, name: str, may_notify: bool = True) -> None:
        """Also forgets the entry's URLs, unless the caller knows that it has none."""
        with bookkeeping("delete the copy of the notification URLs"):
            if may_notify and (entry := self.bucket.load(self.keys.entries + name, Entry)) and entry.notify:
                notify_urls.forget(entry.notify)
        self.bucket.delete(self.keys.entries + name)

    def urls(self, name: str) -> dict[str, str]:
        """The entry's notification URLs, by the names that --notify gave."""
        entry = self.bucket.load(self.keys.entries + name, Entry)
        return notify_urls.fetch(entry.notify) if entry and entry.notify else {}

    def holds(self, history: History) -> bool:
        """Whether any stack's queue still has the entry of this queued run."""
        opened = history.submission.opened
        return any(self.bucket.exists(QueueKeys(owner).entries + opened.entry) for owner in opened.owners)

    def attendance(self, name: str) -> Presence:
        """For a user's command that watches the entry's runs, so that no cloud watcher is started for them."""
        return Presence(self.bucket, QueueKeys.BEATS, self.keys.beat_prefix + name)

    def needs_watcher(self, now: float, head_start: float = 0) -> bool:
        """The rule by which a local stack starts its background watcher. The base's workflow has it for the cloud."""
        due = [entry for entry in self.entries() if entry.due <= now + head_start]
        if len(due) != 1:
            return bool(due)
        return not Presence(self.bucket, QueueKeys.BEATS).rival(self.attendance(due[0].name).id, now)

    def report(self, name: str) -> Report | None:
        return self.bucket.load(self.keys.reports + name, Report)

    def journal_of(self, entry: Entry, run: str) -> Journal | None:
        """That of one of the entry's runs, unless it has been resumed under another entry since."""
        journal = Journal(self.data, run)
        return journal if journal.refresh().events and journal.history.submission.opened.entry == entry.name else None

    def waiting(self) -> list[History]:
        """The runs that have yet to get their turn, in order."""
        queued = [entry for entry in self.entries() if entry.due]
        lookups = [partial(self.journal_of, entry, run) for entry in queued for run in entry.runs]
        return [each.history for each in self.data.together(*lookups) if each and each.history.submission.is_waiting]

    def abandon(self, reason: str, now: float, entries: Sequence[Entry] | None = None) -> list[str]:
        """Cancel the runs that wait, by default those of all entries, and return their names.

        A run that has begun keeps its entry. A sweep's runs go on waiting if another of its stacks is left.
        """
        cancelled = []
        for entry in self.entries() if entries is None else entries:
            found = self.data.together(*(partial(self.journal_of, entry, run) for run in entry.runs))
            journals = [each for each in found if each and not each.history.submission.closed]
            waiting = [each for each in journals if each.history.submission.queued]
            if entry.is_sweep or waiting == journals:
                self.remove(entry.name)
            if waiting and not self.holds(waiting[0].history):
                self.data.together(*(partial(_cancel, each, reason, now) for each in waiting))
                cancelled += [each.run for each in waiting]
        return cancelled

    def clear(self, reason: str, now: float) -> None:
        """Leave no entry, as the stack is destroyed."""
        self.abandon(reason, now)
        for entry in self.entries():
            self.remove(entry.name)


def _cancel(journal: Journal, reason: str, now: float) -> None:
    while (submission := journal.history.submission).queued and not submission.closed:
        finished = Finished(at=now, by="", verdict=Verdict.CANCELLED, detail=reason)
        journal.append(Closed(at=now, by="") if submission.finished else finished)
