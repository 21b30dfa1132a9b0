"""What a run is doing now, for `status` and `health`."""

from contextlib import suppress
from functools import partial
from typing import Self

from launcher.bucket.base import Bucket
from launcher.common import clock
from launcher.common.errors import Unavailable
from launcher.common.phrases import named_hosts
from launcher.common.records import Value
from launcher.history.events import BACKGROUND_WATCHER, CLOUD_WATCHER, Beat, Verdict
from launcher.history.presence import EXPIRY
from launcher.history.queue import RunQueue
from launcher.history.state import History, Submission
from launcher.history.status import progress_host
from launcher.host.layout import RunKeys
from launcher.runs.session import Session


class RunStatus(Value, frozen=True, kw_only=True):
    name: str
    state: str  # a verdict, or queued, starting, running, stalled, stopping or recovering
    finished: bool
    attempt: int
    detail: str
    step: int | None
    total_steps: int | None
    loss: str | None
    progress_age: float | None  # seconds since that step
    last_watched: float | None
    watched_from: str | None
    preemptions: int = 0
    watcher: str = ""  # the cloud watcher or the background watcher, if one takes over whenever no command watches
    watcher_problem: str = ""  # why that one cannot start

    @property
    def watch(self) -> "Watch":
        return Watch.as_of_now(self.last_watched, self.watched_from, self.watcher, self.watcher_problem)


class Watch(Value, frozen=True, kw_only=True):
    """Who sees a run through."""

    at: float | None  # the last sign of life of any watcher
    by: str | None  # its computer
    is_alive: bool
    watcher: str  # as in RunStatus, like the next
    problem: str

    @classmethod
    def as_of_now(cls, at: float | None, by: str | None, watcher: str, problem: str) -> Self:
        is_alive = at is not None and clock.now() - at < EXPIRY
        is_mended = is_alive and by == watcher
        return cls(at=at, by=by, is_alive=is_alive, watcher=watcher, problem="" if is_mended else problem)

    @property
    def is_covered(self) -> bool:
        """Whether a watcher is at work, or will start."""
        return self.is_alive or bool(self.watcher and not self.problem)


def watcher_of(submission: Submission) -> str:
    watcher = submission.spec.cluster.watcher
    return "" if not (watcher and submission.opened.entry) else CLOUD_WATCHER if watcher.job else BACKGROUND_WATCHER


def watch_of(bucket: Bucket, history: History) -> Watch:
    submission, watcher = history.submission, watcher_of(history.submission)

    def reported_problem() -> str:
        if watcher and not submission.closed:
            with suppress(Unavailable):
                report = RunQueue.of(bucket.url, submission.spec.cluster.owner).report(submission.opened.entry)
                return report.problem if report else ""
        return ""

    beat, problem = bucket.together(partial(bucket.load, RunKeys(history.spec.run).watched, Beat), reported_problem)
    at, by = (beat.at, beat.computer) if beat else (None, None)
    return Watch.as_of_now(at, by, watcher, problem)


def watcher_log(session: Session) -> str:
    """Of every start of the cloud watcher, and then why it cannot start, if that is so."""
    bucket, watch = session.bucket, watch_of(session.bucket, session.history)
    parts = [bucket.read(item.key) or b"" for item in bucket.items(session.journal.keys.watcher_logs)]
    problem = f"{watch.watcher.capitalize()} cannot start: {watch.problem}\n" if watch.problem else ""
    return b"".join(parts).decode(errors="replace") + problem


def run_status(session: Session) -> RunStatus:
    return settled_status(session, session.settle_while(partial(watch_of, session.bucket)))


def settled_status(session: Session, watch: Watch) -> RunStatus:
    history, seen = session.history, session.watcher.observer
    submission = history.submission
    state, detail = history.state, submission.finished.detail if submission.finished else ""
    progress, age = submission.last_end.progress if submission.last_end else None, None
    if submission.live and submission.live.number == seen.attempt:
        if (reporter := progress_host(seen.hosts)) and reporter.status and (progress := reporter.status.progress):
            age = reporter.age(progress.at)
        if any(host.status and host.status.cause == "stalled" for host in seen.hosts):
            state = "stalled"
        elif seen.hosts and all(host.exited for host in seen.hosts):
            state = "stopping"
        if cut_off := [host.index for host in seen.hosts if not (host.reachable or host.exited)]:
            detail = f"no answer from {named_hosts(cut_off)}"
    elif submission.postponed and not submission.finished:
        detail = submission.postponed[-1].reason
    elif state == "recovering" and submission.last_end and submission.last_end.verdict == Verdict.STALLED:
        state, detail = "stalled", submission.last_end.detail
    return RunStatus(
        name=session.name,
        state=state,
        finished=submission.finished is not None,
        attempt=len(history.attempts),
        detail=detail,
        step=progress.step if progress else None,
        total_steps=progress.total if progress else None,
        loss=progress.loss if progress else None,
        progress_age=age,
        last_watched=watch.at,
        watched_from=watch.by,
        preemptions=history.preemptions,
        watcher=watch.watcher,
        watcher_problem=watch.problem,
    )
