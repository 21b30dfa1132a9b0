"""What the cloud watcher leaves in the bucket as it works: its log, by run, and the time that it has billed."""

import logging
import time
from collections import deque
from contextlib import suppress

from launcher.bucket.base import Bucket
from launcher.common import clock
from launcher.common.errors import Unavailable
from launcher.common.records import encode
from launcher.cost import watcher_time
from launcher.host.layout import RunKeys

KEPT_LINES = 2000  # of one start of the watcher, for one run


class RunLog(logging.Handler):
    """Keeps the launcher's messages under the run that is being watched."""

    def __init__(self, bucket: Bucket, started: float) -> None:
        super().__init__()
        self.bucket, self.name_in_bucket = bucket, f"{started:.3f}.log"
        self.run, self.lines, self.has_news = "", deque[str](maxlen=KEPT_LINES), False

    def emit(self, record: logging.LogRecord) -> None:
        level = "Warning: " if record.levelno >= logging.WARNING else ""
        at = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(record.created))
        self.lines.append(f"{at}  {level}{self.format(record)}\n")
        self.has_news = True

    def turn_to(self, run: str) -> None:
        if run != self.run:
            self.flush()
            with self.lock:  # type: ignore[union-attr]
                if self.run:
                    self.lines.clear()
                self.run = run

    def flush(self) -> None:
        with self.lock:  # type: ignore[union-attr]
            run, text, has_news, self.has_news = self.run, "".join(self.lines), self.has_news, False
        if run and has_news:
            try:
                self.bucket.write(RunKeys(run).watcher_logs + self.name_in_bucket, text.encode(errors="replace"))
            except (Unavailable, OSError):
                self.has_news = True


def record_time(bucket: Bucket, owner: str, started: float) -> None:
    with suppress(Unavailable):
        so_far = watcher_time.WatcherTime(start=started, end=clock.now(), hourly=watcher_time.HOURLY)
        bucket.write(f"{watcher_time.folder(owner)}{started:.3f}.json", encode(so_far))
