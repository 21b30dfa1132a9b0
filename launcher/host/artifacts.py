"""Copying an attempt's log and crash evidence to the bucket, and finishing the save of one that was cut off."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from .errors import HostError
from .files import write_json
from .layout import BUNDLE_MTIME, LOG_PART
from .scan import synced_names
from .snapshots import Snapshots
from .text import object_name, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .job import Job
    from .scan import Stamp

CLOSING = 0.05  # seconds after SIGTERM in which a write is only the flush of a file that is being abandoned
LAST_MOMENT = 1.5  # seconds before a job's death in which a file may have been opened without being seen open


def save_log(job: Job, start: int = 0) -> int:
    """Upload the parts that hold bytes past `start`. Returns the size that the bucket now has."""
    with job.paths.log(job.run, job.attempt).open("rb") as log:
        size = os.fstat(log.fileno()).st_size
        if size > start:
            for part in range(start // LOG_PART, (size - 1) // LOG_PART + 1):
                log.seek(part * LOG_PART)
                job.bucket.write(job.keys.log_part(job.attempt, job.index, part), log.read(LOG_PART))
    return size


def unsaved_marker(job: Job) -> Path:
    return job.paths.unsaved / f"{job.run}.{job.attempt}"


def _left_half_written(status: Mapping[str, Any], snapshots: Snapshots) -> Callable[[str, Stamp], bool]:
    """For files whose format does not tell: those that were open when a signal ended the job, or may have been."""
    killed = status.get("killed") or status["code"] is None
    died, signalled = status["ended"] or status["beat"], status.get("signalled") or 0

    def is_torn(name: str, stamp: Stamp) -> bool:
        path, written = pack(f"{snapshots.folder}/{name}"), stamp.mtime / 1e9
        if name in snapshots.open_files.held:
            return False
        if path in status.get("interrupted", ()) and written < signalled + CLOSING:
            return True
        in_place = snapshots.manifest["files"].get(name, {}).get("inode") == stamp.inode
        just_overwritten = in_place and abs(written - died) < LAST_MOMENT
        return bool(killed) and (path in status.get("writing", ()) or just_overwritten)

    return is_torn


def save_all(job: Job, snapshots: Snapshots, status: Mapping[str, Any], log_from: int = 0) -> None:
    """Everything, once the job has ended."""
    save_log(job, log_from)
    for file in (job.folder / "evidence").glob("*"):
        job.bucket.upload(job.keys.evidence(job.attempt, job.index) + file.name, file)
    succeeded = status["code"] == 0 and not status["cause"]
    unseen_from = None
    if status["code"] is None or (status.get("killed") and not status.get("signalled")):  # its death came unannounced
        unseen_from = (status["ended"] or status["beat"]) - LAST_MOMENT
    if not snapshots.take(_left_half_written(status, snapshots), succeeded, unseen_from):
        raise OSError("another process keeps changing the job's files")
    unsaved_marker(job).unlink(missing_ok=True)


def save_now(job: Job, status: Mapping[str, Any], named: Collection[str] = ()) -> None:
    """Bring the bucket up to date from outside the supervisor, which may have died."""
    if any(int(folder.name.partition("-")[2]) > job.attempt for folder in job.work.parent.glob("attempt-*")):
        return unsaved_marker(job).unlink(missing_ok=True)  # a later attempt has saved this one, and taken its folders
    if status["state"] not in ("running", "saving"):
        if not job.synced_list.exists():  # release 0.2.0 wrote no list; its synced files are told by their time
            present = synced_names(job.work)
            write_json(job.synced_list, [n for n in present if (job.work.parent / n).lstat().st_mtime == BUNDLE_MTIME])
        whole_log = unsaved_marker(job).exists()
        save_all(job, snapshots := Snapshots(job, named), status, log_from=0 if whole_log else 1 << 62)
        if snapshots.unreadable:
            names = ", ".join(object_name(name.partition("/")[2]) for name in snapshots.unreadable[:5])
            raise HostError(f"it may not read {names}. Make them readable, as with: tpus exec -- sudo chmod -R a+rX .")
    elif job.synced_list.exists():  # a running supervisor of release 0.2.0 saves its files itself
        Snapshots(job, named, is_running=lambda: status["state"] == "running").take()
