"""What a project declares of its packages, and refusing what hosts could not install before they bill."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from launcher.common.errors import UsageError, suggestion
from launcher.options.pyproject import read_toml
from launcher.project.tree import Tree

PROJECT_FILES = {"pyproject.toml", "setup.py", "setup.cfg", "uv.toml", "uv.lock", "poetry.lock", "pdm.lock"}
_INCLUDE = re.compile(r"^\s*(?:-r|-c|--requirement|--constraint)[\s=]*(\S+)", re.M)
_RELATIVE = re.compile(r"^\s*(?:(?:-e|--editable)[\s=]*)?(\.\.?/\S*|\.\.)", re.M)
_UNREADABLE = {
    "environment.yml": "`pip list --format=freeze > requirements.txt` in that environment",
    "environment.yaml": "`pip list --format=freeze > requirements.txt` in that environment",
    "Pipfile": "`pipenv requirements > requirements.txt`",
    "pixi.toml": "`pixi run pip list --format=freeze > requirements.txt`",
}


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = found if isinstance(found := document.get(key), dict) else {}
    return document


def text_of(tree: Tree, path: str) -> str:
    """pip also reads the UTF-16 that `pip freeze >` writes in PowerShell."""
    file = Path(tree.entries[path].source)
    is_utf_16 = file.read_bytes().startswith((b"\xff\xfe", b"\xfe\xff"))
    return file.read_text("utf-16" if is_utf_16 else "utf-8-sig", errors="replace")


def lists_behind(tree: Tree, source: str, pip: Sequence[str]) -> list[str]:
    """`source`, and the requirement files that it and the lines of --pip include."""
    found, queue = set(), [source, *(posixpath.normpath(path) for line in pip for path in _INCLUDE.findall(line))]
    while queue:
        path = queue.pop()
        if path in tree.entries and path not in found:
            found.add(path)
            if path not in PROJECT_FILES:
                included = _INCLUDE.findall(text_of(tree, path))
                queue += [posixpath.normpath(posixpath.join(posixpath.dirname(path), name)) for name in included]
    return sorted(found)


@dataclass
class PackageList:
    tree: Tree

    def _settings_in(self, folder: str) -> dict[str, Any]:
        path = posixpath.join(folder, "pyproject.toml")
        return read_toml(self.tree.root / path) if path in self.tree.entries else {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self._settings_in("")

    @cached_property
    def members(self) -> list[str]:
        """The folders of a uv workspace's projects."""
        workspace = _table(self.settings, "tool", "uv", "workspace")

        def is_in(key: str, folder: str) -> bool:
            patterns = map(posixpath.normpath, workspace.get(key, ()))
            return any(fnmatchcase(folder, each) and folder.count("/") == each.count("/") for each in patterns)

        folders = [posixpath.dirname(path) for path in self.tree.entries if path.endswith("/pyproject.toml")]
        return sorted(folder for folder in folders if is_in("members", folder) and not is_in("exclude", folder))

    @cached_property
    def source(self) -> str:
        """The file that lists the packages, or nothing."""
        entries, project = self.tree.entries, _table(self.settings, "project")
        own = "uv.lock" if "uv.lock" in entries and (project or self.members) else "pyproject.toml"
        poetry = _table(self.settings, "tool", "poetry")
        if project.get("dependencies") or "dependencies" in project.get("dynamic", ()) or "dependencies" in poetry:
            return own
        listed = [path for path in entries if path.lower() == "requirements.txt"]
        if listed and not (own == "uv.lock" and (self.members or "optional-dependencies" in project)):
            return max(listed)
        is_project = project and ("build-system" in self.settings or "optional-dependencies" in project)
        if own == "uv.lock" or self.members or is_project:
            return own
        if "setup.py" in entries and re.search(r"\b(setuptools|distutils)\b", text_of(self.tree, "setup.py")):
            return "setup.py"
        return "pyproject.toml" if "build-system" in self.settings and "setup.cfg" in entries else ""

    def check_readable(self) -> None:
        """For a command that has named no package either."""
        for name, way in _UNREADABLE.items():
            if name in self.tree.entries and not self.source:
                raise UsageError(
                    f"Hosts install with uv, which cannot read {name}. Write a requirements.txt beside it, as with "
                    f"{way}, or name the packages with --pip."
                )

    def _is_package(self, folder: str) -> bool:
        """Poetry gives every new project a build system, also one that is only scripts."""
        settings, inside = self._settings_in(folder), f"{folder}/".lstrip("/")
        has_build = "build-system" in settings or (
            f"{inside}setup.py" in self.tree.entries and self.source != "uv.lock"
        )
        poetry = _table(settings, "tool", "poetry")
        if "poetry" in _table(settings, "build-system").get("build-backend", "") and "packages" not in poetry:
            name = _normal(_table(settings, "project").get("name") or poetry.get("name", "")).replace("-", "_")
            has_build = any(self.tree.holds(f"{inside}{top}{name}{end}") for top in ("", "src/") for end in ("", ".py"))
        return bool(_table(settings, "tool", "uv").get("package", has_build) and poetry.get("package-mode", True))

    @cached_property
    def _projects(self) -> list[str]:
        """The folders of those whose packages are installed."""
        if self.source not in PROJECT_FILES:
            return []
        return self.members if self.members and "project" not in self.settings else [""]

    def editable(self, extras: Sequence[str]) -> tuple[str, ...]:
        """The projects that `uv sync` or `pip install -e .` would build, each with those of `extras` that it has."""
        built = filter(self._is_package, self._projects)
        return tuple(
            _with_extras(f"./{each}".rstrip("/"), extras, _extras_of(self._settings_in(each))) for each in built
        )

    def unbuilt_members(self) -> tuple[str, ...]:
        return tuple(f"{each}/pyproject.toml" for each in self._projects if each and not self._is_package(each))

    def check_extras(self, extras: Sequence[str]) -> None:
        if extras and self.source not in PROJECT_FILES:
            raise UsageError(
                f"--extra needs the packages to be listed in pyproject.toml or setup.py. Use --pip='-e .[{extras[0]}]'."
            )
        projects = [self.settings] if "project" in self.settings else list(map(self._settings_in, self.members))
        declared = list(map(_extras_of, projects))
        if declared and None not in declared:
            _check_known("extra", extras, {name for names in declared for name in names or ()})

    def groups(self, asked: Sequence[str]) -> tuple[str, ...]:
        """With uv's default groups, short of `dev`, which holds tools for the laptop, such as this one."""
        known = set(map(_normal, _table(self.settings, "dependency-groups")))
        _check_known("group", asked, known)
        default = _table(self.settings, "tool", "uv").get("default-groups", ()) if self.source in PROJECT_FILES else ()
        default = sorted(known) if default == "all" else default
        return tuple(dict.fromkeys(map(_normal, [*(name for name in default if name != "dev"), *asked])))

    def check_lists(self, lists: Sequence[str]) -> None:
        """uv would find these faults only on a host, once that bills."""
        for path in (path for path in lists if path not in PROJECT_FILES):
            if "\ufffd" in (text := text_of(self.tree, path)):
                raise UsageError(f"{self.tree.root / path} is not UTF-8, which uv needs. Save it as UTF-8.")
            for name in _INCLUDE.findall(text):
                if posixpath.normpath(posixpath.join(posixpath.dirname(path), name)).startswith("../"):
                    raise UsageError(
                        f"{self.tree.root / path} includes {name}, which is not synced. "
                        "Copy its lines in, or give --sync a folder that holds both."
                    )

    def check_paths(self, lists: Sequence[str], pip: Sequence[str]) -> None:
        """Hosts get the synced folder and nothing beside it."""
        paths = [path for text in self._requirements(lists, pip) for path in _RELATIVE.findall(text)]
        sources = _table(self.settings, "tool", "uv", "sources") if self.source in PROJECT_FILES else {}
        needed = " ".join(map(str, _table(self.settings, "project").get("dependencies", ())))
        for name in filter(lambda name: _normal(name) in _normal(needed), sources):
            source = _table(sources, name)
            paths += [".." if source.get("workspace") and not self.members else str(source.get("path", "."))]
        for path in paths:
            if posixpath.normpath(path).startswith(".."):
                raise UsageError(
                    f"The packages of {self.tree.root} include one from {path}, which is not synced. Give --sync a "
                    "folder that holds both, and name the project in it with --pip '-e FOLDER'."
                )

    def _requirements(self, lists: Sequence[str], pip: Sequence[str]) -> Iterator[str]:
        yield from pip
        for path in (path for path in lists if path not in PROJECT_FILES):
            yield re.sub(r"(?m)(^|\s)#.*", "", text_of(self.tree, path))

    def logins(self, lists: Sequence[str], pip: Sequence[str], variables: Collection[str]) -> tuple[str, ...]:
        """The servers that need a password, as URLs in which ${NAME} stands for each of the job's `variables`."""
        found = []
        own = _table(self.settings, "project").get("dependencies", ()) if "pyproject.toml" in lists else ()
        for text in (*self._requirements(lists, pip), *map(str, own)):
            for name in re.findall(r"https?://\S*?\$\{(\w+)\}", text):
                if name not in variables:
                    raise UsageError(
                        f"A package's URL needs ${{{name}}}, which hosts do not get. "
                        f"Run `tpus secrets set {name}`, and add --secret {name}."
                    )
            found += re.findall(r"https?://[^/\s@]*\$\{\w+\}[^/\s@]*@[^/\s]+", text)
        for index in _table(self.settings, "tool", "uv").get("index", ()):
            prefix, url = f"UV_INDEX_{_normal(index.get('name', '')).upper().replace('-', '_')}", index.get("url", "")
            if f"{prefix}_PASSWORD" in variables:
                user = f"${{{prefix}_USERNAME}}" if f"{prefix}_USERNAME" in variables else urlsplit(url).username or ""
                server = urlsplit(url).netloc.rpartition("@")[2]
                found.append(f"{urlsplit(url).scheme}://{user}:${{{prefix}_PASSWORD}}@{server}")
        return tuple(dict.fromkeys(found))


def _extras_of(settings: dict[str, Any]) -> set[str] | None:
    """None where only its build can tell."""
    project = _table(settings, "project")
    if not project or "optional-dependencies" in project.get("dynamic", ()) or _table(settings, "tool", "poetry"):
        return None
    return set(map(_normal, _table(project, "optional-dependencies")))


def _with_extras(folder: str, extras: Sequence[str], declared: set[str] | None) -> str:
    chosen = [name for name in extras if declared is None or _normal(name) in declared]
    return f"{folder}[{','.join(chosen)}]" if chosen else folder


def _check_known(kind: str, asked: Sequence[str], known: set[str]) -> None:
    for name in asked:
        if _normal(name) not in known:
            advice = suggestion(name, known) or (f" It has: {', '.join(sorted(known))}." if known else " Use --pip.")
            raise UsageError(f"pyproject.toml has no {kind} {name}.{advice}")
