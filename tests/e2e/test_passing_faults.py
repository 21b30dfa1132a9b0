"""Runs that meet a passing fault: the command line, the real engine and SSH, against the stand-in cloud."""

import getpass
import os
import sys

import pytest

from launcher.bucket import open_bucket
from launcher.common.errors import NoCapacity
from launcher.machines.interface import Move
from launcher.machines.lifecycle import replace_machines
from launcher.stacks.down import plan_down
from launcher.stacks.listing import list_machines
from launcher.stacks.up import bring_up
from tests.standins.cloud import Cloud
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig

pytestmark = [pytest.mark.e2e, pytest.mark.extended]

A, B, C = "us-central1-a", "us-central1-b", "us-central1-c"
# The command line, with the watcher's waits cut from minutes to seconds.
HURRIED = """
import functools, runpy
from launcher.runs import decide
decide.Timeouts = functools.partial(decide.Timeouts, poll=0.3, ask_cloud=2, crash=0.7, retry=0.5, restart=0.5)
runpy.run_module("launcher", run_name="__main__")
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with Cloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.configure("base", region="us-central1")
        rig.up("base")
        yield cloud, rig
    open_bucket.cache_clear()


@pytest.fixture
def cloud(world):
    world[0].refusals.clear()
    return world[0]


@pytest.fixture
def rig(world, private_homes):
    with world[1].active():
        yield world[1]


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return
    pytest.fail(f"it ended without saying {text!r}:\n{''.join(lines)}")


def test_a_run_outlasts_unknown_errors_a_bad_boot_and_an_outage_at_its_end(rig, cloud):
    rig.configure("tpu", accelerator="v6e-4", zones=[A, B])
    job = Counter(rig, "unlucky")
    train = rig.popen(
        sys.executable, "-c", HURRIED, *job.train("--up", "--down", "--collect", "total.txt", stack="tpu")
    )
    job.waits(1, hosts=1)
    cloud.refuse(A, "unknown", times=1)  # which leaves a dead node
    cloud.refuse(B, "quota", times=1)
    cloud.boot_failure = "the bucket did not mount"
    cloud.preempt()
    read_until(train, "Could not create v6e-4 in any zone")
    read_until(train, "the bucket did not mount")
    cloud.boot_failure, dud = None, cloud.machine()
    job.waits(2, hosts=1)
    assert (cloud.machine() is dud, cloud.tpus.most_at_once) == (False, 1)

    cloud.outages.add("tpu")
    job.gate.touch()
    read_until(train, "Trying again")  # the one retry that is left to come is the teardown's
    cloud.outages.clear()
    code, output = finish(train)
    assert (code, cloud.is_empty) == (0, True), output
    assert (rig.root / "collected" / "unlucky" / "total.txt").read_text() == TOTAL


def test_a_gpu_run_leaves_a_full_zone_and_keeps_the_disk_that_has_unsaved_files(rig, cloud):
    rig.configure("gpus", accelerator="l4", hosts=2, zones=[A, B, C])
    job = Counter(rig, "mover")
    train = rig.popen(sys.executable, "-c", HURRIED, *job.train("--up", "--down", stack="gpus"))
    job.waits(1)
    (cloud.machine(host=1).guests[0].home / "only-here.txt").write_text("precious")
    cloud.refuse(A)
    cloud.preempt(host=1)
    job.waits(2)
    assert [(vm.zone, vm.state) for vm in cloud.machines] == [(B, "RUNNING")] * 2
    (kept,) = [path for path in cloud.compute.disks if f"/{A}/" in path]
    assert kept.endswith("-host-1")
    assert [file.read_text() for file in cloud.compute.disk_folder(kept).rglob("only-here.txt")] == ["precious"]
    job.gate.touch()
    code, output = finish(train)
    assert (code, job.outputs()[0], cloud.is_empty) == (0, TOTAL, True), output
    assert f"moved from {A} to {B}. The disks of host 1 are kept" in output
    assert f"Deleting the disk {kept.rpartition('/')[2]} in {A}" in output


def test_gpu_vms_that_cannot_move_stop_and_a_kept_disk_outlasts_a_move_back(rig, cloud):
    rig.configure("stuck", accelerator="l4", hosts=2, zones=[A, B])
    stack = rig.stack("stuck")
    cluster = bring_up(stack)
    cloud.refuse(A)
    cloud.preempt(host=0)
    cloud.compute.disk_quota = 2
    with pytest.raises(NoCapacity):
        replace_machines(cluster, move=Move(keep=(0,), tag="first"))
    assert [(vm.zone, vm.state) for vm in cloud.machines] == [(A, "TERMINATED")] * 2

    cloud.compute.disk_quota = None
    cloud.refuse(B, "preempted")
    with pytest.raises(NoCapacity, match=f"(?s){B}.*{A}"):
        replace_machines(cluster, move=Move(keep=(0,), tag="first"))
    assert (cloud.machines, len(cloud.compute.disks)) == ([], 1)
    cloud.allow(A)
    assert replace_machines(cluster, move=Move(keep=(0,), tag="first")).zone == A
    assert [path.rpartition("/")[2] for path in cloud.compute.disks if "/kept-" in path] == [
        f"kept-{stack.owner}-first-host-0"
    ]
    name = f"kept-{stack.owner}-first-host-0"
    assert any(step.startswith(f"delete the disk {name} in {A}") for step in plan_down(stack))
    assert [item.owned for item in list_machines(stack.project).machines if item.name == name] == [True]
    assert f"Deleting the disk {name}" in rig.destroy("stuck").stdout
    assert cloud.is_empty


def test_a_stack_is_free_after_a_killed_train_and_a_down(rig):
    job = Counter(rig, "orphan")
    train = rig.popen("tpus", *job.train("--up", "--down"))
    job.waits(1)
    rig.kill(train)
    rig.tpus("down", "-s", "local")
    rig.up("local")
    rig.tpus("train", "-s", "local", "--no-jax", "--down", "--", "true")
    assert f"{getpass.getuser()}@{os.uname().nodename} ended it with tpus down" in rig.tpus("runs", "orphan").stdout
