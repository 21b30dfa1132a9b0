"""Undoing what a killed job did to its checkpoint folder, so that no trainer finds a half-written checkpoint there.

Nothing is deleted: a file that is taken out goes to the attempt's torn/ folder. Every step can be repeated.
"""

import re
import shutil
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from launcher.bucket.base import Bucket
from launcher.common.progress import log
from launcher.history.status import HostView
from launcher.host import backups, formats
from launcher.host.bucket import Item
from launcher.host.layout import RunKeys
from launcher.host.patterns import TRAINER_STATE, cut_off_hugging_face_folders
from launcher.runs.checkpoints.finding import files_among
from launcher.runs.checkpoints.layouts import File, unfinished_renames

NOTICING = 2.0  # seconds that a supervisor may take to see that its job has been killed

Index = dict[str, list[list[Any]]]


def repair(bucket: Bucket, run: str, attempt: int, hosts: tuple[HostView, ...], began: float, now: float) -> None:
    """For an attempt that ran from `began` until `now`, and did not succeed."""
    keys = RunKeys(run)
    items, stored, copies = bucket.together(
        partial(bucket.items, keys.checkpoints),
        partial(bucket.read_json, keys.backup_index(attempt)),
        partial(bucket.items, keys.backups(attempt)),
    )
    if bucket.url.startswith("gs://") and _finish_renames(bucket, run, files_among(items, run)):
        items = bucket.items(keys.checkpoints)
    if _set_aside_folders(bucket, run, files_among(items, run), attempt, began, now):
        items = bucket.items(keys.checkpoints)
    index: Index = (stored or {}).get("files", {})
    files = backups.guarded(items, keys.checkpoints)
    written = {name: item for name, item in files.items() if began - NOTICING <= item.modified <= now + NOTICING}
    torn = {name for name, item in written.items() if _is_torn(bucket, name, files, index, hosts)}
    good = {name: [old for old in index.get(name, ()) if not backups.is_copy_of(old, files[name])] for name in written}
    for name in [name for name in torn if good[name] and not name.endswith(".json")]:
        times = good[name][-1][1], files[name].modified
        torn |= {other for other in written if good[other] and formats.is_of_same_save(files[other].modified, *times)}
    if torn:
        backups.write_index(bucket, keys, attempt, index | {name: good[name] for name in torn})
    for name in sorted(torn):
        bucket.copy(files[name].key, keys.torn(attempt) + name)
        if good[name]:
            bucket.copy(good[name][-1][2], files[name].key)
        else:
            bucket.delete(files[name].key)
        outcome = "Its last good version is back" if good[name] else "It is taken out of the checkpoint folder"
        place = bucket.locate(keys.torn(attempt))
        log.warning("The job may have been stopped while it saved %s. %s, and that one is in %s.", name, outcome, place)
    if stored or torn:
        bucket.delete(keys.backup_index(attempt))
    bucket.together(*(partial(bucket.delete, item.key) for item in copies))


def _is_torn(bucket: Bucket, name: str, files: Mapping[str, Item], index: Index, hosts: tuple[HostView, ...]) -> bool:
    """Where its format does not tell, a file is torn if the job was killed around then, and its size is new."""
    item = files[name]
    earlier = [version for version in index.get(name, ()) if not backups.is_copy_of(version, item)]
    whole = formats.is_whole(name, item.size, partial(bucket.read_range, item.key))
    if whole is False and earlier:  # a file that never looks whole, such as a growing .json, is of no known format
        size, _, key = earlier[-1]
        whole = None if formats.is_whole(name, size, partial(bucket.read_range, key)) is False else False
    if whole is not None:
        return not whole
    statuses = [host.status for host in hosts if host.status and host.status.ended]
    interrupted = any(
        path.endswith(item.key) and item.modified < (status.signalled or 0) + NOTICING
        for status in statuses
        for path in status.interrupted
    )
    if len(statuses) == len(hosts) and not (interrupted or any(status.killed for status in statuses)):
        return False
    deaths = [host.status.ended for host in hosts[1:] if host.status and host.status.ended and host.status.killed]
    seen_alive = any(backups.is_copy_of(version, item) for version in index.get(name, ()))
    if seen_alive and item.modified < min(deaths, default=float("inf")) - NOTICING:
        return False
    if earlier:
        return item.size != earlier[-1][0]
    series = [each for other, each in files.items() if re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name)]
    series.sort(key=lambda each: each.modified)
    return len(series) > 1 and series[-1] == item and item.size < min(each.size for each in series[:-1])


def _move(bucket: Bucket, paths: list[str], source: str, target: str) -> None:
    """Move the files at these paths from one folder to another."""

    def move(path: str) -> None:
        bucket.copy(source + path, target + path)
        bucket.delete(source + path)

    bucket.together(*(partial(move, path) for path in paths))
    if bucket.url.startswith("gs://"):
        for folder in {source, *(f"{source}{path}".rpartition("/")[0] + "/" for path in paths)}:
            bucket.delete(folder)  # gcsfuse keeps an empty object for each folder
    else:
        shutil.rmtree(bucket.locate(source))


def _inside(files: Iterable[str], folder: str) -> list[str]:
    return [path.removeprefix(folder) for path in files if path.startswith(folder)]


def _finish_renames(bucket: Bucket, run: str, files: Mapping[str, File]) -> bool:
    """Returns whether there were any."""
    prefix, renames = RunKeys(run).checkpoints, unfinished_renames(files)
    for target, source in renames.items():
        _move(bucket, _inside(files, source), prefix + source, prefix + target)
        log.info("The job was stopped while it renamed %s to %s. That is now finished.", source, target)
    return bool(renames)


def _set_aside_folders(
    bucket: Bucket, run: str, files: Mapping[str, File], attempt: int, began: float, now: float
) -> bool:
    """Returns whether there were any."""
    keys, has_moved = RunKeys(run), False

    def is_torn_marker(path: str) -> bool:
        read = partial(bucket.read_range, keys.checkpoints + path)
        return path.endswith(TRAINER_STATE) and not formats.is_whole(path, files[path].size, read)

    newest = max(files, key=lambda path: files[path].modified, default=None)
    for folder in cut_off_hugging_face_folders({path for path in files if path != newest or not is_torn_marker(path)}):
        paths = _inside(files, folder)
        if all(began - NOTICING <= files[folder + path].modified <= now + NOTICING for path in paths):
            _move(bucket, paths, keys.checkpoints + folder, keys.torn(attempt) + folder)
            has_moved = True
            log.warning(
                "The job was stopped while it saved %s, which is now in %s.", folder, bucket.locate(keys.torn(attempt))
            )
    return has_moved
