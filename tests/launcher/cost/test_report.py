import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from launcher.cluster import Lease
from launcher.cost import report as cost
from launcher.cost import wording
from launcher.cost.types import ACTIVITIES
from launcher.history import events
from tests.support import samples
from tests.support.books import Story, preempted_twice, tick

POD = samples.cluster()  # a cent a second, and three on demand
UP = [tick(POD, 0, 1, "created")]


def report(ticks, *stories, now=10_000, curves=None, **more):
    leases = {each.lease.id: [t for t in ticks if t.lease.id == each.lease.id] for each in ticks}
    return cost.report(leases, stories, curves or {}, now, **more)


def seconds(part):
    return {activity: round(amount) for activity in ACTIVITIES if (amount := getattr(part.time, activity))}


def test_three_attempts_at_two_prices():
    story, ticks = preempted_twice(POD)
    found = report(ticks, story)
    (run,) = found.runs
    assert [each.usd for each in run.attempts] == pytest.approx([12.10, 13.00, 23.20])
    assert [found.total_usd, run.usd, found.stacks[0].outside_runs.usd] == pytest.approx([48.30, 48.30, 0])
    assert (run.on_demand_usd, run.saving_usd) == pytest.approx((110.10, 61.80))
    assert seconds(run) == {"waiting": 1790, "setup": 300, "useful": 3000, "redone": 300, "idle": 70}
    assert run.time.goodput == pytest.approx(3000 / 5460)
    assert not found.total.upper_bound


def test_since_cuts_money_and_time_at_that_instant():
    story, ticks = preempted_twice(POD)
    found = report(ticks, story, since=4900)
    assert found.total_usd == pytest.approx(11.20)
    assert [(each.attempt, seconds(each)) for each in found.runs[0].attempts] == [(3, {"useful": 500, "idle": 60})]
    later = report(ticks, story, since=6000)
    assert (later.total_usd, later.stacks, later.runs) == (0, (), ())


def test_a_run_that_ended_unwatched_does_not_pay_for_the_wait_for_its_verdict():
    found = report(UP, Story(POD, 100).start(110).end(600, "succeeded", noticed=9000).close(9000))
    assert (found.runs[0].usd, found.stacks[0].outside_runs.usd) == pytest.approx((5, 95))
    assert found.stacks[0].leases[0].billing_now


def test_an_unknown_price_is_never_zero():
    unknown = replace(POD, price=replace(POD.price, hourly=None, on_demand=None))
    found = report([*UP, tick(unknown, 100, 1, "repriced")], Story(POD, 0).start(0).end(500, "succeeded").close(500))
    assert (found.total_usd, found.runs[0].usd, found.total.saving_usd) == (None, None, None)
    assert wording.amount(found.total) == "$1.00 + unknown"


def test_an_unseen_end_is_an_upper_bound_only_for_what_reaches_it():
    early = Story(POD, 0, "early").start(0).end(100, "succeeded").close(100)
    found = report([*UP, tick(POD, 900, 0, "preempted", exact=False)], early)
    assert (wording.amount(found.total), wording.amount(found.runs[0])) == ("at most $9.00", "$1.00")


def test_a_run_whose_ledger_is_missing_is_not_free():
    found = report([], Story(POD, 0).start(0).end(100, "succeeded").close(100))
    assert wording.amount(found.total) == "at most $1.00"


def test_part_of_the_machines_cost_their_share():
    assert cost.lease_cost([*UP, tick(POD, 100, 0.75, "preempted")], 500).usd == pytest.approx(4)


@pytest.mark.parametrize(
    ("offered", "first_step", "redone"),
    [(400, 401, 100), (400, 1, 500), (None, 401, 100), (None, 1, 500), (505, 506, 0)],
    ids=["resumed", "ignored its checkpoint", "has its own format", "has none", "saved on the notice"],
)
def test_redone_steps_follow_what_the_job_really_did(offered, first_step, redone):
    story = Story(POD, 0).start(0).end(500, "preempted", ((1, 1), (500, 500)))
    story.start(500, offered).end(1500, "succeeded", ((501, first_step), (1500, first_step + 999))).close(1500)
    assert report(UP, story).time.redone == pytest.approx(redone)


def test_an_attempt_that_dies_before_its_first_step_loses_nothing():
    story = Story(POD, 0).start(0).end(500, "preempted", ((1, 1), (500, 500))).start(500).end(560, "preempted")
    story.start(560).end(660, "succeeded", ((561, 501), (660, 600))).close(660)
    assert seconds(report(UP, story)) == {"useful": 600, "setup": 60}


def test_a_stall_is_idle_from_the_last_step():
    story = Story(POD, 0).start(0).end(2000, "stalled", ((1, 1), (200, 200))).close(2000)
    assert seconds(report(UP, story)) == {"useful": 200, "idle": 1800}


def test_a_live_attempt_counts_until_now_with_the_steps_of_its_curve():
    curve = [(60.0, 10, "3.0"), (150.0, 100, "2.5")]
    (run,) = report(UP, Story(POD, 0).start(20), now=160, curves={"run": {1: curve}}).runs
    assert (run.end, run.attempts[0].loss, seconds(run)) == (None, "2.5", {"setup": 50, "useful": 110})


def test_a_run_resumed_on_another_stack_is_split_between_them():
    big = samples.cluster(hourly=360, stack="big", owner="other", lease=Lease(id="second", opened=5000))
    story = Story(POD, 0).start(0).end(100, "cancelled").close(100)
    story.open(big, 5000).start(5000, 80).end(5100, "succeeded").close(5100)
    ticks = [*UP, tick(POD, 100, 0, "destroy"), tick(big, 5000, 1, "created"), tick(big, 5100, 0, "destroy")]
    whole = report(ticks, story)
    assert (whole.runs[0].usd, whole.runs[0].time.total) == pytest.approx((11, 200))
    assert [report(ticks, story, owner=owner).runs[0].usd for owner in ("owner", "other")] == pytest.approx([1, 10])


GAP = st.integers(0, 500)


@given(st.lists(st.tuples(GAP, GAP, GAP, GAP, st.integers(0, 600)), min_size=1, max_size=5), st.booleans(), GAP)
def test_the_parts_always_add_up(attempts, release, since):
    now, step, story, ticks = 0, 0, Story(POD, 0), []
    for number, (waiting, setup, work, unnoticed, lost) in enumerate(attempts, 1):
        ticks.append(tick(POD, now := now + waiting + 1, 1, "created"))
        story.start(now := now + setup, step or None)
        steps = ((now + 1, step + 1), (now := now + work + 1, step + work + 1))
        story.end(now, "succeeded" if number == len(attempts) else "preempted", steps, noticed=now + unnoticed)
        ticks.append(tick(POD, now + unnoticed / 2, 0, "preempted"))
        now, step = now + unnoticed, max(step, step + work - lost)
        if number < len(attempts):
            story.then(events.Replacing, now)
    found = report(ticks, story.close(now, release), now=now + 50, since=since)
    outside = sum(stack.outside_runs.usd for stack in found.stacks)
    assert sum(each.usd for run in found.runs for each in run.attempts) + outside == pytest.approx(found.total_usd)
    for run in found.runs:
        assert run.time.total == pytest.approx(run.end - max(since, run.start))


def test_a_lease_names_each_accelerator_that_billed():
    asked, other = replace(POD, accelerator="v6e-16"), replace(POD, accelerator="v5litepod-16")
    ticks = [tick(asked, 0, 0, "requested"), tick(POD, 10, 1, "created"), tick(POD, 100, 0, "preempted")]
    ticks.append(tick(other, 200, 1, "created"))
    (lease,) = report(ticks).stacks[0].leases
    assert (lease.accelerator, lease.accelerators) == ("v5litepod-16", (POD.accelerator, "v5litepod-16"))
    assert report(ticks, since=150).stacks[0].leases[0].accelerators == ("v5litepod-16",)
