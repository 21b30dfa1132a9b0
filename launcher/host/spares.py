"""A spare copy of the code, which a host keeps between runs so that the next run takes it with one rename.

Creating thousands of files is the slow part of a launch. So where it can, a host takes them from the folder of an old
run that it would otherwise delete: for the spare, or for a launch that comes before the spare is ready.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from pathlib import Path

from .files import DRAFT, read_json, write_json
from .layout import HostPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RECORD = DRAFT + "copy.json"  # in a spare: what `describe` says of it


def describe(folder: Path, base: str) -> dict[str, Any]:
    """A copy of `base` that has just been unpacked. `removed` is going to list the files that a patch takes away."""
    return {"base": base, "removed": [], "stamps": _stamps(folder)}


def path_of(paths: HostPaths, base: str) -> Path:
    return paths.spares / f"{base}.spare"


def keep(paths: HostPaths, folder: Path, copy: dict[str, Any]) -> None:
    """Make the folder the spare. `copy` describes it."""
    write_json(folder / RECORD, copy)
    folder.rename(path_of(paths, copy["base"]))


def take(paths: HostPaths, base: str, folder: Path) -> dict[str, Any] | None:
    """Move the spare to `folder`, and return its description. None if there is no spare."""
    try:
        path_of(paths, base).rename(folder)
    except FileNotFoundError:
        return None
    described = read_json(folder / RECORD)
    (folder / RECORD).unlink()
    return described


def _stamp(status: os.stat_result) -> list[int]:
    """Numbers that differ after any change. A program can set a file's mtime back, but not its ctime."""
    if stat.S_ISDIR(status.st_mode):
        return [status.st_mode, status.st_uid]
    return [status.st_mode, status.st_uid, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _stamps(folder: Path | str, prefix: str = "", known: Collection[str] | None = None) -> dict[str, list[int]]:
    """By name. With `known`, it does not look inside folders that are not among those."""
    stamps = {}
    for entry in os.scandir(folder):
        stamps[name := prefix + entry.name] = _stamp(entry.stat(follow_symlinks=False))
        if entry.is_dir(follow_symlinks=False) and (known is None or name in known):
            stamps.update(_stamps(entry.path, f"{name}/", known))
    return stamps


def recycle(used: Path, copy: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """Move the base's files from a run's folder to a new one, and describe that. None if the job touched any of them.

    `copy` described the `used` folder before the job ran. What the job added is left beside it.
    """
    before = copy["stamps"]
    now = _stamps(used, known=before)
    if any(now.get(name) != stamp for name, stamp in before.items()):
        return None
    for number, added in enumerate(now.keys() - before.keys()):
        (used / added).rename(used.with_name(f"added-{number}"))
    folder.mkdir()  # the used folder itself stays behind, as a shell may still be in it
    for entry in list(used.iterdir()):
        moved = entry.rename(folder / entry.name)
        before[entry.name] = _stamp(moved.lstat())  # renaming changes the ctime
    return copy
