"""Writing a watcher's decisions into the run's history, and announcing what is there."""

from collections.abc import Callable
from typing import Any

from launcher.common.errors import (
    LauncherError,
    NoCapacity,
    Unavailable,
)
from launcher.common.progress import log
from launcher.history import events
from launcher.history.journal import Journal
from launcher.history.presence import Presence
from launcher.history.state import History, Submission
from launcher.runs import announce, decide
from launcher.runs.observer import Observer


class Overtaken(Exception):
    """Someone else wrote the next event, so what was decided no longer holds."""


class Recorder:
    def __init__(self, journal: Journal, observer: Observer, presence: Presence) -> None:
        self.journal, self.bucket, self.observer, self.presence = journal, journal.bucket, observer, presence
        self.driver, self.clock, self.timeouts = observer.driver, observer.clock, observer.timeouts
        self.told = History(journal.history.events)
        self.quiet = False
        self.is_passive = False  # it only records verdicts, so no other watcher need keep out of its way

    @property
    def submission(self) -> Submission:
        return self.journal.history.submission

    def record(self, kind: Callable[..., events.Event], **fields: Any) -> None:
        def append() -> bool:
            return self.journal.append(kind(at=self.clock.now(), by=self.presence.id, **fields))

        if self.is_passive:
            is_ours = append()
        elif self.journal.history.events:
            self.presence.enter(self.clock.now())
            is_ours = append()
        else:  # no other watcher knows of the run yet, so none will miss our beat
            _, is_ours = self.bucket.together(lambda: self.presence.enter(self.clock.now()), append)
        if not is_ours:
            raise Overtaken
        self.announce()
        if (message := announce.message(self.journal.history)) and message.title:
            self.driver.notify(self.submission, message.title, message.text)

    def announce(self) -> None:
        """Say what has happened since the last call, whoever recorded it. The verdict is the caller's to give."""
        for event in self.journal.history.events[len(self.told.events) :]:
            self.told.add(event)
            if not (self.quiet or isinstance(event, events.Finished)) and (message := announce.message(self.told)):
                log.info("%s", message.text)

    def postpone(self, error: LauncherError) -> None:
        cause = "capacity" if isinstance(error, NoCapacity) else "outage" if isinstance(error, Unavailable) else "error"
        wait = decide.back_off(len(self.submission.postponed), self.timeouts)
        self.record(events.Postponed, reason=str(error), until=self.clock.now() + wait, cause=cause)

    def take_over(self) -> None:
        if self.journal.history.watcher != self.presence.id:
            self.record(events.Watching)
        self.presence.enter(self.clock.now())

    def check_turn(self) -> None:
        """A watcher that slept in the middle of a long action must not undo the work of one that took over."""
        if self.journal.refresh().watcher != self.presence.id:
            raise Overtaken
