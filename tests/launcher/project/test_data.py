"""--data: what is uploaded, and what is not uploaded again."""

import os
from pathlib import Path

import pytest

from launcher.bucket.base import FolderBucket
from launcher.common.errors import LauncherError, Unavailable, UsageError
from launcher.project import data
from tests.support.projects import write

FILES = {f"shards/{number}.bin": str(number) * 10 for number in range(30)}


class Counting(FolderBucket):
    def __init__(self, url):
        super().__init__(url)
        self.sent, self.before_upload = [], lambda _: None

    def upload(self, key, source):
        self.before_upload(source)
        super().upload(key, source)
        self.sent.append(source.name)


@pytest.fixture
def bucket(tmp_path):
    return Counting(str(tmp_path / "bucket"))


def upload(bucket, root, word="data"):
    (dataset,) = data.named([word], root)
    return Path(data.upload(bucket, dataset).partition("=")[2])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_dataset_is_sent_once_wherever_it_lies_and_a_new_version_only_by_its_changes(tmp_path, bucket):
    write(tmp_path / "data", {**FILES, ".env": "KEY=1"})
    first = upload(bucket, tmp_path)
    assert upload(bucket, tmp_path, f"data={write(tmp_path / 'copy', FILES)}") == upload(bucket, tmp_path) == first
    write(tmp_path / "data", {"shards/3.bin": "other size"})
    second = upload(bucket, tmp_path)
    assert (contents(first), contents(second)) == (FILES, {**FILES, "shards/3.bin": "other size"})
    assert bucket.sent[len(FILES) :] == ["3.bin"]


def test_an_upload_that_was_cut_off_goes_on(tmp_path, bucket):
    def fail_later(source):
        if source.name == "20.bin":
            raise Unavailable("no answer")

    write(tmp_path / "data", FILES)
    bucket.before_upload = fail_later
    with pytest.raises(Unavailable):
        upload(bucket, tmp_path)
    assert list(bucket.root.glob("data/*.json")) == []
    bucket.before_upload = lambda _: None
    assert (contents(upload(bucket, tmp_path)), len(bucket.sent)) == (FILES, len(FILES))


def test_a_file_that_changes_meanwhile_is_not_stored_under_its_old_digest(tmp_path, bucket):
    write(tmp_path, {"corpus.txt": "old"})
    bucket.before_upload = lambda source: (source.write_text("new"), os.utime(source, (1, 1)))
    with pytest.raises(LauncherError, match="changed while it was uploaded"):
        upload(bucket, tmp_path, "corpus.txt")
    assert bucket.items("data/") == []


def test_links_are_followed_unless_they_go_round(tmp_path, bucket):
    write(tmp_path, {"blobs/1": "x", "data/a": "y"})
    (tmp_path / "data/b").symlink_to("../blobs/1")
    assert contents(upload(bucket, tmp_path)) == {"a": "y", "b": "x"}
    (tmp_path / "data/again").symlink_to(".")
    with pytest.raises(UsageError, match="link to a folder that holds it"):
        upload(bucket, tmp_path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gs://b/x"], "--data data=gs://b/x"),
        (["../elsewhere"], "--data data=../elsewhere"),
        (["."], "needs the path inside"),
        (["x=s3://b/x"], "or gs://"),
        (["a", "a/b"], "inside another"),
        (["absent"], "finds nothing"),
        (["x=gs://b/x"], "Local hosts cannot read"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, words, message):
    with pytest.raises(UsageError, match=message):
        data.check(data.named(words, tmp_path), str(tmp_path / "bucket"), can_mount=True)
