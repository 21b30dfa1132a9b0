"""A base, a stack and runs that release 0.3.0 made, before and after the documented upgrade."""

import pytest

from tests.standins.cloud import Cloud
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig, wait_for
from tests.upgrade.releases import RELEASE_0_3, check_out

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(900)]

BASE, STACK = "base-us-central1", "v6e-8"


def test_its_run_goes_on_and_the_stack_gains_the_cloud_watcher_on_the_same_machine(tmp_path):
    release = check_out(RELEASE_0_3, tmp_path / "release")
    old = {"env": {"PYTHONPATH": f"{release}:{release / 'infra'}"}}
    with Cloud(tmp_path / "cloud") as cloud, Rig(tmp_path / "rig", cloud.env) as rig:
        rig.up(BASE, **old)
        first = Counter(rig, "first")
        rig.tpus(*first.train("--up", "--detach", "--max-cost", "100", stack=STACK), **old)
        first.waits(1, hosts=1)
        assert not cloud.run.jobs
        cloud.keep_firing(1)

        refused = rig.tpus("train", "-s", STACK, "--queue", "--no-jax", "--", "true", check=False)
        assert (refused.returncode, "update its base" in refused.stderr) == (2, True)
        assert "no cloud watcher" in rig.tpus("up", "-s", STACK).stderr

        machine = cloud.machine()
        rig.up(BASE)
        rig.up(STACK)
        assert (cloud.machine() is machine, len(cloud.run.jobs)) == (True, 1)

        cloud.preempt()
        watcher = rig.popen("tpus", "watch", "first")
        first.waits(2, hosts=1)
        second = Counter(rig, "second")
        rig.tpus(*second.train("--queue", "--down", stack=STACK))
        first.gate.touch()
        assert finish(watcher)[0] == 0
        second.waits(1, hosts=1)
        second.gate.touch()
        wait_for(lambda: cloud.is_empty, 180)
        assert (first.outputs()[0], second.outputs()[0], cloud.run.denied) == (TOTAL, TOTAL, [])
        assert [run["state"] for run in rig.json("status")["runs"]] == ["succeeded", "succeeded"]


def test_its_queued_tpus_are_kept_or_destroyed(tmp_path):
    release = check_out(RELEASE_0_3, tmp_path / "release")
    old = {"env": {"PYTHONPATH": f"{release}:{release / 'infra'}"}}
    with Cloud(tmp_path / "cloud", real_hosts=False) as cloud, Rig(tmp_path / "rig", cloud.env) as rig:
        rig.up(BASE, **old)
        for stack in ("kept", "gone"):
            rig.configure(stack, accelerator="v6e-4", base=BASE, queued=True, maxHours=5)
            rig.up(stack, **old)
        machine = cloud.machine("kept")
        rig.destroy("gone")
        rig.up(BASE)
        rig.up("kept")
        assert (cloud.machines, len(cloud.tpus.requests)) == ([machine], 1)
        rig.pulumi("preview", "--expect-no-changes", "-s", "kept")
        rig.destroy("kept")
        assert cloud.is_empty
