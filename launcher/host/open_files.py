"""What a snapshot does about the files that the job has open for writing."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from . import processes
from .files import is_being_written
from .patterns import is_log
from .scan import Stamp

LONGEST_WAIT = 600.0  # seconds after which open files no longer hold a snapshot back
TAIL = 65536  # bytes


class OpenFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seen: dict[str, tuple[float, int]] = {}  # since when each has been open, and at which of the job's steps
        self.held: set[str] = set()  # those that the job keeps open while it goes on, such as a database
        self.waiting_since: float | None = None

    def sort(self, changed: Mapping[str, Stamp], stored: Collection[str], steps: int) -> dict[str, str] | None:
        """Each open file is a `log`, which is saved as far as it goes, or `busy`, and left out.

        None if one is neither: the job is then in the middle of a save, and that may include files that are closed.
        """
        names = {name for name, stamp in changed.items() if stamp.size >= 0 and is_being_written(self.folder / name)}
        earlier, now = self.seen, time.time()
        self.seen = {name: earlier.get(name, (now, steps)) for name in names}
        self.held -= changed.keys() - names
        appended = processes.open_for_writing(os.getpid()) if names else {}
        finished = (stamp.mtime / 1e9 for name, stamp in changed.items() if name not in names and not is_log(name))
        last_finished, waiting_since, kinds = max(finished, default=0), self.waiting_since or now, {}
        for name, (since, step) in self.seen.items():
            job_went_on = last_finished > since or now - waiting_since > LONGEST_WAIT
            if name not in stored:  # with no older version, leaving it out mixes no saves
                job_went_on |= steps > step or last_finished > waiting_since
            if appended.get(f"{self.folder}/{name}") or (name in earlier and is_log(name)):
                kinds[name] = "log"
            elif job_went_on or name in self.held:
                self.held.add(name)
                is_text = not name.endswith(".json") and last_line_end(self.folder / name, changed[name].size)
                kinds[name] = "log" if is_text else "busy"
            else:
                self.waiting_since = waiting_since
                return None
        self.waiting_since = None
        return kinds


def last_written(folder: Path, found: Mapping[str, Stamp], since: float) -> list[str]:
    """The files that a dead job may have had open: after them it wrote no other, and removed none from above them."""
    times = {name: stamp.mtime for name, stamp in found.items() if stamp.kind == "file" and not is_log(name)}
    newest = max([int(since * 1e9), *times.values()])
    return [
        name
        for name, written in times.items()
        if written == newest and all((folder / up).stat().st_mtime_ns <= written for up in Path(name).parents[:-1])
    ]


def last_line_end(path: Path, size: int) -> int:
    """Where the last whole line ends, or 0 for a file that is not lines of text."""
    with path.open("rb") as file:
        tail = os.pread(file.fileno(), min(size, TAIL), start := max(0, size - TAIL))
    return start + tail.rindex(b"\n") + 1 if b"\0" not in tail and b"\n" in tail else 0
