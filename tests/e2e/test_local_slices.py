"""Several slices of local hosts."""

import json

import pytest

from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig, wait_for

pytestmark = pytest.mark.e2e
SHOW = "echo $LAUNCHER_HOST_INDEX $MEGASCALE_SLICE_ID $MEGASCALE_NUM_SLICES $MEGASCALE_COORDINATOR_ADDRESS"


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        yield made


def test_hosts_are_numbered_across_slices_and_a_preemption_of_one_spares_the_other(rig):
    rig.configure("local", hosts=2, slices=2)
    told = rig.tpus("train", "-s", "local", "--up", "--no-jax", "--host", "all", "--", SHOW).stdout
    for host in range(4):
        assert f"{host} {host // 2} 2 127.0.0.1:8081" in told
    rig.tpus("exec", "-s", "local", "--", "touch ~/mark")
    job = Counter(rig, "sliced")
    train = rig.popen("tpus", *job.train())
    job.waits(1, hosts=4)
    assert rig.tpus("preempt", "-s", "local", "--slice", "2", check=False).returncode == 2
    rig.tpus("preempt", "-s", "local", "--slice", "1")
    job.waits(2, hosts=4)
    job.gate.touch()
    assert (finish(train)[0], job.outputs()[0]) == (0, TOTAL)
    marks = rig.tpus("exec", "-s", "local", "--", "test -e ~/mark && echo kept $MEGASCALE_SLICE_ID; true").stdout
    assert (marks.count("kept 0"), marks.count("kept 1")) == (2, 0)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_verify_reaches_every_slice_and_the_trainer_ends_with_an_unbroken_runs_bits(rig):
    def result(run):
        rig.tpus("collect", run, "result.json", "--host", "0")
        return json.loads((rig.root / f"collected/{run}/result.json").read_text())

    rig.configure("local", hosts=1, slices=2)
    trainer = "--", "python", "-m", "training", "tiny", "steps=200", "checkpoint.every=20"
    unbroken = rig.tpus("train", "-s", "local", "--up", "--name", "unbroken", *trainer, timeout=600)
    assert "as 2 data x" in unbroken.stdout
    assert "reached 2 of 2 slices" in rig.tpus("verify", "-s", "local").stdout
    train = rig.popen("tpus", "train", "-s", "local", "--name", "broken", *trainer)
    wait_for(lambda: list(rig.bucket.glob("runs/broken/checkpoints/*/commit_success.txt")), 300)
    rig.tpus("preempt", "-s", "local", "--slice", "1")
    output = train.communicate(timeout=600)[0]
    assert (train.returncode, "(attempt 2)" in output, result("broken")) == (0, True, result("unbroken"))
