"""Taking a local stack's machines away: whose run ends, and whether its files are safe first."""

import json
import os
import pty
import shutil
import signal
from pathlib import Path

import pytest

from launcher import LauncherError, Run, Stack, UsageError
from launcher.bucket import open_bucket
from launcher.common.progress import log
from launcher.common.records import encode
from launcher.history.events import Closed, Ended
from launcher.history.journal import Journal
from launcher.host.layout import RunKeys
from launcher.runs import last_save
from launcher.runs.decide import Timeouts
from tests.support.jobs import finish
from tests.support.rig import Rig, wait_for

pytestmark = pytest.mark.e2e

# It marks its start in the folder $1. On SIGTERM it waits for the file $1/go, writes its result, and exits.
JOB = """save() { until [ -e "$1/go" ]; do sleep 0.1; done; echo kept >"$LAUNCHER_OUTPUT_DIR/result"; }
trap 'touch "$1/told"; save "$1"; exit' TERM; touch "$1/started"; while :; do sleep 0.1; done"""


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made, made.active():
        made.configure("local", hosts=1)
        yield made


def start_job(rig, name="precious", quick=True):
    marks = rig.folder / f"marks-{name}"
    marks.mkdir()
    if quick:
        (marks / "go").touch()
    command = ["bash", "-c", JOB, "job", marks]
    rig.tpus("train", "-s", "local", "--up", "--detach", "--no-jax", "--name", name, "--", *command)
    wait_for((marks / "started").exists)
    return marks


def result(rig, name="precious"):
    rig.tpus("collect", name, "--into", rig.folder / "collected")
    return [file.read_text() for file in (rig.folder / "collected").rglob("result")]


def is_up(rig):
    return bool(list(rig.home.glob("hosts/*/")))


def verdict(rig, name="precious"):
    return Journal(open_bucket(str(rig.bucket)), name).refresh().submission.finished


def test_a_bare_destroy_lets_the_job_save(rig):
    start_job(rig)
    rig.destroy()
    assert (is_up(rig), result(rig)) == (False, ["kept\n"])
    assert "ended it with pulumi destroy" in rig.tpus("wait", "precious", check=False).stderr


def test_another_projects_run_is_ended_only_after_a_yes_or_by_force(rig):
    marks = start_job(rig)
    other = rig.folder / "unrelated"
    other.mkdir()
    rig.tpus("init", cwd=other)

    for words in (["down"], ["stop"], ["scale", "local", "--hosts", "2", "--stop"], ["kill"]):
        refused = rig.tpus(*words, "-s", "local", cwd=other, check=False)
        assert refused.returncode == 2
        assert f"Run precious on local was started by {starter(rig)} in {rig.root}" in refused.stderr
    stack = Stack("local", project=other)
    for call in (stack.down, stack.stop, lambda: stack.scale("local", stop=True), Run("precious", project=other).kill):
        with pytest.raises(UsageError, match="force=True"):
            call()
    file = other / "stacks/Pulumi.local.yaml"
    file.write_text("config:\n  tpu-stacks:accelerator: local\n  tpu-stacks:hosts: 3\n")
    with pytest.raises(UsageError, match=f"replace the machines of run precious .started by {starter(rig)} in"):
        stack.up(force=True)
    assert "ask before ending run precious" in rig.tpus("down", "-s", "local", "--dry-run", cwd=other).stdout
    assert answer(rig, "n", "down", cwd=other) == 2
    assert ((marks / "told").exists(), verdict(rig), is_up(rig)) == (False, None, True)

    assert answer(rig, "y", "stop", cwd=other) == 0
    assert verdict(rig).detail.endswith("ended it with tpus stop")
    start_job(rig, "second")
    rig.tpus("down", "-s", "local", "--force", cwd=other)
    assert (is_up(rig), result(rig, "second")) == (False, ["kept\n"])
    assert verdict(rig, "second").detail.endswith("ended it with tpus down")


def starter(rig):
    return Journal(open_bucket(str(rig.bucket)), "precious").refresh().spec.started_by


def answer(rig, word, command, cwd):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{word}\n".encode())
    code, output = finish(rig.popen("tpus", command, "-s", "local", cwd=cwd, stdin=terminal))
    os.close(keyboard)
    os.close(terminal)
    assert "End it?" in output
    return code


def test_ctrl_c_skips_the_wait_for_the_save_and_the_destroy_does_not_wait_again(rig):
    marks = start_job(rig, quick=False)
    down = rig.popen("tpus", "down")
    wait_for((marks / "told").exists)
    down.send_signal(signal.SIGINT)
    assert (finish(down, timeout=last_save.SAVE_MARGIN / 2)[0], is_up(rig)) == (0, False)


def end_unsaved(rig, name="precious"):
    """Leaves a run whose record says that its files are not in the bucket, and whose hosts cannot put them there."""
    start_job(rig, name)
    rig.tpus("kill", name)
    journal = Journal(open_bucket(str(rig.bucket)), name)
    for number, event in enumerate(journal.refresh().events):
        if change := {Ended: {"saved": False}, Closed: {"problem": "the machines were kept"}}.get(type(event)):
            journal.bucket.write(journal.keys.event(number), json.dumps(json.loads(encode(event)) | change).encode())
    (outputs,) = rig.home.glob(f"hosts/*/0/**/runs/{name}/outputs")
    (outputs / "result").write_text("only on the host")
    folder = rig.bucket / RunKeys(name).attempt(1)
    aside = folder.rename(rig.folder / f"attempt-of-{name}")
    folder.touch()  # nothing can be written below a file, even by root
    return lambda: (folder.unlink(), aside.rename(folder))


def test_machines_are_kept_until_the_files_of_their_last_run_are_saved(rig):
    repair = end_unsaved(rig)
    cluster = rig.cluster()
    refused = rig.tpus("down", check=False)
    assert (refused.returncode, "are kept" in refused.stderr, "--force" in refused.stderr) == (1, True, True)
    bare = rig.destroy(check=False)
    assert (bare.returncode != 0, "are kept" in bare.stdout, "Traceback" in bare.stdout) == (True, True, False)
    stack = Stack("local", project=rig.root)
    rig.configure("local", hosts=2)
    for call in (stack.stop, stack.up, lambda: stack.scale("local", hosts=2), lambda: stack.train("true", up=True)):
        with pytest.raises(LauncherError, match="are kept"):
            call()
    assert rig.cluster() == cluster

    stack.stop(force=True)
    with pytest.raises(LauncherError, match="tpus start"):  # the stopped hosts' disks hold the files
        stack.down()
    stack.start()
    repair()
    stack.stop()
    stack.down()
    assert (is_up(rig), result(rig)) == (False, ["only on the host"])


def test_force_gives_up_files_that_fail_to_save(rig):
    end_unsaved(rig)
    assert "are given up" in rig.tpus("down", "--force").stderr
    assert not is_up(rig)


def test_a_host_that_does_not_answer_holds_a_teardown_up_only_for_a_while(rig, monkeypatch, caplog):
    rig.configure("local", hosts=2, watcher=False)
    start_job(rig)
    wait_for(lambda: len(list(rig.bucket.glob("runs/precious/attempts/1/status/*"))) == 2)
    rig.tpus("preempt", "--host", "1")
    monkeypatch.setattr(last_save, "timeouts_for", lambda _: Timeouts(poll=0.2, stale=5))
    monkeypatch.setattr("launcher.stacks.latest_run.VERDICT_TIMEOUT", 1)
    monkeypatch.setattr(log, "propagate", True)
    Stack("local", project=rig.root).down()
    assert (is_up(rig), result(rig)) == (False, ["kept\n"])
    assert "on host 1 is unconfirmed" in caplog.text


def test_a_truncated_state_file_with_no_backup_hides_no_machine(rig):
    rig.tpus("up", "-s", "local")
    name, file = Path(rig.cluster().name).name, rig.state / ".pulumi/stacks/tpu-stacks/local.json"
    shutil.rmtree(rig.state / ".pulumi/backups")
    for each in (file, Path(f"{file}.bak")):
        each.write_bytes(each.read_bytes()[:2000])

    listed, refused, down = rig.tpus("list"), rig.tpus("up", "-s", "local", check=False), rig.tpus("down")
    assert (name in listed.stdout, refused.returncode, is_up(rig), rig.stack().published()) == (True, 1, False, None)
    assert all(f"{file} is damaged, and neither {file}.bak" in done.stderr for done in (listed, refused, down))


def test_down_does_not_take_the_healthy_stack_for_the_one_whose_up_failed(rig):
    rig.configure("broken", accelerator="local", hosts=1)
    for name in ("local", "broken"):
        rig.tpus("up", "-s", name)
    (rig.bucket / f"stacks/{rig.stack('broken').owner}/cluster.json").unlink()  # only an `up` that succeeds writes it
    refused = rig.tpus("down", check=False)
    assert (refused.returncode, "Several stacks are up" in refused.stderr) == (2, True)
