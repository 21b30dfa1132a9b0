"""The interface of a bucket, and a folder that serves as one."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections import namedtuple
from pathlib import Path

from .files import DRAFT, draft_of, write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Item = namedtuple("Item", ["key", "size", "modified"])


class Bucket(ABC):
    """A failure to get an answer always raises: it is never reported as a missing object or an empty listing."""

    url: str

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """The object, or None if it does not exist."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write only if the object is absent. False means that someone else's is there."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove the object if it exists."""

    @abstractmethod
    def items(self, prefix: str) -> list[Item]:
        """Every object under `prefix`, which ends in a slash, in key order."""

    @abstractmethod
    def upload(self, key: str, source: Path) -> None: ...

    @abstractmethod
    def download(self, key: str, target: Path, size: int | None = None) -> None:
        """Replace `target` atomically. A missing object raises FileNotFoundError.

        `size` is what a listing gave for the object, and only serves to choose the quickest way.
        """

    def size(self, key: str) -> int | None:
        """That of the object, or None if it does not exist."""
        return None if (data := self.read(key)) is None else len(data)

    def read_range(self, key: str, start: int, size: int) -> bytes:
        """Some bytes of an object, or none if it does not exist."""
        return (self.read(key) or b"")[start : start + size]

    @abstractmethod
    def copy(self, key: str, to: str) -> None:
        """Copy an object within the bucket. A missing one raises FileNotFoundError."""

    def read_json(self, key: str) -> Any:
        data = self.read(key)
        return None if data is None else json.loads(data)

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}".rstrip("/")


class Folder(Bucket):
    def __init__(self, url: str) -> None:
        self.url, self.root = url, Path(url)

    def read(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, key: str, data: bytes) -> None:
        write_atomically(self.root / key, data)

    def create(self, key: str, data: bytes) -> bool:
        with draft_of(self.root / key) as draft:
            draft.write_bytes(data)
            try:
                os.link(draft, self.root / key)
            except FileExistsError:
                return False
        return True

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def items(self, prefix: str) -> list[Item]:
        found = []
        for entry in self._entries(prefix):
            if entry.is_dir(follow_symlinks=False):
                found += self.items(f"{prefix}{entry.name}/")
            elif not entry.name.startswith(DRAFT):
                try:
                    status = entry.stat()
                except FileNotFoundError:  # deleted since it was listed
                    continue
                found.append(Item(prefix + entry.name, status.st_size, status.st_mtime))
        return sorted(found)

    def upload(self, key: str, source: Path) -> None:
        _copy(source, self.root / key)

    def download(self, key: str, target: Path, size: int | None = None) -> None:
        _copy(self.root / key, target)

    def read_range(self, key: str, start: int, size: int) -> bytes:
        try:
            with (self.root / key).open("rb") as file:
                return os.pread(file.fileno(), size, start)
        except FileNotFoundError:
            return b""

    def copy(self, key: str, to: str) -> None:
        _copy(self.root / key, self.root / to)

    def _entries(self, prefix: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self.root / prefix))
        except (FileNotFoundError, NotADirectoryError):
            return []


def _copy(source: Path, target: Path) -> None:
    """Without shutil, whose import takes longer than copying an edit does."""
    with source.open("rb") as original, draft_of(target) as draft:
        with draft.open("wb") as copy:
            copy.writelines(iter(lambda: original.read(1 << 20), b""))
        draft.replace(target)
