"""The bucket as the launcher reaches it: a folder, or Cloud Storage with the user's credentials."""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from launcher.common.records import decode
from launcher.host.bucket import Bucket as PlainBucket
from launcher.host.bucket import Folder, Item


class Bucket(PlainBucket):
    """A bucket with what only the launcher needs. No answer raises `Unavailable`."""

    @abstractmethod
    def folders(self, prefix: str) -> list[str]:
        """The names of the folders directly under `prefix`."""

    def exists(self, key: str) -> bool:
        return self.read(key) is not None

    def has_any(self, key: str) -> bool:
        """Whether it is an object, or a folder that has any."""
        return bool(self.exists(key) or self.items(f"{key}/"))

    def item(self, key: str) -> Item | None:
        """One object's entry in a listing."""
        return next((item for item in self.items(key[: key.rfind("/") + 1]) if item.key == key), None)

    def size(self, key: str) -> int | None:
        return item.size if (item := self.item(key)) else None

    def reuse(self, key: str) -> bool:
        """Whether the object exists. If so it counts as written now, so that `clean` spares it."""
        return self.exists(key)

    def remove_empty_folders(self, prefix: str) -> None:
        """Those at and under `prefix`. Folders outlast their files, on a disk and through a mount."""

    def together(self, *calls: Callable[[], Any]) -> list[Any]:
        """The results of calls that do not depend on each other. A bucket that is far away takes them all at once."""
        return [call() for call in calls]

    def load[T](self, key: str, kind: type[T]) -> T | None:
        data = self.read(key)
        return None if data is None else decode(data, kind, self.locate(key))

    def load_all[T](self, items: Sequence[Item], kind: type[T]) -> list[T]:
        """The listed records that still exist, in order."""
        return [record for item in items if (record := self.load(item.key, kind)) is not None]


class FolderBucket(Folder, Bucket):
    def folders(self, prefix: str) -> list[str]:
        return sorted(entry.name for entry in self._entries(prefix) if entry.is_dir())

    def exists(self, key: str) -> bool:
        return (self.root / key).is_file()

    def item(self, key: str) -> Item | None:
        with suppress(FileNotFoundError):
            status = (self.root / key).stat()
            return Item(key, status.st_size, status.st_mtime) if self.exists(key) else None
        return None

    def reuse(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            os.utime(self.root / key)
        return self.exists(key)

    def remove_empty_folders(self, prefix: str) -> None:
        for folder, _, names in (self.root / prefix).walk(top_down=False):
            with suppress(OSError):  # it is not empty
                for name in names:
                    if not (folder / name).exists():  # a link that leads nowhere is in no listing
                        (folder / name).unlink()
                folder.rmdir()
