"""Carrying out a watcher's decisions. Each is recorded before it takes effect, and can be repeated."""

import os
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from launcher.cluster import Candidate
from launcher.common.errors import (
    BrokenMachine,
    InUse,
    LauncherError,
    Released,
    is_permanent,
)
from launcher.common.naming import slug
from launcher.common.progress import phase
from launcher.common.records import encode
from launcher.cost import budget
from launcher.history import events
from launcher.history.claims import claim
from launcher.history.events import Verdict
from launcher.history.presence import BEAT_EVERY
from launcher.history.status import Stop, progress_host
from launcher.host.layout import LeaseKeys
from launcher.host.limits import save_before
from launcher.host.text import pack
from launcher.machines import traits_of
from launcher.machines.interface import Move
from launcher.runs import actions, closing, decide, handover
from launcher.runs.actions import Action, Begin, CloseRun, EndAttempt, FinishRun, Launch, Provision, Replace
from launcher.runs.checkpoints import finding
from launcher.runs.checkpoints.repair import repair
from launcher.runs.recorder import Recorder
from launcher.runs.symptoms import lost_files


class Executor(Recorder):
    free_after: int | None = None  # for the first claim on the stack: see `claim`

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
                closing.close(self, tear_down)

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
        record = partial(
            self.record,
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
            expired=end.expired,
            lost=lost_files(hosts),
        )
        if end.verdict != Verdict.SUCCEEDED:
            return record()
        # The run is over too, and the user may be waiting to start the next, so these two requests go at once.
        _, is_to_destroy = self.bucket.together(record, partial(handover.is_to_destroy, self.driver, self.submission))
        if finish := decide.concluded(self.submission):
            self._finish(finish, is_to_destroy)

    def _schedule_budget_release(self, any_may_win: bool = False) -> float | None:
        """Until it is known which candidate gives the machines, the dearest one counts."""
        spec, cluster = self.submission.spec, self.driver.cluster
        if any_may_win and cluster.candidates:
            dearest = max((each.price for each in cluster.candidates), key=lambda price: price.for_budget or 0)
            cluster = replace(cluster, price=dearest)
        return budget.schedule_budget_release(self.bucket, cluster, spec.budget, spec.since, self.clock.now())

    def _withdraw_release(self) -> None:
        """Under --down, hosts ask for their release after a run, and after a preemption that they took for a crash."""
        self.bucket.delete(LeaseKeys(self.driver.cluster.lease.id).order("idle"))

    def _while_replacing(self) -> None:
        """Waiting for machines costs nothing, so the budget's end moves on with the clock."""
        with suppress(LauncherError, OSError):
            self._schedule_budget_release(any_may_win=True)
            if self.observer.cancel(self.submission):
                self.driver.stop_waiting()

    def _claim_stack(self) -> bool:
        """False if another run has the stack. That ends this one, or sends it back to the queue."""
        cluster, free_after, self.free_after = self.driver.cluster, self.free_after, None
        other = claim(self.bucket, cluster.owner, self.journal.run, self.submission.spec_event, free_after)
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
        spec = replace(
            spec,
            cluster=begin.cluster,
            since=self.clock.now(),
            budget=cap,
            down=handover.is_to_destroy(self.driver, self.submission),
        )
        self._open_again(spec, queued=False)

    def _provision(self) -> None:
        """A refusal ends the run only for `train` itself, whose user is there to hear of it."""
        self.take_over()
        if not self._claim_stack():
            return
        self._schedule_budget_release(any_may_win=True)
        if self.submission.is_from_queue:  # machines that it lacks are then made as after a preemption
            self._withdraw_release()
            self.record(events.Provisioned)
            return
        try:
            with self.clock.every(BEAT_EVERY, self._while_replacing):
                self.driver.provision(self.check_turn)
        except LauncherError as error:
            is_final = is_permanent(error) or isinstance(error, Released)
            if cancel := self.observer.cancel(self.submission):
                self._finish(FinishRun(Verdict.CANCELLED, cancel.detail))
            elif is_final or self.submission.opened.by == self.presence.id:
                self._finish(
                    FinishRun(Verdict.FAILED, str(error), error.exit_code, keep_machines=isinstance(error, InUse))
                )
            else:
                self.postpone(error)
        else:
            self.record(events.Provisioned)

    def _replace(self, action: Replace) -> None:
        if not (self.submission.attempts or self._claim_stack()):
            return
        self.record(events.Replacing, discard=action.discard, expired=action.expired)
        origin, attempts = self.driver.cluster, self.journal.history.attempts
        keep = decide.disks_to_keep(self.submission, origin.zone) if traits_of(origin).keeps_disk else ()
        move = Move(keep=keep, tag=slug(f"{self.submission.spec.id[:6]}-{len(attempts)}")) if action.move else None
        self._withdraw_release()
        self._schedule_budget_release(any_may_win=True)
        try:
            doing = "Getting the machines" if self.submission.needs_first_machines else "Replacing the machines"
            doing = f"Looking for {origin.name}" if origin.existing else doing
            with phase(doing), self.clock.every(BEAT_EVERY, self._while_replacing):
                self.driver.replace(action.discard, move, self.check_turn)
        except LauncherError as error:
            if not (is_permanent(error) or isinstance(error, Released)):
                self.postpone(error)
                return
            self.observer.poll(self.submission)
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
            cluster, told = self.driver.cluster, dict[str, object]()
            if move and cluster.place != origin.place:
                told |= {"moved_from": origin.zone, "kept_disks": move.keep}
            if self.submission.attempts and cluster.accelerator != (had := attempts[-1].started.accelerator):
                got = Candidate(accelerator=cluster.accelerator, zone=cluster.zone, price=cluster.price)
                told |= {"changed_from": had, "now": got}
            self.record(events.Replaced, zone=cluster.zone, **told)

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
        spec = self.submission.spec
        is_ours, resume, has_budget = self.bucket.together(
            self._claim_stack,
            lambda: finding.resume_point(self.bucket, spec, before),  # a first attempt may have an uploaded checkpoint
            lambda: spec.budget or self.bucket.exists(LeaseKeys(lease.id).order("budget")),  # or an earlier run's
        )
        if not is_ours:
            return None
        shared = resume and resume.root == finding.CHECKPOINTS
        budget_stop = self._schedule_budget_release() if has_budget else None
        timing = {"resume_step": resume.step if shared else None, "budget_stop": budget_stop}
        launch = {"run": run, "attempt": attempt, "opened": self.submission.spec_event, "nonce": nonce}
        launch |= {"commit": self.journal.next_number}
        launch |= {"deadline_stop": lease.deadline and save_before(lease.opened, lease.deadline)}
        launch |= {"save_at": self.driver.observe().save_at if cluster.flex_start else None}
        launch |= {"earlier_hosts": before and before.started.hosts}
        launch |= {"resume": resume and {"root": resume.root, "name": pack(resume.name), "step": resume.step}}
        try:
            try:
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

    def _finish(self, finish: FinishRun, is_to_destroy: bool | None = None) -> None:
        """`is_to_destroy` is looked up unless the caller has done so."""
        spec, end, detail = self.submission.spec, self.submission.last_end, finish.detail
        if finish.lacks_machines and self.submission.needs_first_machines and spec.sweep and self._leave_sweep(detail):
            return
        if end and end.lost and end.saved:  # else the hosts are still there, and get another chance
            detail = f"{detail.rstrip('.')}. Not saved: {end.lost}".removeprefix(". ")
        if is_to_destroy is None and not (finish.keep_machines or finish.cause == "budget"):
            is_to_destroy = handover.is_to_destroy(self.driver, self.submission)
        release = not finish.keep_machines and bool(finish.cause == "budget" or is_to_destroy)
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
