import sys

import pytest

from launcher.common.errors import UsageError
from launcher.common.progress import log
from launcher.options.merge import Options
from launcher.project.root import Project
from launcher.project.sources import for_platform, gather

PYPROJECT = '[project]\nname = "mine"\ndependencies = ["six"]\n'


def packages(root, files=None, command=("python", "a.py"), **options):
    for name, text in {"training/__main__.py": "", "training/requirements.txt": "flax", **(files or {})}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return for_platform(gather(Project(root, root), Options(command=command, **options)).packages, "cpu")


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ({"uv.lock": "", "pyproject.toml": PYPROJECT, "requirements.txt": ""}, "uv.lock"),
        ({"pyproject.toml": PYPROJECT, "requirements.txt": ""}, "pyproject.toml"),
        ({"pyproject.toml": "[tool.ruff]", "Requirements.txt": ""}, "Requirements.txt"),
        ({"pyproject.toml": '[project]\nname = "mine"'}, ""),
        ({"uv.lock": "", "pyproject.toml": "[project]\ndependencies = []", "requirements.txt": ""}, "requirements.txt"),
        ({}, ""),
    ],
)
def test_which_list_is_the_projects(tmp_path, files, source):
    assert packages(tmp_path, files).source == source


@pytest.mark.parametrize("command", [(), ("python", "-m", "training", "tiny"), ("python3 -u -m training steps=3",)])
def test_the_built_in_trainer_brings_its_own_list(tmp_path, command):
    assert packages(tmp_path, {"pyproject.toml": PYPROJECT}, command).source == "training/requirements.txt"


def test_only_what_can_change_the_packages_changes_their_key(tmp_path):
    first = packages(tmp_path, {"requirements.txt": "-r more/base.txt", "more/base.txt": "six", "a.py": "1"}).key
    assert packages(tmp_path, {"a.py": "2"}).key == first
    assert packages(tmp_path, pip=("idna",)).key != first
    assert packages(tmp_path, {"more/base.txt": "six<1.17"}).key != first


def test_python_is_the_projects_else_ours(tmp_path):
    assert packages(tmp_path).python == "{}.{}".format(*sys.version_info)
    assert packages(tmp_path, {"pyproject.toml": PYPROJECT + 'requires-python = "<3.12"'}).python == "<3.12"
    assert packages(tmp_path, {".python-version": "\ufeff3.11.4\r\n"}).python == "3.11"
    assert packages(tmp_path, python="3.13").python == "3.13"


BUILT = PYPROJECT + '[build-system]\nrequires = ["hatchling"]\n'
POETRY = PYPROJECT + '[build-system]\nbuild-backend = "poetry.core.masonry.api"'
WORKSPACE = {
    "pyproject.toml": '[tool.uv.workspace]\nmembers = ["libs/*"]\nexclude = ["libs/old"]',
    "libs/a/pyproject.toml": PYPROJECT + "optional-dependencies.x = []\n[build-system]",
    "libs/scripts/pyproject.toml": PYPROJECT,
    **{f"libs/{name}/pyproject.toml": BUILT for name in ("b", "old", "b/example")},
}


@pytest.mark.parametrize(
    ("files", "options", "editable"),
    [
        ({"pyproject.toml": PYPROJECT}, {}, ()),
        ({"pyproject.toml": BUILT}, {}, (".",)),
        ({"pyproject.toml": BUILT + "[tool.uv]\npackage = false"}, {}, ()),
        ({"setup.py": "import setuptools"}, {"extras": ("x", "y")}, (".[x,y]",)),
        ({"setup.py": "import setuptools", "requirements.txt": ""}, {}, ()),
        ({"setup.py": "download_data()"}, {}, ()),
        ({"pyproject.toml": POETRY}, {}, ()),
        ({"pyproject.toml": POETRY, "src/mine/__init__.py": ""}, {}, (".",)),
        (WORKSPACE, {"extras": ("X",)}, ("./libs/a[X]", "./libs/b")),
    ],
)
def test_what_uv_sync_would_build_is_built(tmp_path, files, options, editable):
    assert packages(tmp_path, files, **options).editable == editable


def test_default_groups_are_installed_short_of_dev(tmp_path):
    files = {"pyproject.toml": PYPROJECT + '[dependency-groups]\ndev = []\nGPU = []\n[tool.uv]\ndefault-groups = "all"'}
    assert (packages(tmp_path, files).groups, packages(tmp_path, groups=("dev",)).groups) == (("gpu",), ("gpu", "dev"))


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"environment.yml": ""}, {}, "cannot read environment.yml"),
        ({"pyproject.toml": PYPROJECT + "optional-dependencies.train = []"}, {"extras": ("trian",)}, "mean train"),
        ({"pyproject.toml": PYPROJECT}, {"groups": ("x",)}, "has no group x"),
        ({"requirements.txt": ""}, {"extras": ("x",)}, "--extra needs"),
        ({"requirements.txt": "six\r\n-e ../lib\r\n"}, {}, "from ../lib, which is not synced"),
        ({"requirements.txt": "-r more/a.txt", "more/a.txt": "-e ../lib"}, {}, "from ../lib"),
        ({"pyproject.toml": PYPROJECT + '[tool.uv.sources]\nsix.path = "../six"'}, {}, "from ../six"),
        ({"requirements.txt": "git+https://x:${TOKEN}@example.com/a"}, {}, "--secret TOKEN"),
    ],
)
def test_what_hosts_could_not_install_is_refused_here(tmp_path, files, options, message):
    with pytest.raises(UsageError, match=message):
        packages(tmp_path, files, **options)


def test_an_included_list_may_name_one_above_it_and_a_comment_anything(tmp_path):
    files = {
        "requirements.txt": "-r more/a.txt  # or https://${X}@example.com",
        "more/a.txt": "-c ../b.txt",
        "b.txt": "",
    }
    assert packages(tmp_path, files).logins == ()


def test_a_list_that_the_build_reads_changes_the_key(tmp_path):
    first = packages(tmp_path, {"setup.py": "import setuptools", "requirements/base.txt": "six"}).key
    assert packages(tmp_path, {"requirements/base.txt": "idna"}).key != first


def test_a_login_gets_the_variables_that_it_names(tmp_path):
    needs = 'dependencies = ["a @ git+https://${WHO}:${TOKEN}@example.com/a", "b @ file:///${PROJECT_ROOT}/b"]'
    found = packages(
        tmp_path, {"pyproject.toml": f"[project]\n{needs}"}, secrets=("TOKEN",), env={"WHO": "me", "X": ""}
    )
    assert (found.logins, found.env) == (("https://${WHO}:${TOKEN}@example.com",), {"WHO": "me"})


@pytest.mark.parametrize(
    "text", ["cpython-3.11.9-linux-x86_64-gnu", "cpython@3.11", "python3.11", "Python 3.11.4", "# 3.9\r3.11\r3.10"]
)
def test_a_pinned_python_is_read_in_each_spelling(tmp_path, text):
    assert packages(tmp_path, {".python-version": text}).python == "3.11"


def test_a_pin_that_is_no_version_is_ignored_with_a_warning(tmp_path, monkeypatch):
    warned = []
    monkeypatch.setattr(log, "warning", lambda text, *values: warned.append(text % values))
    assert packages(tmp_path, {".python-version": "my-env\n"}).python == "{}.{}".format(*sys.version_info)
    assert ["'my-env' is not a version" in each for each in warned] == [True]
    assert packages(tmp_path, {".python-version": "3.13t\n"}).python == "3.13"
    assert "not the free-threaded one" in warned[1]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_comment_in_requirements_ends_with_its_line(tmp_path, ending):
    files = {"requirements.txt": f"# ours{ending}git+https://x:${{GH}}@example.com/lib{ending}"}
    assert packages(tmp_path, files, secrets=("GH",)).logins == ("https://x:${GH}@example.com",)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[[project]]", "project has the wrong type"),
        ('[project]\ndependencies = "six"', "project.dependencies has the wrong type"),
        ('[tool.uv.index]\nurl = "https://example.com"', "tool.uv.index has the wrong type"),
        ('[tool.uv.workspace]\nmembers = "libs/*"', "members has the wrong type"),
        ('[Project]\ndependencies = ["six"]', "Spell it project"),
        ('[project]\nDependencies = ["six"]', "Spell it project.dependencies"),
    ],
)
def test_a_mistake_in_pyproject_is_named(tmp_path, text, said):
    with pytest.raises(UsageError, match=said):
        packages(tmp_path, {"pyproject.toml": text})


@pytest.mark.parametrize(
    ("data", "said"), [("six # café".encode("cp1252"), "Save it as UTF-8"), (b"-r ../all.txt", "is not synced")]
)
def test_a_list_that_hosts_could_not_read_is_refused_here(tmp_path, data, said):
    (tmp_path / "requirements.txt").write_bytes(data)
    with pytest.raises(UsageError, match=said):
        packages(tmp_path)
