"""Listing what a job has written: all of its output folder, and what differs in its working folder."""

from __future__ import annotations

import os
import stat
from collections import namedtuple
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from .layout import BUNDLE_MTIME
from .manifests import OUTPUTS, WORK
from .patterns import has_private_name

# A link that is saved with its target's contents has that file's size and time. Any other link has a size of -1.
Stamp = namedtuple("Stamp", ["kind", "mode", "size", "mtime", "inode", "target"])
REMOVED = Stamp("removed", 0, -1, 0, 0, "")

CACHES = {"__pycache__", ".cache", ".venv", "node_modules", ".triton", ".nv", ".jax_cache", "jax_cache"}
CACHE_SIGNS = {"CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"}  # a folder that holds one is a cache or an environment


def _walk(folder: str, name: str, unreadable: list[str], named: Collection[str]) -> Iterator[tuple[str, os.DirEntry]]:
    """A folder is listed before those inside it, so a marker is never seen without the data that came before it."""
    try:
        entries = list(os.scandir(folder))
    except PermissionError:
        unreadable.append(name)
        return
    except (FileNotFoundError, NotADirectoryError):
        return
    in_work = name.partition("/")[0] == WORK
    for entry in entries:
        path, is_folder = f"{name}/{entry.name}", entry.is_dir(follow_symlinks=False)
        if in_work and path not in named and (has_private_name(entry.name) or (is_folder and _is_cache(entry))):
            continue
        yield path, entry
        if is_folder:
            yield from _walk(entry.path, path, unreadable, named)


def _is_cache(folder: os.DirEntry) -> bool:
    return folder.name in CACHES or any(os.path.lexists(f"{folder.path}/{sign}") for sign in CACHE_SIGNS)


def synced_names(work: Path) -> list[str]:
    """What a fresh copy of the project holds."""
    return [name for name, _ in _walk(str(work), WORK, [], ())]


def date_as_synced(work: Path) -> None:
    """Make all that is there now count as part of the fresh copy."""
    for _, entry in _walk(str(work), WORK, [], ()):
        with suppress(OSError):  # as for a file that a set-up has made with sudo
            if entry.stat(follow_symlinks=False).st_mtime != BUNDLE_MTIME:  # the others can still be recycled
                os.utime(entry.path, (BUNDLE_MTIME, BUNDLE_MTIME), follow_symlinks=False)


def stamp_of(run_folder: Path, name: str, bucket_folder: str) -> Stamp | None:
    """None for a socket or a pipe. Links to data that lives elsewhere are not followed, except from the outputs."""
    path = f"{run_folder}/{name}"
    status = os.lstat(path)
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISREG(status.st_mode):
        return Stamp("file", mode, status.st_size, status.st_mtime_ns, status.st_ino, "")
    if stat.S_ISDIR(status.st_mode):
        return Stamp("folder", mode, -1, 0, 0, "")
    if not stat.S_ISLNK(status.st_mode):
        return None
    target, real = os.readlink(path), os.path.realpath(path)  # noqa: PTH115
    is_result = name.startswith(OUTPUTS) and not real.startswith(f"{bucket_folder}/")
    with suppress(OSError):
        if (is_result or real.startswith(f"{run_folder}/")) and stat.S_ISREG((status := os.lstat(real)).st_mode):
            return Stamp(
                "link", stat.S_IMODE(status.st_mode), status.st_size, status.st_mtime_ns, status.st_ino, target
            )
    return Stamp("link", 0, -1, 0, 0, target)


def scan(
    run_folder: Path, synced: Collection[str], named: Collection[str], bucket_folder: str
) -> tuple[dict[str, Stamp], list[str]]:
    """What is there, and the folders that cannot be read. Private files and caches count only if they are `named`."""
    found, seen, unreadable = {}, set(), list[str]()
    for root in (OUTPUTS, WORK):
        for name, entry in _walk(f"{run_folder}/{root}", root, unreadable, named):
            try:
                untouched = name in synced and (
                    entry.is_dir(follow_symlinks=False) or entry.stat(follow_symlinks=False).st_mtime == BUNDLE_MTIME
                )
                if not untouched and (stamp := stamp_of(run_folder, name, bucket_folder)):
                    found[name] = stamp
            except (FileNotFoundError, NotADirectoryError):  # it has just gone
                continue
            except PermissionError:
                unreadable.append(name)
            seen.add(name)
    for name in synced:
        if name not in seen and not os.path.lexists(f"{run_folder}/{name}"):
            found[name] = REMOVED
    return found, unreadable
