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

DELAY = 3.0  # seconds for which a run is left unwatched first, so that its start or a relaunch has the processor
MOST_FAILURES = 3  # in a row, before `status` is told
PAUSE = 30.0  # seconds between starts after that


class BackgroundWatcher:
    def __init__(self, log: Path) -> None:
        self.log, self.failures = log, 0
        self.process: subprocess.Popen[bytes] | None = None
        self.unwatched: dict[str, float] = {}  # by entry: since when

    def start_if_needed(self, cluster: Cluster, now: float) -> None:
        queue = RunQueue.of(cluster.store, cluster.owner)
        if self.process:
            if (code := self.process.poll()) is None:
                return
            self.process, self.failures = None, self.failures + 1 if code else 0
            if self.failures >= MOST_FAILURES:
                self._report(queue, now)
        if not queue.needs_watcher(now):
            self.unwatched = {}
            return
        self.unwatched = {each.name: self.unwatched.get(each.name, now) for each in queue.entries() if each.due <= now}
        if now - min(self.unwatched.values(), default=now) < (PAUSE if self.failures >= MOST_FAILURES else DELAY):
            return
        # One that has replaced the hosts outlives the process that started it, and still holds this lock.
        if (lock := try_lock(cache("watchers", f"background-{cluster.owner}"))) is not None:
            argv = [sys.executable, "-P", "-m", "launcher.cloud_watcher", cluster.store, cluster.owner]
            with os.fdopen(lock) as held, self.log.open("wb") as log:
                self.process = subprocess.Popen(argv, stdin=held, stdout=log, stderr=log, start_new_session=True)
            self.unwatched = {}

    def _report(self, queue: RunQueue, now: float) -> None:
        last_words = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        for entry in queue.entries()[:1]:
            queue.bucket.write(queue.keys.reports + entry.name, encode(Report(at=now, problem=last_words)))
