"""What a job wrote comes back as a state that its folders really had."""

import io
import json
import os
import random
import shutil
import stat
import sys
import time
import zipfile

import pytest

from launcher.host import artifacts, contents, manifests, scan
from launcher.host.bucket import Folder
from launcher.host.files import write_json
from launcher.host.job import Job
from launcher.host.layout import BUNDLE_MTIME, RunKeys
from launcher.host.restore import restore
from launcher.host.snapshots import Snapshots

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which files are open")
KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n"


class Pod:
    """Each attempt gets new disks, with one synced file on them."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.bucket, self.hosts = folder, monkeypatch, Folder(str(folder / "b")), 0
        self.bucket.write(RunKeys("run").event(0), json.dumps({"spec": {"collect": ["wanted.env"]}}).encode())
        self.attempt = 0

    def start(self, hosts=1):
        self.attempt += 1
        jobs = []
        for index in range(hosts):
            self.monkeypatch.setenv("HOME", str(self.folder / f"{self.attempt}-{index}"))
            order = {"run": "run", "attempt": self.attempt, "index": index, "store": self.bucket.url, "opened": 0}
            job = Job(order | {"count": hosts, "earlier_hosts": self.hosts})
            for folder in (job.folder, job.outputs, job.work / "src"):
                folder.mkdir(parents=True)
            (job.work / "src/train.py").write_text("synced")
            os.utime(job.work / "src/train.py", (BUNDLE_MTIME, BUNDLE_MTIME))
            write_json(job.synced_list, scan.synced_names(job.work))
            job.paths.log("run", self.attempt).touch()
            if self.attempt > 1:
                restore(job, job.folder / "nothing")
            job.snapshots = Snapshots(job)
            jobs.append(job)
        self.hosts = hosts
        return jobs

    def stored(self):
        return sum(item.size for item in self.bucket.items("runs/run/attempts/") if "/data/" in item.key)


@pytest.fixture
def pod(tmp_path, monkeypatch):
    return Pod(tmp_path, monkeypatch)


def look(job):
    found = {}
    for path in (*job.outputs.rglob("*"), *job.work.rglob("*")):
        mode = stat.S_IMODE(path.lstat().st_mode)
        what = str(path.readlink()) if path.is_symlink() else (mode, path.is_file() and path.read_bytes())
        found[str(path.relative_to(job.work.parent))] = what
    return found


def end(job, **status):
    status = {"code": 0, "cause": None, "ended": time.time(), "state": "exited", **status}
    artifacts.save_all(job, job.snapshots, status)


def archive(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(zipfile.ZipInfo("data"), text * 100)
    return buffer.getvalue()


def test_links_modes_empty_folders_odd_names_and_deletions_survive_two_losses(pod):
    (job,) = pod.start()
    for name in ("empty", ".cache", "locked"):
        (job.outputs / name).mkdir()
    for name in ("best-1.pt", ".cache/x", "locked/x", os.fsdecode(b"new\nline \xff"), "nothing"):
        (job.outputs / name).write_text("" if name == "nothing" else name.encode(errors="replace").decode())
    (job.outputs / "locked").chmod(0o555)
    (job.outputs / "best-1.pt").chmod(0o750)
    for name, target in (("best", "best-1.pt"), ("folder", "empty"), ("broken", "absent"), ("far", sys.executable)):
        (job.outputs / name).symlink_to(target)
    (job.work / "src/train.py").rename(job.work / "renamed.py")
    assert job.snapshots.take()
    first = look(job)

    (job,) = pod.start()
    assert look(job) == first
    (job.outputs / "best-1.pt").rename(job.outputs / "best-2.pt")
    (job.outputs / "empty").rmdir()
    job.snapshots.take()
    assert look(pod.start()[0]) == look(job)


@pytest.mark.parametrize("seed", range(8))
def test_any_history_of_changes_is_restored(pod, monkeypatch, seed):
    monkeypatch.setattr(contents, "PIECE", 64)
    monkeypatch.setattr(contents, "SMALL", 32)
    monkeypatch.setattr(contents, "FEWEST_PACKED", 3)
    chance, (job, *_) = random.Random(seed), pod.start(2)
    for _ in range(12):
        for _ in range(chance.randrange(8)):
            path = chance.choice([job.outputs, job.work]).joinpath(*chance.choices("ab", k=chance.randint(1, 3)))
            for blocker in (path, *path.parents):
                if blocker.is_symlink() or blocker.is_file():
                    blocker.unlink()
            shutil.rmtree(path, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            if (kind := chance.random()) < 0.7:
                path.write_bytes(chance.randbytes(chance.choice([0, 5, 20, 64, 200])))
            elif kind < 0.8:
                path.symlink_to(chance.choice("ab"))
        assert job.snapshots.take()
        if chance.random() < 0.4:
            had, job = look(job), chance.choice(pod.start(2))  # process 0 may move
            assert look(job) == had


def test_a_file_is_uploaded_once_and_superseded_data_is_dropped(pod, monkeypatch):
    (job,) = pod.start()
    for version in range(4):
        (job.work / "ckpt.bin").write_bytes(random.Random(version).randbytes(1000))
        os.utime(job.work / "ckpt.bin", (version, version))
        job.snapshots.take()
    end(job)
    assert pod.stored() == 1000
    (job,) = pod.start()
    monkeypatch.setattr(contents, "upload", None)
    (job.work / "ckpt.bin").rename(job.outputs / "model.bin")
    end(job)
    assert (pod.start()[0].outputs / "model.bin").read_bytes() == random.Random(3).randbytes(1000)


def test_a_host_that_goes_during_an_upload_leaves_the_snapshot_before(pod, monkeypatch):
    monkeypatch.setattr(contents, "PIECE", 1000)
    (job,) = pod.start()
    (job.outputs / "before").write_text("1")
    job.snapshots.take()
    before, write, writes = look(job), job.bucket.write, iter(range(3))
    (job.outputs / "step").mkdir()
    for name in (*map(str, range(2000)), "commit_success.txt"):
        (job.outputs / "step" / name).write_text(name)

    def fail_soon(key, data):
        if next(writes, None) is None:
            raise OSError("gone")
        write(key, data)

    monkeypatch.setattr(job.bucket, "write", fail_soon)
    with pytest.raises(OSError, match="gone"):
        job.snapshots.take()
    assert (look(pod.start()[0]), len(job.snapshots.unsaved)) == (before, 2001)


@pytest.mark.parametrize("change", ["deleted", "replaced", "rewritten"])
def test_a_file_that_changes_under_its_upload_is_never_a_mixture(pod, monkeypatch, change):
    monkeypatch.setattr(contents, "PIECE", 10)
    monkeypatch.setattr(contents, "THREADS", 1)
    (job,) = pod.start()
    file, write, changes = job.work / "weights", job.bucket.write, [change]
    file.write_bytes(b"1" * 100)

    def change_once(key, data):
        if changes and changes.pop():
            if change != "rewritten":
                file.unlink()
            if change != "deleted":
                file.write_bytes(b"2" * 101)
        write(key, data)

    monkeypatch.setattr(job.bucket, "write", change_once)
    assert job.snapshots.take()
    assert (pod.start()[0].work / "weights").read_bytes() == (b"2" * 101 if change == "rewritten" else b"1" * 100)


@linux_only
def test_a_save_that_is_under_way_holds_the_snapshot_back_and_an_open_log_does_not(pod):
    (job,) = pod.start()
    with (job.work / "train.log").open("w") as log:
        for name in ("model.bin", "optimizer.bin"):
            (job.work / name).write_text("old")
        print("step 1\nste", end="", file=log, flush=True)
        assert [job.snapshots.take(), job.snapshots.take()] == [False, True]
        (job.work / "model.bin").write_text("newer")
        with (job.work / "optimizer.bin").open("w") as half:
            print("ne", end="", file=half, flush=True)
            assert [job.snapshots.take(), job.snapshots.take()] == [False, False]
    work = pod.start()[0].work
    assert [(work / name).read_text() for name in ("model.bin", "optimizer.bin", "train.log")] == [
        "old",
        "old",
        "step 1\n",
    ]


@linux_only
def test_a_database_that_stays_open_does_not_keep_checkpoints_from_being_saved(pod):
    (job,) = pod.start()
    with (job.work / "study.db").open("wb", buffering=0) as database:
        database.write(b"\0")
        assert not job.snapshots.take()
        time.sleep(0.02)
        (job.work / "ckpt.bin").write_text("saved")
        assert (job.snapshots.take(), job.snapshots.unsaved) == (True, ["work/study.db"])
    assert (pod.start()[0].work / "ckpt.bin").read_text() == "saved"


@pytest.mark.parametrize(
    ("torn", "ending"),
    [(archive("new")[:-30], {"code": 1}), (b"raw", {"code": 137, "killed": True}), (b"raw", {"code": None})],
    ids=["an archive cut short", "SIGKILL", "a host that stopped"],
)
def test_a_half_written_file_and_the_rest_of_its_save_keep_their_last_good_version(pod, torn, ending):
    (job,) = pod.start()
    for name in ("model.pt", "optimizer.pt"):
        (job.work / name).write_bytes(archive("old"))
        os.utime(job.work / name, (time.time() - 600,) * 2)
    job.snapshots.take()
    (job.work / "model.pt").write_bytes(archive("new"))
    (job.work / "optimizer.pt").write_bytes(torn)
    (job.work / "why.txt").write_text("out of memory")
    os.utime(job.work / "why.txt", (time.time() - 5,) * 2)
    end(job, **ending)
    artifacts.save_now(job, {"state": "exited", "code": 1, "cause": None, "ended": 0, "beat": 0})  # as `collect` does
    found = {path.name: path.read_bytes() for path in pod.start()[0].work.glob("*.*")}
    assert found == {"model.pt": archive("old"), "optimizer.pt": archive("old"), "why.txt": b"out of memory"}


@pytest.mark.parametrize(
    ("ending", "changed", "is_given"),
    [
        ({"code": None}, {}, False),
        ({"code": 137, "killed": True}, {}, False),
        ({"code": 143, "killed": True, "signalled": 1}, {}, True),  # its open files were looked at first
        ({"code": 1}, {}, True),
        ({"code": None}, {"new.bin": -3, ".": -3}, True),
        ({"code": None}, {"other.bin": 0.2}, True),
        ({"code": None}, {".": 0.2}, True),  # as when it has gone on to delete the checkpoint before
    ],
)
def test_no_attempt_is_given_a_new_file_that_the_job_may_have_died_in_writing(pod, ending, changed, is_given):
    (job,) = pod.start()
    died, folder = time.time() - 600, job.work / "saves"
    folder.mkdir()
    (folder / "other.bin").write_bytes(b"\0whole")
    (folder / "new.bin").write_bytes(b"\0begun")
    for name, seconds in ({"new.bin": 0, "other.bin": -5, ".": 0, "..": -5} | changed).items():
        os.utime(folder / name, (died + seconds,) * 2)
    status = {"state": "exited", "cause": None, "ended": died, **ending}
    end(job, **status)
    artifacts.save_now(job, status)  # as `collect` does
    assert "work/saves/new.bin" in manifests.latest(pod.bucket, "run", 1, 1)[0]
    assert (pod.start()[0].work / "saves/new.bin").exists() == is_given


def test_whatever_a_successful_job_left_is_saved(pod):
    (job,) = pod.start()
    (job.outputs / "odd.json").write_text('{"cut": ')
    job.snapshots.take()
    end(job)
    assert (pod.start()[0].outputs / "odd.json").read_text() == '{"cut": '


def test_caches_environments_and_private_files_stay_out_of_the_working_folder(pod):
    (job,) = pod.start()
    for name in ("__pycache__/a", "env/pyvenv.cfg", "c/CACHEDIR.TAG", ".git/HEAD", ".env", "wanted.env", "a/kept"):
        (job.work / name).parent.mkdir(exist_ok=True)
        (job.work / name).write_text("x")
    (job.work / "deploy").write_text(KEY)
    end(job)
    assert sorted(manifests.latest(pod.bucket, "run", 1, 1)[0]) == ["work/a", "work/a/kept", "work/wanted.env"]


def test_process_0_finds_its_files_on_any_host_and_each_host_keeps_its_own(pod):
    for attempt, leader in enumerate((0, 2, 0, 1)):
        jobs = pod.start(3)
        metrics = jobs[leader].outputs / "metrics.txt"
        assert (metrics.read_text() if attempt else "") == "0123"[:attempt]
        assert [path.name for path in jobs[leader].work.glob("best-*")] == [f"best-{attempt - 1}"][:attempt]
        with metrics.open("a") as file:
            file.write(str(attempt))
        (jobs[leader].work / f"best-{attempt - 1}").unlink(missing_ok=True)
        (jobs[leader].work / f"best-{attempt}").touch()
        for job in jobs:
            with (job.outputs / "own.txt").open("a") as file:
                file.write(str(job.index))
            job.snapshots.take()
    assert [(job.outputs / "own.txt").read_text() for job in pod.start(3)] == ["0000", "1111", "2222"]


def test_a_host_that_comes_back_to_life_deletes_nothing_that_the_next_attempt_needs(pod):
    (zombie,) = pod.start()
    (zombie.work / "ckpt.bin").write_text("one")
    zombie.snapshots.take()
    pod.start()
    (zombie.work / "ckpt.bin").write_text("two!")
    end(zombie)
    assert (pod.start()[0].work / "ckpt.bin").read_text() == "one"


def test_the_files_of_a_run_that_release_0_2_0_began_are_restored(pod):
    for key, text in {"1/outputs/host-0/a": "1", "1/work/host-0/b/c": "2", "2/outputs/host-0/a": "3"}.items():
        pod.bucket.write(f"runs/run/attempts/{key}", text.encode())
    pod.attempt, pod.hosts = 2, 1
    end(pod.start()[0])
    (job,) = pod.start()
    assert [(job.outputs / "a").read_text(), (job.work / "b/c").read_text()] == ["3", "2"]


def test_a_folder_that_hugging_faces_trainer_did_not_finish_is_not_restored(pod):
    (job,) = pod.start()
    for name in ("checkpoint-1/trainer_state.json", "checkpoint-2/config.json"):
        (job.work / name).parent.mkdir()
        (job.work / name).write_text("{}")
    end(job, code=137, killed=True)
    assert [path.name for path in pod.start()[0].work.glob("checkpoint-*")] == ["checkpoint-1"]


def test_an_upload_does_not_touch_the_jobs_files(pod, monkeypatch):
    (job,) = pod.start()
    (file := job.work / "preds.txt").write_text("x")
    before, write, seen = file.stat(), job.bucket.write, set()

    def look_and_write(key, data):
        seen.add((file.stat().st_nlink, file.stat().st_ctime_ns))  # gzip and tar refuse a file where these change
        write(key, data)

    monkeypatch.setattr(job.bucket, "write", look_and_write)
    job.snapshots.take()
    assert seen == {(1, before.st_ctime_ns)}


def test_a_json_file_that_never_parses_holds_nothing_back(pod):
    (job,) = pod.start()
    for version in range(4):
        (job.work / "history.json").write_text("[]" + '{"loss": 1},\n' * version)
        (job.work / "ckpt.pt").write_bytes(archive(str(version)))
        job.snapshots.take()
    work = pod.start()[0].work
    assert [look(job)[f"work/{name}"][1] for name in ("ckpt.pt", "history.json")] == [
        (work / name).read_bytes() for name in ("ckpt.pt", "history.json")
    ]


@linux_only
def test_a_save_in_the_background_is_waited_for_although_the_steps_go_on(pod):
    (job,) = pod.start()
    job.snapshots.steps = iter(range(99)).__next__
    for name in ("model.bin", "optimizer.bin"):
        (job.work / name).write_text("old")
    job.snapshots.take()
    (job.work / "model.bin").write_text("newer")
    with (job.work / "optimizer.bin").open("w"):
        assert [job.snapshots.take() for _ in range(3)] == [False] * 3


@linux_only
def test_a_job_that_always_has_some_new_file_open_still_gets_its_snapshots(pod):
    (job,) = pod.start()
    taken = []
    for number in range(2):
        with (job.work / f"shard-{number}.bin").open("wb") as shard:
            taken.append(job.snapshots.take())
            time.sleep(0.02)
            shard.write(b"\0")
    assert (taken, [path.name for path in pod.start()[0].work.glob("*.bin")]) == ([False, True], ["shard-0.bin"])


def test_a_host_that_release_0_2_0_left_saves_only_what_the_job_wrote(pod):
    (job,) = pod.start()
    job.synced_list.unlink()
    (job.work / "large.bin").write_text("x")
    artifacts.save_now(job, {"state": "exited", "code": 0, "cause": None, "ended": 1, "beat": 1})
    files = manifests.latest(pod.bucket, "run", 1, 1)[0]
    assert [name for name, entry in files.items() if entry["parts"]] == ["work/large.bin"]
