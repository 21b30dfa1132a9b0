"""Runs that survive preemption, and money that cannot run away, on real local hosts."""

import json
import os
import pty
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from launcher.cluster import MachineState
from launcher.machines import machines_of
from launcher.machines.local import sshd
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig, wait_for
from tests.support.webhook import webhook

pytestmark = pytest.mark.e2e


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        yield made


def is_gone(cluster):
    return machines_of(cluster).observe().state == MachineState.MISSING


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def in_bucket(rig, pattern, text):
    return wait_for(lambda: any(text in path.read_text() for path in rig.bucket.glob(pattern)))


def test_every_attempt_gets_the_same_run_and_the_log_is_followed_through_them(rig):
    job = Counter(rig, "steady")
    rig.tpus("secrets", "set", "TOKEN", "-s", "local", input="first")
    options = ["--up", "--down", "--secret", "TOKEN", "--env", "WORD=w", "--resume-arg", "--from '{step} steps'"]
    with webhook() as (url, received):
        train = rig.popen("tpus", *job.train(*options, "--notify", "HOOK", "--collect", "*.txt"), env={"HOOK": url})
        job.waits(1)
        (rig.root / "counter.py").write_text("raise SystemExit('the working tree has moved on')")
        rig.tpus("secrets", "set", "TOKEN", "-s", "local", input="second")
        in_bucket(rig, "runs/*/attempts/1/snapshots/host-0.json", "attempts.jsonl")
        in_bucket(rig, "runs/*/attempts/1/logs/host-1/*.log", "step 7")
        rig.tpus("preempt", "-s", "local", "--host", "1")
        job.waits(2)
        rig.tpus("preempt", "-s", "local", "--notice", "4")
        job.waits(3)
        cluster = rig.cluster()
        job.gate.touch()
        code, output = finish(train)
    assert (code, is_gone(cluster)) == (0, True), output
    assert (rig.root / "collected/steady/total.txt").read_text() == TOTAL
    steps = [(int(attempt), int(step)) for step, attempt in re.findall(r"step (\d+)/20 .* attempt (\d)", output)]
    assert steps == [(1, n) for n in range(1, 8)] + [(2, 6), (2, 7)] + [(3, n) for n in range(8, 21)]
    _, seen = job.outputs()
    assert [(each["from"], each["argv"]) for each in seen] == [
        (0, []),
        (5, ["--from", "5 steps"]),
        (7, ["--from", "7 steps"]),
    ]
    assert {(each["word"], each["secret"], each["wandb"]) for each in seen} == {("w", "tsrif", seen[0]["wandb"])}
    titles = [post["title"].split()[-1] for post in received]
    assert titles == ["preempted", "resumed", "preempted", "resumed", "succeeded"]


def test_cron_recovers_a_run_whose_watcher_was_killed_and_a_destroy_is_final(rig):
    rig.configure("local", watcher=False)
    job = Counter(rig, "orphan")
    train = rig.popen("tpus", *job.train("--up"))
    job.waits(1)
    rig.kill(train)
    rig.tpus("preempt", "-s", "local")
    assert rig.json("status", "-s", "local")["run"]["state"] == "recovering"
    assert "replace the machines" in rig.tpus("watch", "--dry-run").stdout
    assert rig.json("watch", "orphan", "--once")["attempts"] == 2
    job.waits(2)

    watchers, cluster = [rig.popen("tpus", "watch", "orphan") for _ in range(2)], rig.cluster()
    rig.destroy()
    for watcher in watchers:
        code, output = finish(watcher)
        assert (code, "ended it with pulumi destroy" in output) == (1, True), output
    assert is_gone(cluster)

    rig.configure("bigger", accelerator="local", hosts=3)
    job.gate.touch()
    rig.tpus("train", "-s", "bigger", "--up", "--resume", "orphan")
    assert job.outputs()[0] == TOTAL


def test_a_job_saves_while_systemd_shuts_its_host_down(rig):
    job = Counter(rig, "hung-up")
    rig.tpus(*job.train("--up", "--detach"))
    jobs = [psutil.Process(pid) for pid in job.waits(1)]
    supervisors = [each.parent() for each in jobs]
    for process in (*supervisors, *jobs):
        process.send_signal(signal.SIGHUP)  # systemd sends it just after SIGTERM, where it would race with the save
    supervisors[0].terminate()
    wait_for((rig.bucket / "runs/hung-up/checkpoints/7/commit_success.txt").exists)


def test_a_budget_saves_and_releases_with_no_watcher_alive(rig):
    rig.configure("local", hourlyRate=3600, watcher=False)
    rig.up()
    cluster, job = rig.cluster(), Counter(rig, "capped")
    rig.tpus(*job.train("--max-cost", "12", "--detach"))
    wait_for(lambda: is_gone(cluster))
    assert (rig.bucket / "runs/capped/checkpoints/7/commit_success.txt").exists()
    result = rig.json("wait", "capped", check=False)
    assert (result["state"], result["exit_code"]) == ("over budget", 1)
    assert 12 <= rig.json("cost", "-s", "local")["total_usd"] < 12 + 120


def test_a_deadline_reaches_a_running_job_in_time_to_save(rig):
    job = Counter(rig, "late")
    rig.tpus(*job.train("--up", "--detach"))
    job.waits(1)
    cluster = rig.cluster()
    age = Path(f"{job.gate}-1-0").stat().st_mtime - cluster.lease.opened
    rig.configure("local", maxHours=(age + 25) / 3600)
    rig.up()
    wait_for(lambda: is_gone(cluster))
    assert (rig.bucket / "runs/late/checkpoints/7/commit_success.txt").exists()
    assert "maxHours" in rig.json("wait", "late", check=False)["detail"]


def test_down_tears_down_after_ctrl_c_a_crash_and_a_start_that_failed(rig):
    job = Counter(rig, "interrupted")
    train = rig.popen("tpus", *job.train("--up", "--down"))
    job.waits(1)
    cluster = rig.cluster()
    train.send_signal(signal.SIGINT)
    assert finish(train)[0] != 0
    assert is_gone(cluster)
    assert (rig.bucket / "runs/interrupted/checkpoints/7/commit_success.txt").exists()

    whole = ["train", "-s", "local", "--no-jax", "--up", "--down"]
    crash = rig.tpus(*whole, "--name", "crash", "--collect", "typo", "--", "echo x > model.pt; exit 3", check=False)
    assert (crash.returncode, is_gone(cluster)) == (3, True)
    assert rig.tpus("collect", "crash", "*.pt").stdout == "collected/crash/model.pt\n"

    assert rig.tpus(*whole, "--pip", "./absent", "--", "true", check=False).returncode == 1
    assert is_gone(cluster)
    early = rig.tpus(*whole, "--secret", "ABSENT", "--", "true", check=False)
    assert (early.returncode, "is up" in early.stderr) == (2, False)


@pytest.mark.parametrize("moment", ["before the job", "during the job"])
def test_down_finishes_the_run_and_tears_down_when_the_terminal_is_closed(rig, moment):
    job, (window, terminal) = Counter(rig, "closed"), pty.openpty()
    train = rig.popen(
        "tpus", *job.train("--up", "--down"), stdout=terminal, stderr=terminal, env={"TERM": "xterm", "NO_COLOR": ""}
    )
    os.close(terminal)
    shown = b""
    while (b"is up" if moment == "before the job" else b"step 7") not in shown:
        shown += os.read(window, 4096)
    os.close(window)
    for _ in range(2):  # from the shell, and from the kernel once the shell has gone
        train.send_signal(signal.SIGHUP)
        time.sleep(0.2)
    job.gate.touch()
    assert train.wait(60) == 0
    assert list(rig.home.glob("hosts/*/")) == []
    assert job.outputs()[0] == TOTAL


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_trainer_preempted_three_times_ends_with_the_same_bits(rig):
    """With notice, without, and in the middle of a save."""
    trainer = ["--", "python", "-m", "training", "tiny", "steps=600", "checkpoint.every=25"]
    rig.tpus("train", "-s", "local", "--up", "--name", "unbroken", *trainer)
    train, checkpoints = rig.popen("tpus", "train", "--name", "broken", "--json", *trainer), "runs/broken/checkpoints"
    pod = machines_of(rig.cluster()).pod

    def saving(attempt):
        """A step's temporary folder, made by this attempt."""
        wait_for(lambda: list(rig.bucket.glob(f"runs/broken/attempts/{attempt}")), 200)
        earlier = {(path.name, path.stat().st_ino) for path in rig.bucket.glob(f"{checkpoints}/*")}
        while not (new := [p for p in rig.bucket.glob(f"{checkpoints}/*-tmp*") if p.name not in dict(earlier)]):
            assert train.poll() is None, train.stdout.read()
        return new[0]

    saving(1)
    pod.give_notice([1])
    in_bucket(rig, "runs/broken/attempts/1/status/host-1.json", '"exited"')
    pod.preempt([1], pod.observe().generation)
    while True:  # until the hosts are frozen with a save half written
        torn = saving(2)
        processes = [process for host in pod.hosts() for process in sshd.processes(host)]
        signal_all(processes, signal.SIGSTOP)
        if torn.exists():
            break
        signal_all(processes, signal.SIGCONT)
    pod.preempt([0, 1], pod.observe().generation)
    last = saving(3)
    wait_for(lambda: not last.exists())
    pod.preempt([0], pod.observe().generation)
    code, output = finish(train)
    assert (code, '"attempts": 4' in output) == (0, True), output

    results = []
    for run in ("unbroken", "broken"):
        rig.tpus("collect", run, "result.json", "--attempt", 1 if run == "unbroken" else 4)
        results.append(json.loads((rig.root / f"collected/{run}/result.json").read_text()))
    assert results[0] == results[1]
    assert len(results[0]["params_sha256"]) == 64
