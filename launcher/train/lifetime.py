"""Machines that last as long as a block of code, however the block ends."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from launcher.common.errors import LauncherError
from launcher.common.progress import log
from launcher.history.queue import RunQueue
from launcher.host.limits import SAVE_MARGIN
from launcher.pulumi.stack import PulumiStack
from launcher.runs.cancel import cancel
from launcher.runs.session import Session
from launcher.stacks.config import compute_config
from launcher.stacks.down import take_down
from launcher.stacks.latest_run import running_job
from launcher.stacks.up import bring_up
from launcher.train.earlier_run import Busy
from launcher.train.plan import LaunchPlan
from launcher.train.start import start

TRIES = 3  # of a teardown that Ctrl-C interrupts


@contextmanager
def guaranteed(clean_up: Callable[[], object]) -> Iterator[None]:
    """Call `clean_up` on any exit. SIGTERM and SIGHUP become SystemExit, and wait while it is under way.

    Python hears signals only in its main thread. A handler that the program has set, or nohup, is left as it is.
    """
    in_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP) if in_main}
    held: list[signal.Signals] = []
    for number, handler in earlier.items():
        if handler == signal.SIG_DFL:
            signal.signal(number, _exit)
    try:
        yield
    finally:
        for number in earlier:
            signal.signal(number, lambda number, _: held.append(signal.Signals(number)))
        try:
            clean_up()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)
    if held and earlier[held[0]] == signal.SIG_DFL:
        raise SystemExit(128 + held[0])
    if held:
        signal.raise_signal(held[0])


def _exit(number: int, _: object) -> None:
    """Once only: the first signal is enough, and a second would break into the way out."""
    for each in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) is _exit:
            signal.signal(each, lambda *_: None)
    raise SystemExit(128 + number)


def tear_down(stack: PulumiStack) -> None:
    """`down`, begun again after a Ctrl-C. It raises unless the machines are gone."""
    for left in reversed(range(TRIES)):
        try:
            return take_down(stack)
        except KeyboardInterrupt:
            if left:
                log.warning("%s is still being torn down. Ctrl-C %d more times abandons that.", stack.name, left)
    raise LauncherError(f"{stack.name} may still be billing. Finish its teardown with: tpus down -s {stack.name}")


@contextmanager
def provisioned(stack: PulumiStack) -> Iterator[None]:
    """A stack that is busy with a run is refused, since leaving the block would end that run."""
    stack.project.check_program()
    if compute_config(stack, stack.settings()).is_cloud:
        stack.base()  # with none, the teardown would fail too, and hide the reason
    if run := running_job(stack):
        raise Busy(stack.name, run)
    if waiting := RunQueue.of(stack.bucket_url(), stack.owner).waiting():
        raise Busy(stack.name, waiting[0].spec.run)
    with guaranteed(lambda: tear_down(stack)):
        bring_up(stack)
        yield


@contextmanager
def started(plan: LaunchPlan) -> Iterator[Session]:
    """A new run. Under `down` without `detach`, leaving the block before it has closed lets it save, and tears down."""
    opened: list[Session] = []

    def finish() -> None:
        if opened and not opened[0].history.submission.closed:
            with opened[0] as session, suppress(LauncherError, KeyboardInterrupt):
                cancel(session, SAVE_MARGIN, how="an exit from their program")  # its watcher then tears down
            if not opened[0].history.submission.closed:
                if RunQueue.of(session.bucket.url, session.driver.cluster.owner).waiting():
                    return  # the stack's watcher closes it, and tears down after the last of them
                tear_down(plan.stack)

    with guaranteed(finish) if plan.options.down and not plan.detach else nullcontext(), start(plan) as session:
        opened.append(session)
        yield session
