"""`sweep` and `rehearse`, on real copies of the local stack."""

import json
import os
import signal

import psutil
import pytest

from tests.support.jobs import finish
from tests.support.rig import Rig, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.extended]

# The first attempt of a run whose name ends in $1 saves step 2, and waits there to be interrupted.
TRAINER = """
step=${LAUNCHER_RESUME_STEP:-0} sum=0  # the sum is not saved
while [ $((step += 1)) -le 4 ]; do
    echo "step $step | loss 0.$((5 - step))" && sum=$((sum + step))
    if [ $step = 2 ]; then
        mkdir -p "$LAUNCHER_CHECKPOINT_DIR/2" && touch "$LAUNCHER_CHECKPOINT_DIR/2/commit_success.txt"
        case "$LAUNCHER_RUN-$LAUNCHER_ATTEMPT" in *"$1"-1) exec sleep 600 ;; esac
    fi
done
printf %s "${2:-$sum}" > "$LAUNCHER_OUTPUT_DIR/result.txt"
"""
SLY = "a 'b' $(echo c)"


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        made.configure("local", hosts=1)
        (made.root / "trainer.sh").write_text(TRAINER)
        yield made


def sweep(*options):
    return "sweep", "-s", "local", "--no-jax", "--name", "s", "--json", *options


def leftovers(rig):
    """Hosts, and stacks in Pulumi's state."""
    return [*rig.home.glob("hosts/*/"), *rig.state.glob(".pulumi/stacks/*/*.json")]


def waiting(rig):
    return len(list(rig.bucket.glob("runs/*/checkpoints/2/commit_success.txt")))


def test_a_run_that_outgrows_its_share_goes_on_with_what_the_others_left(rig):
    rig.configure("local", hourlyRate=3600)
    (rig.root / "sets.csv").write_text(f"Word\n{SLY}\n" + "same\n" * 5)
    options = "--from", "sets.csv", "--max-cost", "120", "--collect", "result.txt"
    running = rig.popen("tpus", *sweep(*options), "--", "bash trainer.sh s-1 '{word}'", stderr=None)
    wait_for(lambda: waiting(rig), 120)
    (rig.root / "trainer.sh").write_text("exit 9")  # too late for this sweep
    code, output = finish(running)
    result = json.loads(output)
    assert (code, [(each["state"], each["step"]) for each in result["runs"]]) == (0, [("succeeded", 4)] * 6)
    assert [each["state"] for each in rig.json("runs", "s-1")["attempts"]] == ["over budget", "succeeded"]
    assert 20 < result["total_usd"] < 120
    assert ((rig.root / "collected/s-1/result.txt").read_text(), leftovers(rig)) == (SLY, [])


def test_ctrl_c_tears_every_copy_down(rig):
    running = rig.popen("tpus", *sweep("--copies", "2", "-p", "x=1,2,3"), "--", "bash trainer.sh '' {x}", stderr=None)
    wait_for(lambda: waiting(rig) == 2, 120)
    assert len(list(rig.home.glob("hosts/*/"))) == 2
    os.killpg(running.pid, signal.SIGINT)
    code, output = finish(running)
    states = [each["state"] for each in json.loads(output)["runs"]]
    assert (code, states, leftovers(rig)) == (130, ["cancelled", "cancelled", "not started"], [])


def test_the_budget_holds_a_copy_that_is_idle_after_the_launcher_died(rig):
    rig.configure("local", hourlyRate=36, watcher=False)  # or that would go on with the next run
    running = rig.popen("tpus", *sweep("--max-cost", "10", "-p", "x=1,2"), "--", "bash trainer.sh '' {x}")
    wait_for(lambda: waiting(rig), 120)
    (worker,) = psutil.Process(running.pid).children()
    running.kill()
    worker.kill()
    for beat in rig.bucket.glob("runs/s-1/watchers/*"):
        beat.unlink()
    rig.tpus("kill", "s-1")
    (order,) = rig.bucket.glob("leases/*/orders/budget.json")
    (lease,) = rig.json("cost")["stacks"][0]["leases"]
    assert lease["billing_now"]
    assert 500 + 120 <= json.loads(order.read_text())["at"] - lease["opened"] < 500 + 240  # $5, and the time to save


def test_a_rehearsal_finds_state_that_the_checkpoint_lacks(rig):
    done = rig.tpus("rehearse", "--no-jax", "--json", "--", "bash", "trainer.sh", "preempted", check=False)
    assert rig.json("runs") == [] and {run["rehearsal"] for run in rig.json("runs", "--rehearsals")} == {True}
    result = json.loads(done.stdout)
    assert (done.returncode, result["resumed"]["answer"], result["outputs_match"]["answer"]) == (1, True, False)
    assert (result["differences"], leftovers(rig)) == (["result.txt: the contents differ"], [])


def test_a_rehearsal_passes_a_trainer_that_resumes_and_needs_no_local_stack(rig):
    (rig.root / "stacks/Pulumi.local.yaml").unlink()
    text = rig.tpus("rehearse", "--no-jax", "--", "bash", "trainer.sh", "preempted", "fixed").stdout
    assert "yes. Preempted after step 2, it went on with step 3, from checkpoint 2." in text
    assert "yes. The same in both runs: the loss, result.txt." in text


KEPT_IN = """
state="$1/state.txt"; step=$(cat "$state" 2>/dev/null || echo 0)
while [ $((step += 1)) -le 4 ]; do
    echo "step $step | loss 0.$((5 - step))" && echo $step > "$state" && echo $step >> "$LAUNCHER_OUTPUT_DIR/a.log"
    case "$LAUNCHER_RUN-$LAUNCHER_ATTEMPT-$step" in *preempted-1-1) sleep 3 ;; *preempted-1-3) exec sleep 600 ;; esac
done
rm "$state"  # as Keras does with its backup
"""


@pytest.mark.parametrize("place", ["outside", "the working folder"])
def test_a_rehearsal_passes_only_state_that_a_cloud_host_would_keep(rig, tmp_path_factory, place):
    (rig.root / "kept.sh").write_text(KEPT_IN)
    folder = tmp_path_factory.mktemp("outside") if place == "outside" else "."
    found = rig.json("rehearse", "--no-jax", "--", "bash", "kept.sh", folder, check=False)
    assert (found["ok"], "such as in /tmp" in found["resumed"]["detail"]) == (place != "outside", place == "outside")
