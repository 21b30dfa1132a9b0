"""Making a run's own copy of the project.

A bundle is a base (a .tar.gz of the whole tree) and perhaps a patch (a line of JSON naming the files to
remove, then a .tar.gz of the new ones).
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Collection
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


def _remove(folder: Path, names: Collection[str]) -> None:
    for name in sorted(names, reverse=True):
        path = folder / name
        with suppress(OSError):  # ends at the first parent that is not empty
            path.rmdir() if name.endswith("/") else path.unlink()
            for parent in list(Path(name).parents)[:-1]:
                (folder / parent).rmdir()


def unpack(bucket: Bucket, paths: HostPaths, bundle: dict[str, str], folder: Path) -> dict[str, Any]:
    """Make `folder` a fresh copy of the bundle. Returns what `spares.recycle` needs to know of that copy."""
    remove_tree(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    base, patch, header, removed = _fetch(bucket, paths, bundle["base"]), None, b"", set()
    if bundle["patch"]:
        with (patch := _fetch(bucket, paths, bundle["patch"])).open("rb") as file:
            removed = set(json.loads(header := file.readline())["remove"])
    lacking = spares.take(paths, bundle["base"], folder)
    if lacking is None or lacking - removed:
        remove_tree(folder)
        untar(base, folder)
        lacking = set()
    _remove(folder, removed - lacking)
    unpacked = {"base": bundle["base"], "removed": list(removed), "stamps": spares.stamps_of(folder)}
    if patch:
        untar(patch, folder, len(header))
    return unpacked


def make_spare(paths: HostPaths, base: str) -> None:
    spare = spares.path_of(paths, base)
    for other in set(paths.spares.glob("*")) - {spare}:
        remove_tree(other)
    if not spare.exists():
        with spares.making(paths, base) as draft:
            untar(paths.bundles / base, draft)
