"""What a watcher does next: `decide(submission, observation, timeouts, now)`. The first rule that matches wins."""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from launcher.cluster import GONE, Cluster, Lease, MachineState, Observed, ReleaseCause
from launcher.common.phrases import named_hosts
from launcher.common.units import duration
from launcher.history.events import Cancel, Verdict
from launcher.history.state import Attempt, Submission
from launcher.history.status import HostView, StopCause, progress_host
from launcher.host.limits import PEER_GRACE, SAVE_MARGIN, save_before
from launcher.machines import traits_of
from launcher.runs.actions import Action, Begin, CloseRun, EndAttempt, FinishRun, Launch, Provision, Replace, Stop, Wait
from launcher.runs.host_health import describe_silence
from launcher.runs.symptoms import TERMINATED, first_failure, silent_for, succeeded

FROZEN_RETRIES = 1  # on hosts that have also stopped writing to the bucket
SILENCE = 1800.0  # seconds after which the user hears of a job that prints no steps, and nothing else either
FULL_DISK = 1 << 20  # bytes
SETUP_RETRIES = 5  # in a recovery, where the same set-up has worked before
BROKEN_RETRIES = 2  # on a replacement that did not boot as it should
MOST_BAD_REPLACEMENTS = 3  # replacements in a row that are replaced in turn, because no job would start on them
_RELEASES: dict[ReleaseCause, tuple[Verdict, str]] = {
    "destroy": (Verdict.CANCELLED, "the stack was destroyed"),
    "stop": (Verdict.CANCELLED, "the machines were stopped"),
    "idle": (Verdict.CANCELLED, "the machines were released as idle"),
    "deadline": (Verdict.OVER_BUDGET, "the stack reached its maxHours"),
    "budget": (Verdict.OVER_BUDGET, "the run reached its --max-cost"),
}


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """Seconds."""

    poll: float = 3  # between looks at the hosts
    ask_cloud: float = 60  # between looks at the machines, while all is well
    stale: float = 90  # until a silent host counts as lost
    crash: float = 15  # after a crash, for the cloud to admit to a preemption
    lost: float = 180  # the same after a host went silent
    pending: float = 1800  # for a repair
    connect: float = 1800  # for hosts that the cloud calls ready to answer
    boot: float = 600  # the same for a replacement, which holds nothing yet, and so is given up sooner
    restart: float = 120  # for the zone of preempted GPU VMs to take them back
    slice: float = 600  # for a lost slice to be replaced while the others bill
    errors: float = 7200  # for a replacement to get past errors that are not known to be permanent
    close: float = 3600  # for a teardown to get past errors and outages
    retries: int = 6  # as well as any of those times that ends a run, since a laptop may have slept through it
    retry: float = 10  # the first back-off, which doubles
    longest_retry: float = 300


LOCAL = Timeouts(
    poll=0.2,
    ask_cloud=2,
    stale=15,
    crash=0.7,
    lost=10,
    pending=30,
    connect=15,
    boot=10,
    errors=60,
    close=30,
    retries=2,
    retry=1,
    longest_retry=5,
)


def timeouts_for(cluster: Cluster) -> Timeouts:
    return Timeouts() if traits_of(cluster).is_cloud else LOCAL


@dataclass(frozen=True, kw_only=True)
class Observation:
    lease: Lease
    machines: Observed
    hosts: tuple[HostView, ...] = ()
    release: ReleaseCause | None = None
    cancel: Cancel | None = None
    spent: float = 0.0  # as the budget counts it
    # Seconds since a write to the checkpoint folder. It is looked up only for a job that exited on SIGTERM.
    checkpoint_age: float | None = None


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a queued run stands."""

    cancel: Cancel | None = None
    dropped: str = ""  # why its turn can never come
    turn: Begin | None = None  # set once it has come


def in_queue(place: Place) -> Action:
    if place.cancel or place.dropped:
        return FinishRun(Verdict.CANCELLED, place.cancel.detail if place.cancel else place.dropped)
    return place.turn or Wait()


def decide(submission: Submission, seen: Observation, timeouts: Timeouts, now: float) -> Action:
    if submission.finished:
        return closing(submission, now)
    if submission.live:
        return _During(submission, submission.live, seen, timeouts, now).decide()
    return concluded(submission) or _between_attempts(submission, seen, timeouts, now)


def released(cause: ReleaseCause, cancel: Cancel | None = None) -> FinishRun:
    """`down` and `stop` cancel the run before they release its machines, and the cancel says who gave the command."""
    verdict, detail = _RELEASES[cause]
    return FinishRun(verdict, cancel.detail if cancel and cause in ("destroy", "stop") else detail, cause=cause)


def back_off(tries: int, timeouts: Timeouts) -> float:
    return min(timeouts.retry * 2 ** min(tries, 10), timeouts.longest_retry)


def closing(submission: Submission, now: float) -> CloseRun | Wait:
    return Wait() if submission.postponed and now < submission.postponed[-1].until else CloseRun()


def may_retry_close(submission: Submission, timeouts: Timeouts, now: float) -> bool:
    failed = submission.postponed
    return len(failed) < timeouts.retries or now - failed[0].at < timeouts.close


def disks_to_keep(submission: Submission, zone: str) -> tuple[int, ...]:
    """The hosts whose disks in `zone` must outlast a move to another zone.

    Machines that were to outlive the run may also hold files that their user made by hand.
    """
    first, end = submission.spec.cluster, submission.last_end
    if zone == first.zone and not submission.spec.down:
        return tuple(host.index for host in first.hosts)
    return end.unsaved_hosts if end and submission.attempts[-1].started.zone == zone else ()


def _limit(submission: Submission, seen: Observation, now: float) -> Literal["budget", "deadline"] | None:
    lease, budget = seen.lease, submission.spec.budget
    if budget and seen.spent >= budget.usd:
        return "budget"
    if lease.deadline and now >= save_before(lease.opened, lease.deadline):
        return "deadline"
    return None


def _unknown(seen: Observation) -> Wait | None:
    if seen.machines.state == MachineState.UNKNOWN:
        return Wait(f"The cloud gave no answer, so nothing is changed: {seen.machines.detail}")
    return None


class _During:
    """The rules for an attempt that has no verdict yet."""

    def __init__(
        self, submission: Submission, attempt: Attempt, seen: Observation, timeouts: Timeouts, now: float
    ) -> None:
        self.submission, self.attempt, self.seen, self.timeouts, self.now = submission, attempt, seen, timeouts, now
        self.hosts, self.state = hosts, state = seen.hosts, seen.machines.state
        stopping = attempt.stopping
        self.causes = {host.status.cause for host in hosts if host.status} | {stopping.cause if stopping else None}
        self.culprit = None if self.causes & {"notice", "signal", "expiry"} else first_failure(hosts)
        self.crashed = self.culprit is not None and all(host.exited for host in hosts)
        # Just after the start, a host may have no status only because the word to go has yet to reach it.
        starting = now - attempt.started.at < timeouts.crash + timeouts.poll and state not in GONE
        self.vanished = [h.index for h in hosts if h.vanished and not (starting and h.status is None)]
        self.cut_off = [h.index for h in hosts if not (h.reachable or h.exited)]
        self.silent = [index for index in self.cut_off if hosts[index].silent > timeouts.stale or state in GONE]
        awaited = [host for host in hosts if not host.exited and host.index not in self.vanished + self.silent]
        overdue = stopping is not None and now > stopping.at + stopping.grace + timeouts.lost
        self.settled = not awaited or (overdue and not any(h.status and h.status.state == "saving" for h in awaited))

    def decide(self) -> Action:
        if succeeded(self.hosts):
            return EndAttempt(Verdict.SUCCEEDED)
        return (
            self.released()
            or self.told_to_end()
            or self.expired()
            or _unknown(self.seen)
            or self.preempted()
            or self.host_lost()
            or self.still_running()
            or self.exited()
        )

    def stop(self, cause: StopCause, grace: float, detail: str = "") -> Action:
        stopping = self.attempt.stopping
        sooner = stopping is None or self.now + grace < stopping.at + stopping.grace - 1
        running = any(host.status and host.status.state == "running" for host in self.hosts)
        return Stop(cause, grace, detail) if sooner and running else Wait(settling=True)

    def failed(self) -> EndAttempt:
        host = self.culprit
        assert host and host.status
        detail, free = f"host {host.index} failed first, with exit code {host.status.code}", host.status.disk_free
        if host.status.detail:
            detail = f"on host {host.index}, {host.status.detail}"
        if free is not None and free < FULL_DISK:
            detail += ". Its disk is full, so its log may lack the end"
        return EndAttempt(Verdict.FAILED, detail, host)

    def released(self) -> Action | None:
        cause = self.seen.release or ("stop" if self.state == MachineState.STOPPED else None)
        if cause is None:
            return None
        if not self.settled and any(host.reachable for host in self.hosts):
            return self.stop(cause if cause in ("budget", "deadline") else "cancelled", SAVE_MARGIN)
        if self.crashed and not self.causes & {"cancelled", "budget", "deadline"}:
            return self.failed()
        if "stalled" in self.causes:
            return self.stalled()
        finish = released(cause, self.seen.cancel)
        return EndAttempt(finish.verdict, finish.detail, cause=cause)

    def told_to_end(self) -> Action | None:
        if self.crashed and not self.causes & {"cancelled", "budget", "deadline"}:
            return None  # it had failed before anyone said so
        if cancel := self.seen.cancel:
            return self.cancelled(cancel.detail, cancel.grace)
        if "cancelled" in self.causes:
            return self.cancelled("its hosts were told to stop", SAVE_MARGIN)
        for limit in ("budget", "deadline"):
            if limit in self.causes or limit == _limit(self.submission, self.seen, self.now):
                is_unseen = self.state == MachineState.UNKNOWN and not all(host.reachable for host in self.hosts)
                if limit not in self.causes and is_unseen:
                    return None  # billing may have ended unseen; hosts that live know the limit themselves
                return EndAttempt(*_RELEASES[limit], cause=limit) if self.settled else self.stop(limit, SAVE_MARGIN)
        return None

    def cancelled(self, detail: str, grace: float) -> Action:
        return EndAttempt(Verdict.CANCELLED, detail) if self.settled else self.stop("cancelled", grace, detail)

    def expired(self) -> Action | None:
        """The hosts know that time themselves, so the job saves with no watcher too."""
        save_at = self.seen.machines.save_at
        if "expiry" not in self.causes and (self.crashed or save_at is None or self.now < save_at):
            return None
        detail = "the machines' flex-start time is up"
        return EndAttempt(Verdict.PREEMPTED, detail, expired=True) if self.settled else self.stop("expiry", SAVE_MARGIN)

    def preempted(self) -> Action | None:
        if not (self.state in GONE or (self.state == MachineState.PENDING and self.settled)):
            return None
        since, ends = self.seen.machines.since, [host.status.ended or 0 for host in self.hosts if host.status]
        if self.crashed and since and since > max(ends) + self.timeouts.lost:
            return self.failed()
        detail = f"the cloud reports {self.seen.machines.detail or self.state.value}"
        return EndAttempt(Verdict.PREEMPTED, detail) if self.settled else self.stop("lost", PEER_GRACE, detail)

    def host_lost(self) -> Action | None:
        if not (self.vanished or self.silent):
            return None
        detail = (
            f"{named_hosts(self.vanished)} lost the job" if self.vanished else f"{named_hosts(self.silent)} went silent"
        )
        if not self.settled:
            return self.stop("lost", PEER_GRACE, detail)
        if any(self.hosts[index].silent < self.timeouts.stale + self.timeouts.lost for index in self.silent):
            return Wait(f"{detail.capitalize()}. Waiting for the cloud to say why.", settling=True)
        return EndAttempt(Verdict.PREEMPTED, detail, frozen=bool(self.silent))

    def still_running(self) -> Action | None:
        if self.settled:
            return None
        if self.culprit:
            return self.stop("failed", PEER_GRACE, f"host {self.culprit.index} failed")
        if self.cut_off:
            return Wait(f"No answer over SSH from {named_hosts(self.cut_off)}. The job goes on regardless.")
        if not progress_host(self.hosts) and (silence := silent_for(self.hosts)) > SILENCE:
            reached = SILENCE * 2 ** int(math.log2(silence / SILENCE))  # so that it is said once for each doubling
            return Wait(describe_silence(self.hosts, reached), title=f"{self.submission.spec.run} is silent")
        has_ended = not any(host.status and host.status.state == "running" for host in self.hosts)
        return Wait(settling=any(self.causes) or has_ended)

    def stalled(self) -> EndAttempt:
        """The hosts' own supervisors find a stall, and end the job."""
        details = (host.status.detail for host in self.hosts if host.status and host.status.cause == "stalled")
        return EndAttempt(Verdict.STALLED, max(details, default=""))

    def exited(self) -> Action:
        """A preemption first looks like a crash, so the cloud gets time to report one."""
        hosts, timeouts = self.hosts, self.timeouts
        if "stalled" in self.causes:
            return self.stalled()
        ago = min((h.age(h.status.ended) for h in hosts if h.status and h.status.ended), default=float("inf"))
        wait = timeouts.crash if all(host.reachable for host in hosts) else timeouts.lost
        if ago < (timeouts.pending if any(host.status and host.status.doomed for host in hosts) else wait):
            return Wait(settling=True)
        if self.culprit and self.culprit.status and "lost" not in self.causes:
            just_saved = self.seen.checkpoint_age is not None and self.seen.checkpoint_age < ago + SAVE_MARGIN
            if not (self.culprit.status.code == TERMINATED and just_saved):
                return self.failed()
        for host in hosts:
            if host.status and host.status.cause == "lost" and host.status.detail:
                return EndAttempt(Verdict.PREEMPTED, f"on host {host.index}, {host.status.detail}")
        return EndAttempt(Verdict.PREEMPTED, "the job was interrupted by a signal")


def concluded(submission: Submission) -> FinishRun | None:
    """The run's verdict, where the last attempt's settles it whatever the machines are doing."""
    end, policy = submission.last_end, submission.spec.policy
    if end is None:
        return None
    used, allowed = {
        Verdict.PREEMPTED: (submission.preemptions, policy.preemptions),
        Verdict.FAILED: (submission.count(Verdict.FAILED), policy.restarts),
        Verdict.STALLED: (submission.count(Verdict.STALLED), policy.stalls),
    }.get(end.verdict, (1, 0))
    if used <= allowed:
        return None
    detail = end.detail + (f", and its {allowed} retries are used up" if allowed else "")
    return FinishRun(end.verdict, detail, end.code, end.cause)


def _between_attempts(submission: Submission, seen: Observation, timeouts: Timeouts, now: float) -> Action:
    state, generation = seen.machines.state, seen.machines.generation
    if seen.cancel:
        return FinishRun(Verdict.CANCELLED, seen.cancel.detail)
    if submission.awaits_up:
        undone = ("budget", "idle") if submission.is_from_queue else ("stop",)
        if seen.release and seen.release not in undone:
            return released(seen.release)
        return _pause_between_tries(submission, timeouts, now) or Provision()
    # A limit has stopped these machines while the run was in the queue.
    to_restart = state == MachineState.STOPPED and submission.needs_first_machines and _keeps_disks(submission)
    if seen.release or (state == MachineState.STOPPED and not (submission.replacing or to_restart)):
        return released(seen.release or "stop")
    if wait := _unknown(seen):
        return wait
    if limit := _limit(submission, seen, now):
        return released(limit)
    if to_restart and not submission.replacing:
        return Replace(generation)
    if (save_at := seen.machines.save_at) and now >= save_at - timeouts.stale and not submission.replacing:
        return Replace(generation, expired=True)
    if state in GONE or submission.replacing:
        if submission.preemptions + (not submission.loss_counted) > submission.spec.policy.preemptions:
            return FinishRun(Verdict.PREEMPTED, "the machines were preempted, and --max-preemptions is used up")
        return _replacement(submission, timeouts, now)
    if state == MachineState.PENDING:
        waited = now - (submission.replaced or submission.last_end or submission.opened).at
        return Replace(generation) if waited > timeouts.pending else Wait(f"The machines are {seen.machines.detail}.")
    return _after_false_starts(submission, generation, timeouts, now) if submission.aborts else Launch()


def _keeps_disks(submission: Submission) -> bool:
    return traits_of(submission.spec.cluster).keeps_disk


def _pause_between_tries(submission: Submission, timeouts: Timeouts, now: float) -> Wait | FinishRun | None:
    """Capacity and the end of an outage are waited for without limit. Errors are retried for a bounded time."""
    postponed = submission.postponed
    since_capacity = takewhile(lambda each: each.cause != "capacity", reversed(postponed))
    errors = [each for each in since_capacity if each.cause == "error"]  # the latest first
    if len(errors) > timeouts.retries and (lasted := errors[0].at - errors[-1].at) > timeouts.errors:
        return no_machines(submission, f" in {duration(lasted)}: {errors[0].reason}")
    return Wait() if postponed and now < postponed[-1].until else None


def no_machines(submission: Submission, reason: str) -> FinishRun:
    verb = "created" if submission.awaits_up or submission.needs_first_machines else "replaced"
    return FinishRun(Verdict.FAILED, f"the machines could not be {verb}{reason}", lacks_machines=True)


def _replacement(submission: Submission, timeouts: Timeouts, now: float) -> Action:
    discard, postponed = submission.replacing.discard if submission.replacing else "", submission.postponed
    waited = postponed[-1].until - postponed[0].at if postponed else 0
    has_slices = submission.spec.cluster.slices > 1
    move = waited >= timeouts.restart if _keeps_disks(submission) else has_slices and waited >= timeouts.slice
    return _pause_between_tries(submission, timeouts, now) or Replace(discard, move)


def _after_false_starts(submission: Submission, generation: str, timeouts: Timeouts, now: float) -> Action:
    aborts, last, end = submission.aborts, submission.aborts[-1], submission.last_end
    if last.refused and now - last.at < timeouts.crash:
        return Wait(settling=True)  # a preemption first looks like a failed set-up, too
    # Machines that an earlier run has left are given up like a replacement, unless they were to outlive the queue.
    is_disposable = submission.replaced or (submission.needs_first_machines and submission.spec.down)
    if is_disposable and _is_bad_replacement(submission, timeouts):
        if submission.bad_replacements < MOST_BAD_REPLACEMENTS:
            return Replace(generation)
        return FinishRun(
            Verdict.FAILED,
            f"No job would start on {submission.bad_replacements + 1} replacements in a row.\n{last.reason}",
        )
    if last.refused:
        # Only a fault that cannot be in what the user asked for is worth another try.
        may_pass = submission.attempts or (is_disposable and last.broken)
        if sum(abort.refused for abort in aborts) > (SETUP_RETRIES if may_pass else 0):
            return FinishRun(Verdict.FAILED, last.reason)
    elif end and end.frozen and not submission.replaced and len(aborts) > FROZEN_RETRIES:
        return Replace(generation)  # neither SSH nor a heartbeat, whatever the cloud says
    elif _has_tried_long_enough(submission, timeouts):
        return FinishRun(Verdict.FAILED, last.reason)
    return Launch() if now - last.at >= back_off(len(aborts) - 1, timeouts) / 2 else Wait(settling=True)


def _has_tried_long_enough(submission: Submission, timeouts: Timeouts) -> bool:
    """Whether to give up on hosts that do not answer.

    If `train` itself has never reached them, a firewall or a key is the likely cause, and its user is there to hear so.
    """
    aborts, lasted = submission.aborts, submission.aborts[-1].at - submission.aborts[0].at
    is_first_start = not (submission.attempts or submission.replaced or submission.is_from_queue)
    if is_first_start and all(abort.never_reached and abort.by == submission.opened.by for abort in aborts):
        return len(aborts) > 1 and lasted > timeouts.stale
    return len(aborts) > timeouts.retries and lasted > timeouts.connect


def _is_bad_replacement(submission: Submission, timeouts: Timeouts) -> bool:
    """Whether a replacement has had its chance: it booted badly, does not answer, or fails a set-up that has worked."""
    aborts = submission.aborts
    if sum(abort.broken for abort in aborts) > BROKEN_RETRIES:
        return True
    if aborts[-1].refused:
        return bool(submission.attempts) and sum(abort.refused for abort in aborts) > SETUP_RETRIES
    patience = timeouts.boot if submission.replaced else timeouts.connect  # machines from an earlier run have worked
    return len(aborts) > BROKEN_RETRIES + 1 and aborts[-1].at - aborts[0].at > patience
