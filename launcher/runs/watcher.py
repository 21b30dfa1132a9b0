"""The watcher: observe, decide, record, then act. It can be killed at any point, and another can take over."""

import errno
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from launcher.common.clock import Clock
from launcher.common.errors import Unavailable
from launcher.common.progress import log
from launcher.common.records import encode
from launcher.history.events import Beat, Opened, Spec
from launcher.history.journal import Journal
from launcher.history.presence import BEAT_EVERY, Presence
from launcher.history.state import Submission
from launcher.runs import decide
from launcher.runs.actions import Action, CloseRun, EndAttempt, FinishRun, Launch, Provision, Stop, Wait
from launcher.runs.decide import Timeouts
from launcher.runs.executor import Executor
from launcher.runs.observer import Driver, Observer
from launcher.runs.recorder import Overtaken

FIRST_PAUSE = 0.25  # seconds between looks; it doubles until it is the usual one


def _outage(error: Unavailable | OSError) -> str:
    """What to say of an error that can pass. A full disk is one: the run's machines still need their watcher."""
    if isinstance(error, Unavailable):
        return str(error)
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise error
    return f"This computer's disk is full: {error.strerror}. Free some space."


class Watcher:
    """A `passive` one records verdicts that the hosts have already reached, and does nothing else."""

    def __init__(self, driver: Driver, journal: Journal, timeouts: Timeouts, clock: Clock | None = None) -> None:
        self.journal, self.timeouts, self.clock = journal, timeouts, clock or Clock()
        self.presence = Presence(journal.bucket, journal.keys.watchers)
        self.computer = os.uname().nodename  # as `status` names it
        self.attends = True  # it stays with the run, so that no cloud watcher is needed
        self.attendance: Presence | None = None
        self.observer = Observer(driver, self.clock, timeouts)
        self.executor = Executor(journal, self.observer, self.presence)
        self.planned: Action | None = None  # needs no look at the journal or the machines first
        self.pause = FIRST_PAUSE / 2
        self.warned, self.shown_at = "", -math.inf

    @property
    def submission(self) -> Submission:
        return self.journal.history.submission

    def open(self, spec: Spec, is_ready: bool = True, entry: str = "", queued: bool = False) -> bool:
        """Record a run or its resumption, unless the name is taken. `is_ready`: its machines are known to be up."""
        try:
            self.executor.record(Opened, spec=spec, entry=entry, queued=queued, owners=(spec.cluster.owner,) * queued)
        except Overtaken:
            self.presence.leave()
            return False
        self.planned = Provision() if spec.up else Launch() if is_ready and not queued else None
        return True

    def take_over(self, done: Callable[[], bool]) -> None:
        """Become the watcher that acts, once no other is alive. One that comes back later only follows the run."""
        while not (self.journal.refresh().submission.closed or self.submission.queued or done()):
            if not self.presence.rival(self.journal.history.watcher, self.clock.now()):
                with suppress(Overtaken):
                    return self.executor.take_over()
            self.clock.sleep(self.timeouts.poll)

    def attend(self) -> None:
        """Tell the cloud's check that the run has a watcher."""
        driver = self.executor.driver
        if self.attends and driver.cluster.watcher and (entry := self.submission.opened.entry):
            self.attendance = self.attendance or driver.queue.attendance(entry)
            self.attendance.renew(now := self.clock.now())
            self.attendance.enter(now)

    def leave(self) -> None:
        self.presence.leave()
        if self.attendance:
            self.attendance.leave()

    def watch(
        self, timeout: float | None = None, done: Callable[[], bool] = lambda: False, passive: bool = False
    ) -> bool:
        """Drive the run, also through outages, until it closes (True), or is `done`, or the time is up."""
        give_up = math.inf if timeout is None else self.clock.now() + timeout
        with self._present(passive):
            while True:
                try:
                    wait = self._turn(passive, done)
                except (Unavailable, OSError) as error:
                    wait = Wait(f"{_outage(error)} Nothing is changed meanwhile.")
                if wait:
                    self._warn(wait, passive)
                if wait is None or not self._pause(passive, give_up) or done():
                    return self.submission.closed is not None

    def catch_up(
        self, timeout: float = math.inf, passive: bool = False, done: Callable[[], bool] = lambda: False
    ) -> bool:
        """Do what is due, and wait only for a verdict that is moments away. True once the run is closed or `done`."""
        give_up, is_current = self.clock.now() + timeout, passive and self.journal.is_just_read
        with self._present(passive, quiet=passive):
            while wait := self._turn(passive, done, is_current):
                self._warn(wait, passive)
                if not (wait.settling and self._pause(passive, give_up)):
                    return False
                is_current = False
        return True

    def _turn(self, passive: bool, done: Callable[[], bool], is_current: bool = False) -> Wait | None:
        """Act until only waiting is left. None once the run has closed, or is `done`."""
        action, self.planned = self.planned, None
        if action is None and not is_current:
            self.journal.refresh()
            self.executor.announce()
        while not (self.submission.closed or done()):
            if action is None:
                if not passive:
                    self._show()
                action = self.next_action(passive)
            if isinstance(action, Wait):
                return action
            with suppress(Overtaken):  # either way, the history now ends with the latest event
                self.executor.perform(action)
            self.executor.announce()
            action = None
        return None

    def next_action(self, passive: bool = False) -> Action:
        action = self._decide(passive)
        if isinstance(action, Wait):
            return action
        if self.presence.rival(self.journal.history.watcher, self.clock.now()):
            return Wait(settling=isinstance(action, EndAttempt | FinishRun | CloseRun | Stop))
        releasing = self.submission.finished and self.submission.finished.release
        if passive and releasing and self.observer.is_destroyed():
            return CloseRun(tear_down=False)
        if passive and (releasing or not isinstance(action, EndAttempt | FinishRun | CloseRun)):
            run, is_cared_for = self.journal.run, self.submission.opened.entry and self.submission.spec.cluster.watcher
            return Wait("" if is_cared_for else f"Run {run} needs a watcher to go on. Start one with: tpus watch {run}")
        return action

    def _decide(self, passive: bool) -> Action:
        """Only waiting may rest on an earlier answer from the cloud."""
        submission = self.submission
        if not submission.queued:
            self.executor.driver.follow(submission.spec.cluster)
        if submission.finished:
            return decide.closing(submission, self.clock.now())
        if submission.queued:
            return decide.in_queue(self.observer.place(self.journal.history, passive))
        if not submission.live and (finish := decide.concluded(submission)):
            return finish
        self.observer.poll(submission)
        if self.executor.quiet and self.observer.is_well:  # it is after a verdict alone, and there is none
            return Wait()
        action = decide.decide(submission, self.observer.observe(submission), self.timeouts, self.clock.now())
        if isinstance(action, Wait) or self.observer.is_fresh:
            return action
        return decide.decide(submission, self.observer.observe(submission, fresh=True), self.timeouts, self.clock.now())

    def _pause(self, passive: bool, give_up: float) -> bool:
        """False if the time is up. The first pauses are short, as a job that is killed or broken ends at once."""
        if passive:
            self.presence.leave()
        left = give_up - self.clock.now()
        if left > 0:
            self.pause = min(2 * self.pause, self.timeouts.poll)
            self.clock.sleep(min(self.pause, left))
        return left > 0

    def _warn(self, wait: Wait, passive: bool) -> None:
        if wait.warning and wait.warning != self.warned and not self.executor.quiet:
            log.warning("%s", wait.warning)
            if wait.title and not passive:
                self.executor.driver.notify(self.submission, wait.title, wait.warning)
        self.warned = wait.warning

    @contextmanager
    def _present(self, passive: bool, quiet: bool = False) -> Iterator[None]:
        """Show signs of life to other watchers, and unless `passive`, to `status`."""

        def pulse() -> None:
            with suppress(Unavailable, OSError):
                self.presence.renew(self.clock.now())
                if not passive:
                    self._show()

        self.executor.quiet, self.executor.is_passive = quiet, passive
        try:
            with self.clock.every(BEAT_EVERY, pulse):
                yield
        finally:
            self.executor.is_passive = False
            self.presence.leave()

    def _show(self) -> None:
        if self.clock.now() - self.shown_at >= BEAT_EVERY:
            self.shown_at = self.clock.now()
            bucket, beat = self.journal.bucket, encode(Beat(at=self.shown_at, computer=self.computer))
            bucket.together(partial(bucket.write, self.journal.keys.watched, beat), self._try_to_attend)

    def _try_to_attend(self) -> None:
        with suppress(Unavailable):  # at worst, a cloud watcher is started that is not needed
            self.attend()
