"""python -m launcher.cloud_watcher BUCKET OWNER [CODE STARTED]

A Cloud Run job passes the last two: the digest of this launcher, and when the job began to bill.
"""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial

from launcher.cloud_watcher.driver import CloudWatcherDriver, requested_cluster
from launcher.cloud_watcher.records import RunLog, record_time
from launcher.cloud_watcher.serve import QueueWatcher
from launcher.cluster import MachineState
from launcher.common import clock
from launcher.common.errors import LauncherError, StackNotUp, Unavailable, bookkeeping
from launcher.common.progress import log
from launcher.common.records import encode
from launcher.history.events import BACKGROUND_WATCHER, CLOUD_WATCHER
from launcher.history.journal import Journal
from launcher.history.queue import Entry, Report, RunQueue
from launcher.machines import machines_of
from launcher.runs import notify
from launcher.secrets import notify_urls

FLUSH_EVERY = 5.0  # seconds, for the log
BILL_EVERY = 60.0


class Process:
    def __init__(self, bucket_url: str, owner: str, code: str = "", started: str = "") -> None:
        self.queue, self.code = RunQueue.of(bucket_url, owner), code
        self.started = float(started) if started else clock.now()
        self.log = RunLog(self.queue.data, self.started)
        self.has_seen_machines = False

    def run(self) -> None:
        name, ticker = CLOUD_WATCHER if self.code else BACKGROUND_WATCHER, clock.Clock()
        bill = partial(record_time, self.queue.data, self.queue.owner, self.started) if self.code else lambda: None
        log.setLevel(logging.INFO)
        log.handlers = [self.log, logging.StreamHandler()]
        log.info("%s has started.", name.capitalize())
        try:
            bill()
            with ticker.every(FLUSH_EVERY, self.log.flush), ticker.every(BILL_EVERY, bill):
                QueueWatcher(self.queue, self._open_driver, name, self._goes_on).serve()
        except SystemExit:
            log.info("It was told to stop, as at Cloud Run's time limit. Another takes over.")
        except Exception as error:
            is_ours = isinstance(error, LauncherError)
            log.warning("It failed, and is started again: %s", error, exc_info=not is_ours)
            self._report(os.environ.get("CLOUD_RUN_EXECUTION", "last-start"), str(error) if is_ours else repr(error))
            sys.exit(1)
        finally:
            notify.flush()
            self.log.flush()
            bill()

    def _goes_on(self, entries: list[Entry]) -> bool:
        """Another release's entry is left to the next start, which runs that release."""
        if entries[0].code != self.code:
            return False
        for entry in (entry for entry in entries if not entry.runs):
            self._report(entry.name, self._why_hosts_are_out_of_reach())
            self.queue.remove(entry.name)
        return True

    def _why_hosts_are_out_of_reach(self) -> str:
        """The test that `verify` asks for."""
        try:
            if (cluster := requested_cluster(self.queue.data.url, self.queue.owner)) is None:
                raise StackNotUp("It finds no machines that the stack has asked for.")
            with closing(CloudWatcherDriver(cluster, {})) as driver:
                driver.inspect()
        except LauncherError as error:
            return str(error)
        return ""

    def _report(self, name: str, problem: str) -> None:
        with suppress(Unavailable, OSError):
            self.queue.bucket.write(self.queue.keys.reports + name, encode(Report(at=clock.now(), problem=problem)))

    @contextmanager
    def _open_driver(self, entry: Entry, journal: Journal | None) -> Iterator[CloudWatcherDriver | None]:
        urls: dict[str, str] = {}
        if journal:
            self.log.turn_to(journal.run)
            with bookkeeping("read the run's notification URLs"):
                urls = notify_urls.fetch(entry.notify) if entry.notify else {}
        cluster = requested_cluster(self.queue.data.url, self.queue.owner)
        if journal and not self.code:  # a local stack is published only once its first hosts are up
            cluster = cluster or journal.history.spec.cluster
        if cluster and not self.has_seen_machines:  # without its roles it would wait in silence, as in an outage
            if (observed := machines_of(cluster).observe()).state is MachineState.UNKNOWN:
                raise Unavailable(observed.detail)
            self.has_seen_machines = True
        with closing(CloudWatcherDriver(cluster, urls)) if cluster else nullcontext() as driver:
            yield driver


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # it means "hand over", and never "tear down"
    Process(*sys.argv[1:]).run()
