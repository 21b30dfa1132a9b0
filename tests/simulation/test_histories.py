import pytest

from launcher.history.presence import Presence
from launcher.runs import decide, turns
from tests.simulation import unattended
from tests.simulation.actors import Actor
from tests.simulation.histories import play
from tests.simulation.line import Line


@pytest.mark.parametrize("seed", [*range(20), 33, 137, 281, 395, 498, 718, 732, 749, 1290])
def test_a_troubled_history_keeps_every_promise(seed):
    assert play(seed).faults == []


def test_the_simulation_catches_a_watcher_that_trusts_exit_code_zero(monkeypatch):
    monkeypatch.setattr(decide, "succeeded", lambda hosts: all(h.exited and h.status.code == 0 for h in hosts))
    assert any("a false success" in play(seed).faults for seed in range(40))


def test_the_simulation_catches_watchers_that_ignore_each_other(monkeypatch):
    monkeypatch.setattr(Presence, "rival", lambda *_: None)
    assert any("two watchers acted at once" in play(seed).faults for seed in range(60))


def test_the_simulation_catches_a_watcher_that_goes_by_its_laptops_clock(monkeypatch):
    monkeypatch.setattr(Actor, "now", lambda actor: actor.laptop.wall())
    assert any("it was over budget at" in fault for seed in range(60) for fault in play(seed).faults)


@pytest.mark.parametrize("seed", [*range(1, 30, 2), 1375])
def test_a_queue_keeps_every_promise_with_the_laptop_shut(seed):
    assert unattended.play(seed).faults == []


def test_the_simulation_catches_a_teardown_that_does_not_wait_for_the_queue(monkeypatch):
    next_turn = turns.next_turn
    monkeypatch.setattr(turns, "next_turn", lambda *given: next_turn(*given) if len(given) == 3 else None)
    assert any("it ended as cancelled" in fault for seed in range(20) for fault in unattended.play(seed).faults)


def test_the_simulation_catches_a_race_whose_losers_nobody_cancels(monkeypatch):
    monkeypatch.setattr(Line, "check", lambda _: None)
    assert any("loser ran for" in fault for seed in range(60) for fault in play(seed).faults)
