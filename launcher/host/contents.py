"""Moving the contents of a snapshot's files to and from the bucket.

An object is named after the hash of its bytes. A large file takes several, so that it moves in parallel, and so that
only its changed pieces move again. Many small files share one.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

from .bucket import Bucket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Part = list[Any]  # an object's key, an offset and a size
    Piece = tuple[str, int, int]  # a file's name, an offset and a size

PIECE = 16 << 20  # bytes
SMALL = 1 << 20
FEWEST_PACKED = 32  # fewer small files get an object each, which can be dropped as soon as that file changes
THREADS = 8
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _lower_priority() -> None:
    """Linux sets the priority of each thread by itself, and derives that of its disk reads from it."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


def _objects(sizes: Mapping[str, int]) -> list[list[Piece]]:
    small = [name for name, size in sizes.items() if 0 < size <= SMALL]
    shared = set(small) if len(small) >= FEWEST_PACKED else set()
    objects: list[list[Piece]] = []
    filled = PIECE
    for name in sorted(shared):
        if filled + sizes[name] > PIECE:
            objects.append([])
            filled = 0
        objects[-1].append((name, 0, sizes[name]))
        filled += sizes[name]
    for name in sizes.keys() - shared:
        objects += [[(name, start, min(PIECE, sizes[name] - start))] for start in range(0, sizes[name], PIECE)]
    return objects


def upload(
    bucket: Bucket, root: str, folder: str, files: Mapping[str, tuple[Path, int]], known: dict[str, str]
) -> dict[str, list[Part]]:
    """Store the first bytes of each file, given as a path and a size, under `folder` in `root`. Returns their parts.

    `known` maps the hashes of objects that are already stored to their keys, and gains the new ones.
    """

    def store(pieces: list[Piece]) -> list[tuple[str, Part]]:
        blocks = []
        for name, start, size in pieces:
            with files[name][0].open("rb") as file:
                blocks.append(os.pread(file.fileno(), size, start))
        digest = _digest(data := b"".join(blocks))
        with locks.setdefault(digest, threading.Lock()):
            if digest not in known:
                bucket.write(root + folder + digest, data)
                known[digest] = folder + digest
        parts, offset = [], 0
        for (name, _, _), block in zip(pieces, blocks, strict=True):
            parts.append((name, [known[digest], offset, len(block)]))
            offset += len(block)
        return parts

    locks: dict[str, threading.Lock] = {}
    found: dict[str, list[Part]] = {name: [] for name in files}
    with ThreadPoolExecutor(THREADS, initializer=_lower_priority) as pool:
        for parts in pool.map(store, _objects({name: size for name, (_, size) in files.items()})):
            for name, part in parts:
                found[name].append(part)
    return found


def download(bucket: Bucket, root: str, files: Mapping[str, Sequence[Sequence[Any]]]) -> None:
    """Write new files, by path, from their parts. Each object is fetched once, or raises FileNotFoundError."""
    uses: dict[str, list[tuple[str, int, int, int]]] = {}
    for path, parts in files.items():
        if len(parts) != 1:  # a file of one part is created as it is written
            os.close(os.open(path, NEW_FILE, 0o600))
        position = 0
        for key, offset, size in parts:
            uses.setdefault(key, []).append((path, position, offset, size))
            position += size

    def fetch(key: str) -> None:
        name = key.rpartition("/")[2]
        if not re.fullmatch(r"attempts/\d+/data/host-\d+/\w+", key):  # a whole file, of any size
            for path, _, _, size in uses[key]:
                bucket.download(root + key, Path(path), size)
            return
        if (data := bucket.read(root + key)) is None:
            raise FileNotFoundError(f"{bucket.locate(root + key)} does not exist")
        if _digest(data) != name:
            raise OSError(f"{bucket.locate(root + key)} is damaged")
        # Threads that write many small files at once spend their time handing Python's lock to each other.
        with writing_small_files if len(uses[key]) >= FEWEST_PACKED else nullcontext():
            for path, position, offset, size in uses[key]:
                flags = NEW_FILE if len(files[path]) == 1 else os.O_WRONLY
                _write(path, flags, position, memoryview(data)[offset : offset + size])

    writing_small_files = threading.Lock()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(fetch, uses))


def _write(path: str, flags: int, position: int, data: memoryview) -> None:
    """In three system calls, where Python's own files take twice as many."""
    descriptor = os.open(path, flags, 0o600)
    try:
        while data:
            written = os.pwrite(descriptor, data, position)
            data, position = data[written:], position + written
    finally:
        os.close(descriptor)


def read(bucket: Bucket, root: str, parts: Iterable[Part], start: int, size: int) -> bytes:
    """Some bytes of a stored file."""
    found = b""
    for key, offset, length in parts:
        if start < length and len(found) < size:
            found += bucket.read_range(root + key, offset + start, min(length - start, size - len(found)))
        start = max(0, start - length)
    return found
