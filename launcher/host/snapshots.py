"""Keeping what a job writes: snapshots of its two folders in the bucket, with the files first and a manifest last.

A snapshot lists the folders, pins the files that changed so that the job cannot take them away, and lists the folders
again to see that this was one state. It waits while a file is half written. Only then does it upload.
"""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from . import manifests
from .files import is_being_written, locked, read_json
from .open_files import OpenFiles, last_line_end, last_written
from .patterns import LARGEST_KEY, holds_private_key, is_chatter, is_log
from .scan import Stamp, scan, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .job import Job
    from .manifests import Entry, Files

TRIES = 3  # to see the same state twice; a folder that never rests is then taken as last seen
CHEAP_COPY = 1 << 20  # bytes
ONE_TICK = 20_000_000  # nanoseconds in which a second write may leave a file's time as it is


class FileChanged(Exception):
    """A file changed under the snapshot."""


class SaveInProgress(Exception):
    """The job is in the middle of writing."""


def _stamp(entry: Entry) -> Stamp:
    return Stamp(*(entry[field] for field in Stamp._fields))


class Snapshots:
    def __init__(
        self,
        job: Job,
        named: Collection[str] = (),
        steps: Callable[[], int] = lambda: 0,
        is_running: Callable[[], bool] = lambda: True,
    ) -> None:
        """`named` are private files that are wanted all the same. `steps` counts the steps that the job has printed."""
        self.job, self.steps, self.is_running = job, steps, is_running
        self.named = {f"{manifests.WORK}/{name}" for name in (*job.spec["collect"], *named)}
        self.folder, self.pins = job.work.parent.resolve(), job.folder / "pins"
        self.key, self.data = job.keys.manifest(job.attempt, job.index), job.keys.data(job.attempt, job.index)
        self.id, self.manifest = os.urandom(8).hex(), manifests.empty()
        self.synced: set[str] | None = None
        self.known: dict[str, str] = {}  # the keys of stored objects, by hash
        self.open_files = OpenFiles(self.folder)
        self.rewritten: set[str] = set()  # files that the job has changed in place under an upload
        self.private: dict[str, Stamp] = {}  # files that turned out to hold a key
        self.descriptors: list[int] = []  # of the pinned files
        self.never_whole: set[str] = set()  # files named .json that go on changing without being JSON
        self.unsaved: list[str] = []  # what the bucket lacks, largest first
        self.unreadable: list[str] = []
        self.changed_at = 0.0  # when the job last wrote anything but a log
        self.scan_time = 0.0

    def take(
        self,
        is_torn: Callable[[str, Stamp], bool] | None = None,
        trusted: bool = False,
        unseen_from: float | None = None,
    ) -> bool:
        """Bring the bucket up to date. False if the job is in the middle of writing, so that it has to wait.

        `is_torn` makes this the last snapshot of a job that has ended, and tells which files it left half written.
        The files of a job that succeeded are `trusted`, however they look. From `unseen_from` until the job's death, it
        may have opened a file without that being seen.
        """
        with locked(self.job.folder / "upload.lock"):
            self._load()
            for left in reversed(range(TRIES)):
                self._unpin()
                try:
                    self._take(is_torn, trusted, unseen_from, last_try=not left)
                    return True
                except FileChanged:
                    continue
                except SaveInProgress:
                    break
                finally:
                    self._unpin()
        return False

    def _unpin(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())
        for pin in self.pins.glob("*"):
            pin.unlink()

    def _load(self) -> None:
        """The supervisor and the agent both take snapshots. The lock file names the last to do so."""
        job, lock = self.job, self.job.folder / "upload.lock"
        last = lock.read_text()
        if self.synced is None or last not in ("", self.id):
            if last or job.attempt > 1:
                self.manifest = manifests.read(job.bucket, self.key) or manifests.empty()
            keys = {key for entry in self.manifest["files"].values() for key, _, _ in entry["parts"] or ()}
            if last:
                keys |= {item.key[len(job.keys.root) :] for item in job.bucket.items(job.keys.root + self.data)}
            self.known = {key.rpartition("/")[2]: key for key in keys if "/data/" in key}
            self.synced = set(read_json(job.synced_list) or ())
        if last != self.id:
            with suppress(OSError):  # a full disk must not keep files from being saved
                lock.write_text(self.id)

    def _scan(self) -> dict[str, Stamp]:
        started = time.monotonic()
        found, self.unreadable = scan(self.folder, self.synced or (), self.named, self.job.bucket_folder)
        self.scan_time = time.monotonic() - started
        return {name: stamp for name, stamp in found.items() if self.private.get(name) != stamp}

    def _take(
        self, is_torn: Callable[[str, Stamp], bool] | None, trusted: bool, unseen_from: float | None, last_try: bool
    ) -> None:
        before, found, ended = self.manifest["files"], self._scan(), is_torn is not None
        torn = {n: old for n, old in self.manifest["torn"].items() if not trusted and found.get(n) == Stamp(*old)}
        changed = {name: stamp for name, stamp in found.items() if name not in torn and self._is_new(name, stamp)}
        self._record_changes(changed)
        to_reread = (name for name, entry in before.items() if "reread" in entry and name not in torn)
        changed |= {name: found[name] for name in to_reread if name in found}
        if not changed and before.keys() <= found.keys():
            return self._drop_all_but(before.values())
        writing = {} if ended else self.open_files.sort(changed, before, self.steps())
        if writing is None:
            raise SaveInProgress
        pinned = self._pin({name: stamp for name, stamp in changed.items() if writing.get(name) != "busy"}, writing)
        if not (ended or last_try):
            again = self._scan()
            if again.keys() != found.keys() or any(again[n] != found[n] for n in found if n not in writing):
                raise FileChanged
        if not (ended or self.is_running()):
            raise SaveInProgress  # the files of a job that has just been killed look closed, whole or not
        if not trusted:
            torn |= {name: list(pinned[name][0]) for name in self._torn(pinned, writing, is_torn)}
        files = {name: before[name] for name in found if name in before}
        files |= self._upload({name: pin for name, pin in pinned.items() if name not in torn}, writing)
        for name in last_written(self.folder, found, unseen_from) if unseen_from else ():
            is_first_version = name in files and (name not in before or "suspect" in before[name])
            if is_first_version and _is_whole(name, self.folder / name, found[name].size) is None:
                files[name] = {**files[name], "suspect": True}
        self._commit(files, torn)
        self.unsaved = [name for name in self.unsaved if writing.get(name) == "busy"]
        self._drop_all_but(files.values() if ended else [*files.values(), *before.values()])

    def _is_new(self, name: str, stamp: Stamp) -> bool:
        entry = self.manifest["files"].get(name)
        return entry is None or _stamp(entry) != stamp

    def _record_changes(self, changed: dict[str, Stamp]) -> None:
        files = [name for name in changed if changed[name].size >= 0]
        self.unsaved = sorted(files, key=lambda name: -changed[name].size)
        is_noise = is_log if self.steps() else is_chatter  # for a job that prints no steps, its metrics stand in
        times = (changed[name].mtime / 1e9 for name in files if not is_noise(name))
        self.changed_at = max(self.changed_at, min(time.time(), max(times, default=0)))

    def _pin(self, changed: dict[str, Stamp], writing: dict[str, str]) -> dict[str, tuple[Stamp, Path]]:
        """An open file outlasts being deleted or replaced. One that the job rewrites in place needs a copy."""
        pinned, before = {}, self.manifest["files"]
        most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        with suppress(OSError):
            self.pins.mkdir(exist_ok=True)
        for number, (name, stamp) in enumerate(changed.items()):
            source = pin = self.folder / name
            if stamp.size >= 0:
                if not os.access(source, os.R_OK) and source.exists():
                    self.unreadable.append(name)
                    continue
                rewritten = name in self.rewritten or (name in before and stamp.size <= CHEAP_COPY)
                with suppress(OSError):  # a file that cannot be pinned is read where it is
                    if rewritten and name not in writing and _has_room(self.pins, stamp.size):
                        stamp, pin = self._copy(name, self.pins / str(number)), self.pins / str(number)
                    elif len(self.descriptors) < most_open:
                        self.descriptors.append(os.open(source, os.O_RDONLY | os.O_NONBLOCK))
                        pin = Path(f"/dev/fd/{self.descriptors[-1]}")
                if pin == source and not source.exists():  # the job has just deleted it
                    continue
            pinned[name] = stamp, pin
        return pinned

    def _copy(self, name: str, copy: Path) -> Stamp:
        import shutil  # here, since its import would delay the start of every job

        stamp = stamp_of(self.folder, name, self.job.bucket_folder)
        if stamp is None or is_being_written(self.folder / name):
            raise FileChanged
        shutil.copyfile(self.folder / name, copy)
        if stamp_of(self.folder, name, self.job.bucket_folder) != stamp or copy.stat().st_size != stamp.size:
            raise FileChanged
        os.utime(copy, ns=(stamp.mtime, stamp.mtime))
        return stamp

    def _torn(
        self,
        pinned: dict[str, tuple[Stamp, Path]],
        writing: dict[str, str],
        is_torn: Callable[[str, Stamp], bool] | None,
    ) -> set[str]:
        """The files that were left half written, and the others of the same save. They keep their last good version."""
        from .formats import is_of_same_save

        before, torn = self.manifest["files"], set()
        stamps = {name: stamp for name, (stamp, _) in pinned.items() if stamp.size >= 0 and self._is_new(name, stamp)}
        stamps = {name: stamp for name, stamp in stamps.items() if not (name in writing or is_log(name))}
        for name, stamp in stamps.items():
            whole = _is_whole(name, pinned[name][1], stamp.size)
            if whole is False and name.endswith(".json") and name in self.manifest["torn"]:
                self.never_whole.add(name)
            whole = None if name in self.never_whole else whole
            if whole is False or (whole is None and is_torn and is_torn(name, stamp)):
                torn.add(name)
        for name in [name for name in torn & before.keys() if not name.endswith(".json")]:
            times = before[name]["mtime"], stamps[name].mtime
            torn |= {n for n in stamps.keys() & before.keys() if is_of_same_save(stamps[n].mtime, *times)}
        return torn

    def _upload(self, pinned: dict[str, tuple[Stamp, Path]], writing: dict[str, str]) -> Files:
        job, started, entries, sources = self.job, time.time_ns(), {}, {}
        settled = (entry for entry in self.manifest["files"].values() if "reread" not in entry)
        stored = {(entry["inode"], entry["size"], entry["mtime"]): entry for entry in settled}
        for name, (stamp, pin) in pinned.items():
            entry = {**stamp._asdict(), "by": [job.attempt, job.index], "parts": None}
            if stamp.size >= 0:
                if self._holds_key(name, stamp, pin):
                    self.private[name] = stamp
                    continue
                if renamed := stored.get((stamp.inode, stamp.size, stamp.mtime)):
                    entry["parts"] = renamed["parts"]
                else:
                    sources[name] = pin, (name in writing and last_line_end(pin, stamp.size)) or stamp.size
                    if sources[name][1] < stamp.size or 0 <= started - stamp.mtime < ONE_TICK:
                        entry["reread"] = True  # the next snapshot reads it, even if it looks the same
            entries[name] = entry
        if sources:
            from . import contents

            for name, parts in contents.upload(job.bucket, job.keys.root, self.data, sources, self.known).items():
                entries[name]["parts"] = parts
        if moved := {name for name in sources if not _is_as_pinned(*pinned[name], may_grow=name in writing)}:
            self.rewritten |= moved
            raise FileChanged
        return entries

    def _holds_key(self, name: str, stamp: Stamp, pin: Path) -> bool:
        if name.startswith(manifests.OUTPUTS) or name in self.named or stamp.size >= LARGEST_KEY:
            return False
        return holds_private_key(name, pin.read_bytes())

    def _commit(self, files: Files, torn: dict[str, list[object]]) -> None:
        job, replaced = self.job, dict(self.manifest["replaced"])
        for name, entry in self.manifest["files"].items():
            if entry["by"] != [job.attempt, job.index] and files.get(name) is not entry:
                replaced[name] = entry["by"]
        manifest = {"files": files, "replaced": replaced, "torn": torn}
        if manifest != self.manifest:
            manifests.write(job.bucket, self.key, manifest)
            self.manifest = manifest

    def _drop_all_but(self, entries: Iterable[Entry]) -> None:
        """Delete superseded objects. Those of the snapshot before stay for a turn, in case someone is reading it."""
        job = self.job
        used = {key for entry in entries for key, _, _ in entry["parts"] or ()}
        unused = [digest for digest, key in self.known.items() if key.startswith(self.data) and key not in used]
        # A host that was given up may come back to life, and the next attempt builds on what it had stored by then.
        if unused and not job.bucket.items(job.keys.manifests(job.attempt + 1)):
            for digest in unused:
                job.bucket.delete(job.keys.root + self.known.pop(digest))


def _has_room(folder: Path, size: int) -> bool:
    disk = os.statvfs(folder)
    return size < disk.f_bavail * disk.f_frsize / 4


def _is_whole(name: str, path: Path, size: int) -> bool | None:
    from .formats import is_whole

    with path.open("rb") as file:
        return is_whole(name, size, lambda start, length: os.pread(file.fileno(), length, start))


def _is_as_pinned(stamp: Stamp, pin: Path, may_grow: bool) -> bool:
    now = pin.stat()
    return now.st_size >= stamp.size if may_grow else (now.st_size, now.st_mtime_ns) == (stamp.size, stamp.mtime)
