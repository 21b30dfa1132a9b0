"""The watcher of one of a sweep's stacks, in a process of its own.

A thread could not be interrupted while it waits for machines. A process also outlives a sweep that is killed: it sees
the runs through, then removes its copy of the stack.
"""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

from launcher.cloud_watcher.serve import QueueWatcher
from launcher.common.errors import LauncherError, Unavailable
from launcher.common.progress import log
from launcher.experiments.copies import forget
from launcher.history.journal import Journal
from launcher.history.queue import Entry, RunQueue
from launcher.machines import lifecycle
from launcher.pulumi.stack import PulumiStack
from launcher.runs import notify
from launcher.runs.driver import StackDriver
from launcher.stacks.down import take_down

PAUSE = 3.0  # seconds, while another entry has the stack or the bucket gives no answer


class Worker:
    """The sweep's handle on one. It has its own session, so that Ctrl-C reaches the sweep alone."""

    def __init__(self, stack: PulumiStack, entry: str, is_copy: bool) -> None:
        self.name = stack.name
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        order = pickle.dumps((os.getpid(), stack, entry, is_copy))
        self.listener = threading.Thread(target=self._converse, args=[order], daemon=True)
        self.listener.start()

    def _converse(self, order: bytes) -> None:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(order)
        with self.process.stdout as lines:
            for level, text in map(json.loads, lines):
                log.log(level, "[%s] %s", self.name, text)
        self.process.wait()

    @property
    def done(self) -> bool:
        return not self.listener.is_alive()

    def end(self) -> None:
        self.process.terminate()
        self.listener.join()


class _ToSweep(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (hasattr(record, "phase") or hasattr(record, "phase_end")):
            with suppress(OSError):
                os.write(1, json.dumps([record.levelno, record.getMessage()]).encode() + b"\n")


def work(queue: RunQueue, name: str) -> None:
    """Watch the runs of one entry until it has left the queue. Others are the cloud watcher's, if there is one."""

    @contextmanager
    def open_driver(entry: Entry, journal: Journal | None) -> Iterator[StackDriver | None]:
        is_ours = (journal.history.submission.opened.entry if journal else entry.name) == name
        cluster = lifecycle.published(queue.data.url, queue.owner)
        cluster = cluster if cluster and (is_ours or not cluster.watcher) else None
        with closing(StackDriver(cluster, current=True)) if cluster else nullcontext() as driver:
            yield driver

    def has_entry(entries: list[Entry]) -> bool:
        return any(entry.name == name for entry in entries)

    while True:
        try:
            QueueWatcher(queue, open_driver, os.uname().nodename, has_entry).serve()
            if not (has_entry(queue.entries()) and lifecycle.published(queue.data.url, queue.owner)):
                return
        except Unavailable as error:
            log.warning("%s The runs go on meanwhile.", error)
        time.sleep(PAUSE)


def main() -> None:
    log.setLevel(logging.INFO)
    log.handlers = [_ToSweep()]
    sweep, stack, entry, is_copy = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        work(RunQueue.of(stack.bucket_url(), stack.owner), entry)
    except KeyboardInterrupt:
        return
    except (LauncherError, OSError) as error:
        log.warning("%s", error)
        return
    finally:
        signal.signal(signal.SIGTERM, lambda *_: None)
        notify.flush()
    if is_copy and os.getppid() != sweep:
        take_down(stack)
        forget(stack)


if __name__ == "__main__":
    main()
