"""`init`, from a wheel, in a repository that the user already has."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from launcher.common.errors import UsageError
from launcher.machines.local.pod import Pod
from launcher.pulumi.backend import Backend
from launcher.stacks.init import Init
from tests.standins.fixtures import cloud  # noqa: F401
from tests.support.rig import CHECKOUT

pytestmark = pytest.mark.e2e

PROJECT = '[project]\nname = "mine"\nversion = "1"\n'
BACKEND = PROJECT + '[build-system]\nrequires = ["{}"]\nbuild-backend = "{}"\n'
PACKAGE = {"mine/__init__.py": ""}
BUILDS = {
    "flat": {"pyproject.toml": BACKEND.format("setuptools", "setuptools.build_meta"), **PACKAGE},
    "single module": {"pyproject.toml": PROJECT, "mine.py": ""},
    "src": {"pyproject.toml": PROJECT, "src/mine/__init__.py": ""},
    "every folder": {"pyproject.toml": PROJECT + "[tool.setuptools.packages.find]\n", **PACKAGE},
    "setup.py": {"setup.py": "import setuptools as s; s.setup(name='mine', packages=s.find_packages())", **PACKAGE},
    "own names": {"pyproject.toml": PROJECT, "training/__main__.py": "", "Pulumi.yaml": "name: my-app\n"},
    "hatchling": {"pyproject.toml": BACKEND.format("hatchling", "hatchling.build"), **PACKAGE},
    "poetry": {"pyproject.toml": BACKEND.format("poetry-core", "poetry.core.masonry.api"), **PACKAGE},
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        ["uv", "build", "-q", "--wheel", "--no-build-isolation", "--python", sys.executable, "-o", folder, CHECKOUT],
        check=True,
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "my repo"
    folder.mkdir()
    yield folder
    for pod in (tmp_path / "launcher").glob("hosts/*/"):
        Pod(pod).remove()


@pytest.fixture
def run(installed, repository, tmp_path):
    (tmp_path / "state").mkdir()
    env = {**os.environ, "PYTHONPATH": str(installed), "PULUMI_CONFIG_PASSPHRASE": ""}
    env |= {"LAUNCHER_HOME": str(tmp_path / "launcher"), "PULUMI_BACKEND_URL": f"file://{tmp_path}/state"}

    def command(*words, status=0):
        argv = [sys.executable, "-m", "launcher", *words[1:]] if words[0] == "tpus" else words
        done = subprocess.run(argv, cwd=repository, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return command


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_wheel_installs_no_package_named_training(installed):
    names = {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} - {"__pycache__"}
    assert names == {"launcher", "pulumi_tpu_stacks", "_tpu_stacks_trainer.py", "tpu_stacks_trainer.pth"}


def test_the_wheel_has_what_runs_in_the_cloud(installed):
    assert (installed / "launcher/cloud_watcher/requirements.lock").exists()
    assert (installed / "pulumi_tpu_stacks/release.yaml").exists()


def test_on_this_computer_the_installed_trainer_is_the_last_resort(installed, repository, run):
    def where():
        code = f"import site; site.addsitedir({str(installed)!r}); import training; print(*training.__path__)"
        return run(sys.executable, "-S", "-c", code).strip()

    assert where() == str(installed / "launcher/templates/training")
    write(repository, {".tpu-stacks/training/__init__.py": ""})
    assert where() == str(repository / ".tpu-stacks/training")
    write(repository, {"training/mine.py": ""})
    assert where() == str(repository / "training")


def test_a_setuptools_project_gets_few_files_and_hosts_get_the_trainer(run, repository):
    write(repository, {"pyproject.toml": PROJECT, "mine/__init__.py": "", ".gitignore": "data/\n"})
    own = contents(repository)
    run("tpus", "init")
    added = contents(repository).keys() - own.keys()
    assert len(added) <= 15
    assert {path.relative_to(repository).parts[0] for path in added} == {"Pulumi.yaml", ".tpu-stacks"}
    run("pulumi", "up", "-yf", "-s", "local")

    find = "import training.data; print('found', training.__file__, getattr(training, 'FORKED', False))"
    assert "/.tpu-stacks/training/__init__.py False" in run("tpus", "train", "--no-jax", "--", "python", "-c", find)
    (repository / ".gitignore").unlink()
    run("tpus", "init", "--trainer")
    write(repository, {".tpu-stacks/training/__init__.py": "FORKED = True"})
    assert "Left the copy" in run("tpus", "init", "--trainer")
    run("tpus", "sync")
    assert "/.tpu-stacks/training/__init__.py True" in run("tpus", "exec", "--", "python", "-c", find)
    run("pulumi", "destroy", "-yf", "-s", "local")


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
def test_init_leaves_the_projects_build_as_it_was(run, repository, tmp_path, name):
    def wheel():
        copy = shutil.copytree(repository, tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True)
        run("uv", "build", "-q", "--python", sys.executable, copy)
        run("uv", "pip", "install", "-q", "--python", sys.executable, "--target", f"{copy}/.site", "-e", copy)
        with zipfile.ZipFile(next(Path(copy).glob("dist/*.whl"))) as built:
            return {path: built.read(path) for path in built.namelist() if not path.endswith("/RECORD")}

    write(repository, BUILDS[name])
    before = wheel()
    assert any(path.endswith(".py") for path in before)
    run("tpus", "init", "--trainer")
    assert wheel() == before


def test_init_works_beside_the_users_own_files(run, repository):
    (repository / "training").mkdir()
    (repository / "training/train.py").write_text("print('mine')\n")
    (repository / "Pulumi.yaml").write_text("name: my-app\nruntime: nodejs\n")
    own = contents(repository)
    assert "tpu_stacks, since you have your own training, Pulumi.yaml" in run("tpus", "init", "--dry-run")
    assert contents(repository) == own

    run("tpus", "init", "--trainer")
    after = contents(repository)
    assert own.items() <= after.items()
    assert b"from tpu_stacks.training." in after[repository / "tpu_stacks/training/model.py"]
    run("pulumi", "-C", "tpu_stacks", "up", "-yf", "-s", "local")
    assert "local: no changes" in run("tpus", "plan")
    run("tpus", "init")
    run("tpus", "down")
    assert contents(repository) == after


def test_without_a_login_init_says_that_it_makes_a_local_one(repository):
    assert any("pulumi login --local" in step for step in Init(repository).plan())


def test_shared_state_gets_a_private_bucket_and_is_named_in_the_project(repository, cloud, monkeypatch):  # noqa: F811
    # Pulumi would ask Google.
    monkeypatch.setattr("launcher.stacks.init._create_stacks", lambda project: None)
    with pytest.raises(UsageError, match="takes a bucket"):
        Init(repository, "team-state").run()
    for _ in range(2):
        project = Init(repository, "gs://team-state/").run()
    assert (Backend.of(project).url, list(cloud.storage.blobs)) == ("gs://team-state", ["team-state"])
    with pytest.raises(UsageError, match="already keeps the state in gs://team-state"):
        Init(repository, "gs://other-state").run()


def test_init_names_what_conflicts_and_changes_nothing(run, repository):
    for name in ("infra/main.tf", "tpu_stacks/stacks/notes.txt"):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).touch()
    own = contents(repository)
    assert "Your infra would conflict with our files, and so would tpu_stacks/stacks" in run("tpus", "init", status=2)
    assert contents(repository) == own
