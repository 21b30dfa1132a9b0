"""Ending a run on purpose."""

from launcher.common.errors import LauncherError
from launcher.common.progress import phase
from launcher.common.records import encode
from launcher.common.units import duration
from launcher.common.user import user_at_computer
from launcher.history.events import Cancel, Finished
from launcher.history.status import Stop
from launcher.runs.session import Session

KILL_GRACE = 30.0


def steps(session: Session, grace: float) -> list[str]:
    submission = session.history.submission
    if submission.finished:
        return [f"do nothing: run {session.name} has ended ({submission.finished.verdict.value})"]
    result = "leaves the queue" if submission.queued else "is not recovered"
    planned = [f"cancel run {session.name}, so that it {result}"]
    if submission.live:
        planned.append(
            f"send SIGTERM on all {submission.live.started.hosts} hosts, and SIGKILL after {duration(grace)}"
        )
    if submission.spec.down:
        stack = submission.spec.cluster.stack
        planned.append(f"destroy {stack} once no other run needs it, as the run was started with --down")
    return planned


def request(session: Session, grace: float, how: str = "Ctrl-C") -> None:
    """The job hears of it at once, whoever is watching."""
    submission = session.journal.refresh().submission
    if not submission.finished:
        wish = Cancel(opened=submission.number, grace=grace, by=user_at_computer(), how=how)
        session.bucket.write(session.journal.keys.cancel, encode(wish))
        session.watcher.executor.stop_hosts(Stop(cause="cancelled", grace=grace))


def cancel(session: Session, grace: float = KILL_GRACE, close: bool = True, how: str = "tpus kill") -> Finished:
    """Stop the job on every host and wait for its verdict, and unless `close` is off, for any teardown."""
    request(session, grace, how)
    watcher, timeout = session.watcher, grace + 4 * session.timeouts.lost
    give_up = watcher.clock.now() + timeout
    observer, seen = watcher.observer, watcher.observer.hosts

    def done() -> bool:
        nonlocal give_up, seen
        if watcher.submission.finished and not close:
            return True
        # The last upload takes as long as its files need, but only news of it counts: an outage leaves the last look.
        if watcher.submission.live and observer.hosts != seen and observer.is_saving():
            give_up, seen = watcher.clock.now() + timeout, observer.hosts
        return watcher.clock.now() > give_up

    with phase(f"Stopping run {session.name}"):
        watcher.watch(done=done)
    if finished := session.history.submission.finished:
        return finished
    raise LauncherError(
        f"Run {session.name} is cancelled, but has not ended yet. Follow it with: tpus wait {session.name}"
    )
