"""Putting a job's folders back as the attempt before left them."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from . import contents, manifests
from .errors import HostError
from .files import remove_tree
from .patterns import cut_off_hugging_face_folders
from .scan import stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .job import Job
    from .manifests import Entry


def restore(job: Job, earlier: Path) -> list[int]:
    """Lay the last snapshot over fresh folders, and store the result as this attempt's first.

    Files that are still on this disk, under `earlier`, are not fetched. Returns the hosts whose files did not fit.
    """
    folder, disk = job.work.parent.resolve(), os.statvfs(job.work)
    state = manifests.latest(job.bucket, job.run, job.attempt - 1, job.launch["earlier_hosts"])
    files, left_out = manifests.for_host(state, job.index, room=disk.f_bavail * disk.f_frsize / 2)
    torn, missing = cut_off_hugging_face_folders(files), {}
    files = {name: entry for name, entry in files.items() if not f"{name}/".startswith(torn)}
    for name, entry in sorted(files.items()):
        path = folder / name
        if entry["kind"] == "removed" and not os.path.lexists(path):
            continue
        if not Path(os.path.realpath(path.parent)).is_relative_to(folder):
            raise HostError(f"{name} cannot be restored, as a link in the project leads out of its folder")
        if not (entry["kind"] == "folder" and path.is_dir() and not path.is_symlink()):
            _clear(path)
        if entry["kind"] == "folder":
            path.mkdir(parents=True, exist_ok=True)
        elif entry["kind"] != "removed":
            path.parent.mkdir(parents=True, exist_ok=True)
            if entry["kind"] == "link" and not _has_lost_its_target(path, entry, folder):
                path.symlink_to(entry["target"])
            elif not _reuse(earlier / name, path, entry):
                missing[str(path)] = entry["parts"]
    contents.download(job.bucket, job.keys.root, missing)
    for name, entry in sorted(files.items(), reverse=True):  # a folder may be read-only, so it comes after its files
        if entry["kind"] != "removed" and not (folder / name).is_symlink():
            (folder / name).chmod(entry["mode"])
            if entry["kind"] != "folder":
                os.utime(folder / name, ns=(entry["mtime"], entry["mtime"]))
    for name, entry in files.items():
        if entry["kind"] != "removed" and (stamp := stamp_of(folder, name, job.bucket_folder)):
            files[name] = {**stamp._asdict(), "by": entry["by"], "parts": entry["parts"]}
    manifests.write(job.bucket, job.keys.manifest(job.attempt, job.index), {**manifests.empty(), "files": files})
    return left_out


def _clear(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)


def _has_lost_its_target(link: Path, entry: Entry, folder: Path) -> bool:
    """Whether the link led to a file elsewhere on a disk that is gone. The saved contents then take its place."""
    target = Path(os.path.realpath(link.parent / entry["target"]))
    return entry["parts"] is not None and not target.is_relative_to(folder) and not target.exists()


def _reuse(old: Path, new: Path, entry: Entry) -> bool:
    with suppress(OSError):
        status = old.lstat()
        is_same = (status.st_ino, status.st_size, status.st_mtime_ns) == (entry["inode"], entry["size"], entry["mtime"])
        if is_same and not entry.get("reread"):
            old.rename(new)
            return True
    return False
