"""The watcher: observe, decide, record, then act. It can be killed at any point, and another can take over."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from launcher.adapters import checkpoints
from launcher.adapters.clock import Clock
from launcher.adapters.journal import Journal, claim, holder
from launcher.adapters.presence import BEAT_EVERY, Presence
from launcher.host.layout import LeaseKeys
from launcher.host.limits import save_before
from launcher.pure import actions, announce, recovery
from launcher.pure.actions import Action, Close, End, Finish, Launch, Replace, Wait
from launcher.pure.history import History, Stint
from launcher.pure.recovery import Patience
from launcher.values import run as events
from launcher.values.errors import LauncherError, NoCapacity, Released, Unavailable
from launcher.values.progress import log, phase
from launcher.values.records import encode
from launcher.values.run import Verdict
from launcher.values.status import Stop, progress_host
from launcher.workflows import meter
from launcher.workflows.observe import Observer, Site


class _Overtaken(Exception):
    """Someone else wrote the next event, so what was decided no longer holds."""


def _outage(error: Unavailable | OSError) -> str:
    """What to say of an error that can pass. A full disk is one: the run's machines still need their watcher."""
    if isinstance(error, Unavailable):
        return str(error)
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise error
    return f"This computer's disk is full: {error.strerror}. Free some space."


class Watcher:
    def __init__(self, site: Site, journal: Journal, patience: Patience, clock: Clock | None = None) -> None:
        self.site, self.journal, self.patience, self.clock = site, journal, patience, clock or Clock()
        self.store = journal.store
        self.presence = Presence(self.store, journal.run)
        self.observer = Observer(site, self.clock, patience)
        self.warned, self.quiet = "", False
        self.shown_at = -float("inf")
        self.greeted = False
        self.told = History(journal.history.events)

    @property
    def stint(self) -> Stint:
        return self.journal.history.stint

    def watch(
        self,
        until: Callable[[Action], bool] = lambda _: False,
        timeout: float | None = None,
        passive: bool = False,
        quiet: bool = False,
        started: bool = False,
    ) -> bool:
        """Drive the run until it closes (True), or `until` accepts the next action, or the time is up.

        With `started`, it also returns as soon as an attempt has started.

        A passive watcher records verdicts that the hosts have already reached, and does nothing else.
        """
        self.quiet = quiet
        give_up = float("inf") if timeout is None else self.clock.now() + timeout
        just_wrote = self.greeted  # then the last event is this watcher's own, and there is nothing to read
        try:
            with self.clock.every(BEAT_EVERY, lambda: self._pulse(passive)):
                while True:
                    try:
                        self._announce(self.journal.history if just_wrote else self.journal.refresh())
                        just_wrote = False
                        if self.stint.closed:
                            return True
                        if not passive:
                            self._show()
                        action = self.next_action(passive)
                        if until(action):
                            self._warn(action.warning if isinstance(action, Wait) else "")
                            return False
                        if not isinstance(action, Wait):
                            self._act(action)
                            just_wrote = isinstance(action, End | Finish | Close)
                            if started and self.stint.live:
                                return False
                            continue
                    except _Overtaken:
                        continue
                    except (Unavailable, OSError) as error:
                        action = Wait(f"{_outage(error)} Nothing is changed meanwhile.")
                        if until(action):
                            raise
                    if passive:
                        self.presence.leave()
                    self._warn(action.warning)
                    if self.clock.now() >= give_up:
                        return False
                    self.clock.sleep(max(0, min(self.patience.poll, give_up - self.clock.now())))
        finally:
            self.presence.leave()

    def next_action(self, passive: bool = False) -> Action:
        stint = self.stint
        if self.greeted:  # the hosts have just answered, so there is nothing to ask the cloud
            self.greeted = False
            return Launch()
        action: Action | None = Close() if stint.finished else None if stint.live else recovery.concluded(stint)
        if action is None:
            action = recovery.decide(stint, self.observer.observe(stint), self.patience, self.clock.now())
            if not (isinstance(action, Wait) or self.observer.is_fresh):
                action = recovery.decide(stint, self.observer.observe(stint, True), self.patience, self.clock.now())
        if isinstance(action, Wait):
            return action
        if self.presence.rival(self.journal.history.watcher, self.clock.now()):
            return Wait(settling=isinstance(action, End | Finish | Close | actions.Stop))
        releasing = stint.finished and stint.finished.release
        if passive and (releasing or not isinstance(action, End | Finish | Close)):
            return Wait(
                f"Run {self.journal.run} needs a watcher to go on. Start one with: tpus watch {self.journal.run}"
            )
        return action

    def _warn(self, warning: str) -> None:
        if warning and warning != self.warned and not self.quiet:
            log.warning("%s", warning)
        self.warned = warning

    def _show(self) -> None:
        if self.clock.now() - self.shown_at >= BEAT_EVERY:
            self.shown_at = self.clock.now()
            self.presence.show(self.shown_at)

    def _pulse(self, passive: bool) -> None:
        with suppress(Unavailable, OSError):
            self.presence.renew(self.clock.now())
            if not passive:
                self._show()

    def record(self, kind: Callable[..., events.Event], **fields: Any) -> None:
        self.presence.enter(self.clock.now())
        event = kind(at=self.clock.now(), by=self.presence.id, **fields)
        if not self.journal.append(event):
            raise _Overtaken
        self._announce(self.journal.history)
        if (message := announce.message(self.journal.history)) and message.title:
            self.site.notify(self.stint.spec, message.title, message.text)

    def _announce(self, history: History) -> None:
        """Say what has happened since the last call, whoever recorded it. The verdict is the caller's to give."""
        for event in history.events[len(self.told.events) :]:
            self.told.add(event)
            if not (self.quiet or isinstance(event, events.Finished)) and (message := announce.message(self.told)):
                log.info("%s", message.text)

    def open(self, spec: events.Spec) -> bool:
        """Record a run, or its resumption, on hosts that have just answered. False if the name is taken."""
        try:
            self.record(events.Opened, spec=spec)
        except _Overtaken:
            self.presence.leave()
            return False
        self.greeted = True
        return True

    def _act(self, action: Action) -> None:
        match action:
            case actions.Stop(cause, grace, detail):
                self.record(events.Stopping, cause=cause, grace=grace, detail=detail)
                self.stop_hosts(Stop(cause=cause, grace=grace))
            case End():
                self._end(action)
            case Replace(discard):
                self._replace(discard)
            case Launch():
                self._launch()
            case Finish():
                self._finish(action)
            case Close():
                self._close()

    def stop_hosts(self, stop: Stop) -> None:
        """Through the bucket, which reaches hosts that SSH cannot, and over SSH, which is quicker."""
        if attempt := self.stint.live:
            try:
                self.store.create(self.journal.keys.stop(attempt.number), encode(stop))
            finally:
                self.site.signal(self.journal.run, attempt.number, stop)

    def _end(self, end: End) -> None:
        hosts, now = self.observer.hosts, self.clock.now()
        if not all(host.exited for host in hosts):
            self.stop_hosts(Stop(cause="lost", grace=0))  # for a host that comes back to life
        reporter, culprit = progress_host(hosts), end.culprit
        alive = [now - host.age(host.status.ended or host.status.beat) for host in hosts if host.status]
        self.record(
            events.Ended,
            verdict=end.verdict,
            detail=end.detail,
            code=culprit and culprit.status and culprit.status.code,
            host=culprit and culprit.index,
            until=max(alive, default=None),
            progress=reporter and reporter.status and reporter.status.progress,
            progress_host=reporter and reporter.index,
            saved=all(host.status.saved for host in hosts if host.status and (host.reachable or host.exited)),
            cause=end.cause,
            frozen=end.frozen,
        )
        if left_out := sorted({name for host in hosts if host.status for name in host.status.left_out}):
            log.warning("Too large to save unasked, so only on the hosts: %s. Use tpus collect.", ", ".join(left_out))

    def _hold_budget(self) -> float | None:
        spec = self.stint.spec
        return meter.hold_budget(self.store, self.site.cluster, spec.budget, spec.since, self.clock.now())

    def _withdraw_release(self) -> None:
        """Under --down, hosts that took a preemption for a crash have asked for their release."""
        self.store.delete(LeaseKeys(self.site.cluster.lease.id).order("idle"))

    def _while_replacing(self) -> None:
        """Waiting for machines costs nothing, so the budget's end moves on with the clock."""
        with suppress(LauncherError, OSError):
            self._hold_budget()
            if self.observer.cancel_grace(self.stint) is not None:
                self.site.stop_waiting()

    def _replace(self, discard: str) -> None:
        self.record(events.Replacing, discard=discard)
        self._withdraw_release()
        self._hold_budget()
        try:
            with phase("Replacing the machines"), self.clock.every(BEAT_EVERY, self._while_replacing):
                self.site.replace(discard)
        except (NoCapacity, Unavailable) as error:
            wait = recovery.back_off(len(self.stint.postponed), self.patience)
            self.record(events.Postponed, reason=str(error), until=self.clock.now() + wait)
        except LauncherError as error:
            after = recovery.decide(
                self.stint, self.observer.observe(self.stint, True), self.patience, self.clock.now()
            )
            if isinstance(after, Finish):  # a cancel or a limit is the better explanation
                self._finish(after)
            elif isinstance(error, Released):
                self._finish(Finish(Verdict.CANCELLED, str(error)))
            else:
                self._finish(Finish(Verdict.FAILED, f"the machines could not be replaced: {error}"))
        else:
            self.record(events.Replaced, zone=self.site.cluster.zone)

    def _launch(self) -> None:
        """The first attempt and every later one."""
        history, run, cluster = self.journal.history, self.journal.run, self.site.cluster
        if history.watcher != self.presence.id:
            self.record(events.Watching)
        if other := claim(self.store, cluster.owner, run):
            return self._finish(Finish(Verdict.FAILED, f"{cluster.stack} is busy with run {other}"))
        complete, torn = checkpoints.latest(self.store, run)  # a first attempt too: it may have been seeded
        if torn:
            steps = ", ".join(str(checkpoint.step) for checkpoint in torn[:5])
            log.warning("Checkpoint %s has no %s, so it is left alone and not used.", steps, checkpoints.MARKER)
        lease, attempt, nonce = cluster.lease, len(history.attempts) + 1, os.urandom(4).hex()
        if history.attempts:
            self._withdraw_release()
        timing = {"resume_step": complete and complete.step, "budget_stop": self._hold_budget()}
        order = {"run": run, "attempt": attempt, "opened": self.stint.number, "commit": self.journal.next_number}
        order |= {"nonce": nonce, "deadline_stop": lease.deadline and save_before(lease.opened, lease.deadline)}
        try:
            try:
                with phase("Preparing the hosts"):
                    hosts = self.site.arm(order | timing)
            except LauncherError as error:
                return self.record(events.Aborted, reason=str(error), refused=getattr(error, "refused", False))
            place = {"hosts": hosts, "accelerator": cluster.accelerator, "zone": cluster.zone}
            self.record(events.Started, attempt=attempt, nonce=nonce, **place, **timing)
            self.site.go()
        finally:
            self.site.disarm()
        return None

    def _finish(self, finish: Finish) -> None:
        spec = self.stint.spec
        release = spec.down or finish.cause == "budget"
        self.record(
            events.Finished,
            verdict=finish.verdict,
            detail=finish.detail,
            code=finish.code,
            release=release,
            cause=finish.cause,
        )

    def _close(self) -> None:
        stint, cluster, run = self.stint, self.site.cluster, self.journal.run
        assert stint.finished
        release, problem = stint.finished.release, ""
        if release:
            last = self.journal.history.events[-1]
            if not (isinstance(last, events.Closing) and last.by == self.presence.id):
                self.record(events.Closing)
            self.site.observe()
        needed = bool(release or stint.spec.budget)
        ours = needed and not self.site.superseded and holder(self.store, cluster.owner) in (None, run)
        if release and ours:
            end = stint.last_end
            if end and not end.saved:
                try:
                    self.site.save(run, stint.attempts[-1].number, stint.spec.collect)
                except LauncherError as error:
                    if stint.finished.verdict != Verdict.OVER_BUDGET:
                        problem = f"the machines were kept, as their outputs are not in the bucket: {error}"
            if not problem:
                self.site.release(destroy=stint.spec.down)
        if ours and stint.spec.budget and not problem and (release or not stint.spec.budget.shared):
            self.store.delete(LeaseKeys(cluster.lease.id).order("budget"))
        self.record(events.Closed, released=release and ours and not problem, problem=problem)
