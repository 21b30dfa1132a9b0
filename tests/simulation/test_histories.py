import pytest

from launcher.history.presence import Presence
from launcher.runs import decide
from tests.simulation.actors import Actor
from tests.simulation.histories import play


@pytest.mark.parametrize("seed", [*range(20), 33, 137, 281, 395, 718, 732, 749, 1290])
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
