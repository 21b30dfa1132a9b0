"""What a `copy` consists of and where it lands, worked out before rsync moves it.

Either end can be the sender, so the launcher and the host both use this module.
"""

from __future__ import annotations

import glob
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import workdir
from .errors import HostError
from .files import DRAFT


class Source(NamedTuple):
    path: str  # absolute
    name: str  # empty for FOLDER/., which stands for the folder's contents
    mode: int
    children: list[str]  # the names directly inside a folder
    folders: list[str]  # every folder below it, as relative paths
    files: int
    bytes: int

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


def _walk(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(folder)):
        if not entry.name.startswith(DRAFT):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)


def describe(given: str) -> Source:
    """A source that is itself a link is followed. Links inside a folder stay links."""
    name = given.rstrip("/").rpartition("/")[2]
    name = "" if name in (".", "..") else name
    path = Path(given).parent.resolve() / name if name else Path(given).resolve()
    status = path.stat()
    if stat.S_ISREG(status.st_mode):
        return Source(str(path), name, status.st_mode, [], [], 1, status.st_size)
    if not stat.S_ISDIR(status.st_mode):
        raise HostError(f"{given} is neither a file nor a folder")
    folders, sizes = [], []
    for entry in _walk(path):
        if entry.is_dir(follow_symlinks=False):
            folders.append(entry.path.removeprefix(str(path)).lstrip("/"))
        elif entry.is_symlink() or entry.is_file():
            sizes.append(0 if entry.is_symlink() else entry.stat().st_size)
    children = [child.name for child in path.iterdir()]
    return Source(str(path), name, status.st_mode, children, folders, len(sizes), sum(sizes))


def check_names(sources: list[Source]) -> None:
    names = [source.name for source in sources if source.name]
    if len(set(names)) < len(names):
        raise HostError("two sources have the same name, so one would replace the other. Copy them one at a time.")


def destination(sources: list[Source], target: str) -> tuple[str, list[str]]:
    """The folder that is written to, and each source's name in it, which is empty where its contents go there.

    It goes as with cp, except that a folder copied onto its namesake is merged with it, never put inside it.
    """
    root, names, first = Path(target), [source.name for source in sources], sources[0]
    is_namesake = first.is_folder and first.name == root.name
    if len(sources) == 1 and not target.endswith(("/", "/.")) and (is_namesake or not root.is_dir()):
        root, names = (root, [""]) if first.is_folder else (root.parent, [root.name])
    if root.exists() and not root.is_dir():
        raise HostError(f"{shown(root)} cannot be made a folder, as a file is in its way")
    for source, name in zip(sources, names, strict=True):
        if not source.is_folder:
            _check_file(root / name)
            continue
        for folder in (root / name / below for below in ["", *source.folders]):
            if folder != root:
                _check_folder(folder)
    return str(root), names


def is_new(root: str, names: list[str]) -> bool:
    """Whether nothing is at a `destination` yet, so that there is nothing to compare the sources with."""
    return not any(os.path.lexists(Path(root, name)) for name in names)


def _check_folder(path: Path) -> None:
    """Refuse where rsync would delete a link or a file to make room for a folder."""
    if path.is_symlink():
        raise HostError(f"{shown(path)} is a link, and nothing is written through one. Name the real folder.")
    if path.exists() and not path.is_dir():
        raise HostError(f"{shown(path)} cannot be made a folder, as a file is in its way")


def _check_file(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        raise HostError(f"{shown(path)} is a folder, and a file cannot replace it")
    if path.parent == Path("/dev") or (path.exists() and not (path.is_file() or path.is_dir())):
        raise HostError(f"{path} is no plain file. To stream one, use: tpus exec --host N -- cat FILE")


def shown(path: str | Path) -> str:
    return str("~" / Path(path).relative_to(Path.home()) if Path(path).is_relative_to(Path.home()) else path)


def absolute(choice: str | None, path: str) -> str:
    """A relative path starts at the folder in which `exec` runs. A last slash or dot is kept, unlike with pathlib."""
    path = os.path.expanduser(path)  # noqa: PTH111
    return path if path.startswith("/") else f"{workdir.find(choice)['folder']}/{path}"


def _require_rsync() -> None:
    if not shutil.which("rsync"):
        raise HostError("it has no rsync. Install it with: tpus exec -- 'sudo apt update && sudo apt install -y rsync'")


def plan_upload(choice: str | None, sources: list[list[Any]], target: str) -> list[Any]:
    """The `destination` on this host, its folder as a message shows it, and whether it `is_new`."""
    _require_rsync()
    target = f"{target}/" if target in ("~", ".") else target
    root, names = destination([Source(*source) for source in sources], absolute(choice, target))
    return [root, names, shown(root), is_new(root, names)]


def matching(choice: str | None, patterns: list[str]) -> tuple[list[str], list[str]]:
    """The paths that match, and the patterns that match nothing."""
    found, missing = [], []
    for pattern in patterns:
        path = absolute(choice, pattern or ".")
        rest = pattern.removeprefix("~")
        wild = glob.escape(path.removesuffix(rest)) + rest if path.endswith(rest) else path
        matches = [path] if Path(path).exists() else sorted(glob.glob(wild))  # noqa: PTH207
        found += matches
        if not matches:
            missing.append(shown(path))
    return found, missing


def plan_download(choice: str | None, patterns: list[str]) -> dict[str, Any]:
    """The sources that match, their paths as a message shows them, and the patterns that match nothing."""
    _require_rsync()
    found, missing = matching(choice, patterns)
    return {"sources": list(map(describe, found)), "shown": list(map(shown, found)), "missing": missing}
