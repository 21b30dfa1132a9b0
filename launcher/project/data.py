"""--data: putting a dataset in the bucket once, by its content. Hosts reach it through `host/data.py`."""

import hashlib
import os
import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.common import units
from launcher.common.errors import LauncherError, UsageError
from launcher.common.phrases import files_of_size, shortened
from launcher.common.progress import OnProgress, log, phase
from launcher.common.records import Record, encode
from launcher.host.files import DRAFT, write_atomically
from launcher.host.layout import data_key
from launcher.host.parallel import in_parallel
from launcher.host.patterns import has_private_name
from launcher.host.text import object_name
from launcher.project.ignore import NEVER_USEFUL
from launcher.project.tree import CACHE_AFTER, cache_file

MOST_FILES = 1_000_000
WORTH_A_THREAD = 1 << 20  # bytes; with smaller files, threads only wait for each other
REPORT_EVERY = 5.0  # seconds


class Dataset(NamedTuple):
    path: str  # in the job's working folder
    source: str  # a gs:// URL, or a path on this computer

    def is_stored(self, bucket_url: str) -> bool:
        return self.source.startswith(("gs://", f"{bucket_url}/{data_key('')}"))


class Marker(Record, frozen=True, kw_only=True):
    """Written after a dataset's last file, and again whenever a run takes it."""

    files: int
    bytes: int


class _Known(msgspec.Struct):
    """What this computer last read of one source."""

    stamps: dict[str, str] = {}  # a file's name, size, times and inode, to its digest
    uploaded: dict[str, str] = {}  # a file's digest, to the key of its copy


def named(words: Sequence[str], root: Path) -> list[Dataset]:
    """From PATH or PATH=SOURCE. Of two for one path, the later counts."""
    found: dict[str, Dataset] = {}
    for word in words:
        given, _, source = (word, "", "") if os.path.exists(root / word) else word.partition("=")  # noqa: PTH110
        path = posixpath.normpath(given.removeprefix(f"{root}/"))
        if "://" in given or path.startswith("/") or path.partition("/")[0] in (".", "..") or "=" in path:
            raise UsageError(
                f"--data needs the path inside {root} at which the job finds the data, with no = in it. "
                f"For data that is elsewhere, write: --data data={word if '://' in given else given}"
            )
        if "://" in source and not source.startswith("gs://"):
            raise UsageError("--data takes a path on this computer, or gs://. Fetch other data with --setup.")
        source = source.rstrip("/") if "://" in source else str(root / Path(source or path).expanduser())
        found[path] = Dataset(path, source)
    if inner := next((path for path in found for other in found if path.startswith(f"{other}/")), None):
        raise UsageError(f"--data {inner} is inside another --data. Give each a path of its own.")
    return list(found.values())


def check(datasets: Sequence[Dataset], bucket_url: str, can_mount: bool) -> None:
    """Before anything bills."""
    if datasets and not can_mount:
        raise UsageError("--data reads through a mount of the bucket. Take `mountBucket: false` out of the stack.")
    for path, source in datasets:
        if not source.startswith("gs://"):
            if not os.path.exists(source):  # noqa: PTH110
                raise UsageError(f"--data {path} finds nothing at {source}. Check the path, or add --unset data.")
        elif not bucket_url.startswith("gs://"):
            raise UsageError(f"Local hosts cannot read {source}. Give them a sample, with: --data {path}=FOLDER")
        else:
            name, _, key = source.removeprefix("gs://").partition("/")
            if not open_bucket(f"gs://{name}").has_any(key):
                raise UsageError(f"--data {path} finds nothing at {source}. Check the URL, or add --unset data.")


def upload(bucket: Bucket, dataset: Dataset) -> str:
    """Returns PATH=URL. What an earlier upload has sent, of this or of an earlier version, is not sent again."""
    if dataset.is_stored(bucket.url):
        return "=".join(dataset)
    source, record = Path(dataset.source), cache_file("datasets", dataset.source, bucket.url)
    known = _Known()
    with suppress(FileNotFoundError, msgspec.DecodeError):
        known = msgspec.json.decode(record.read_bytes(), type=_Known)
    folder, files = (source, _listed(dataset)) if source.is_dir() else (source.parent, {source.name: source.stat()})
    try:
        with phase(f"Reading {dataset.path}"):
            digests = _digests(folder, files, known, _reporter(f"Reading {dataset.path}"))
        key = data_key(hashlib.sha256(msgspec.json.encode(sorted(digests.items()))).hexdigest()[:32])
        sizes = {name: status.st_size for name, status in files.items()}
        marker = encode(Marker(files=len(files), bytes=sum(sizes.values())))

        def send(name: str) -> None:
            if earlier := known.uploaded.get(digests[name]):
                with suppress(FileNotFoundError):
                    return bucket.copy(earlier, f"{key}/{name}")
            bucket.upload(f"{key}/{name}", folder / name)
            if _stamp(name, (folder / name).stat()) != _stamp(name, files[name]):
                bucket.delete(f"{key}/{name}")
                raise LauncherError(f"{folder / name} changed while it was uploaded. Try again once it is written.")
            return None

        if not bucket.exists(f"{key}.json"):
            doing = f"Uploading {dataset.path}"
            while lacking := _lacking(bucket, key, sizes):  # again afterwards, since `clean` may have been at work
                with phase(f"{doing}, {files_of_size(len(lacking), sum(lacking.values()))}"):
                    in_parallel(send, lacking, _reporter(doing))
        bucket.write(f"{key}.json", marker)
        known.uploaded = {digest: f"{key}/{name}" for name, digest in digests.items()}
    finally:
        write_atomically(record, msgspec.json.encode(known))
    return f"{dataset.path}={bucket.locate(key if source.is_dir() else f'{key}/{source.name}')}"


def _lacking(bucket: Bucket, key: str, sizes: dict[str, int]) -> dict[str, int]:
    there = {item.key.removeprefix(f"{key}/") for item in bucket.items(f"{key}/")}
    return {name: size for name, size in sizes.items() if name not in there}


def _listed(dataset: Dataset) -> dict[str, os.stat_result]:
    """Links are followed, since a download cache is often made of them."""
    files, private = {}, list[str]()

    def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
        if (real := os.path.realpath(folder)) in above:
            raise UsageError(f"{folder} is a link to a folder that holds it. Remove the link.")
        for entry in list(os.scandir(folder)):
            if has_private_name(entry.name):
                private.append(prefix + entry.name)
            elif entry.is_dir() and entry.name not in NEVER_USEFUL:
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif (
                entry.name not in NEVER_USEFUL
                and not entry.name.startswith(DRAFT)
                and (entry.is_file() or entry.is_symlink())
            ):
                yield prefix + entry.name, entry

    for name, entry in walk(dataset.source, "", frozenset()):
        if object_name(name) != name or not entry.is_file():
            why = "has a name that no bucket takes. Rename it" if entry.is_file() else "is a broken link. Remove it"
            raise UsageError(f"{entry.path!r} {why}.")
        files[name] = entry.stat()
        if len(files) > MOST_FILES:
            raise UsageError(f"{dataset.source} has over {MOST_FILES:,} files, the limit. Pack them into shards.")
    if not files:
        raise UsageError(f"--data {dataset.path} finds no files in {dataset.source}. Check the path.")
    if private:
        log.info("Left out of %s, as they look private: %s.", dataset.path, shortened(sorted(private), 5))
    return files


def _stamp(name: str, status: os.stat_result) -> str:
    return f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _digests(folder: Path, files: dict[str, os.stat_result], known: _Known, on_progress: OnProgress) -> dict[str, str]:
    """Only files that have changed since the last time are read."""
    stamps, settled = {name: _stamp(name, status) for name, status in files.items()}, time.time_ns() - CACHE_AFTER
    known.stamps = {stamp: known.stamps[stamp] for stamp in stamps.values() if stamp in known.stamps}
    found = {name: known.stamps[stamp] for name, stamp in stamps.items() if stamp in known.stamps}

    def read(name: str) -> None:
        with (folder / name).open("rb") as file:
            found[name] = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        if files[name].st_ctime_ns < settled:
            known.stamps[stamps[name]] = found[name]

    for name in [name for name, status in files.items() if name not in found and status.st_size < WORTH_A_THREAD]:
        read(name)
    in_parallel(read, {name: status.st_size for name, status in files.items() if name not in found}, on_progress)
    return found


def _reporter(doing: str) -> OnProgress:
    shown = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= REPORT_EVERY:
            shown = time.monotonic()
            log.info("%s: %s of %s", doing, units.size(done), units.size(total))

    return report
