"""The Python API, `health`, `runs` and `cost`, on real local hosts."""

import io
import json
import sys
import time

import pytest

from launcher import LauncherError, Run, RunFailed, Stack
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig, wait_for

pytestmark = pytest.mark.e2e


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made, made.active():
        made.configure("local", hourlyRate=3600, watcher=False)  # so that a run stays as a test leaves it
        yield made


def test_a_day_with_the_api(rig, tmp_path):
    job = Counter(rig, "counted")
    with pytest.raises(RunFailed, match="oh no") as failure, Stack("local", project=rig.root).provisioned() as stack:
        run = stack.train(job.command[1:], name="counted", jax=False, detach=True)
        wait_for(lambda: (look := run.health()).hosts[1].step == 7 and look.curve[-1:] == ((7, "0.1429"),))
        first = run.health()
        assert [(host.state, host.step) for host in first.hosts] == [("running", None), ("running", 7)]
        assert first.cost.usd > 0
        with pytest.raises(TimeoutError):
            run.wait(0)

        stack.preempt()
        assert [host.state for host in run.health().hosts] == ["dead", "dead"]
        job.gate.touch()
        assert run.wait(output=(shown := io.StringIO())).attempts == 2
        assert "step 20/20" in shown.getvalue() and run.logs(lines=1).startswith("step 20/20")
        assert [host.step for host in run.health().hosts] == [20, None]  # the other host reports now
        assert [step for step, _ in run.health().curve] == list(range(1, 21))
        assert run.collect("total.txt", into=tmp_path / "out")[0].read_text() == TOTAL
        assert [each.step for each in run.checkpoints()] == [5, 10, 15, 20]
        assert (run.download_checkpoint(into=tmp_path) / "total").read_text() == TOTAL
        report = run.report(tmp_path / "report.html")
        assert [(each.state, each.resume_step) for each in report.attempts] == [("preempted", None), ("succeeded", 5)]
        assert report.time.waiting > 0 and "preempted at step 7" in (tmp_path / "report.html").read_text()

        stack.upload(tmp_path / "out/total.txt", "~/total.txt")
        assert [host.stdout for host in stack.exec("cat ~/total.txt").hosts] == [TOTAL, TOTAL]
        with pytest.raises(LauncherError, match="host 1: exit 1"):
            stack.exec("exit $LAUNCHER_HOST_INDEX")

        stuck = "echo step 1 loss 2; echo step 2 loss nan; sleep 600"
        hung = stack.train(stuck, name="hung", jax=False, stall_timeout=1, detach=True)
        wait_for(lambda: [(host.state, host.step) for host in hung.health().hosts] == [("stalled", 2)] * 2)
        text = rig.tpus("health").stdout
        assert "! No step since step 2, " in text and "! Hosts 0-1: the loss is NaN at step 2" in text
        watching = rig.popen("tpus", "health", "--watch", "--json", "--every", "0.2")
        assert json.loads(watching.stdout.readline())["state"] == "stalled"
        assert hung.kill(0).state == "cancelled"
        assert json.loads(watching.communicate()[0].splitlines()[-1])["finished"]

        stack.train("echo oh no; exit 3", name="broken", jax=False)
    assert (failure.value.exit_code, list(rig.home.glob("hosts/*/"))) == (3, [])
    assert [(each.run, each.state) for each in stack.runs()] == [
        ("counted", "succeeded"),
        ("hung", "cancelled"),
        ("broken", "failed"),
    ]


def test_sigterm_under_down_cancels_the_run_and_tears_down(rig):
    code = "from launcher import Stack; Stack('local').train('sleep 600', name='cut', jax=False, up=True, down=True)"
    script = rig.popen(sys.executable, "-c", code)
    wait_for(lambda: list(rig.bucket.glob("runs/cut/attempts/1/status/host-0.json")), 120)
    script.terminate()
    assert (finish(script)[0], list(rig.home.glob("hosts/*/"))) == (143, [])
    result = Run("cut", project=rig.root).result()
    assert (result.state, result.exit_code) == ("cancelled", 1)


def test_cost_counts_bare_commands_and_outlives_the_stack(rig):
    began = time.time()
    rig.up("local")
    up = time.time()
    (lease,) = rig.json("cost")["stacks"][0]["leases"]
    assert (lease["billing_now"], lease["hourly_usd"]) == (True, 3600)
    leaving = time.time()
    rig.destroy("local")
    gone = time.time()
    rig.pulumi("stack", "rm", "-y", "local")
    report = rig.json("cost")
    assert leaving - up < report["total_usd"] < gone - began  # a dollar a second
    assert not report["total"]["upper_bound"]
    for pointer in rig.home.glob("cache/stacks/*"):
        pointer.unlink()
    assert rig.json("cost", "-s", "local")["total_usd"] == report["total_usd"]
