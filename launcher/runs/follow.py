"""Watching a run while its log is shown, and saying how it came out."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from launcher.common.errors import LauncherError
from launcher.common.progress import log
from launcher.common.records import Value
from launcher.history.events import Verdict
from launcher.history.state import History
from launcher.project import left_out
from launcher.runs import logs
from launcher.runs.announce import ending
from launcher.runs.checkpoints import finding
from launcher.runs.session import Session

TAIL_LINES = 20
UNFINISHED = 124  # as from timeout(1)


class Result(Value, frozen=True, kw_only=True):
    run: str
    state: str  # a verdict, or queued, starting, running, stopping or recovering
    detail: str
    attempts: int
    exit_code: int  # 0 only if the job succeeded on every host, and any teardown did too

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


def result(history: History) -> Result:
    submission = history.submission
    finished, problem = submission.finished, submission.closed.problem if submission.closed else ""
    if finished is None or (finished.release and not submission.closed):
        code = UNFINISHED
    else:
        code = finished.code or int(finished.verdict != Verdict.SUCCEEDED or bool(problem))
    detail = "; ".join(filter(None, [finished.detail if finished else "", problem]))
    return Result(
        run=history.spec.run, state=history.state, detail=detail, attempts=len(history.attempts), exit_code=code
    )


def explanation(session: Session, shown: Collection[tuple[int, int]] = ()) -> str:
    """How the run ended. After a failure, it shows the end of the log of the host that failed first.

    `shown` has the attempt and host of each log whose end the reader has just seen, which is not repeated.
    """
    submission = session.history.submission
    if submission.finished is None:
        if session.history.state == "recovering":  # the caller may have been its only watcher
            return f"Run {session.name} was interrupted, and has yet to start again."
        return f"Run {session.name} is still {session.history.state}."
    parts = [ending(session.history)]
    end = submission.last_end
    with suppress(LauncherError):
        if end and end.host is not None and submission.finished.code:
            attempt = submission.attempts[-1]
            tail = logs.tail(session, attempt, end.host, TAIL_LINES)
            if (attempt.number, end.host) not in shown:
                parts.append(_quoted(f"The end of host {end.host}'s log", tail))
            driver = session.journal.keys.evidence(attempt.number, end.host) + "driver.log"
            parts.append(_quoted("The end of its TPU driver's log", session.bucket.read(driver) or b""))
            parts.append(left_out.advice_on_failure(session.project.root, tail.decode(errors="replace")))
    if end and end.verdict == Verdict.STALLED:
        parts.append(f"Every host's Python stacks are at the end of its log: tpus logs {session.name} --host all")
    if submission.closed and submission.closed.problem:
        parts.append(f"Note that {submission.closed.problem}")
    if submission.finished.verdict != Verdict.SUCCEEDED and submission.attempts:
        with suppress(LauncherError):
            parts.append(_way_on(session))
    return "\n".join(filter(None, parts))


def _way_on(session: Session) -> str:
    """`--resume` alone runs the same code again, which helps only where the code was not at fault."""
    submission, resume = session.history.submission, f"tpus train --resume {session.name}"
    has_crashed = submission.finished and submission.finished.verdict == Verdict.FAILED and submission.finished.code
    if finding.latest(session.bucket, session.name, submission.attempts[-1])[0] is None:
        return "It left no checkpoint. " + (
            "Fix the cause, and start it again." if has_crashed else f"To try again: {resume}"
        )
    if has_crashed:
        return f"To go on from its last checkpoint with your fix, give the command again: {resume} -- COMMAND"
    return f"Continue it from its last checkpoint with: {resume}"


def _quoted(title: str, data: bytes) -> str:
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in data.decode(errors="replace").rstrip().split("\n")]
    return f"{title}:\n" + "\n".join(f"  | {line}" for line in lines[-TAIL_LINES:]) if data.strip() else ""


def attempt_to_show(history: History) -> int:
    """The live attempt, the last of a run that has ended, or else the next."""
    submission = history.submission
    return len(history.attempts) + (not submission.live and not (submission.attempts and submission.finished))


@contextmanager
def showing_logs(
    session: Session,
    show: Callable[[logs.Piece], None],
    first: int,
    hosts: str | int | None = None,
    lines: int | None = None,
    only: bool = False,
) -> Iterator[threading.Thread]:
    """Follow logs in the background. Leaving the block normally waits for their end."""
    until, abandoned = threading.Event(), threading.Event()

    def follow() -> None:
        try:
            for piece in logs.pieces(session, first, hosts, lines, until, only):
                if abandoned.is_set():
                    return
                show(piece)
        except BrokenPipeError:  # the reader has left, which is no reason to stop guarding the run
            return
        except (LauncherError, OSError) as error:
            if not abandoned.is_set():
                log.warning("The log is no longer shown: %s", error)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield thread
    except BaseException:
        abandoned.set()
        raise
    finally:
        until.set()
    thread.join()
