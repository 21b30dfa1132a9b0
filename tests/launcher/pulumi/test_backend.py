import os
import re
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from launcher.common.errors import UsageError
from launcher.project.root import Project
from launcher.pulumi.backend import Backend, project_backend, selected_stack
from launcher.pulumi.engine import Engine, Locked


@pytest.fixture
def project(tmp_path):
    (tmp_path / "Pulumi.yaml").write_bytes(b'\xef\xbb\xbfname: "tpu-stacks" # ours\r\nruntime: python\r\n')
    return Project.find(tmp_path)


def pulumi(project, *words):
    env = {**os.environ, "PULUMI_CONFIG_PASSPHRASE": ""}
    subprocess.run(["pulumi", "--non-interactive", *words], cwd=project.root, env=env, check=True)


def from_cache(question):
    with mock.patch.object(Engine, "ask", side_effect=AssertionError("Pulumi was asked again")):
        return question()


def test_a_login_counts_at_once_and_is_asked_of_pulumi_once(project, tmp_path):
    (tmp_path / "other").mkdir()
    for url in (f"file://{tmp_path}/", "file://./other?no_tmp_dir=true"):
        pulumi(project, "login", url)
        assert Backend.of(project).url == from_cache(lambda: Backend.of(project).url) == url
    pulumi(project, "logout")
    assert not Backend.of(project).logged_in


def test_a_selection_counts_at_once_and_only_in_its_own_state(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")
    assert from_cache(lambda: selected_stack(project)) is None
    for words in (("init", "one"), ("init", "two"), ("select", "one")):
        pulumi(project, "stack", *words)
        assert selected_stack(project) == from_cache(lambda: selected_stack(project)) == words[1]
    (tmp_path / "other").mkdir()
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}/other")
    assert selected_stack(project) is None


def test_a_damaged_state_never_passes_for_no_selection(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")
    pulumi(project, "stack", "init", "one")
    (tmp_path / ".pulumi/stacks/tpu-stacks/one.json").write_text("{")
    with pytest.raises(UsageError, match="Choose with -s STACK"):
        selected_stack(project)


def test_the_backend_is_chosen_as_pulumi_chooses_it(project, monkeypatch):
    assert (Backend.of(project).url, Backend.of(project).logged_in) == ("file://~", False)
    pulumi(project, "login", f"file://{project.root}")
    assert Backend.of(project).url == f"file://{project.root}"
    with (project.root / "Pulumi.yaml").open("a") as file:
        file.write("backend:\n  url: gs://team\n")
    assert Backend.of(project).url == "gs://team"
    monkeypatch.setenv("PULUMI_BACKEND_URL", "file://./state")
    assert Backend.of(project).folder == project.root / "state"


def test_teammates_with_their_own_state_never_share_an_owner(project, tmp_path, monkeypatch):
    owners = []
    for person in ("a", "b", "a"):
        (tmp_path / person).mkdir(exist_ok=True)
        monkeypatch.setattr("launcher.pulumi.backend.user_home", partial(Path, tmp_path, person))
        owners.append(Backend.of(project).owner("v4-32"))
    assert owners[0] == owners[2] != owners[1]
    assert re.fullmatch("[0-9a-f]{8}", owners[0])


def test_a_state_folder_keeps_its_owners_when_it_moves(project, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}/here")
    before = Backend.of(project).owner("v4-32")
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{(tmp_path / 'here').rename(tmp_path / 'there')}/")
    assert Backend.of(project).owner("v4-32") == before


def test_owners_in_shared_state_never_change():
    """Machines carry them, so another value would disown every running machine."""
    assert Backend("gs://team/", None, True).owner("v4-32", "organization") == "8610d35f"
    service = Backend("https://api.pulumi.com", None, True)
    assert service.owner("v4-32", "one") != service.owner("v4-32", "other")


def test_a_project_is_found_from_below_and_beside_the_users_own(tmp_path):
    root = tmp_path / "my repo"
    (root / "src/deep").mkdir(parents=True)
    (root / "Pulumi.yaml").write_text("name: their-app\n")
    with pytest.raises(UsageError, match="tpus init"):
        Project.find(root)
    (root / "tpu_stacks/infra").mkdir(parents=True)
    (root / "tpu_stacks/Pulumi.yaml").write_text("name: tpu-stacks\n")
    for start in (root, root / "src/deep", root / "tpu_stacks/infra"):
        assert Project.find(start) == Project(root, root / "tpu_stacks")


def test_a_lock_from_another_computer_is_never_taken_for_dead():
    assert not Locked("created by ada@elsewhere (pid 999999999) at 2026").is_abandoned
    assert not Locked("[409] Conflict: Another update is currently in progress.").is_abandoned
    assert Locked(f"created by ada@{os.uname().nodename} (pid {os.getpid()}) at 2026").is_abandoned  # a reused id


@pytest.mark.parametrize("line", ['"name": "tpu-stacks"', "name : tpu-stacks", "name:\ttpu-stacks"])
def test_the_projects_name_is_read_however_it_is_spaced_or_quoted(tmp_path, line):
    (tmp_path / "Pulumi.yaml").write_text(f"runtime:\n  name: python\n{line}\n")
    assert Project.find(tmp_path).name == "tpu-stacks"


@pytest.mark.parametrize("data", [b"", b"Name: tpu-stacks", "name: tpu-stacks".encode("utf-16")])
def test_a_project_file_with_no_readable_name_is_named_as_the_cause(tmp_path, data):
    (tmp_path / "Pulumi.yaml").write_bytes(data)
    with pytest.raises(UsageError, match="names no project"):
        Project.find(tmp_path)


@pytest.mark.parametrize("text", ["backend:\nurl: gs://a", "Backend:\n  url: gs://a", "backend:\n  URL: gs://a"])
def test_a_backend_that_would_be_ignored_is_refused(project, text):
    (project.root / "Pulumi.yaml").write_text(f"name: tpu-stacks\n{text}")
    with pytest.raises(UsageError, match="indented under `backend:`"):
        project_backend(project)
