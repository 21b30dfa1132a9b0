"""What is synced, and that hosts get exactly that."""

import os
import subprocess
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.bucket.base import FolderBucket
from launcher.common.errors import UsageError
from launcher.host import code, spares
from launcher.host.errors import HostError
from launcher.host.files import read_json, remove_tree, write_json
from launcher.host.layout import HostPaths
from launcher.project import bundle
from launcher.project.tree import scan
from tests.support.projects import repository, write

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n"


def synced(root):
    return {path for path in scan(root, 1e9).entries if not path.endswith("ignore")}


FILES = [f"{a}{b}{name}" for a in ("", "src/", "data/") for b in ("", "data/", "x/") for name in ("a.py", "b.log")]
LINES = ["*.log", "data", "data/", "/data", "src/x", "**/x/*.py", "*", "*/", "a.*", "src/**", "x/*", "/*.py", "src/"]
RULES = st.lists(st.tuples(st.sampled_from(["", "", "!"]), st.sampled_from(LINES)).map("".join), max_size=4)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(RULES, RULES)
def test_gitignore_means_the_same_outside_a_repository(tmp_path, top, nested):
    files = {**dict.fromkeys(FILES, ""), ".gitignore": "\n".join(top), "src/.gitignore": "\n".join(nested)}
    if not (inside := write(tmp_path / "inside", files) / ".git").exists():
        subprocess.run(["git", "init", "-q", inside.parent], check=True)
    argv = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    listed = subprocess.run(argv, cwd=inside.parent, capture_output=True, text=True, check=True).stdout.split()
    assert synced(write(tmp_path / "outside", files)) == {path for path in listed if not path.endswith("ignore")}


def test_an_ignore_file_saved_on_windows_works_outside_a_repository(tmp_path):
    write(tmp_path, {".gitignore": b"\xef\xbb\xbfdata/\r\n\r\n*.log \r\n", "data/x": "", "a.log": "", "a.py": ""})
    assert synced(tmp_path) == {"a.py"}
    write(tmp_path, {".gitignore": "data/\n".encode("utf-16")})
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        synced(tmp_path)
    with pytest.raises(UsageError, match="Save it with LF"):
        synced(write(tmp_path, {".gitignore": "data/\r*.log\r"}))
    assert "a.py" in synced(write(tmp_path, {".gitignore": "Icon\r\r\nIcon[\r]\n"}))


def test_a_subfolder_inherits_the_repositorys_rules_unless_they_exclude_it(tmp_path):
    repository(tmp_path, {".gitignore": "*.log\n/a/big\nout/"})
    write(tmp_path, {"a/x.log": "", "a/big": "", "a/x.py": ""})
    assert synced(tmp_path / "a") == {"x.py"}
    assert synced(write(tmp_path, {"out/x.py": ""}) / "out") == {"x.py"}


def test_our_own_file_excludes_more_and_brings_files_back(tmp_path):
    files = ["data/big.bin", "data/small/vocab.json", "cache/a.bin", "cache/.env", "notes.md", "a.py"]
    own = "*.md\n!data/small/vocab.json\n!cache/"
    write(tmp_path, {".gitignore": "data/\ncache/\n*.bin", ".tpusignore": own, **dict.fromkeys(files, "")})
    assert synced(tmp_path) == {"a.py", "data/small/vocab.json", "cache/a.bin"}


def test_private_files_stay_home_unless_named(tmp_path):
    account = '{"private_key": "' + KEY.replace("\n", "\\n") + '"}'
    private = {".env": "", "a/.ENV.local": "", "prod.env": "", "deploy": KEY, "sa.json": account, "a/id_rsa": ""}
    public = {".env.example": "", "cert.pem": "-----BEGIN CERTIFICATE-----", "test_keys.py": KEY, "env.py": ""}
    write(tmp_path, {".git/config": "", "venv/pyvenv.cfg": "", "__pycache__/a.pyc": "", **private, **public})
    assert synced(tmp_path) == set(public)
    assert set(scan(tmp_path, 1e9).private) == set(private)
    write(tmp_path, {".tpusignore": "!*\n"})
    assert synced(tmp_path) == set(public)
    write(tmp_path, {".tpusignore": "!.env\n!deploy\n!.git\n"})
    assert synced(tmp_path) == {*public, ".env", "deploy", ".git/config"}


def test_a_large_tree_is_refused_naming_its_largest_files(tmp_path):
    write(tmp_path, {"small": "x", "model.bin": ""})
    os.truncate(tmp_path / "model.bin", 900 * 10**9)
    with pytest.raises(UsageError, match=r"limit is 500.0 MB(.|\n)*900.0 GB  model.bin"):
        scan(tmp_path, 500e6)


def described(root):
    def one(path):
        if path.is_symlink():
            return os.fspath(path.readlink())
        return "folder" if path.is_dir() else (path.read_bytes(), path.stat().st_mode & 0o777)

    return {os.fspath(path.relative_to(root)): one(path) for path in root.rglob("*")}


def delivered(root, scratch, recycle=False):
    bucket, paths = FolderBucket(str(scratch / "bucket")), HostPaths(scratch / "host")
    sent = bundle.upload(bucket, scan(root, 1e9))
    unpacked, from_old_run = scratch / "unpacked.json", code.no_old_run
    if recycle and unpacked.exists():
        remove_tree(paths.spares)
        used, copy = (scratch / "work").rename(Path(tempfile.mkdtemp(dir=scratch), "work")), read_json(unpacked)

        def from_old_run(base, folder):
            return spares.recycle(used, copy, folder) if copy["base"] == base else None

    write_json(unpacked, code.unpack(bucket, paths, msgspec.to_builtins(sent), scratch / "work", from_old_run))
    code.make_spare(paths, sent.base)
    return sent


NAMES = st.sampled_from(["a", "a/b", "a/b/c", "d e/$f", "-x", "caf\udce9", "new\nline"])
EDITS = st.tuples(
    NAMES, st.sampled_from(["write", "write", "chmod", "delete", "link", "folder"]), st.binary(max_size=2)
)


def edit(root, edits):
    for target, kind, data in edits:
        path = root / target
        for parent in reversed(path.parents):
            if parent.is_symlink() or parent.is_file():
                parent.unlink()
        subprocess.run(["rm", "-rf", "--", path], check=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind in ("write", "chmod"):
            path.write_bytes(data)
            path.chmod(0o750 if kind == "chmod" else 0o644)
        elif kind != "delete":
            path.mkdir() if kind == "folder" else path.symlink_to("elsewhere")


BY_USER, BY_JOB = st.lists(EDITS, min_size=1, max_size=4), st.lists(EDITS, max_size=2)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(BY_USER, BY_JOB, st.booleans()), min_size=2, max_size=4))
def test_a_host_gets_the_tree_as_it_is_after_any_edits_and_any_job(rounds):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        root = write(scratch / "project", {"keep": "x"})
        for by_user, by_job, recycle in rounds:
            edit(root, by_user)
            delivered(root, scratch, recycle)
            assert described(scratch / "work") == described(root)
            edit(scratch / "work", by_job)


@pytest.mark.parametrize("is_touched", [False, True])
def test_an_old_copy_is_used_again_unless_the_job_changed_it_however_slyly(tmp_path, is_touched):
    root, copy = write(tmp_path / "project", {"a.py": "1", "top.py": "1", "pkg/b.py": "1"}), tmp_path / "work/pkg/b.py"
    delivered(root, tmp_path)
    before = copy.stat()
    write(tmp_path / "work", {"pkg/__pycache__/b.pyc": "old", "result": "old"})
    while is_touched and copy.stat().st_ctime_ns == before.st_ctime_ns:
        copy.write_text("2")
        os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    for version in "23":
        delivered(write(root, {"a.py": version}), tmp_path, recycle=True)
    assert described(tmp_path / "work") == described(root)
    assert (copy.stat().st_ctime_ns == before.st_ctime_ns) != is_touched


def test_an_edit_sends_only_a_patch_and_a_jobs_changes_reach_no_other_run(tmp_path):
    root = write(tmp_path / "project", {"big": os.urandom(2_000_000), "a.py": "1"})
    first = delivered(root, tmp_path)
    (tmp_path / "work/big").write_text("changed by the job")
    second = delivered(write(root, {"a.py": "2"}), tmp_path)
    assert second.base == first.base
    assert (tmp_path / "bucket/bundles" / second.patch).stat().st_size < 500
    assert described(tmp_path / "work") == described(root)


def test_a_damaged_bundle_is_refused_and_a_deleted_one_is_sent_again(tmp_path):
    root = write(tmp_path / "project", {"a.py": "1"})
    sent = bundle.upload(FolderBucket(str(tmp_path / "bucket")), scan(root, 1e9))
    (tmp_path / "bucket/bundles" / sent.base).write_text("junk")
    with pytest.raises(HostError, match="is damaged"):
        delivered(root, tmp_path)
    (tmp_path / "bucket/bundles" / sent.base).unlink()
    assert delivered(root, tmp_path) == sent
