"""Carrying out a watcher's decisions. Each is recorded before it takes effect, and can be repeated."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from launcher.cluster import MachineState
from launcher.common.errors import (
    BrokenMachine,
    InUse,
    LauncherError,
    NoCapacity,
    Released,
    Unavailable,
    UsageError,
    bookkeeping,
    is_permanent,
)
from launcher.common.naming import slug
from launcher.common.progress import log, phase
from launcher.common.records import encode
from launcher.cost import budget
from launcher.history import events
from launcher.history.events import Verdict
from launcher.history.journal import Journal, claim, holder
from launcher.history.presence import BEAT_EVERY, Presence
from launcher.history.state import History, Submission
from launcher.history.status import Stop, progress_host
from launcher.host.layout import LeaseKeys
from launcher.host.limits import save_before
from launcher.host.text import pack
from launcher.machines.interface import Move
from launcher.runs import actions, announce, decide, handover
from launcher.runs.actions import Action, Begin, CloseRun, EndAttempt, FinishRun, Launch, Provision, Replace
from launcher.runs.checkpoints import finding
from launcher.runs.checkpoints.repair import repair
from launcher.runs.observer import Observer
from launcher.runs.symptoms import lost_files


class Overtaken(Exception):
    """Someone else wrote the next event, so what was decided no longer holds."""


class Executor:
    def __init__(self, journal: Journal, observer: Observer, presence: Presence) -> None:
        self.journal, self.bucket, self.observer, self.presence = journal, journal.bucket, observer, presence
        self.driver, self.clock, self.timeouts = observer.driver, observer.clock, observer.timeouts
        self.told = History(journal.history.events)
        self.quiet = False

    @property
    def submission(self) -> Submission:
        return self.journal.history.submission

    def record(self, kind: Callable[..., events.Event], **fields: Any) -> None:
        self.presence.enter(self.clock.now())
        if not self.journal.append(kind(at=self.clock.now(), by=self.presence.id, **fields)):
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

    def perform(self, action: Action) -> None:
        match action:
            case actions.Stop(cause, grace, detail):
                self.record(events.Stopping, cause=cause, grace=grace, detail=detail)
                self.stop_hosts(Stop(cause=cause, grace=grace))
            case EndAttempt():
                self._end(action)
            case Begin():
                self._begin(action)
            case Provision():
                self._provision()
            case Replace():
                self._replace(action)
            case Launch():
                self._launch()
            case FinishRun():
                self._finish(action)
            case CloseRun(tear_down):
                self._close(tear_down)

    def stop_hosts(self, stop: Stop) -> None:
        """Through the bucket, which reaches hosts that SSH cannot, and over SSH, which is quicker."""
        if attempt := self.submission.live:
            try:
                self.bucket.create(self.journal.keys.stop(attempt.number), encode(stop))
            finally:
                self.driver.signal(self.journal.run, attempt.number, stop)

    def _end(self, end: EndAttempt) -> None:
        hosts, now = self.observer.hosts, self.clock.now()
        if not all(host.exited for host in hosts):
            self.stop_hosts(Stop(cause="lost", grace=0))  # for a host that comes back to life
        if end.verdict != Verdict.SUCCEEDED and (attempt := self.submission.live):
            repair(self.bucket, self.journal.run, attempt.number, hosts, attempt.started.at, now)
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
            unsaved_hosts=tuple(host.index for host in hosts if host.status is None or not host.status.saved),
            cause=end.cause,
            frozen=end.frozen,
            lost=lost_files(hosts),
        )

    def _schedule_budget_release(self) -> float | None:
        spec = self.submission.spec
        return budget.schedule_budget_release(
            self.bucket, self.driver.cluster, spec.budget, spec.since, self.clock.now()
        )

    def _withdraw_release(self) -> None:
        """Under --down, hosts ask for their release after a run, and after a preemption that they took for a crash."""
        self.bucket.delete(LeaseKeys(self.driver.cluster.lease.id).order("idle"))

    def _while_replacing(self) -> None:
        """Waiting for machines costs nothing, so the budget's end moves on with the clock."""
        with suppress(LauncherError, OSError):
            self._schedule_budget_release()
            if self.observer.cancel(self.submission):
                self.driver.stop_waiting()

    def _postpone(self, error: LauncherError) -> None:
        cause = "capacity" if isinstance(error, NoCapacity) else "outage" if isinstance(error, Unavailable) else "error"
        wait = decide.back_off(len(self.submission.postponed), self.timeouts)
        self.record(events.Postponed, reason=str(error), until=self.clock.now() + wait, cause=cause)

    def take_over(self) -> None:
        if self.journal.history.watcher != self.presence.id:
            self.record(events.Watching)
        self.presence.enter(self.clock.now())

    def _check_turn(self) -> None:
        """A watcher that slept in the middle of a long action must not undo the work of one that took over."""
        if self.journal.refresh().watcher != self.presence.id:
            raise Overtaken

    def _claim_stack(self) -> bool:
        """False if another run has the stack. That ends this one, or sends it back to the queue."""
        cluster = self.driver.cluster
        other = claim(self.bucket, cluster.owner, self.journal.run)
        if other and self.submission.is_from_queue and not self.submission.attempts:
            self._open_again(self.submission.spec, queued=True)
        elif other:
            self._finish(FinishRun(Verdict.FAILED, f"{cluster.stack} is busy with run {other}"))
        return not other

    def _open_again(self, spec: events.Spec, queued: bool) -> None:
        opened = self.submission.opened
        self.record(events.Opened, spec=spec, entry=opened.entry, owners=opened.owners, queued=queued)

    def _begin(self, begin: Begin) -> None:
        """The run's time and its budget count from here."""
        spec = self.submission.spec
        cap = replace(spec.budget, usd=begin.share) if spec.budget and begin.share else spec.budget
        self.driver.follow(begin.cluster)
        spec = replace(spec, cluster=begin.cluster, since=self.clock.now(), budget=cap, down=self._is_to_destroy())
        self._open_again(spec, queued=False)

    def _provision(self) -> None:
        """A refusal ends the run only for `train` itself, whose user is there to hear of it."""
        self.take_over()
        if not self._claim_stack():
            return
        self._schedule_budget_release()
        if self.submission.is_from_queue:  # machines that it lacks are then made as after a preemption
            self._withdraw_release()
            self.record(events.Provisioned)
            return
        try:
            with self.clock.every(BEAT_EVERY, self._while_replacing):
                self.driver.provision(self._check_turn)
        except LauncherError as error:
            is_final = is_permanent(error) or isinstance(error, Released)
            if cancel := self.observer.cancel(self.submission):
                self._finish(FinishRun(Verdict.CANCELLED, cancel.detail))
            elif is_final or self.submission.opened.by == self.presence.id:
                self._finish(
                    FinishRun(Verdict.FAILED, str(error), error.exit_code, keep_machines=isinstance(error, InUse))
                )
            else:
                self._postpone(error)
        else:
            self.record(events.Provisioned)

    def _replace(self, action: Replace) -> None:
        if not (self.submission.attempts or self._claim_stack()):
            return
        self.record(events.Replacing, discard=action.discard)
        origin, tag = (
            self.driver.cluster.zone,
            slug(f"{self.submission.spec.id[:6]}-{len(self.journal.history.attempts)}"),
        )
        move = Move(keep=decide.disks_to_keep(self.submission, origin), tag=tag) if action.move else None
        self._withdraw_release()
        self._schedule_budget_release()
        try:
            doing = "Getting the machines" if self.submission.needs_first_machines else "Replacing the machines"
            with phase(doing), self.clock.every(BEAT_EVERY, self._while_replacing):
                self.driver.replace(action.discard, move, self._check_turn)
        except LauncherError as error:
            if not (is_permanent(error) or isinstance(error, Released)):
                self._postpone(error)
                return
            after = decide.decide(
                self.submission, self.observer.observe(self.submission, fresh=True), self.timeouts, self.clock.now()
            )
            if isinstance(after, FinishRun):  # a cancel or a limit is the better explanation
                self._finish(after)
            elif isinstance(error, Released):
                self._finish(FinishRun(Verdict.CANCELLED, str(error)))
            else:
                self._finish(decide.no_machines(self.submission, f": {error}"))
        else:
            zone = self.driver.cluster.zone
            moved = {"moved_from": origin, "kept_disks": move.keep} if move and zone != origin else {}
            self.record(events.Replaced, zone=zone, **moved)

    def _launch(self) -> None:
        """The first attempt and every later one."""
        history, run, cluster = self.journal.history, self.journal.run, self.driver.cluster
        self.take_over()
        lease, attempt, nonce = cluster.lease, len(history.attempts) + 1, os.urandom(4).hex()
        before = history.attempts[-1] if history.attempts else None
        if before or self.submission.is_from_queue:
            self._withdraw_release()
        if before and before.ended and (before.ended.unsaved_hosts or not before.ended.saved):
            try:
                self.driver.save_cut_off(run)
            except LauncherError as error:
                return self._abort(error)
        is_ours, resume = self.bucket.together(  # a first attempt may resume too, from a checkpoint that was uploaded
            self._claim_stack, lambda: finding.resume_point(self.bucket, self.submission.spec, before)
        )
        if not is_ours:
            return None
        shared = resume and resume.root == finding.CHECKPOINTS
        timing = {"resume_step": resume.step if shared else None, "budget_stop": self._schedule_budget_release()}
        launch = {"run": run, "attempt": attempt, "opened": self.submission.spec_event, "nonce": nonce}
        launch |= {"commit": self.journal.next_number}
        launch |= {"deadline_stop": lease.deadline and save_before(lease.opened, lease.deadline)}
        launch |= {"earlier_hosts": before and before.started.hosts}
        launch |= {"resume": resume and {"root": resume.root, "name": pack(resume.name), "step": resume.step}}
        try:
            try:
                spec = self.submission.spec
                if not self.submission.attempts:
                    spec = self.driver.complete(spec, before.spec if before else None)
                pinned = {"lock": spec.lock, "secrets": spec.secrets}
                with phase("Preparing the hosts"):
                    hosts = self.driver.prepare(launch | timing | pinned)
            except LauncherError as error:
                return self._abort(error)
            place = {"hosts": hosts, "accelerator": cluster.accelerator, "zone": cluster.zone}
            origin = pack(resume.label) if resume else ""
            self.record(events.Started, attempt=attempt, nonce=nonce, resumed_from=origin, **place, **timing, **pinned)
            self.driver.go()
        finally:
            self.driver.cancel_start()
        return None

    def _abort(self, error: LauncherError) -> None:
        refused, broken = getattr(error, "refused", False), isinstance(error, BrokenMachine)
        never_reached = not self.driver.has_reached_hosts
        self.record(events.Aborted, reason=str(error), refused=refused, broken=broken, never_reached=never_reached)

    def _finish(self, finish: FinishRun) -> None:
        spec, end, detail = self.submission.spec, self.submission.last_end, finish.detail
        if finish.lacks_machines and self.submission.needs_first_machines and spec.sweep and self._leave_sweep(detail):
            return
        if end and end.lost and end.saved:  # else the hosts are still there, and get another chance
            detail = f"{detail.rstrip('.')}. Not saved: {end.lost}".removeprefix(". ")
        release = not finish.keep_machines and (finish.cause == "budget" or self._is_to_destroy())
        told = {"verdict": finish.verdict, "detail": detail, "code": finish.code, "cause": finish.cause}
        self.record(events.Finished, **told, release=release)

    def _leave_sweep(self, reason: str) -> bool:
        """A stack that gets no machines takes no more of its sweep's runs. True if this one goes to another stack."""
        queue, name = self.driver.queue, self.submission.opened.entry
        entries = [entry for entry in queue.entries() if entry.name == name]
        queue.abandon(reason, self.clock.now(), entries)
        if has_others := queue.holds(self.journal.history):
            self._open_again(self.submission.spec, queued=True)
            self.driver.release(destroy=True)
        return has_others

    def _is_to_destroy(self) -> bool:
        return self.submission.spec.down or handover.is_down_owed(self.driver)

    def _close(self, tear_down: bool) -> None:
        submission, driver, run = self.submission, self.driver, self.journal.run
        assert submission.finished
        release, problem, kept, handed_over = submission.finished.release, "", False, False
        if release and tear_down:
            last = self.journal.history.events[-1]
            if not (isinstance(last, events.Closing) and last.by == self.presence.id):
                self.record(events.Closing)
            driver.observe()
        has_budget = submission.spec.budget and not submission.queued
        is_current = bool(release or has_budget) and not driver.superseded
        ours = is_current and holder(self.bucket, driver.cluster.owner) in (None, run)
        if release and tear_down and is_current and not ours and submission.queued:
            handover.owe_down(driver)
        unsaved = submission.last_end is not None and not submission.last_end.saved
        if unsaved or (release and tear_down and ours):
            try:
                problem, kept = self._save() if unsaved else ("", False)
                if release and tear_down and ours and not kept:
                    destroy, now = self._is_to_destroy(), self.clock.now()
                    handed_over = not handover.release_unless_needed(driver, now, destroy, self.journal.history)
            except UsageError:
                raise  # the fault is on this computer, so the run stays open for a watcher that can close it
            except LauncherError as error:
                if decide.may_retry_close(submission, self.timeouts, self.clock.now()):
                    self._postpone(error)
                    return
                problem, kept = (
                    f"its machines may still bill: {error}\nEnd them with: tpus down -s {driver.cluster.stack}",
                    True,
                )
        if kept:  # a later run's teardown would take the files
            with bookkeeping("cancel the queued runs"):
                handover.forgive_down(driver)
                driver.queue.abandon(f"the machines were kept after run {run}", self.clock.now())
        if ours and has_budget and not (kept or release):
            self.bucket.delete(LeaseKeys(driver.cluster.lease.id).order("budget"))
        if submission.needs_first_machines and not (submission.queued or release):
            with bookkeeping("end a lease that has no machines"):
                if driver.observe().state == MachineState.MISSING and not driver.superseded:
                    driver.park()
        self.record(events.Closed, released=release and ours and not (kept or handed_over), problem=problem)
        if submission.opened.entry and not submission.spec.sweep:
            with suppress(Unavailable):  # the cloud watcher then does it
                driver.queue.remove(submission.opened.entry, may_notify=bool(submission.spec.notify))

    def _save(self) -> tuple[str, bool]:
        """Have hosts that could not save try again. Returns what went wrong, and whether the machines must be kept."""
        submission, end = self.submission, self.submission.last_end
        assert submission.finished and end
        lost = f"these files are not in the bucket: {end.lost or 'the last that the job wrote'}"
        try:
            saved = self.driver.save(self.journal.run, submission.attempts[-1].number, submission.spec.collect)
        except LauncherError as error:
            if submission.finished.verdict == Verdict.OVER_BUDGET:
                return lost, False
            unanswered = submission.finished.release and not getattr(error, "refused", False)
            if unanswered and decide.may_retry_close(submission, self.timeouts, self.clock.now()):
                raise
            return f"the machines were kept, as {lost}. {error}", True
        return "" if saved >= set(end.unsaved_hosts) else lost, False
