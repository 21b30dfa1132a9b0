"""Only complete checkpoints count, in either direction."""

import json

import pytest

from launcher.bucket.base import FolderBucket
from launcher.common.errors import LauncherError, Unavailable, UsageError
from launcher.runs import checkpoint_transfer
from launcher.runs.checkpoint_transfer import (
    CheckpointFolder,
    download,
    latest,
    list_checkpoints,
    plan_download,
    plan_upload,
    upload,
)
from launcher.runs.checkpoints.layouts import MARKER, ORBAX

KEY = "runs/a/checkpoints/"


class Fragile(FolderBucket):
    """Loses its connection after a number of changes."""

    allowed = 10**9

    def _spend(self):
        self.allowed -= 1
        if self.allowed < 0:
            raise Unavailable("no answer")

    def write(self, key, data):
        self._spend()
        super().write(key, data)

    def upload(self, key, source):
        self._spend()
        super().upload(key, source)

    def delete(self, key):
        self._spend()
        super().delete(key)


@pytest.fixture
def checkpoint_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.host.parallel.THREADS", 1)
    return CheckpointFolder(Fragile(str(tmp_path / "bucket")), "a")


def folder(path, **files):
    path.mkdir(parents=True)
    for name, text in files.items():
        (path / name).write_text(text)
    return path


def contents(checkpoint_folder, step):
    items = checkpoint_folder.bucket.items(f"{KEY}{step}/")
    names = {item.key.rpartition("/")[2]: checkpoint_folder.bucket.read(item.key).decode() for item in items}
    return {name: text for name, text in names.items() if name not in (MARKER, checkpoint_transfer.UPLOADING)}


def test_steps_are_in_numeric_order_and_unmarked_ones_do_not_count(checkpoint_folder, caplog):
    for name in ("9", "step_10"):
        checkpoint_folder.bucket.write(f"{KEY}{name}/{MARKER}", b"")
    checkpoint_folder.bucket.write(f"{KEY}11/half", b"x")
    assert [each.step for each in list_checkpoints(checkpoint_folder)] == [9, 10]
    assert [each.complete for each in list_checkpoints(checkpoint_folder, incomplete=True)] == [True, True, False]
    assert latest(checkpoint_folder).step == plan_download(checkpoint_folder).checkpoint.step == 10
    with pytest.raises(LauncherError, match="no complete step 11"):
        plan_download(checkpoint_folder, 11)


@pytest.mark.parametrize("ask", [latest, list_checkpoints, plan_download])
def test_a_listing_error_is_never_none(checkpoint_folder, monkeypatch, ask):
    def refuse(prefix):
        raise Unavailable("no answer")

    monkeypatch.setattr(checkpoint_folder.bucket, "items", refuse)
    with pytest.raises(Unavailable):
        ask(checkpoint_folder)


@pytest.mark.parametrize("allowed", range(10))
def test_a_replacement_cut_off_anywhere_never_leaves_a_mixture_that_counts(checkpoint_folder, tmp_path, allowed):
    old, new = {"a": "old", "gone": "old"}, {"a": "new", "b": "new", ORBAX: "{}"}
    upload(plan_upload(checkpoint_folder, folder(tmp_path / "old", **old), 5))
    source, checkpoint_folder.bucket.allowed = folder(tmp_path / "new", **new), allowed
    try:
        upload(plan_upload(checkpoint_folder, source, 5, replace=True))
    except Unavailable:
        assert latest(checkpoint_folder) is None or contents(checkpoint_folder, 5) in (old, new)
        checkpoint_folder.bucket.allowed = 10**9
        upload(plan_upload(checkpoint_folder, source, 5, replace=True))
    assert latest(checkpoint_folder).step == 5 and contents(checkpoint_folder, 5) == new


def test_only_our_own_unfinished_upload_is_overwritten_unasked(checkpoint_folder, tmp_path):
    source, checkpoint_folder.bucket.allowed = folder(tmp_path / "5", a="1", b="2"), 2
    with pytest.raises(Unavailable):
        upload(plan_upload(checkpoint_folder, source))
    checkpoint_folder.bucket.allowed = 10**9
    assert upload(plan_upload(checkpoint_folder, source)).files == 3
    checkpoint_folder.bucket.write(f"{KEY}6/perhaps-a-good-copy", b"x")
    for step, state in ((5, "a complete"), (6, "an unmarked")):
        with pytest.raises(UsageError, match=f"already has {state} step"):
            plan_upload(checkpoint_folder, source, step)


def test_a_folder_that_is_no_whole_checkpoint_is_refused(checkpoint_folder, tmp_path):
    unfinished = json.dumps({"init_timestamp_nsecs": 1, "commit_timestamp_nsecs": None})
    cases = {
        "is empty": folder(tmp_path / "1"),
        "never finished": folder(tmp_path / "2", **{ORBAX: unfinished}),
        "holds whole checkpoints": folder(tmp_path / "all/3", **{MARKER: "", "a": ""}).parent,
        "which step": folder(tmp_path / "weights", a=""),
        "not a folder": tmp_path / "4",
    }
    for message, source in cases.items():
        with pytest.raises(UsageError, match=message):
            plan_upload(checkpoint_folder, source)


def test_a_step_rotated_away_during_its_download_leaves_nothing(checkpoint_folder, tmp_path):
    upload(plan_upload(checkpoint_folder, folder(tmp_path / "5", a="1", b="2")))
    with pytest.raises(LauncherError, match="removed or changed"):
        download(
            plan_download(checkpoint_folder, into=tmp_path / "out"),
            lambda *_: checkpoint_folder.bucket.delete(f"{KEY}5/b"),
        )
    assert not any((tmp_path / "out").iterdir())


def test_a_download_overwrites_nothing(checkpoint_folder, tmp_path):
    upload(plan_upload(checkpoint_folder, folder(tmp_path / "5", a="1")))
    assert (download(plan_download(checkpoint_folder, into=tmp_path / "out")) / "a").read_text() == "1"
    with pytest.raises(UsageError, match="already exists"):
        plan_download(checkpoint_folder, into=tmp_path / "out")
