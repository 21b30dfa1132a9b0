"""A run's data on a host: links in the working folder, which lead into a read-only mount of a bucket."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from . import mount
from .errors import HostError
from .layout import BUNDLE_MTIME, HostPaths


def link(datasets: Sequence[str], work: Path) -> None:
    """Each is PATH=URL. The links are dated like synced files, so that they are not saved as the job's own."""
    for path, _, url in (each.partition("=") for each in datasets):
        target = Path(url)
        if url.startswith("gs://"):
            name, _, key = url.removeprefix("gs://").partition("/")
            target = mount.mount_for_reading(name, HostPaths().root / "data-cache") / key
        if not target.exists():
            raise HostError(f"the data for {path} is not at {url}. Give --data {path} again.")
        (work / path).parent.mkdir(parents=True, exist_ok=True)
        (work / path).symlink_to(target)
        os.utime(work / path, (BUNDLE_MTIME, BUNDLE_MTIME), follow_symlinks=False)
