import signal
import subprocess
import sys
from pathlib import Path

import pytest

from launcher import LauncherError, Run, Stack, UsageError
from launcher.experiments import rehearse
from launcher.options.merge import Options
from launcher.train import lifetime
from tests.support.rig import CHECKOUT


@pytest.fixture
def world(tmp_path, monkeypatch):
    """`world.on_up` and `world.on_down` say what happens in the middle of each."""

    class World:
        calls, run = [], None
        on_up = on_down = staticmethod(lambda: None)

    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")
    monkeypatch.setattr(lifetime, "bring_up", lambda _: (World.calls.append("up"), World.on_up()))
    monkeypatch.setattr(lifetime, "take_down", lambda _: (World.on_down(), World.calls.append("down")))
    monkeypatch.setattr(lifetime, "running_job", lambda _: World.run)
    World.stack = Stack("local", project=CHECKOUT)
    return World


def fail():
    raise LauncherError("no quota")


def interrupt():
    raise KeyboardInterrupt


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("during", ["up", "the block"])
@pytest.mark.parametrize(
    ("event", "raised"), [(fail, LauncherError), (interrupt, KeyboardInterrupt), (terminate, SystemExit)]
)
def test_provisioned_tears_down_on_any_exit(world, during, event, raised):
    if during == "up":
        world.on_up = event
    with pytest.raises(raised), world.stack.provisioned():
        event()
    assert (world.calls, signal.getsignal(signal.SIGTERM)) == (["up", "down"], signal.SIG_DFL)


def test_sigterm_waits_for_the_teardown_of_every_stack(world):
    world.on_down = terminate
    with pytest.raises(SystemExit, match="143"), world.stack.provisioned(), world.stack.provisioned():
        pass
    assert world.calls == ["up", "up", "down", "down"]


def test_ctrl_c_in_a_teardown_begins_it_again_and_giving_up_is_said(world):
    events = [interrupt, interrupt, lambda: None, interrupt, interrupt, interrupt]
    world.on_down = lambda: events.pop(0)()
    with world.stack.provisioned():
        pass
    assert world.calls == ["up", "down"]
    with pytest.raises(LauncherError, match="may still be billing"), world.stack.provisioned():
        pass


def test_a_stack_with_someones_run_is_left_alone(world):
    world.run = "theirs"
    with pytest.raises(LauncherError, match="busy with run theirs"), world.stack.provisioned():
        pass
    assert world.calls == []


@pytest.fixture
def options_of(world, monkeypatch):
    """The options that `Stack.rehearse` makes of its arguments."""
    monkeypatch.setattr(rehearse, "plan", lambda _stack, options, *_: options)
    monkeypatch.setattr(rehearse, "rehearse", lambda options: options)
    return world.stack.rehearse


def test_arguments_become_options(options_of):
    given = options_of([Path("my script.sh")], secrets="HF_TOKEN", max_cost=5, sync="src")
    assert given == Options(command=("'my script.sh'",), secrets=("HF_TOKEN",), max_cost=5.0, sync=Path("src"))


@pytest.mark.parametrize(("given", "words"), [({"maxcost": 5}, "Did you mean max_cost"), ({"down": "no"}, "down")])
def test_a_wrong_option_is_refused_before_anything_is_made(world, given, words):
    with pytest.raises(UsageError, match=words):
        world.stack.train("true", up=True, **given)
    assert world.calls == []


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import launcher; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["launcher"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda stack: stack.train(5), "A command is"),
        (lambda stack: stack.exec(None), "no command"),
        (lambda stack: stack.exec("x", env={"N": 1}), "env has the wrong type"),
        (lambda stack: stack.sweep("echo {lr}", grid={"lr": 0.1}), "lr needs a list"),
        (lambda stack: stack.sweep("echo {lr}", grid=[0.1]), "grid has the wrong type"),
        (lambda stack: stack.sweep("echo {lr}", sets={"lr": 0.1}), "sets has the wrong type"),
        (lambda stack: stack.sweep("echo {lr}", grid={"lr": [1]}, copies="2"), "copies has the wrong type"),
        (lambda stack: stack.rehearse("true", ignore=[1]), "ignore has the wrong type"),
        (lambda stack: stack.setup(from_run="old", pip="wandb"), "Leave the other options out"),
        (lambda stack: Run("any", project=CHECKOUT).collect(["*.pt"]), "patterns has the wrong type"),
    ],
)
def test_a_wrong_argument_is_named(world, call, words):
    with pytest.raises(UsageError, match=words):
        call(world.stack)


def test_no_command_means_the_built_in_trainer(options_of):
    assert options_of(None) == Options()


def test_one_string_is_one_pattern_or_zone(world, monkeypatch):
    zones = []
    monkeypatch.setattr(rehearse, "plan", lambda _stack, _options, _hosts, _notice, *patterns: patterns)
    monkeypatch.setattr(rehearse, "rehearse", lambda plan: plan)
    monkeypatch.setattr(
        "launcher.api.stack.scale_stack", lambda _stack, _accelerator, _hosts, given, *_: zones.extend(given)
    )
    assert world.stack.rehearse("true", compare="*.pt", ignore="*.txt") == (("*.pt",), ("*.txt",))
    world.stack.scale("v4-8", zones="us-central2-b")
    assert zones == ["us-central2-b"]
