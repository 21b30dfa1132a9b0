"""`collect` writes only inside its folder, and checks each folder once."""

from types import SimpleNamespace

import pytest

from launcher.bucket.base import FolderBucket
from launcher.common.errors import LauncherError
from launcher.host import contents
from launcher.host.layout import RunKeys
from launcher.runs import collect
from launcher.runs.collect import CollectPlan, Stored


@pytest.fixture
def session(tmp_path):
    return SimpleNamespace(bucket=FolderBucket(str(tmp_path / "bucket")), journal=SimpleNamespace(keys=RunKeys("run")))


def stored(session, tmp_path, data):
    (source := tmp_path / "source").write_bytes(data)
    keys = session.journal.keys
    return {0: Stored(contents.upload(session.bucket, keys.root, keys.data(1, 0), {"": (source, len(data))}, {})[""])}


def test_files_of_no_part_one_part_and_several_arrive_with_one_check_for_each_folder(session, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "PIECE", 4)
    checked, check = [], collect._make_folder_for
    monkeypatch.setattr(collect, "_make_folder_for", lambda *where: checked.append(check(*where)))
    files = {f"{folder}/{size}": b"0123456789"[:size] for folder in "ab" for size in (0, 3, 10)}
    plan = CollectPlan(tmp_path / "into", {name: stored(session, tmp_path, data) for name, data in files.items()}, [])
    assert {str(path.relative_to(plan.into)): path.read_bytes() for path in collect.fetch(session, plan)} == files
    assert len(checked) == 2


def test_a_folder_is_checked_again_after_a_link_has_changed_where_it_leads(session, tmp_path):
    (tmp_path / "into/real").mkdir(parents=True)
    (tmp_path / "into/a").symlink_to("real")
    file, link = stored(session, tmp_path, b"x"), {0: Stored(None, target="..")}
    with pytest.raises(LauncherError, match="would be written outside"):
        collect.fetch(session, CollectPlan(tmp_path / "into", {"a/1": file, "a": link, "a/2": file}, []))
    assert not (tmp_path / "2").exists()
