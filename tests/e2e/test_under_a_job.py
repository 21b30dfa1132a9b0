"""Commands that take machines away let a running job save first, or refuse."""

import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from launcher.machines.local import processes
from tests.support.rig import CHECKOUT, LAUNCHER, Rig, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.extended]

SCRIPT = CHECKOUT / "examples/exit_trap.sh"
JOB = """mark() { mkdir -p "$LAUNCHER_CHECKPOINT_DIR"; touch "$LAUNCHER_CHECKPOINT_DIR/$1-$LAUNCHER_HOST_INDEX"; }
trap 'sleep 1; mark saved; exit' TERM; mark started; while :; do sleep 0.1; done"""


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made, made.active():
        made.create("local")
        yield made


def marks(rig, word):
    return len(list(rig.bucket.glob(f"runs/*/checkpoints/{word}-*")))


def press_ctrl_c(script):
    os.killpg(script.pid, signal.SIGINT)
    output = script.communicate()[0]
    assert script.returncode == 130, output
    return output


def test_the_exit_trap_lets_a_job_save(rig):
    script = rig.popen(SCRIPT, "local", "--", JOB)
    wait_for(lambda: marks(rig, "started") == 2, 120)
    press_ctrl_c(script)
    assert (marks(rig, "saved"), rig.stack().state().is_empty, list(rig.home.glob("hosts/*/"))) == (2, True, [])


def test_the_exit_trap_tears_down_after_ctrl_c_in_the_middle_of_up(rig):
    rig.configure("local", hosts=64)
    script = rig.popen(SCRIPT, "local", "--", JOB)
    host = wait_for(lambda: next(rig.home.glob("hosts/*/0"), None))
    assert "No machine of it remains" in press_ctrl_c(script)
    assert (marks(rig, "started"), rig.stack().state().is_empty) == (0, True)
    assert (processes.find(host, host.parent), host.parent.exists()) == ([], False)


@pytest.mark.parametrize("during_up", [False, True])
def test_the_exit_trap_leaves_someone_elses_run_alone(rig, tmp_path, during_up):
    theirs = ["train", "-s", "local", "--up", "--detach", "--name", "precious", "--", JOB]
    env = {}
    if during_up:  # the script's `pulumi up` is the moment at which the other run starts
        real, wrapper = shlex.quote(shutil.which("pulumi")), tmp_path / "bin/pulumi"
        start = f"PATH={shlex.quote(rig.env['PATH'])} exec {shlex.join([*LAUNCHER, *theirs])}"
        wrapper.parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\n[ "$1" = up ] || exec {real} "$@"\n{start}\n')
        wrapper.chmod(0o755)
        env = {"PATH": f"{wrapper.parent}{os.pathsep}{rig.env['PATH']}"}
    else:
        rig.tpus(*theirs)
    done = rig.run(SCRIPT, "local", "--", "true", check=False, env=env)
    status = rig.json("status", "-s", "local")
    assert (status["state"], status["run"]["name"], status["run"]["finished"]) == ("ready", "precious", False)
    assert (done.returncode, "local is busy with another run" in done.stderr) == (1, True)


def test_other_machines_replace_a_jobs_only_when_it_may_be_stopped(rig):
    cluster = rig.tpus("up", "-s", "local") and rig.cluster()
    rig.tpus("train", "--detach", "--name", "precious", "--", JOB)
    wait_for(lambda: marks(rig, "started") == 2)
    shipped = rig.stack().config_file.read_text()

    rig.configure("local", hosts=3)
    assert "REPLACES the machines that are running precious" in rig.tpus("plan").stdout
    for refused in (["up"], ["scale", "local", "--hosts", "1"]):
        done = rig.tpus(*refused, check=False)
        assert (done.returncode, "precious" in done.stderr) == (2, True)
    rig.stack().config_file.write_text(shipped)
    assert "stop run precious" in rig.tpus("scale", "local", "--hosts", "1", "--stop", "--dry-run").stdout
    assert (rig.cluster(), marks(rig, "saved")) == (cluster, 0)

    rig.tpus("scale", "local", "--hosts", "1", "--stop")
    assert (len(rig.cluster().hosts), marks(rig, "saved")) == (1, 2)
    assert rig.stack().config_file.read_text() == shipped.replace('hosts: "2"', 'hosts: "1"')

    rig.pulumi("stack", "rm", "--yes", "--force", "--preserve-config", "local")
    assert [machine["owned"] for machine in rig.json("list")] == [False]
    rig.tpus("down", "-s", "local")
    assert (Path(cluster.name).exists(), rig.stack().published()) == (False, None)
