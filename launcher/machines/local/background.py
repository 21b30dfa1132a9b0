"""Starts a local stack's background watcher, as the cloud's check starts the cloud watcher."""

import os
import subprocess
import sys
from pathlib import Path

from launcher.cluster import Cluster
from launcher.common.home import cache
from launcher.common.records import encode
from launcher.history.queue import Report, RunQueue
from launcher.host.files import try_lock

DELAY = 1.5  # seconds for which a run is left unwatched first, so that a job's start has the processor to itself
MOST_FAILURES = 3  # in a row, before `status` is told
PAUSE = 30.0  # seconds between starts after that


class BackgroundWatcher:
    def __init__(self, log: Path) -> None:
        self.log, self.failures = log, 0
        self.process: subprocess.Popen[bytes] | None = None
        self.unwatched_since: float | None = None

    def start_if_needed(self, cluster: Cluster, now: float) -> None:
        queue = RunQueue.of(cluster.store, cluster.owner)
        if self.process:
            if (code := self.process.poll()) is None:
                return
            self.process, self.failures = None, self.failures + 1 if code else 0
            if self.failures >= MOST_FAILURES:
                self._report(queue, now)
        if not queue.needs_watcher(now):
            self.unwatched_since = None
            return
        self.unwatched_since = self.unwatched_since or now
        if now - self.unwatched_since < (PAUSE if self.failures >= MOST_FAILURES else DELAY):
            return
        # One that has replaced the hosts outlives the process that started it, and still holds this lock.
        if (lock := try_lock(cache("watchers", f"background-{cluster.owner}"))) is not None:
            argv = [sys.executable, "-P", "-m", "launcher.cloud_watcher", cluster.store, cluster.owner]
            with os.fdopen(lock) as held, self.log.open("wb") as log:
                self.process = subprocess.Popen(argv, stdin=held, stdout=log, stderr=log, start_new_session=True)
            self.unwatched_since = None

    def _report(self, queue: RunQueue, now: float) -> None:
        last_words = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        for entry in queue.entries()[:1]:
            queue.bucket.write(queue.keys.reports + entry.name, encode(Report(at=now, problem=last_words)))
