"""Making a run's own copy of the project.

A bundle is a base (a .tar.gz of the whole tree) and perhaps a patch (a line of JSON naming the files to
remove, then a .tar.gz of the new ones).
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from . import spares
from .bucket import Bucket
from .errors import HostError
from .files import DRAFT, remove_tree
from .layout import HostPaths, bundle_key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Recycle = Callable[[str, Path], dict[str, Any] | None]  # fills a folder with a base's files, as spares.recycle does


def _fetch(bucket: Bucket, paths: HostPaths, digest: str) -> Path:
    archive = paths.bundles / digest
    if not archive.exists():
        import hashlib

        draft, found = archive.with_name(DRAFT + os.urandom(8).hex()), hashlib.sha256()
        bucket.download(bundle_key(digest), draft)
        with draft.open("rb") as file:
            for chunk in iter(lambda: file.read(1 << 20), b""):
                found.update(chunk)
        if found.hexdigest() != digest:
            draft.unlink()
            raise HostError(f"{bucket.locate(bundle_key(digest))} is damaged. Delete it, and start the run again.")
        draft.replace(archive)
    archive.touch()  # housekeeping goes by the time of last use
    return archive


def untar(archive: Path, folder: Path, offset: int = 0, touch: bool = False) -> None:
    """With `touch`, files get the present time instead of the archive's."""
    argv = ["tar", "--no-same-owner", "-xzpmf" if touch else "-xzpf", "-"]
    folder.mkdir(parents=True, exist_ok=True)
    with archive.open("rb", buffering=0) as file:
        file.seek(offset)
        done = subprocess.run(argv, stdin=file, cwd=folder, capture_output=True)
    if done.returncode:
        raise HostError("the code could not be unpacked: " + done.stderr.decode(errors="replace").split("\n")[0])


def _remove(folder: Path, names: Collection[str], stamps: dict[str, Any]) -> None:
    """From the folder, and from its stamps."""
    for name in sorted(names, reverse=True):
        with suppress(OSError):  # ends at the first parent that is not empty
            (folder / name).rmdir() if name.endswith("/") else (folder / name).unlink()
            stamps.pop(name.rstrip("/"), None)
            for parent in list(Path(name).parents)[:-1]:
                (folder / parent).rmdir()
                stamps.pop(str(parent), None)


def _unpack_base(archive: Path, folder: Path) -> dict[str, Any]:
    remove_tree(folder)
    untar(archive, folder)
    return spares.describe(folder, archive.name)


def no_old_run(base: str, folder: Path) -> None:
    return None


def unpack(
    bucket: Bucket, paths: HostPaths, bundle: dict[str, str], folder: Path, recycle: Recycle = no_old_run
) -> dict[str, Any]:
    """Make `folder` a fresh copy of the bundle. Returns what `spares.recycle` needs to know of that copy."""
    remove_tree(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    base, patch, header, removed = _fetch(bucket, paths, bundle["base"]), None, b"", set()
    if bundle["patch"]:
        with (patch := _fetch(bucket, paths, bundle["patch"])).open("rb") as file:
            removed = set(json.loads(header := file.readline())["remove"])
    copy = spares.take(paths, bundle["base"], folder) or recycle(bundle["base"], folder)
    if copy is None or not removed.issuperset(copy["removed"]):
        copy = _unpack_base(base, folder)
    _remove(folder, removed.difference(copy["removed"]), copy["stamps"])
    if patch:
        untar(patch, folder, len(header))
    return {**copy, "removed": list(removed)}


def make_spare(paths: HostPaths, base: str, recycle: Recycle = no_old_run) -> None:
    spare = spares.path_of(paths, base)
    for other in set(paths.spares.glob("*")) - {spare}:
        with suppress(FileNotFoundError):  # renamed first, so that no launch takes one that is half removed
            remove_tree(other.rename(other.with_name(DRAFT + os.urandom(8).hex())))
    if not spare.exists():
        paths.spares.mkdir(exist_ok=True)
        draft = paths.spares / (DRAFT + os.urandom(8).hex())
        spares.keep(paths, draft, recycle(base, draft) or _unpack_base(paths.bundles / base, draft))
