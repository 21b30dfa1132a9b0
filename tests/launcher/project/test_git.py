"""In a repository, hosts get what git counts as the project."""

import logging
import subprocess

import pytest

from launcher.common.errors import UsageError
from launcher.project import left_out, version
from launcher.project.tree import scan
from tests.support.projects import git, repository, write


def synced(root):
    return {path for path in scan(root, 1e9).entries if not path.rpartition("/")[2].startswith(".git")}


def test_a_tracked_file_is_sent_whatever_is_ignored(tmp_path):
    repository(tmp_path, {"helpers/logbook.py": "", "logs/keep.txt": "", "gone.py": ""})
    write(tmp_path, {".gitignore": "log*\n", "logs/run.txt": "", "helpers/log.txt": "", "new.py": ""})
    (tmp_path / "gone.py").unlink()
    assert synced(tmp_path) == {"helpers/logbook.py", "logs/keep.txt", "new.py"}
    assert synced(write(tmp_path, {".tpusignore": "logs/\n.tpusignore"})) == {"helpers/logbook.py", "new.py"}


def test_the_users_own_excludes_and_letter_case_count_as_they_do_for_git(tmp_path):
    root = repository(tmp_path / "project", {"a.py": ""})
    git(root, "config", "core.excludesFile", write(tmp_path, {"global": "*.swp\n"}) / "global")
    git(root, "config", "core.ignoreCase", "true")
    write(root, {".git/info/exclude": "notes/\n", ".gitignore": "*.CKPT\n", "notes/a": "", "a.swp": "", "b.ckpt": ""})
    assert synced(root) == {"a.py"}


def test_submodules_nested_repositories_and_worktrees_have_their_own_rules(tmp_path):
    library = repository(tmp_path / "library", {"lib.log": "", ".gitignore": "build/\n"})
    root = repository(tmp_path / "project", {"a.py": "", ".gitignore": "*.log\nignored/\n"})
    git(root, "worktree", "add", tmp_path / "other")
    git(root, "-c", "protocol.file.allow=always", "submodule", "add", library, "sub")
    for name in ("clone", "ignored"):
        git(root, "clone", library, name)
    write(root, {"sub/build/x": "", "sub/new.log": "", "clone/build/x": "", "b.log": ""})
    write(root, {"copied/.git": "gitdir: ../gone", "copied/c.py": ""})
    assert synced(root) == {"a.py", "sub/lib.log", "sub/new.log", "clone/lib.log", "copied/c.py"}
    assert left_out.excluded(root, ["sub/build/y", "sub/y.log", "y.log", "y"]) == {"sub/build/y", "y.log"}
    assert synced(write(tmp_path / "other", {"c.py": "", "c.log": ""})) == {"a.py", "c.py"}


def test_what_decides_the_packages_and_folders_with_no_files_are_sent_though_git_lacks_them(tmp_path):
    wanted = {".python-version": "3.12", "uv.lock": ""}
    write(repository(tmp_path, {".gitignore": "*\n"}), {**wanted, "data/big": ""})
    (tmp_path / "out/logs").mkdir(parents=True)
    assert synced(tmp_path) == {*wanted, "out/logs/"}


def test_a_repository_that_git_cannot_read_is_refused(tmp_path):
    write(repository(tmp_path, {"a.py": ""}), {".git/index": "junk"})
    with pytest.raises(UsageError, match="git cannot read"):
        scan(tmp_path, 1e9)


def test_the_user_hears_of_ignored_files_in_the_command_and_of_links_that_lead_out(tmp_path, caplog):
    root = write(tmp_path / "project", {".gitignore": "*.yaml\ndata/", "my.yaml": "", "data/x": "", "src/a.py": ""})
    (root / "shared").symlink_to(tmp_path)
    (root / "inner").symlink_to("src")
    with caplog.at_level(logging.WARNING, "launcher"):
        left_out.warn(
            scan(root, 1e9), ["python inner/a.py --config=./my.yaml --data 'data/' --out new src " + "x" * 999]
        )
    assert [message.split(",")[0].split()[-1] for message in caplog.messages[:2]] == ["data", "my.yaml"]
    assert (len(caplog.messages), "targets: shared." in caplog.messages[2]) == (3, True)


@pytest.mark.parametrize(
    ("said", "named"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: './data/a b.txt'", "data/a b.txt"),
        ("python: can't open file '/home/tpus/.tpu-stacks/runs/x/work/local.py': [Errno 2]", "local.py"),
        ("ModuleNotFoundError: No module named 'local'", "local.py"),
        ("No such file or directory: 'data/never.txt'", None),
        ("No such file or directory: 'a.py'", None),
    ],
)
def test_a_job_that_fails_on_an_ignored_file_gets_the_remedy(tmp_path, said, named):
    write(tmp_path, {".gitignore": "data/\nlocal.py", "data/a b.txt": "", "local.py": "", "a.py": ""})
    advice = left_out.advice_on_failure(tmp_path, said)
    assert f"put !{named} in .tpusignore" in advice if named else advice == ""


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        ("v1.2.0-0-gabc1234", "1.2.0"),
        ("release-2.0rc1-3-gabc1234", "2.0rc1+3.gabc1234"),
        ("t5x-v0.4-1-g0bc1234", "0.4+1.g0bc1234"),
        ("1234567", "0+g1234567"),
    ],
)
def test_a_version_comes_from_the_last_tag(described, expected):
    assert version.version_of(described) == expected


def test_without_git_only_a_folder_that_has_rules_for_it_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: open(tmp_path / "git"))  # noqa: PTH123, SIM115
    assert synced(write(tmp_path, {"a.py": ""})) == {"a.py"}
    with pytest.raises(UsageError, match="Install git"):
        synced(write(tmp_path, {".gitignore": "data/"}))
