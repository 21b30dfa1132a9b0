import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from launcher.cluster import Lease, MachineState, Observed
from launcher.history import events
from launcher.history.events import Budget, Policy, Verdict
from launcher.history.state import History
from launcher.history.status import HostView, Progress, Status
from launcher.runs.actions import CloseRun, EndAttempt, FinishRun, Launch, Replace, Stop, Wait
from launcher.runs.decide import Observation, Timeouts, decide
from tests.support import samples

NOW = 100_000.0
READY, UNKNOWN, PREEMPTED = MachineState.READY, MachineState.UNKNOWN, MachineState.PREEMPTED


def event(kind, at=0.0, **fields):
    return kind(at=at, by="me", **fields)


def started(attempt=1):
    place = {"hosts": 2, "accelerator": "v4-16", "zone": "z"}
    return event(events.Started, attempt=attempt, nonce="n", resume_step=None, budget_stop=None, **place)


def ended(verdict, **fields):
    return event(events.Ended, at=NOW - 1, verdict=verdict, **fields)


def running(quiet=0, progress=None):
    return Status(state="running", started=0, beat=NOW, active_at=NOW - quiet, progress=progress)


def exited(code, cause=None, ago=60):
    return Status(state="exited", started=0, beat=NOW, active_at=NOW - ago, ended=NOW - ago, code=code, cause=cause)


def stepping(step=50, total=None, gap=1):
    return Progress(step=step, total=total, loss="1", speed=None, at=0, first_step=1, first_at=0, longest_gap=gap)


def cut_off(silent, status=None):
    return {"reachable": False, "status": status or running(), "silent": silent}


def action(*hosts, state=READY, after=None, spec=None, deadline=None, **seen):
    history = History(
        [event(events.Opened, spec=samples.spec(**spec or {})), *([started()] if after is None else after)]
    )
    views = [host if isinstance(host, dict) else {"reachable": True, "status": host} for host in hosts]
    observation = Observation(
        lease=Lease(id="lease", opened=0, deadline=deadline),
        machines=Observed(state=state, generation="g"),
        hosts=tuple(HostView(index=index, **view) for index, view in enumerate(views)),
        **seen,
    )
    return decide(history.submission, observation, Timeouts(), NOW)


def test_success_needs_exit_zero_on_every_host_and_then_outranks_everything():
    assert action(exited(0), exited(0), state=UNKNOWN, release="destroy") == EndAttempt(Verdict.SUCCEEDED)
    assert action(exited(0), running()) == Wait()


@pytest.mark.parametrize(
    ("cause", "verdict"),
    [
        ("notice", Verdict.PREEMPTED),
        ("signal", Verdict.PREEMPTED),
        ("budget", Verdict.OVER_BUDGET),
        ("deadline", Verdict.OVER_BUDGET),
        ("cancelled", Verdict.CANCELLED),
        ("stalled", Verdict.STALLED),
    ],
)
def test_exit_zero_after_a_signal_is_an_interruption(cause, verdict):
    assert action(exited(0), exited(0, cause)).verdict == verdict


def test_a_job_that_saved_on_a_sigterm_of_its_own_is_resumed_and_one_that_did_not_has_failed():
    assert action(exited(143), exited(143), checkpoint_age=62).verdict == Verdict.PREEMPTED
    assert action(exited(143), exited(143)).verdict == Verdict.FAILED


def test_a_crash_that_a_dead_mount_explains_is_resumed_although_a_peer_failed_too():
    unmounted = replace(exited(1, "lost"), detail="its gcsfuse died")
    assert action(exited(134), unmounted) == EndAttempt(Verdict.PREEMPTED, "on host 1, its gcsfuse died")


def test_one_failure_stops_the_rest_and_the_first_real_one_is_blamed():
    assert action(running(), exited(3)).cause == "failed"
    assert action(exited(134, ago=61), exited(3, ago=60)).culprit.index == 1
    assert action(exited(1, ago=60), exited(3, ago=61)).culprit.index == 1
    assert action(exited(137, "failed", ago=70), exited(3)).culprit.index == 1


def test_a_crash_waits_for_the_cloud_to_admit_to_a_preemption():
    assert action(exited(1, ago=2), exited(1, ago=2)) == Wait(settling=True)
    assert isinstance(action(exited(1), cut_off(60)), Stop | Wait)
    assert action(exited(1), cut_off(60), state=PREEMPTED).verdict == Verdict.PREEMPTED


def test_lost_ssh_with_fresh_heartbeats_only_warns():
    assert "No answer over SSH from hosts 0-1" in action(cut_off(20), cut_off(20)).warning


def test_a_silent_host_stops_the_rest_and_ends_the_attempt_in_bounded_time():
    assert action(running(), cut_off(100)).cause == "lost"
    assert action(exited(137, "lost"), cut_off(100)).settling
    assert action(exited(137, "lost"), cut_off(300)).frozen


def test_a_host_that_has_no_trace_of_the_job_was_replaced_under_it():
    assert action(None, None).verdict == Verdict.PREEMPTED


def test_a_released_run_gets_to_save_and_is_never_brought_back():
    assert action(running(), running(), release="destroy") == Stop("cancelled", 120)
    gone = action(cut_off(5), cut_off(5), state=MachineState.MISSING, release="idle")
    assert gone.verdict == Verdict.CANCELLED
    between = action(state=MachineState.MISSING, after=[started(), ended(Verdict.PREEMPTED)], release="deadline")
    assert (type(between), between.verdict) == (FinishRun, Verdict.OVER_BUDGET)


def test_limits_stop_the_job_in_time_to_save():
    assert action(running(), running(), spec={"budget": Budget(usd=5)}, spent=5) == Stop("budget", 120)
    assert action(running(), running(), deadline=NOW + 299).cause == "deadline"
    assert action(running(), running(), deadline=NOW + 301) == Wait()


def test_a_stall_that_the_hosts_ended_is_a_stall_also_once_the_machines_are_released():
    for seen in ({}, {"release": "idle", "state": MachineState.MISSING}):
        assert action(exited(134, "stalled"), exited(134, "stalled"), **seen).verdict == Verdict.STALLED


def test_a_job_that_prints_no_steps_is_worth_a_notification_each_time_that_its_silence_doubles():
    assert action(running(1700), running(9000)) == action(running(9000, stepping()), running(9000)) == Wait()
    first, same, doubled = (action(running(quiet), running(9000)) for quiet in (1900, 3500, 3700))
    assert (first == same != doubled, first.title.endswith("is silent")) == (True, True)
    assert "silent for 30m" in first.warning


def test_preemptions_and_crashes_have_separate_allowances():
    preempted, crashed = [started(), ended(Verdict.PREEMPTED)], [started(2), ended(Verdict.FAILED, code=3)]
    policy = {"policy": Policy(preemptions=1, restarts=1)}
    assert action(state=PREEMPTED, after=preempted, spec=policy) == Replace()
    assert action(after=preempted + crashed, spec=policy) == Launch()
    assert action(after=preempted + crashed * 2, spec=policy).code == 3
    assert action(state=PREEMPTED, after=preempted * 2, spec=policy).verdict == Verdict.PREEMPTED


def test_a_replacement_that_a_dead_watcher_began_is_finished_first():
    assert action(after=[started(), ended(Verdict.PREEMPTED), event(events.Replacing)]) == Replace()


def test_no_capacity_backs_off():
    tried = [started(), ended(Verdict.PREEMPTED), event(events.Replacing)]
    for until, expected in ((NOW + 1, Wait()), (NOW, Replace())):
        postponed = event(events.Postponed, reason="", until=until)
        assert action(state=MachineState.MISSING, after=[*tried, postponed]) == expected


def test_lost_ssh_alone_never_deletes_a_ready_machine():
    aborts = [event(events.Aborted, at=NOW - 4000 + 400 * n, reason="no SSH") for n in range(10)]
    assert action(after=[started(), ended(Verdict.PREEMPTED), *aborts]).verdict == Verdict.FAILED
    assert action(after=[started(), ended(Verdict.PREEMPTED, frozen=True), *aborts]) == Replace("g")


@pytest.mark.parametrize(
    ("never_reached", "other_watcher", "gives_up"), [(True, False, True), (False, False, False), (True, True, False)]
)
def test_a_first_start_fails_quickly_only_if_train_never_reached_the_hosts(never_reached, other_watcher, gives_up):
    aborts = [event(events.Aborted, at=NOW - ago, reason="no SSH", never_reached=never_reached) for ago in (200, 100)]
    chosen = action(after=[replace(abort, by="another") for abort in aborts] if other_watcher else aborts)
    assert chosen == (FinishRun(Verdict.FAILED, "no SSH") if gives_up else Launch())


def test_a_machine_with_neither_ssh_nor_heartbeat_gets_one_more_try():
    lost, abort = [started(), ended(Verdict.PREEMPTED, frozen=True)], event(events.Aborted, reason="no SSH")
    assert [action(after=lost + [abort] * count) for count in (1, 2)] == [Launch(), Replace("g")]


def test_a_crash_on_a_full_disk_says_so_since_the_log_cannot():
    full = Status(state="exited", started=0, beat=NOW, active_at=0, ended=NOW - 60, code=1, disk_free=4096)
    assert "disk is full" in action(exited(0), full).detail
    assert "disk" not in action(exited(0), exited(1)).detail


def test_a_finished_run_is_closed():
    assert action(after=[event(events.Finished, verdict=Verdict.FAILED)]) == CloseRun()


STATUSES = st.one_of(
    st.none(),
    st.builds(running, st.sampled_from([0, 5000])),
    st.builds(exited, st.sampled_from([0, 1, 143]), st.sampled_from([None, "notice", "failed", "budget"])),
)
HOSTS = st.fixed_dictionaries({"reachable": st.booleans(), "status": STATUSES, "silent": st.sampled_from([0, 9999])})


@given(HOSTS, HOSTS, st.sampled_from(MachineState))
def test_nothing_but_clean_exits_is_a_success(first, second, state):
    clean = all(h["status"] and (h["status"].code, h["status"].cause) == (0, None) for h in (first, second))
    assert (action(first, second, state=state) == EndAttempt(Verdict.SUCCEEDED)) == clean


@pytest.mark.parametrize("after", [[], [started(), ended(Verdict.PREEMPTED)], [event(events.Replacing)]])
def test_a_cloud_outage_never_replaces_the_slice(after):
    assert isinstance(action(state=UNKNOWN, after=after), Wait)
    assert isinstance(action(cut_off(9999), cut_off(9999), state=UNKNOWN), Wait)


def test_flex_start_time_that_is_up_is_no_crash_and_no_preemption():
    assert action(exited(143, "expiry"), exited(1)).expired
    expired = [started(), ended(Verdict.PREEMPTED, expired=True), event(events.Replacing, expired=True)]
    assert History([event(events.Opened, spec=samples.spec()), *expired]).preemptions == 0
