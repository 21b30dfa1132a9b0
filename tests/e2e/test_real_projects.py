"""Projects as people really declare, build and version them, on real local hosts."""

import base64
import http.server
import json
import threading
from contextlib import suppress
from functools import partial

import pytest

from tests.support.projects import git, repository, wheel, write
from tests.support.rig import Rig, wait_for

pytestmark = pytest.mark.e2e

BUILD = '[build-system]\nrequires = [{}]\nbuild-backend = "{}"\n'
HATCH = BUILD.format('"hatchling"', "hatchling.build")
TOKEN = "s3cr3t/+ t0ken"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("real-projects")) as made:
        write(made.root, {"pyproject.toml": "[tool.tpu-stacks]\njax = false\n"})
        made.configure("local", hosts=1)
        made.up("local")
        yield made


def train(rig, project, line, *options, **more):
    return rig.tpus("train", "--sync", project, *options, "--", line, **more)


def project_file(name, *needs, more=""):
    return f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {json.dumps(needs)}\n{more}\n'


@pytest.mark.parametrize(
    "build",
    [
        BUILD.format('"setuptools", "setuptools-scm"', "setuptools.build_meta") + "[tool.setuptools_scm]\n",
        BUILD.format('"hatchling", "hatch-vcs"', "hatchling.build") + '[tool.hatch.version]\nsource = "vcs"\n',
    ],
    ids=["setuptools-scm", "hatch-vcs"],
)
def test_a_package_has_its_commands_and_the_version_of_its_tag(rig, tmp_path, build):
    settings = '[project]\nname = "mine"\ndynamic = ["version"]\nscripts = { mine = "mine:main" }\n'
    code = "from importlib.metadata import version\ndef main(): print(version('mine'))"
    git(repository(tmp_path, {"pyproject.toml": settings + build, "src/mine/__init__.py": code}), "tag", "v1.4")
    assert train(rig, tmp_path, "mine").stdout == "1.4\n"


def test_a_lone_setup_py_is_installed_with_its_extra_and_its_unusual_layout(rig, tmp_path):
    wheel(tmp_path / "vendored", 1)
    setup = "from setuptools import setup\nsetup(name='mine', packages=['mine'], package_dir={'': 'lib'}, "
    write(tmp_path, {"setup.py": setup + "extras_require={'more': ['tiny']})", "lib/mine/__init__.py": "X = 7"})
    line = "python -c 'import mine, tiny; print(mine.X, tiny.VERSION)'"
    assert train(rig, tmp_path, line, "--extra", "more", "--pip=--find-links ./vendored").stdout == "7 1\n"


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_workspace_gets_its_members_extras_and_groups_in_the_one_environment(rig, tmp_path, is_locked):
    for name in ("of_extra", "of_group", "of_dev", "of_pip", "of_scripts"):
        wheel(tmp_path / "index", 1, name)
    top = f'[tool.uv]\nfind-links = ["{tmp_path / "index"}"]\nworkspace.members = ["packages/*"]\n'
    top += 'sources.core.workspace = true\n[dependency-groups]\ndev = ["of-dev"]\nplots = ["of-group"]\n'
    files = {"pyproject.toml": top, "packages/core/core/__init__.py": "", "packages/app/app/__init__.py": "import core"}
    files["packages/scripts/pyproject.toml"] = project_file("scripts", "of-scripts")
    files["packages/core/pyproject.toml"] = project_file("core") + HATCH
    files["packages/app/pyproject.toml"] = (
        project_file("app", "core", more='optional-dependencies.x = ["of-extra"]') + HATCH
    )
    project = write(tmp_path / "project", files)
    if is_locked:
        rig.run("uv", "lock", "-q", cwd=project)
    line = (
        "uv run python -c 'import app, of_extra, of_group, of_pip, of_scripts' && ! python -c 'import of_dev' && ls -A"
    )
    done = train(rig, project, line + " && pip --version", "--extra", "x", "--group", "plots", "--pip", "of-pip")
    assert (".venv" in done.stdout, "/.tpu-stacks/envs/" in done.stdout) == (False, True)


def test_a_vendored_package_imports_and_another_tools_lock_is_followed_where_it_fits(rig, tmp_path):
    for name in ("as_locked", "as_needed"):
        for version in (1, 2):
            wheel(tmp_path / "index", version, name)
    locked = "".join(f'[[package]]\nname = "{name}"\nversion = "1"\n' for name in ("as_locked", "as_needed"))
    files = {
        "pyproject.toml": project_file("mine", "as-locked", "as-needed>1"),
        "poetry.lock": locked,
        "lib/lib/__init__.py": "X = 7",
    }
    files["lib/setup.py"] = "import setuptools\nsetuptools.setup(name='lib', packages=['lib'])"
    line = "python -c 'import lib, as_locked as a, as_needed as b; print(lib.X, a.VERSION, b.VERSION)'"
    options = "--pip=-e ./lib", f"--pip=--find-links {tmp_path / 'index'}"
    assert train(rig, write(tmp_path / "project", files), line, *options).stdout == "7 1 2\n"


def test_a_set_up_that_installs_the_projects_code_never_leaves_a_run_with_older_code(rig, tmp_path):
    for number in "12":
        write(tmp_path, {"lib/pyproject.toml": project_file("mine") + HATCH, "lib/mine.py": f"print({number})"})
        assert train(rig, tmp_path, "python -m mine", "--setup", "uv pip install -e lib").stdout == f"{number}\n"


class Private(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers.get("Authorization") == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode():
            return super().send_head()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="private"')
        return self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def private_server(tmp_path):
    """It has an index under /simple, and a git repository at /library.git."""
    wheel(tmp_path / "www/simple/tiny", 5)
    library = repository(tmp_path / "library", {"pyproject.toml": project_file("library") + HATCH, "library.py": ""})
    git(tmp_path, "clone", "--bare", library, "www/library.git")
    git(tmp_path / "www/library.git", "update-server-info")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Private, directory=tmp_path / "www")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_private_repositories_and_indexes_get_their_secret_and_nothing_stores_it(rig, tmp_path, private_server):
    for name, value in (("GH_TOKEN", TOKEN), ("UV_INDEX_LAB_PASSWORD", TOKEN)):
        rig.tpus("secrets", "set", name, "-s", "local", input=value)
    login = f"http://me:${{GH_TOKEN}}@{private_server}"
    listed = f"--extra-index-url {login}/simple\ntiny==5\nlibrary @ git+{login}/library.git\n"
    by_url = write(tmp_path / "by-url", {"requirements.txt": listed})
    refused = train(rig, by_url, "true", check=False)
    assert (refused.returncode, "add --secret GH_TOKEN" in refused.stderr) == (2, True)
    line = """python -c 'import library, tiny'; printf %s "me:$GH_TOKEN" | base64"""
    assert "***" in train(rig, by_url, line.replace(";", " &&"), "--secret", "GH_TOKEN").stdout

    index = f'[[tool.uv.index]]\nname = "lab"\nurl = "http://{private_server}/simple"\nexplicit = true\n'
    settings = project_file("mine", "tiny") + '[tool.uv.sources]\ntiny.index = "lab"\n' + index
    options = "--secret", "UV_INDEX_LAB_PASSWORD", "--env", "UV_INDEX_LAB_USERNAME=me", "--env", "UV_NO_CACHE=1"
    train(rig, write(tmp_path / "by-name", {"pyproject.toml": settings}), "python -c 'import tiny'", *options)
    stored = [path for folder in (rig.bucket, rig.home / "hosts") for path in folder.rglob("*") if path.is_file()]
    for path in (path for path in stored if not path.is_symlink()):
        with suppress(FileNotFoundError):  # a host removes old environments in the background
            assert b"s3cr3t" not in path.read_bytes(), path


def test_a_package_that_fails_to_build_is_named_with_its_cause(rig, tmp_path):
    setup = "import sys\nprint('advice\\n' * 80, file=sys.stderr)\nraise RuntimeError('nvcc was not found')"
    write(tmp_path, {"requirements.txt": "kernels @ ./kernels", "kernels/setup.py": setup})
    said = train(rig, tmp_path, "true", check=False).stderr
    assert all(text in said for text in ("kernels failed to build", "nvcc was not found", "--apt")), said
    assert "advice" not in said


def test_a_host_is_set_up_once_and_so_is_its_replacement(rig, tmp_path):
    project, notes, gate = write(tmp_path / "project", {"a": ""}), tmp_path / "notes", tmp_path / "gate"
    options = "--setup", f"echo $WORD >> '{notes}'", "--setup", "mkdir lib && echo built > lib/a", "--env", "WORD=w"
    for _ in range(2):
        assert train(rig, project, "cat lib/a", *options).stdout == "built\n"
    assert notes.read_text() == "w\n"
    train(
        rig, project, f"touch note; until [ -e '{gate}' ]; do sleep 0.1; done", *options, "--name", "again", "--detach"
    )
    wait_for(lambda: list(rig.bucket.glob("runs/again/attempts/1/snapshots/*")))
    rig.tpus("preempt", "-s", "local")
    wait_for(lambda: notes.read_text() == "w\nw\n")
    gate.touch()
    rig.tpus("wait", "again")
    assert rig.tpus("collect", "again", "*").stdout == "collected/again/note\n"

    failed = train(rig, project, f"touch '{tmp_path}/started'", "--setup", "echo no luck; exit 4", check=False)
    assert (failed.returncode, "exit code 4" in failed.stderr, "no luck" in failed.stderr) == (1, True, True)
    assert not (tmp_path / "started").exists()


def test_data_stays_out_of_the_code_and_a_resumed_run_gets_the_data_that_it_had(rig, tmp_path):
    write(tmp_path, {"in/data/a.txt": "first", "in/data/big.bin": "x" * 2_000_000, "vocab.txt": "words"})
    options = "--data", "./in/data/", "--data", "vocab.txt", "--max-sync-mb", "1", "--name", "fed"
    done = train(rig, tmp_path, "cat in/data/a.txt vocab.txt; exit 3", *options, check=False)
    assert (done.stdout, "Warning" in done.stderr) == ("firstwords\n", False)
    write(tmp_path, {"in/data/a.txt": "second"})
    assert rig.tpus("train", "--resume", "fed", check=False).stdout == "firstwords\n"
    assert rig.tpus("collect", "fed", "*.txt", check=False).stdout == ""
    assert train(rig, tmp_path, "cat in/data/a.txt", "--resume", "fed", "--data", "in/data").stdout == "second\n"


def test_a_crash_is_explained_by_what_caused_it(rig):
    write(rig.root, {".gitignore": "my.yaml", "my.yaml": ""})
    said = rig.tpus("train", "--", """python -c 'open("my" + ".yaml")'""", check=False).stderr
    assert ("put !my.yaml in .tpusignore" in said, "no checkpoint" in said, "--resume" in said) == (True, True, False)
    killed = rig.tpus("train", "--", 'touch "$LAUNCHER_CHECKPOINT_DIR/step-5.pt"; kill -9 $$', check=False)
    assert (killed.returncode, "got SIGKILL" in killed.stderr) == (137, True)


def test_a_bare_initialize_joins_the_hosts(tmp_path):
    code = "import jax; jax.distributed.initialize(); print('host', jax.process_index(), 'of', jax.process_count())"
    with Rig(tmp_path) as rig:
        done = rig.tpus("train", "-s", "local", "--up", "--host", "1", "--", "python", "-c", code)
    assert "host 1 of 2" in done.stdout
