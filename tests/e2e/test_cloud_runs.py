"""Runs on TPU and GPU stacks: the real program, engine, clients and SSH, against the stand-in cloud."""

import json
import time

import pytest

from launcher.bucket import open_bucket
from launcher.machines.connect import connect
from tests.standins.cloud import Cloud
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.extended]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloud-runs")
    with Cloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.up("base")
        yield cloud, rig


def stored(cloud, suffix):
    return [key for blobs in cloud.storage.blobs.values() for key in list(blobs) if key.endswith(suffix)]


def test_the_main_job_on_a_v4_32(world, monkeypatch):
    cloud, rig = world
    rig.up("v4-32")
    with rig.active(), monkeypatch.context() as patch:  # as for a large pod
        patch.setattr("launcher.ssh.fleet.MOST_SENT_TO", 1)
        fleet, _ = connect(rig.cluster("v4-32"), lambda link: link.call("inspect"))
        fleet.close()
        open_bucket.cache_clear()
    assert [key for key in stored(cloud, "") if key.startswith("agents/")]
    done = rig.tpus("train", "-s", "v4-32", "--name", "main", "--", "python", "-m", "training", "tiny", "steps=20")
    assert "step 20/20" in done.stdout
    assert stored(cloud, "runs/main/checkpoints/20/commit_success.txt")
    assert "libtpu" in rig.json("setup", "-s", "v4-32")["packages"]
    checks = {check["name"]: check["ok"] for check in rig.json("verify", "-s", "v4-32", check=False)}
    assert checks == {
        "platform": False,
        "devices": False,
        "collective": True,
        "checkpoints": True,
        "limits": True,
        "watcher": True,
    }  # its hosts are CPUs
    with monkeypatch.context() as patch:
        patch.setitem(cloud.iam.roles, "roles/workflows.invoker", set())
        cloud.fire()
    limits = rig.json("verify", "-s", "v4-32", check=False)[-1]
    assert (limits["ok"], "not being carried out" in limits["detail"]) == (False, True)
    rig.destroy("v4-32")
    assert cloud.machines == []
    assert rig.json("cost", "-s", "v4-32")["total_usd"] == pytest.approx(cloud.meter.dollars(), rel=0.25)
    assert "step 20/20" in rig.tpus("logs", "main").stdout


def test_two_watchers_elsewhere_replace_a_preempted_tpu_once_and_tear_down(world, tmp_path):
    cloud, rig = world
    rig.configure("v4-16", accelerator="v4-16")
    rig.tpus("secrets", "set", "TOKEN", "-s", "base", input="s3cr3t")
    job = Counter(rig, "moved")
    train = rig.popen("tpus", *job.train("--up", "--down", "--secret", "TOKEN", "--max-cost", "50", stack="v4-16"))
    job.waits(1)
    rig.kill(train)
    cloud.tpus.most_at_once, created = 0, len(cloud.meter.spans)
    cloud.preempt(notice=3, reported_after=4)
    for key in stored(cloud, ""):  # as if the watcher had been dead for a while
        if "/watchers/" in key:
            next(blobs for blobs in cloud.storage.blobs.values() if key in blobs).pop(key)
    watchers = [rig.popen("tpus", "watch", "moved", env={"LAUNCHER_HOME": str(tmp_path / name)}) for name in "ab"]
    job.waits(2)
    job.gate.touch()
    assert [finish(watcher)[0] for watcher in watchers] == [0, 0]
    assert (cloud.machines, cloud.tpus.most_at_once, len(cloud.meter.spans) - created) == ([], 1, 1)
    total, seen = job.outputs()
    assert (total, seen[-1]["from"], seen[-1]["secret"]) == (TOTAL, 7, "t3rc3s")


def test_one_preempted_gpu_vm_is_started_again_and_the_cloud_holds_the_budget(world):
    cloud, rig = world
    rig.up("base-us-central1")
    rig.configure("l4", hosts=2, hourlyRate=1, watcher=False)
    job = Counter(rig, "gpus")
    train = rig.popen("tpus", *job.train("--up", "--max-cost", "1", stack="l4"))
    job.waits(1)
    before = [machine.name for machine in cloud.machines]
    cloud.preempt(before[1])
    job.waits(2)
    assert [machine.name for machine in cloud.machines] == before
    rig.kill(train)

    cloud.fire(time.time() + 3000)
    assert cloud.meter.running
    cloud.fire(time.time() + 3600 + 180)
    wait_for(lambda: not cloud.meter.running)
    rig.tpus("down", "-s", "l4")
    assert json.loads(rig.tpus("wait", "gpus", "--json", check=False).stdout)["attempts"] == 2


def test_no_job_starts_on_a_host_whose_startup_script_failed(world, monkeypatch):
    cloud, rig = world
    monkeypatch.setattr(cloud, "boot_failure", "disk data did not mount")
    rig.up("v4-8")
    try:
        done = rig.tpus("train", "-s", "v4-8", "--no-jax", "--", "touch", rig.folder / "started", check=False)
    finally:
        rig.destroy("v4-8")
    assert (done.returncode, (rig.folder / "started").exists()) == (1, False)
    assert "the startup script failed: disk data did not mount" in done.stderr
    assert "Traceback" not in done.stderr
