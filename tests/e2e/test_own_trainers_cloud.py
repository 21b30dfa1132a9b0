"""Ordinary trainers on the stand-in cloud, whose hosts mount the checkpoint folder with the real gcsfuse."""

import json
import re
import time

import pytest

from tests.standins import mounts
from tests.standins.cloud import Cloud
from tests.support.jobs import finish
from tests.support.projects import write
from tests.support.rig import Rig, wait_for
from tests.support.trainers import ONE_FILE, WITH_PATHLIB, Gates, unbroken_weight

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.extended,
    pytest.mark.skipif(not mounts.can_mount(), reason="needs gcsfuse and /dev/fuse"),
]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-cloud")
    with Cloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        (rig.root / "pyproject.toml").write_text("[tool.tpu-stacks]\njax = false\n")
        (rig.root / "with_pathlib.py").write_text(WITH_PATHLIB)
        (rig.root / "one_file.py").write_text(ONE_FILE)
        rig.configure("pod", accelerator="v4-16")
        rig.up("base")
        rig.up("pod")
        yield cloud, rig


def stored(cloud, key):
    return next((blobs[key].data for blobs in cloud.storage.blobs.values() if key in blobs), b"")


def steps_in(output):
    return [int(step) for step in re.findall(r"step (\d+)/20", output)]


@pytest.mark.parametrize("trainer", ["pathlib", "one-file"])
def test_a_trainer_that_is_preempted_twice_ends_as_an_unbroken_run(world, tmp_path, trainer):
    cloud, rig = world
    gates, words = Gates(tmp_path, 6, 13), ["--", "python", "with_pathlib.py"]
    if trainer == "one-file":
        words = ["--resume-arg=--init_from=resume", "--", "python", "one_file.py", "out"]
    train = rig.popen("tpus", "train", "-s", "pod", "--name", trainer, gates.option, "--collect=weight.txt", *words)
    for attempt, step in enumerate((6, 13), 1):
        gates.reach(step)
        if trainer == "one-file":
            key, own = f"runs/{trainer}/attempts/{attempt}/snapshots/host-0.json", [attempt, 0]
            wait_for(lambda key=key, own=own: entry(cloud, key, "work/out/ckpt.pt").get("by") == own)
        cloud.preempt()
        gates.open(step)
    code, output = finish(train)
    assert (code, (rig.root / f"collected/{trainer}/weight.txt").read_text()) == (0, unbroken_weight()), output
    assert steps_in(rig.tpus("logs", trainer, "--attempt", "3").stdout) == list(range(11, 21))


def entry(cloud, manifest, name):
    return json.loads(stored(cloud, manifest) or '{"files": {}}')["files"].get(name, {})


def test_a_kill_in_mid_overwrite_publishes_a_torn_file_and_the_good_one_comes_back(world, tmp_path):
    cloud, rig = world
    gates = Gates(tmp_path, 6)
    options = [gates.option, "--env=DIE_AT=1-10", "--max-restarts=1", "--resume-arg=--init_from=resume"]
    command = ["python", "one_file.py", "$LAUNCHER_CHECKPOINT_DIR"]
    train = rig.popen("tpus", "train", "-s", "pod", "--name", "torn", "--collect=weight.txt", *options, "--", *command)
    wait_for(lambda: stored(cloud, "runs/torn/attempts/1/backups/index.json"), 120)
    gates.open(6)
    code, output = finish(train)
    assert (code, stored(cloud, "runs/torn/attempts/1/torn/ckpt.pt")) == (0, b"raw"), output
    assert (rig.root / "collected/torn/weight.txt").read_text() == unbroken_weight()


def test_a_rename_that_a_preemption_cuts_off_is_finished_before_the_next_attempt(world, monkeypatch):
    cloud, rig = world
    line = """cd "$LAUNCHER_CHECKPOINT_DIR"; [ $LAUNCHER_HOST_INDEX = 0 ] || exit 0
        [ $LAUNCHER_ATTEMPT = 2 ] && exec echo "from $LAUNCHER_RESUME_STEP:" * 7/*
        mkdir 7.tmp; for name in a b c commit_success.txt; do echo x > 7.tmp/$name; done; mv 7.tmp 7"""
    write, moved = cloud.storage._write, []

    def stop_after_two(request, bucket, key, *more):
        if re.search(r"checkpoints/7/.", key):
            moved.append(key)
            cloud.wait_until(lambda: len(moved) < 3 or not cloud.storage.__dict__.get("_write"))
        return write(request, bucket, key, *more)

    with monkeypatch.context() as patch:
        patch.setitem(cloud.storage.__dict__, "_write", stop_after_two)
        train = rig.popen("tpus", "train", "-s", "pod", "--name", "renamed", "--", line)
        wait_for(lambda: len(moved) == 3, 120)
        assert rig.json("checkpoints", "list", "renamed") == []
        cloud.preempt()
    code, output = finish(train)
    assert "error" not in output
    assert (code, "from 7: 7 7/a 7/b 7/c 7/commit_success.txt\n" in output) == (0, True), output


def test_a_limit_that_leaves_no_time_has_the_record_name_what_was_lost(world, monkeypatch):
    cloud, rig = world
    write = cloud.storage._write

    def hold_uploads(request, bucket, key, *more):
        cloud.wait_until(lambda: "/data/" not in key or not cloud.machines)
        return write(request, bucket, key, *more)

    monkeypatch.setattr(cloud.storage, "_write", hold_uploads)
    rig.tpus("train", "-s", "pod", "--name", "late", "--max-cost=5", "--detach", "--", "echo weights > model.pt")
    wait_for(lambda: b"model.pt" in stored(cloud, "runs/late/attempts/1/status/host-0.json"))
    (order,) = [key for blobs in cloud.storage.blobs.values() for key in blobs if key.endswith("orders/budget.json")]
    cloud.fire(json.loads(stored(cloud, order))["at"] + 60)
    (bucket,) = [name for name, blobs in cloud.storage.blobs.items() if order in blobs]
    cloud.storage.put(
        bucket, order.replace("orders/budget", "release"), json.dumps({"at": time.time(), "cause": "deadline"}).encode()
    )
    result = rig.json("wait", "late", check=False)
    assert (result["exit_code"], "model.pt" in result["detail"]) == (1, True), result
    assert "model.pt" in rig.tpus("runs", "late").stdout


def test_no_job_starts_on_a_mount_that_failed_and_without_one_both_variables_are_the_url(world, monkeypatch):
    cloud, rig = world
    monkeypatch.setattr(cloud.guests, "mount_failure", "fusermount: fuse device not found")
    rig.tpus("up", "-s", "v4-8")
    line = "echo $LAUNCHER_CHECKPOINT_DIR $LAUNCHER_CHECKPOINT_URL"
    done = rig.tpus("train", "-s", "v4-8", "--", line, check=False)
    assert (done.returncode, done.stdout, "fuse device not found" in done.stderr) == (1, "", True), done.stderr
    rig.configure("v4-8", mountBucket=False)
    folder, url = rig.tpus("train", "-s", "v4-8", "--up", "--down", "--", line).stdout.split()
    assert (folder, url.startswith("gs://")) == (url, True)


@pytest.fixture
def hurried(world, monkeypatch):
    """Hosts on which half an hour is 3 seconds."""
    cloud, rig = world
    monkeypatch.setitem(cloud.guests.more_env, "LAUNCHER_STALL_SCALE", str(1 / 600))
    rig.tpus("up", "-s", "v4-8")
    return cloud, rig


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('echo "step 1/100 | loss 2"; sleep 99999', "no progress and did no work"),
        ("while :; do echo $(date +%T) WARNING: still waiting | tee -a log; sleep 1; done", "did no work"),
        ('echo "step 100/100 | loss 2"; while :; do :; done', "no progress for"),
    ],
    ids=["asleep", "repeating a warning", "spinning after the last step"],
)
def test_a_hung_job_is_ended_with_no_watcher_and_its_time_is_no_goodput(hurried, line, reason):
    cloud, rig = hurried
    run = rig.tpus("train", "-s", "v4-8", "--detach", "--max-stalls=0", "--", line).stdout.strip()
    wait_for(lambda: b'"exited"' in stored(cloud, f"runs/{run}/attempts/1/status/host-0.json"))
    result = rig.json("wait", run, check=False)
    assert (result["state"], reason in result["detail"]) == ("stalled", True), result
    assert rig.json("runs", run)["time"]["useful"] == 0


def test_a_quiet_job_that_computes_is_left_alone(hurried):
    _, rig = hurried
    spin = "import time\nwhile time.process_time() < 14: pass"
    assert rig.json("train", "-s", "v4-8", "--down", "--", "python", "-c", spin)["attempts"] == 1


def test_data_is_mounted_for_reading_on_every_host_of_every_attempt(world, tmp_path):
    cloud, rig = world
    rig.tpus("up", "-s", "pod")
    store = rig.cluster("pod").store
    write(tmp_path, {"project/data/a.txt": "uploaded ", "shards/0/b.txt": "stored"})
    rig.tpus("copy", tmp_path / "shards", f"{store}/mine/")
    line = "cat data/a.txt more/0/b.txt && ! touch data/new && { test $LAUNCHER_ATTEMPT = 2 || sleep 600; }"
    train = ["train", "-s", "pod", "--sync", tmp_path / "project", "--data", "data", "--host", "1", "--data"]
    absent = rig.tpus(*train, f"more={store}/mine/shard", "--", line, check=False)
    assert (absent.returncode, "finds nothing" in absent.stderr) == (2, True)
    running = rig.popen("tpus", *train, f"more={store}/mine/shards", "--name", "fed", "--", line)
    wait_for(lambda: b"stored" in stored(cloud, "runs/fed/attempts/1/logs/host-1/000000.log"), 120)
    cloud.preempt("pod")
    code, output = finish(running)
    assert (code, output.count("uploaded stored"), output.count("Read-only file system")) == (0, 2, 2), output


def test_copy_goes_between_the_bucket_and_the_hosts(world, tmp_path):
    rig, place = world[1], f"{world[1].cluster('pod').store}/copies"
    rig.tpus("up", "-s", "pod")
    rig.tpus("copy", write(tmp_path / "in", {"a b/c.txt": "x", "d.txt": "y"}), place)
    rig.tpus("copy", "-s", "pod", f"{place}/a b", f"{place}/d.txt", ":~/got/")
    rig.tpus("copy", "-s", "pod", ":~/got/*", f"{place}/back")
    rig.tpus("copy", f"{place}/back", tmp_path / "out")
    found = {str(path.relative_to(tmp_path / "out")): path.read_text() for path in tmp_path.glob("out/**/*.txt")}
    assert found == {f"host-{n}/{name}": text for n in (0, 1) for name, text in (("a b/c.txt", "x"), ("d.txt", "y"))}
    assert "nothing at" in rig.tpus("copy", "-s", "pod", f"{place}/absent", ":", check=False).stderr
