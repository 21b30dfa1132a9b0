"""A race on a fake clock, with requests that do as each test's script says."""

import math

import pytest

from launcher.common.clock import Clock
from launcher.common.errors import LauncherError, NoCapacity, Released, Unavailable
from launcher.common.records import encode
from launcher.host.layout import LeaseKeys
from launcher.machines import race
from launcher.machines.interface import Guard
from launcher.machines.race import Race, Stage, Standing, Winner
from tests.standins import texts
from tests.support import samples
from tests.support.memory import MemoryBucket

HOUR, NEVER, BOOT = 3600, math.inf, 100
WINNER = LeaseKeys("lease").winner


class Line(Clock):
    def __init__(self, deadline=None):
        self.time, self.deadline, self.bucket = 0.0, deadline, MemoryBucket()
        self.entrants, self.announced, self.silent, self.check = [], [], (0, 0), lambda: None

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def add(self, zone, granted, accelerator="v6e-8", **more):
        cluster = samples.cluster(zone=zone, accelerator=accelerator, deadline=self.deadline)
        self.entrants.append(Request(self, cluster, granted, **more))
        return self.entrants[-1]

    def run(self, seconds=HOUR):
        return Race(self.entrants, self.bucket, seconds, Guard(self.check, self.announced.append), self).run()

    @property
    def left(self):
        return [each for each in self.entrants if each.filed is not None]


class Request:
    """Granted at `granted`, or as soon after as it is filed. Its first filings meet `refusals`."""

    def __init__(self, line, cluster, granted, refusals=(), fails=False, filed=None):
        self.line, self.cluster, self.granted, self.refusals, self.fails = line, cluster, granted, list(refusals), fails
        self.filed, self.filings = filed, []

    def standing(self):
        if self.line.silent[0] <= self.line.time < self.line.silent[1]:
            raise Unavailable("No answer.")
        if self.filed is None:
            return Standing(Stage.ABSENT)
        since = self.line.time - max(self.granted, self.filed)
        last = Stage.ENDED if self.fails else Stage.READY
        return Standing(Stage.WAITING if since < 0 else Stage.GRANTED if since < BOOT else last, "a word")

    def submit(self):
        self.standing()
        self.filings.append(self.line.time)
        if self.refusals:
            error = LauncherError("Refused.")
            error.reason = texts.TPU[self.refusals.pop(0)][-1]
            raise error
        assert self.filed is None
        self.filed = self.line.time

    def ask_to_cancel(self):
        try:
            if self.standing().stage is not Stage.GRANTED:
                self.filed = None
        except Unavailable:
            return False
        return self.filed is None

    def cancel(self):
        while not self.ask_to_cancel():
            self.line.sleep(5)


@pytest.fixture
def line():
    return Line()


def test_the_first_grant_wins_and_no_other_request_is_left(line):
    line.add("a", 900), (winner := line.add("b", 300)), line.add("c", NEVER)
    assert (line.run(), line.left, line.announced) == (winner, [winner], [winner.cluster])
    assert line.time < 300 + BOOT + 2 * race.LONGEST_PAUSE
    assert line.bucket.load(WINNER, Winner) == Winner(place="b/v6e-8", settled=True)


def test_of_two_grants_in_one_instant_the_preferred_wins(line):
    winner, _ = line.add("a", 300), line.add("b", 300)
    assert (line.run(), line.left) == (winner, [winner])


def test_a_host_that_has_claimed_the_win_keeps_it(line):
    line.add("a", 0, filed=0), (claimant := line.add("b", 0, filed=0))
    line.bucket.write(WINNER, encode(Winner(place="b/v6e-8")))
    assert (line.run(), line.left) == (claimant, [claimant])


def test_a_loser_that_google_does_not_let_go_yet_is_left_to_the_clouds_check(line):
    line.add("a", -90, filed=-90), line.add("b", -5, filed=-5)
    line.run()
    assert line.bucket.load(WINNER, Winner) == Winner(place="a/v6e-8", settled=False)


def test_the_preferred_accelerator_wins_where_both_are_free(line):
    winner, other = line.add("a", 10), line.add("a", 0, "v5e-8")
    assert (line.run(), other.filings) == (winner, [])


def test_a_request_keeps_its_place_for_the_next_watcher_and_through_an_outage(line):
    request, line.silent = line.add("a", 2000, filed=-500), (10, 1500)
    assert (line.run(), request.filings) == (request, [])


def test_a_refusal_for_capacity_is_filed_again_and_one_for_quota_is_not(line):
    full, no_quota = line.add("a", 0, refusals=["capacity"] * 2), line.add("b", 0, refusals=["quota"])
    assert (line.run(), len(full.filings), len(no_quota.filings)) == (full, 3, 1)
    assert full.filings[1] >= race.FILE_AGAIN


def test_with_no_quota_anywhere_it_ends_at_once(line):
    line.add("a", 0, refusals=["quota"]), line.add("b", 0, "v5e-8", refusals=["quota"])
    with pytest.raises(LauncherError, match="Could not create v6e-8 or v5e-8 in any zone"):
        line.run()
    assert line.time < 1


def test_a_winner_that_does_not_come_up_reopens_the_race(line):
    line.add("a", 0, fails=True), (second := line.add("b", 50))
    assert (line.run(), line.left) == (second, [second])


@pytest.mark.parametrize(("deadline", "ends"), [(None, HOUR), (600, 600)])
def test_a_wait_ends_at_its_limit_or_the_deadline_with_nothing_in_line(deadline, ends):
    line = Line(deadline)
    line.add("a", NEVER), line.add("b", NEVER)
    with pytest.raises(NoCapacity, match="no capacity came free in a, b"):
        line.run()
    assert (line.left, line.time) == ([], pytest.approx(ends, abs=race.LONGEST_PAUSE))


def test_another_process_can_call_the_wait_off(line):
    request = line.add("a", NEVER)
    line.check = lambda: line.time > 60 and race.call_off(line.bucket, request.cluster)
    with pytest.raises(Released):
        line.run()
    assert line.left == []


def test_a_laptop_that_wakes_up_offline_cancels_nothing(line):
    request, line.silent = line.add("a", 100, filed=0), (1, 2 * HOUR)
    with pytest.raises(Unavailable):
        line.run()
    assert line.left == [request]
