"""Stacks and runs that release 0.2.0 made, taken through the documented upgrade.

The tests share one cloud and run in order. They use only the command line, Pulumi and the stand-in's handles.
"""

import json
import re
import shutil
from dataclasses import dataclass

import psutil
import pytest

from tests.standins import mounts
from tests.standins.cloud import Cloud
from tests.support.jobs import finish
from tests.support.rig import Rig, wait_for
from tests.upgrade.releases import RELEASE_0_2, check_out

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(900)]

BASES = ("base", "base-us-central1")
UPGRADED = ("local", "v4-32", "a100")
UNTOUCHED = ("v4-8", "local-old")  # their state stays as the old release wrote it
MUST_STAY = re.compile(r":(Bucket|Secret|Account|Network|Subnetwork|Disk|Instance|V2Vm|LocalHosts)$")

# Saves a checkpoint as step 5 and waits for its gate file. Release 0.2.0 has no mounted bucket, so it uses HTTP.
JOB = """
import os, sys, time, urllib.request
from pathlib import Path

env, gate = os.environ, Path(sys.argv[1])
attempt, host, resumed = env["LAUNCHER_ATTEMPT"], env["LAUNCHER_HOST_INDEX"], env.get("LAUNCHER_RESUME_STEP")
if host == "0" and not resumed:
    bucket, prefix = env["LAUNCHER_CHECKPOINT_DIR"].removeprefix("gs://").split("/", 1)
    for name in ("weights", "commit_success.txt"):
        path = f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={prefix}/5/{name}"
        urllib.request.urlopen(env["STORAGE_EMULATOR_HOST"] + path, name.encode())
print(f"attempt {attempt} resumed from {resumed}")
Path(f"{gate}-{attempt}-{host}").write_text(str(os.getpid()))
while not gate.exists():
    time.sleep(0.1)
Path(env["LAUNCHER_OUTPUT_DIR"], "result.txt").write_text(f"attempt {attempt}")
"""


@dataclass
class World:
    cloud: Cloud
    rig: Rig
    cost_of_finished_run: float
    live_processes: list[int]


def live_processes(rig, attempt):
    marks = [rig.folder / f"gate-live-{attempt}-{host}" for host in range(4)]
    return [int(wait_for(lambda mark=mark: mark.exists() and mark.read_text(), 180)) for mark in marks]


def preview(rig, stack):
    """Each step of a bare `pulumi preview` that concerns a machine or something durable, as (operation, name)."""
    steps = json.loads(rig.pulumi("preview", "--json", "--show-sames", "-s", stack).stdout)["steps"]
    found = [(step["op"], step["urn"]) for step in steps if MUST_STAY.search(step["urn"].split("::")[2])]
    assert found, f"{stack} has no machine and nothing durable"
    return found


def assert_kept(rig, stack):
    """A base gains the requests bucket and what the cloud watcher needs. Nothing is replaced or deleted."""
    changed = {(op, urn.rpartition("::")[2]) for op, urn in preview(rig, stack) if op not in ("same", "update")}
    gains = ("requests", "watcher", "notify", "subnet-watcher") if stack in BASES else ()
    assert changed == {("create", name) for name in gains}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    release = check_out(RELEASE_0_2, folder / "release")
    with Cloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        old = {"env": {"PYTHONPATH": str(release)}}
        shutil.rmtree(rig.root)
        rig.root.mkdir()
        rig.tpus("init", **old)
        assert (rig.root / "infra/program.py").exists()
        shutil.copy(rig.root / "stacks/Pulumi.local.yaml", rig.root / "stacks/Pulumi.local-old.yaml")
        rig.tpus("init", **old)
        for stack in (*BASES, *UPGRADED, *UNTOUCHED):
            rig.run("pulumi", "up", "-yf", "-s", stack, **old)

        def train(name, *options):
            command = ["python", "job.py", rig.folder / f"gate-{name}"]
            rig.tpus("train", "--name", name, "--no-jax", *options, "--", *command, **old)

        (rig.root / "job.py").write_text(JOB)
        (rig.folder / "gate-finished").touch()
        train("finished", "-s", "a100")
        train("live", "-s", "v4-32", "--detach")
        made = World(cloud, rig, rig.json("cost", "finished", **old)["total_usd"], live_processes(rig, 1))

        shutil.rmtree(release)
        if not mounts.can_mount():
            for stack in ("v4-32", "a100"):
                rig.configure(stack, mountBucket=False)
        yield made


def test_a_bare_destroy_works_on_the_old_state_with_the_old_program(world):
    cloud, rig = world.cloud, world.rig
    others = [machine for machine in cloud.machines if machine is not cloud.machine("v4-8")]
    (hosts,) = rig.home.glob("hosts/local-old-*")
    for stack in UNTOUCHED:
        rig.destroy(stack)
    assert cloud.machines == others
    assert not hosts.exists()
    wait_for(lambda: not [p for p in psutil.process_iter(["cmdline"]) if str(hosts) in str(p.info["cmdline"])], 10)


def test_the_upgrade_replaces_no_machine_and_nothing_durable(world):
    cloud, rig = world.cloud, world.rig
    machines = [id(machine) for machine in cloud.machines]
    rig.tpus("init")
    for stack in (*BASES, *UPGRADED):
        assert_kept(rig, stack)
        rig.up(stack)
    assert [id(machine) for machine in cloud.machines] == machines
    assert all(map(psutil.pid_exists, world.live_processes))
    assert "ready" in rig.tpus("train", "-s", "local", "--no-jax", "--", "echo", "ready").stdout


def test_the_live_run_survives_a_preemption(world):
    cloud, rig = world.cloud, world.rig
    cloud.preempt("v4-32")
    watcher = rig.popen("tpus", "watch", "live", "-s", "v4-32")
    live_processes(rig, 2)
    (rig.folder / "gate-live").touch()
    status, output = finish(watcher)
    assert status == 0, output
    assert "attempt 2 resumed from 5" in rig.tpus("logs", "live").stdout
    assert "attempt 1 resumed from None" in rig.tpus("logs", "live", "--attempt", "1").stdout

    replacement = cloud.machine("v4-32")
    assert_kept(rig, "v4-32")
    rig.up("v4-32")
    assert cloud.machine("v4-32") is replacement


def test_the_finished_run_opens_after_its_machines_are_gone(world, tmp_path):
    cloud, rig = world.cloud, world.rig
    for stack in UPGRADED:
        rig.destroy(stack)
    assert cloud.is_empty

    assert "attempt 1 resumed from None" in rig.tpus("logs", "finished").stdout
    rig.tpus("collect", "finished", "--into", tmp_path / "outputs")
    assert (tmp_path / "outputs/result.txt").read_text() == "attempt 1"
    assert rig.tpus("checkpoints", "latest", "finished").stdout.strip() == "5"
    rig.tpus("checkpoints", "download", "finished", "--into", tmp_path / "checkpoint")
    assert [path.read_text() for path in (tmp_path / "checkpoint").rglob("weights")] == ["weights"]
    assert world.cost_of_finished_run > 0
    assert rig.json("cost", "finished")["total_usd"] == pytest.approx(world.cost_of_finished_run)
    assert rig.json("cost")["total_usd"] == pytest.approx(cloud.meter.dollars(), rel=0.25)
