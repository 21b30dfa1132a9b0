"""The queue and the background watcher, on real local hosts. No test here runs a command that watches."""

import signal
import time

import psutil
import pytest

from launcher.bucket import open_bucket
from launcher.history.journal import Journal
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig, wait_for
from tests.support.webhook import webhook

pytestmark = pytest.mark.e2e


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        made.configure("local", hosts=1)
        yield made


def queue(rig, name, line, *options, **more):
    return rig.tpus("train", "-s", "local", "--no-jax", "--queue", "--name", name, *options, "--", line, **more)


def at(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() + seconds))


def history(rig, run):
    return Journal(open_bucket(str(rig.bucket)), run).refresh()


def closed(rig, run):
    return wait_for(lambda: (found := history(rig, run)).submission.closed and found, 120)


def watchers(rig):
    ours = [each for each in psutil.process_iter(["cmdline"]) if str(rig.bucket) in (each.info["cmdline"] or ())]
    return [each for each in ours if "launcher.cloud_watcher" in each.info["cmdline"]]


def is_gone(rig):
    return not (list(rig.home.glob("hosts/*/")) or watchers(rig) or list(rig.bucket.glob("queues/*/*")))


def test_runs_go_in_order_with_their_own_code_and_the_last_one_tears_down(rig):
    gate, notes = rig.folder / "gate", rig.folder / "notes"
    script = rig.root / "job.sh"
    script.write_text(f"until [ -e '{gate}' ]; do sleep 0.1; done; echo first >> '{notes}'; exit 3")
    queue(rig, "a", "sh job.sh", "--up", "--down")
    script.write_text(f"echo second >> '{notes}'")
    for name in ("unwanted", "b"):
        queue(rig, name, "sh job.sh")
    script.write_text("exit 9")
    wait_for(lambda: history(rig, "a").attempts)
    assert [each["name"] for each in rig.json("status", "-s", "local")["queue"]] == ["unwanted", "b"]
    assert [each["state"] for each in rig.json("runs")] == ["queued", "queued", "running"]
    assert "Add --queue" in rig.tpus("train", "-s", "local", "--no-jax", "--", "true", check=False).stderr
    rig.tpus("kill", "unwanted")
    gate.touch()
    assert closed(rig, "b").submission.closed.released
    wait_for(lambda: is_gone(rig))
    rows = {each["run"]: (each["state"], each["preemptions"]) for each in rig.json("status")["runs"]}
    assert rows == {"a": ("failed", 0), "unwanted": ("cancelled", 0), "b": ("succeeded", 0)}
    assert notes.read_text().split() == ["first", "second"]
    assert rig.json("status", "-s", "local")["state"] == "down"
    assert "Run b succeeded" in rig.tpus("logs", "b", "--watcher").stdout


def test_a_run_over_its_budget_does_not_end_the_next_one_or_count_against_it(rig):
    rig.configure("local", hourlyRate=3600)
    queue(rig, "greedy", "sleep 600", "--up", "--max-cost", "6")
    queue(rig, "modest", "sleep 2", "--max-cost", "20", "--down")
    assert (closed(rig, "greedy").state, closed(rig, "modest").state) == ("over budget", "succeeded")
    wait_for(lambda: is_gone(rig))
    report = rig.json("cost")
    assert sum(run["usd"] for run in report["runs"]) == pytest.approx(report["total_usd"], abs=2)
    assert history(rig, "modest").preemptions == 0


def test_a_detached_run_is_recovered_also_after_its_watcher_is_killed_and_notifies(rig):
    job = Counter(rig, "alone")
    with webhook() as (url, received):
        rig.tpus(*job.train("--up", "--down", "--detach", "--notify", "HOOK"), env={"HOOK": url})
        job.waits(1, hosts=1)
        (first,) = wait_for(lambda: watchers(rig))
        wait_for(lambda: rig.json("status", "-s", "local")["run"]["watched_from"] == "the background watcher")
        first.kill()
        rig.tpus("preempt", "-s", "local")
        job.waits(2, hosts=1)
        job.gate.touch()
        closed(rig, "alone")
        wait_for(lambda: is_gone(rig))
    titles = [each["title"].removeprefix("tpu-stacks: alone ") for each in received]
    assert (titles, job.outputs()[0]) == (["preempted", "resumed", "succeeded"], TOTAL)
    assert not [path for path in rig.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_no_watcher_starts_beside_train_until_it_is_killed(rig):
    job = Counter(rig, "attended")
    train = rig.popen("tpus", *job.train("--up", "--down"))
    job.waits(1, hosts=1)
    time.sleep(4)
    assert not watchers(rig)
    train.send_signal(signal.SIGKILL)
    job.gate.touch()
    assert closed(rig, "attended").state == "succeeded"
    wait_for(lambda: is_gone(rig))


def test_hosts_are_released_until_a_run_is_due_and_down_cancels_the_queue(rig):
    queue(rig, "tomorrow", "true", "--up", "--start-at", at(86400))
    assert rig.json("status", "-s", "local")["state"] == "missing"
    queue(rig, "soon", "true", "--up", "--down", "--start-at", at(8))
    soon = closed(rig, "soon")
    assert (soon.state, soon.attempts[0].started.at >= soon.events[0].spec.since) == ("succeeded", True)
    wait_for(lambda: rig.json("status", "-s", "local")["state"] == "missing")
    assert [each["name"] for each in rig.json("status", "-s", "local")["queue"]] == ["tomorrow"]
    wait_for(lambda: not watchers(rig))
    waiting = rig.popen("tpus", "wait", "-s", "local")
    assert "tomorrow" in rig.tpus("down", "-s", "local").stderr
    assert (finish(waiting)[0], history(rig, "tomorrow").state, is_gone(rig)) == (1, "cancelled", True)


def test_a_teardown_that_is_owed_outlasts_a_new_lease_and_is_carried_out_by_the_last_kill(rig):
    rig.configure("local", maxHours=2)
    queue(rig, "later", "true", "--up", "--start-at", at(3600))
    for name, options in (("owes", ["--down"]), ("inherits", [])):
        queue(rig, name, "true", "--up", *options)
        assert closed(rig, name).submission.closed.released
    for config, reason in (({"watcher": False}, "counts on the watcher"), ({"maxHours": 0.5}, "tpus kill later")):
        rig.configure("local", **{"watcher": None, **config})
        refused = rig.tpus("up", "-s", "local", check=False)
        assert (refused.returncode, reason in refused.stderr) == (2, True), refused.stderr
    rig.tpus("kill", "later")
    assert rig.json("status", "-s", "local")["state"] == "down"
    wait_for(lambda: is_gone(rig))
    rig.tpus("train", "-s", "local", "--no-jax", "--up", "--", "true")
    assert rig.json("status", "-s", "local")["state"] == "ready"


def test_with_no_watcher_what_waits_sees_the_end_of_the_run_before(rig):
    rig.configure("local", watcher=False)
    rig.up("local")
    for words in (["train", "--start-at", at(5)], ["sweep", "--in-place", "-p", "x=1"]):
        rig.tpus("train", "-s", "local", "--no-jax", "--detach", "--", "true")
        rig.tpus(*words, "-s", "local", "--no-jax", "--", "true {x}", timeout=90)
    assert [run["state"] for run in rig.json("runs")] == ["succeeded"] * 4


def test_with_no_watcher_nothing_is_left_to_one(rig):
    rig.configure("local", watcher=False)
    for options in (["--queue", "--up"], ["--up", "--down", "--detach"]):
        refused = rig.tpus("train", "-s", "local", "--no-jax", *options, "--", "true", check=False)
        assert (refused.returncode, "needs the cloud watcher" in refused.stderr) == (2, True), refused.stderr
    assert (is_gone(rig), rig.json("runs")) == (True, [])


def test_a_sweep_in_place_goes_on_by_itself_and_leaves_the_stack_up(rig):
    rig.up("local")
    words = ["sweep", "-s", "local", "--no-jax", "--name", "s", "--in-place", "--detach", "-p", "x=0,1,0"]
    assert rig.tpus(*words, "--", "exit {x}").stdout.split() == ["s-1", "s-2", "s-3"]
    assert [closed(rig, f"s-{number}").state for number in (1, 2, 3)] == ["succeeded", "failed", "succeeded"]
    wait_for(lambda: not watchers(rig))
    assert (rig.json("status", "-s", "local")["state"], list(rig.bucket.glob("queues/*/*"))) == ("ready", [])
