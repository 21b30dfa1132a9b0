"""A spare copy of the code, which a host keeps between runs so that the next run takes it with one rename.

Creating thousands of files is the slow part of a launch. So where it can, a host makes the spare from the folder of
an old run that it would otherwise delete.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from .files import DRAFT, read_json, remove_tree, write_json
from .layout import HostPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LACKING = DRAFT + "lacking.json"  # in a spare: the base's files that an earlier patch has removed from it


def path_of(paths: HostPaths, base: str) -> Path:
    return paths.spares / f"{base}.spare"


@contextmanager
def making(paths: HostPaths, base: str, lacking: Collection[str] = ()) -> Iterator[Path]:
    """An empty folder, which becomes the spare once the block has filled it."""
    (draft := paths.spares / (DRAFT + os.urandom(8).hex())).mkdir(parents=True)
    yield draft
    write_json(draft / LACKING, list(lacking))
    draft.rename(path_of(paths, base))


def take(paths: HostPaths, base: str, folder: Path) -> set[str] | None:
    """Move the spare to `folder`, and return what it lacks of the base. None if there is no spare."""
    try:
        path_of(paths, base).rename(folder)
    except FileNotFoundError:
        return None
    lacking = set(read_json(folder / LACKING))
    (folder / LACKING).unlink()
    return lacking


def stamps_of(folder: Path | str, prefix: str = "", known: Collection[str] | None = None) -> dict[str, list[int]]:
    """By name, numbers that differ after any change. A program can set a file's mtime back, but not its ctime.

    With `known`, it does not look inside folders that are not among those.
    """
    stamps = {}
    for entry in os.scandir(folder):
        name, status = prefix + entry.name, entry.stat(follow_symlinks=False)
        stamps[name] = [status.st_mode, status.st_uid]
        if not entry.is_dir(follow_symlinks=False):
            stamps[name] += [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        elif known is None or name in known:
            stamps.update(stamps_of(entry.path, f"{name}/", known))
    return stamps


def recycle(paths: HostPaths, folder: Path, unpacked: dict[str, Any]) -> None:
    """Make the spare from a run's copy, unless the job has touched any of the base's files.

    `unpacked` is what `code.unpack` returned for that copy. It raises OSError for one that cannot be cleared.
    """
    before = unpacked["stamps"]
    now = stamps_of(folder, known=before)
    if any(now.get(name) != stamp for name, stamp in before.items()):
        return
    for added in (folder / name for name in now.keys() - before.keys()):
        remove_tree(added) if added.is_dir() and not added.is_symlink() else added.unlink()
        if os.path.lexists(added):
            raise PermissionError(f"{added} cannot be removed")
    with making(paths, unpacked["base"], unpacked["removed"]) as spare:
        for entry in list(folder.iterdir()):  # the folder itself stays behind, as a shell may still be in it
            entry.rename(spare / entry.name)
