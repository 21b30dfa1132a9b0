"""A run's state, folded from its events."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from launcher.history.events import (
    Aborted,
    Closed,
    Ended,
    Event,
    Finished,
    Opened,
    Postponed,
    Provisioned,
    Replaced,
    Replacing,
    Spec,
    Started,
    Stopping,
    Verdict,
)


@dataclass
class Attempt:
    started: Started
    spec: Spec
    stopping: Stopping | None = None
    ended: Ended | None = None

    @property
    def number(self) -> int:
        return self.started.attempt


@dataclass
class Submission:
    """A run's time from one `train` to its close. `train --resume` begins another, with fresh allowances."""

    spec: Spec
    opened: Opened
    number: int  # of its first Opened event
    spec_event: int  # the number of its latest one, where hosts read the spec
    attempts: list[Attempt] = field(default_factory=list)
    provisioned: bool = False
    preemptions: int = 0
    aborts: list[Aborted] = field(default_factory=list)  # since the last start or replacement
    replacing: Replacing | None = None
    postponed: list[Postponed] = field(default_factory=list)  # since the last replacement, or the verdict
    loss_counted: bool = False  # the machines' latest loss is already in `preemptions`
    replaced: Replaced | None = None  # since the last start
    bad_replacements: int = 0  # since the last start; they were given up because no job would start on them
    finished: Finished | None = None
    closed: Closed | None = None

    @property
    def live(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and not self.attempts[-1].ended else None

    @property
    def queued(self) -> bool:
        """Whether it has never had its turn. It then has no machines, and no part in what they cost."""
        return self.opened.queued

    @property
    def is_waiting(self) -> bool:
        return self.queued and not self.finished

    @property
    def is_under_way(self) -> bool:
        """Whether `train` has done its part: the job has started, or the run is in the queue's care."""
        return bool(self.attempts) or (self.is_from_queue and not self.finished)

    @property
    def is_from_queue(self) -> bool:
        return bool(self.opened.owners)

    @property
    def awaits_up(self) -> bool:
        """Whether the stack is yet to be brought up for this run, or taken over by it."""
        return (self.spec.up or self.is_from_queue) and not (self.provisioned or self.queued)

    @property
    def needs_first_machines(self) -> bool:
        """Whether it came from the queue, and no machines have yet been made or used for it."""
        return self.is_from_queue and not (self.attempts or self.replaced)

    @property
    def last_end(self) -> Ended | None:
        return self.attempts[-1].ended if self.attempts else None

    @property
    def to_collect(self) -> tuple[str, ...]:
        """The patterns that are due: none before the close, or where the job never started."""
        return self.spec.collect if self.closed and self.attempts else ()

    def count(self, verdict: Verdict) -> int:
        return sum(attempt.ended is not None and attempt.ended.verdict == verdict for attempt in self.attempts)


class History:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: list[Event] = []
        self.submissions: list[Submission] = []
        self.attempts: list[Attempt] = []
        self.watcher = ""  # the last to act
        for event in events:
            self.add(event)

    @property
    def submission(self) -> Submission:
        return self.submissions[-1]

    @property
    def spec(self) -> Spec:
        return self.submission.spec

    @property
    def preemptions(self) -> int:
        return sum(submission.preemptions for submission in self.submissions)

    @property
    def is_name_free(self) -> bool:
        """A run that closed without ever starting leaves its name to the next try."""
        return not self.events or bool(self.submission.closed and not self.attempts)

    @property
    def state(self) -> str:
        """The verdict, or what the run is doing, as far as it is recorded."""
        submission = self.submission
        if submission.finished:
            return submission.finished.verdict.value
        if submission.queued:
            return "queued"
        if submission.live:
            return "stopping" if submission.live.stopping else "running"
        return "recovering" if submission.attempts else "starting"

    def add(self, event: Event) -> None:
        self.watcher = event.by or self.watcher
        if isinstance(event, Opened):
            goes_on = self.submissions and self.submission.is_from_queue and not self.submission.finished
            first = self.submissions.pop().number if goes_on else len(self.events)
            self.submissions.append(Submission(event.spec, event, first, len(self.events)))
        self.events.append(event)
        submission = self.submission
        match event:
            case Started():
                if event.lock:
                    submission.spec = replace(submission.spec, lock=event.lock, secrets=event.secrets)
                attempt = Attempt(event, submission.spec)
                submission.attempts.append(attempt)
                self.attempts.append(attempt)
                submission.aborts, submission.loss_counted = [], False
                submission.replaced, submission.bad_replacements = None, 0
            case Aborted():
                submission.aborts.append(event)
            case Stopping():
                submission.attempts[-1].stopping = event
            case Ended():
                submission.attempts[-1].ended = event
                submission.loss_counted = event.verdict == Verdict.PREEMPTED
                submission.preemptions += submission.loss_counted and not event.expired
            case Provisioned():
                submission.provisioned, submission.postponed = True, []
                submission.loss_counted = submission.is_from_queue  # it did not lose machines that it never had
            case Replacing():
                if not submission.loss_counted and event.discard and submission.replaced and submission.aborts:
                    submission.bad_replacements += 1
                elif not (submission.loss_counted or event.expired):
                    submission.preemptions += 1
                submission.replacing, submission.loss_counted = event, True
            case Postponed():
                submission.postponed.append(event)
            case Replaced():
                submission.replacing, submission.replaced, submission.loss_counted = None, event, False
                submission.aborts, submission.postponed = [], []
            case Finished():
                submission.finished, submission.postponed = event, []
            case Closed():
                submission.closed = event
