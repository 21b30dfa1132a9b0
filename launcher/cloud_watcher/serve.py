"""Seeing a stack's queue through: one run after another, each with the ordinary watcher."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from msgspec.structs import replace

from launcher.common.clock import Clock
from launcher.common.progress import log
from launcher.history.claims import holding
from launcher.history.journal import Journal
from launcher.history.queue import HEAD_START, Entry, RunQueue
from launcher.runs import handover, turns
from launcher.runs.announce import outcome
from launcher.runs.decide import timeouts_for
from launcher.runs.observer import Driver
from launcher.runs.watcher import Watcher

type OpenDriver = Callable[[Entry, Journal | None], AbstractContextManager[Driver | None]]


@dataclass
class QueueWatcher:
    queue: RunQueue
    open_driver: OpenDriver  # for an entry, and the run to watch if there is one; None while the stack is not up
    computer: str  # as `status` names it
    goes_on: Callable[[list[Entry]], bool] = lambda _: True  # asked before each run
    clock: Clock = field(default_factory=Clock)

    def serve(self) -> None:
        """Returns once no run is open, or none is due for a while."""
        while (entries := self.queue.entries()) and self.goes_on(entries) and self._serve_next(entries):
            pass

    def _serve_next(self, entries: list[Entry]) -> bool:
        queue, now = self.queue, self.clock.now()
        if journal := holding(queue.data, queue.owner):
            name = journal.history.submission.opened.entry
            entry = next((each for each in entries if each.name == name), replace(entries[0], notify=""))
        else:
            entry, journal, _ = turns.next_turn(queue, entries, now) or (entries[0], None, None)
        with self.open_driver(entry, journal) as driver:
            if driver is None:
                return False
            has_begun = journal and not (journal.history.submission.queued or journal.history.submission.closed)
            ended = "" if has_begun else turns.lease_end(queue.data, driver.cluster.lease, now)
            if journal and not ended:
                self._watch(driver, journal)
                if not entry.is_sweep:
                    queue.attendance(entry.name).erase()  # that of a command that was killed
                return True
            self._wind_up(driver, entries, ended, journal)
        if soon := [each.due for each in queue.entries() if now < each.due < now + 2 * HEAD_START]:
            self.clock.sleep(max(0.0, min(soon[0] - self.clock.now(), 10)))
        return bool(soon) or any(each not in entries for each in queue.entries())

    def _watch(self, driver: Driver, journal: Journal) -> None:
        watcher = Watcher(driver, journal, timeouts_for(driver.cluster), self.clock)
        watcher.computer, watcher.attends = self.computer, False

        def is_elsewhere() -> bool:
            return not watcher.submission.queued and watcher.submission.spec.cluster.owner != self.queue.owner

        if (last := watcher.submission).closed:  # a sweep's run that goes on with what the others left
            journal.append(replace(last.opened, at=self.clock.now(), by="", spec=last.spec, queued=True))
        try:
            if watcher.submission.queued:
                watcher.watch(timeout=0, done=is_elsewhere)
            watcher.take_over(done=is_elsewhere)
            watcher.watch(done=lambda: is_elsewhere() or watcher.submission.is_waiting)
        finally:
            watcher.leave()
        if finished := watcher.submission.finished:
            log.info("Run %s %s", journal.run, outcome(finished.verdict, finished.detail))
        if watcher.submission.is_waiting:  # its turn has not come after all
            self.clock.sleep(watcher.timeouts.poll)

    def _wind_up(self, driver: Driver, entries: list[Entry], ended: str, first: Journal | None) -> None:
        """No run can start now. Those that never can are cancelled, and a teardown that is owed is carried out."""
        now = self.clock.now()
        dead = [entry for entry in entries if ended or (entry.is_sweep and entry.due <= now)]
        if ended and first and len(first.history.submission.opened.owners) == 1:
            title = f"{driver.cluster.stack} ended its queue"
            driver.notify(first.history.submission, title, f"Run {first.run} and any after it are cancelled: {ended}.")
        if handover.is_down_owed(driver) and not handover.release_unless_needed(driver, now, destroy=True):
            return
        self.queue.abandon(ended or turns.OUT_OF_BUDGET, now, dead)
