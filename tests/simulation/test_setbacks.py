"""The real watcher through one setback at a time, to see what it retries, for how long, and how it gives up."""

import math
import random
from itertools import takewhile

import pytest

from launcher.history import events
from launcher.history.events import Policy, Verdict
from launcher.history.journal import Journal
from launcher.history.state import History
from launcher.runs.decide import MOST_BAD_REPLACEMENTS, Timeouts, disks_to_keep
from tests.simulation.actors import Actor, Stage
from tests.simulation.histories import begin
from tests.simulation.troubles import DUDS
from tests.simulation.world import HOUR, RATE, RUN, START, World
from tests.support import samples

PREEMPTED_AT = START + 600


def play(kind="tpu", outages=(), bad_replacements=(), other_zone=False, notice=0, down=True):
    """A half-hour job, which is allowed its one preemption. Each outage begins then, and has a length."""
    cluster = samples.cluster(kind, 4, RATE, START - 1)
    world = World(cluster, random.Random(0), {RUN: 1800}, START)
    spec = samples.spec(RUN, cluster, since=START, down=down, policy=Policy(preemptions=1))
    stage, train = Stage(world), begin(world, spec)
    world.at(PREEMPTED_AT, lambda: world.preempt(notice, 0))
    world.bad_replacements, world.has_other_zone = list(bad_replacements), other_zone
    for what, length in dict(outages).items():
        world.outages[what].append((PREEMPTED_AT, PREEMPTED_AT + length))
    stage.spawn(START, Actor(stage, train, START + 48 * HOUR))
    stage.play()
    history = Journal(world.bucket, RUN).refresh()
    assert world.faults == [] and history.submission.closed
    return world, history.submission, history


def test_an_unknown_error_is_retried_until_it_passes():
    world, submission, _ = play(outages={"errors": 1.5 * HOUR})
    assert submission.finished.verdict == Verdict.SUCCEEDED
    assert world.notifications.count("sim cannot replace its machines yet") == 1


def test_an_unknown_error_that_never_passes_ends_the_run_in_bounded_time():
    world, submission, _ = play(outages={"errors": math.inf})
    assert submission.finished.verdict == Verdict.FAILED and "nobody has reported" in submission.finished.detail
    assert Timeouts.errors < submission.finished.at - PREEMPTED_AT < Timeouts.errors + 900
    assert world.machine is None


def test_waiting_for_capacity_does_not_use_up_the_time_for_errors():
    _, submission, _ = play(outages={"capacity": 5 * HOUR, "errors": 6 * HOUR})
    assert submission.finished.verdict == Verdict.SUCCEEDED


def test_an_error_that_is_known_to_be_permanent_ends_the_run_at_once():
    _, submission, history = play(outages={"forbidden": math.inf})
    assert submission.finished.verdict == Verdict.FAILED and "permission" in submission.finished.detail
    assert not any(isinstance(event, events.Postponed) for event in history.events)


def test_gpu_vms_in_a_full_zone_move_within_minutes():
    _, submission, _ = play("gpu", {"capacity": math.inf}, other_zone=True)
    assert submission.finished.verdict == Verdict.SUCCEEDED
    assert submission.attempts[1].started.at - PREEMPTED_AT < 900


def test_gpu_vms_with_nowhere_to_go_do_not_bill_while_they_wait():
    world, submission, _ = play("gpu", {"capacity": 10 * HOUR})
    assert submission.finished.verdict == Verdict.SUCCEEDED and world.billed < HOUR


@pytest.mark.parametrize(("notice", "down", "kept"), [(0, True, 1), (30, True, 0), (30, False, 4)])
def test_a_move_keeps_disks_that_had_no_time_to_save_or_were_to_outlive_the_run(notice, down, kept):
    _, _, history = play("gpu", notice=notice, down=down)
    preempted = History(takewhile(lambda event: not isinstance(event, events.Replacing), history.events)).submission
    assert len(disks_to_keep(preempted, preempted.spec.cluster.zone)) == kept
    assert disks_to_keep(preempted, "a zone where no attempt has run") == ()


@pytest.mark.parametrize("kind", ["tpu", "gpu"])
@pytest.mark.parametrize("dud", DUDS)
def test_a_replacement_that_starts_no_job_is_replaced_again_and_is_no_preemption(kind, dud):
    _, submission, _ = play(kind, bad_replacements=[dud] * MOST_BAD_REPLACEMENTS)
    assert (submission.finished.verdict, submission.preemptions) == (Verdict.SUCCEEDED, 1)


@pytest.mark.parametrize("dud", DUDS)
def test_replacements_that_start_no_job_are_bounded(dud):
    world, submission, _ = play(bad_replacements=[dud] * 50)
    assert submission.finished.verdict == Verdict.FAILED and "4 replacements in a row" in submission.finished.detail
    assert (len(world.bad_replacements), world.machine) == (50 - MOST_BAD_REPLACEMENTS - 1, None)


def test_a_teardown_is_retried_until_it_works():
    world, submission, history = play(outages={"teardown": HOUR})
    assert (submission.closed.released, submission.closed.problem, world.machine) == (True, "", None)
    assert isinstance(history.events[-3], events.Postponed)


def test_a_teardown_that_never_works_closes_the_run_and_says_that_machines_may_bill():
    world, submission, _ = play(outages={"teardown": math.inf})
    assert not submission.closed.released and "tpus down -s pod" in submission.closed.problem
    assert Timeouts.close < submission.closed.at - submission.finished.at < Timeouts.close + 600
    assert world.notifications[-1] == "sim left its machines running"
