"""A base, a stack and a run that release 0.4.0 made, and a teammate who goes on using that release."""

import pytest

from tests.standins.cloud import Cloud
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig
from tests.upgrade.releases import RELEASE_0_4, check_out

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(900)]

BASE, STACK = "base-us-central1", "v6e-8"


def test_its_run_goes_on_and_both_releases_take_turns_on_the_same_machine(tmp_path):
    release = check_out(RELEASE_0_4, tmp_path / "release")
    old = {"env": {"PYTHONPATH": f"{release}:{release / 'infra'}"}}
    with Cloud(tmp_path / "cloud") as cloud, Rig(tmp_path / "rig", cloud.env) as rig:
        rig.up(BASE, **old)
        first = Counter(rig, "first")
        rig.tpus(*first.train("--up", "--detach", stack=STACK), **old)
        first.waits(1, hosts=1)
        machine = cloud.machine()
        rig.up(BASE)
        rig.up(STACK)
        assert cloud.machine() is machine
        assert "is busy with run first" in rig.tpus("train", "-s", STACK, "--no-jax", "--", "true", check=False).stderr

        cloud.preempt()
        watcher = rig.popen("tpus", "watch", "first")
        first.waits(2, hosts=1)
        first.gate.touch()
        assert (finish(watcher)[0], first.outputs()[0]) == (0, TOTAL)

        for number, launcher in enumerate([{}, old, {}, old]):
            (rig.root / "edited").write_text(str(number))
            assert rig.tpus("train", "-s", STACK, "--no-jax", "--", "cat edited", **launcher).stdout == f"{number}\n"
        rig.destroy(STACK)
        assert cloud.is_empty
