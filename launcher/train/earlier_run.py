"""The run that had a stack before the one that `train` is starting. It may have ended with nobody watching."""

from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

from launcher.bucket import open_bucket
from launcher.common import clock
from launcher.common.errors import InUse
from launcher.common.meanwhile import meanwhile
from launcher.history.claims import Occupancy, occupancy
from launcher.history.journal import JUST_NOW
from launcher.history.state import History
from launcher.runs.driver import StackDriver
from launcher.runs.session import Session
from launcher.train.plan import SETTLE_TIMEOUT, LaunchPlan, advice_on


class Busy(InUse):
    """The stack has another run."""

    def __init__(self, stack: str, run: str, ended: bool = False) -> None:
        advice = advice_on(run)
        if ended:
            advice = f"It has ended, and has yet to release the machines. Finish that with `tpus watch {run}`."
        super().__init__(f"{stack} is busy with run {run}. {advice}")


class EarlierRun:
    def __init__(self, plan: LaunchPlan, unfinished: ExitStack) -> None:
        """Leaving `unfinished` waits for the writes that go on in the background."""
        self.plan, self.unfinished = plan, unfinished
        self.early: tuple[float, Future[Occupancy]] | None = None
        self.closing: Future[History] | None = None
        self.claims: int | None = None

    def _look(self) -> Occupancy:
        stack = self.plan.stack
        return occupancy(open_bucket(stack.bucket_url()), stack.owner, self.plan.latest_run)

    def look_early(self) -> None:
        self.early = clock.steady(), meanwhile(self._look)

    def close(self, driver: StackDriver | None) -> None:
        """Record its verdict, or raise Busy if it has not ended. `driver` is the new run's, if it has one yet.

        A teardown that it still owes is carried out only with --up, which makes new machines afterwards.
        """
        is_recent = self.early and clock.steady() - self.early[0] < JUST_NOW
        self.claims, journal = self.early[1].result() if self.early and is_recent else self._look()
        if journal is None:
            return
        same = driver and driver.cluster.lease.id == journal.history.spec.cluster.lease.id
        session = Session(self.plan.stack.project, journal, driver if same else None)
        if same:
            self.unfinished.enter_context(journal.overlapping())
        try:
            session.watcher.catch_up(
                SETTLE_TIMEOUT, passive=True, done=lambda: bool(same) and _lacks_only_close(session)
            )
            submission = session.history.submission
            if same and _lacks_only_close(session):  # so the new run can be recorded meanwhile
                self.closing = meanwhile(partial(session.settle, SETTLE_TIMEOUT))
                self.unfinished.callback(self.closing.exception)
                return
            if self.plan.options.up and submission.finished and not submission.closed:
                session.watcher.catch_up()
            if not submission.closed:
                raise Busy(self.plan.stack.name, journal.run, ended=submission.finished is not None)
        finally:
            if not same:
                session.driver.close()

    def free_after(self) -> int | None:
        """Wait for the rest of `close`. Returns the number of the stack's last claim, if that run has closed."""
        return self.claims if self.closing is None or self.closing.result().submission.closed else None


def _lacks_only_close(session: Session) -> bool:
    """Whether this session has just given the run its verdict, and it has no files to save or machines to release."""
    submission, is_ours = session.history.submission, session.history.watcher == session.watcher.presence.id
    has_saved = submission.last_end and submission.last_end.saved
    return bool(is_ours and has_saved and submission.finished and not submission.finished.release)
