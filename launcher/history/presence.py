"""A watcher's signs of life, by which others know to leave a run to it."""

import os
from contextlib import suppress

from launcher.bucket.base import Bucket
from launcher.common.errors import Unavailable
from launcher.common.home import cache
from launcher.common.records import encode
from launcher.history.events import Beat
from launcher.host.files import is_locked, try_lock

BEAT_EVERY = 15.0
EXPIRY = 75.0  # seconds of silence after which a watcher on another computer counts as dead


class Presence:
    """A beat in `folder` of the bucket, under the name `id`."""

    def __init__(self, bucket: Bucket, folder: str, id: str = "") -> None:
        self.bucket, self.folder, self.id = bucket, folder, id or os.urandom(6).hex()
        # Held while it is present. Its file stays, so this computer knows without a request that it has left or died.
        self.lock: int | None = None

    def _beat(self, now: float) -> None:
        self.bucket.write(self.folder + self.id, encode(Beat(at=now, computer=os.uname().nodename)))

    def enter(self, now: float) -> None:
        if self.lock is None:
            self._beat(now)
            self.lock = try_lock(cache("watchers", self.id))

    def renew(self, now: float) -> None:
        if self.lock is not None:
            self._beat(now)

    def leave(self) -> None:
        if self.lock is not None:
            lock, self.lock = self.lock, None
            with os.fdopen(lock):
                self.erase()

    def erase(self) -> None:
        with suppress(Unavailable, OSError):
            self.bucket.delete(self.folder + self.id)

    def rival(self, watcher: str, now: float) -> Beat | None:
        """The sign of life of `watcher`, if that is another watcher and it is alive."""
        if watcher in ("", self.id):
            return None
        lock = cache("watchers", watcher)
        if lock.exists() and not is_locked(lock):
            return None
        beat = self.bucket.load(self.folder + watcher, Beat)
        return beat if beat and now - beat.at < EXPIRY else None
