"""`clean`, `cost --storage` and comparing, on runs that real local hosts made."""

import pytest

from launcher import Stack
from tests.support.rig import Rig

pytestmark = pytest.mark.e2e

JOB = (
    'cd "$LAUNCHER_CHECKPOINT_DIR"; for step in 1 2 3; do echo "step $step loss $LOSS"; '
    "mkdir -p $step; echo w > $step/w; touch $step/commit_success.txt; done"
)


def test_runs_are_compared_trimmed_and_removed_and_their_cost_stays(tmp_path):
    with Rig(tmp_path) as rig, rig.active():
        rig.configure("local", hosts=1, hourlyRate=3600, watcher=False)
        with Stack("local", project=rig.root).provisioned() as stack:
            first = stack.train(JOB, name="a", jax=False, env={"LOSS": "2"})
            (rig.root / "new.py").write_text("")
            second = stack.train(JOB, name="b", jax=False, env={"LOSS": "1"})
            found = first.compare(second, html=tmp_path / "both.html")
            assert [(run.step, run.loss) for run in found.runs] == [(3, "2.0"), (3, "1.0")]
            assert [each.name for each in found.differences] == ["LOSS", "new.py"]
            assert {row.run for row in stack.storage().rows if row.checkpoint_bytes} == {"a", "b"}

            stack.clean("a", keep_checkpoints=1)
            assert [each.step for each in first.checkpoints()] == [3]
            rig.tpus("clean", "b", "--min-age", "0", "--yes")
            assert stack.status().run.name == "a"
            assert stack.train("echo again", name="b", jax=False).logs() == "again\n"
        before = stack.cost()
        stack.clean(everything=True, min_age=0)
        assert [row.kind for row in stack.storage().rows] == ["other"]
        assert (stack.runs(), stack.status().run, stack.cost().total_usd) == ([], None, before.total_usd)
        assert [run.usd for run in stack.cost().runs] == [run.usd for run in before.runs]
