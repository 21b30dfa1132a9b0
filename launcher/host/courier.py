"""A supervisor's dealings with the bucket: heartbeats, copies, and word to and from the other hosts.

Each kind has its own thread, so that a large upload delays neither a heartbeat nor a stop.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from . import artifacts, machine
from .layout import FORMAT, LeaseKeys, StackKeys
from .limits import SAVE_MARGIN, save_before

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .supervisor import Supervisor

SAVE_PATIENCE = 600.0  # seconds of failed uploads after which a host reports its outputs as unsaved
DOWN_DELAY = 300.0  # seconds that a watcher gets to tear down a finished run before the cloud does


class Courier:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.job = supervisor, supervisor.job
        self.bucket, self.keys, self.attempt = self.job.bucket, self.job.keys, self.job.attempt
        self.listen_every, self.copy_every = (2.0, 10.0) if self.job.remote else (0.5, 1.0)
        self.done, self.beating = threading.Event(), threading.Lock()
        self.log_size = self.steps_sent = 0
        self.deadline_stop: float | None = self.job.order.get("deadline_stop")
        self.messengers: list[threading.Thread] = []

    def start(self) -> None:
        self._repeat(self._check_clock, 0.5)
        self._repeat(self._listen, self.listen_every)
        self._repeat(self._read_deadline, 3 * self.copy_every)
        self._repeat(self._beat, self.copy_every)
        self._repeat(self._copy_outputs, self.copy_every)

    def _repeat(self, task: Callable[[], None], every: float) -> None:
        def loop() -> None:
            pause = min(every, 0.5)
            while not self.done.wait(pause * self.job.slowness):
                started = time.monotonic()
                with suppress(OSError, ValueError):
                    task()
                slow = 2 * (time.monotonic() - started) if task == self._copy_outputs else 0
                pause = max(every, slow)

        threading.Thread(target=loop, daemon=True).start()

    def _check_clock(self) -> None:
        for cause, at in (("budget", self.job.order.get("budget_stop")), ("deadline", self.deadline_stop)):
            if at is not None and time.time() >= at:
                self.supervisor.stops.append((cause, SAVE_MARGIN))
        if machine.has_notice(self.job.order["platform"]):
            self.supervisor.stops.append(("notice", SAVE_MARGIN))
            self._beat()  # the disk is about to go, and the job may be too slow to end by then
            self._copy_outputs()
            self.done.wait(1)  # an object takes one write a second

    def _listen(self) -> None:
        if stop := self.bucket.read_json(self.keys.stop(self.attempt)):
            self.supervisor.stops.append((stop["cause"], stop["grace"]))

    def _read_deadline(self) -> None:
        """`pulumi up` can move the deadline under a running job."""
        cluster = self.bucket.read_json(StackKeys(self.job.spec["cluster"]["owner"]).cluster)
        lease = cluster and cluster["lease"]
        if lease and lease["id"] == self.job.spec["cluster"]["lease"]["id"]:
            self.deadline_stop = lease["deadline"] and save_before(lease["opened"], lease["deadline"])

    def _copy_outputs(self) -> None:
        if artifacts.save_outputs(self.job):
            self.supervisor.active_at = time.time()

    def _beat(self) -> None:
        with self.beating:
            if not self.done.is_set():
                self._send_status()
                self._send_log()

    def _send_status(self) -> None:
        self.bucket.write(self.keys.status(self.attempt, self.job.index), json.dumps(self.supervisor.status()).encode())

    def _send_log(self) -> None:
        self.log_size = artifacts.save_log(self.job, self.log_size)
        steps = self.supervisor.steps
        if (count := steps.count) > self.steps_sent:
            curve = json.dumps({"format": FORMAT, "points": list(steps.points)}).encode()
            self.bucket.write(self.keys.progress(self.attempt, self.job.index), curve)
            self.steps_sent = count

    def tell_peers(self, cause: str, grace: float) -> None:
        """Stop the other hosts, whether or not a launcher is watching."""

        def send() -> None:
            with suppress(OSError):
                stop = {"format": FORMAT, "cause": cause, "grace": grace}
                self.bucket.create(self.keys.stop(self.attempt), json.dumps(stop).encode())

        self.messengers.append(threading.Thread(target=send))
        self.messengers[-1].start()

    def finish(self) -> None:
        """Save everything, then publish the exit status."""
        supervisor, give_up = self.supervisor, time.monotonic() + SAVE_PATIENCE
        for messenger in self.messengers:
            messenger.join()
        while not supervisor.saved and time.monotonic() < give_up:
            try:
                with self.beating:
                    self._send_log()
                supervisor.left_out = artifacts.save_all(self.job, log_from=self.log_size)
                supervisor.saved = True
            except OSError:
                time.sleep(self.listen_every)
        with self.beating:
            self.done.set()
            supervisor.state = "exited"
            with suppress(OSError):
                self._send_status()
            supervisor.write_status()
        with suppress(OSError):
            self._ask_for_release()

    def _ask_for_release(self) -> None:
        """With no watcher alive, the last host to finish lets the machines go where the run would have."""
        spec, cause = self.job.spec, self.supervisor.cause
        if not (spec["down"] or cause == "budget"):
            return
        statuses = []
        for host in range(self.job.order["count"]):
            statuses.append(self.bucket.read_json(self.keys.status(self.attempt, host)))
            if not (statuses[-1] and statuses[-1]["saved"]):
                return
        causes = {status["cause"] for status in statuses}
        crashed = any(status["code"] for status in statuses)
        if "budget" in causes:
            order, at = "budget", time.time()
        elif causes <= {None, "failed", "cancelled"} and not (crashed and spec["policy"]["restarts"]):
            order, at = "idle", time.time() + DOWN_DELAY
        else:
            return
        key = LeaseKeys(self.job.spec["cluster"]["lease"]["id"]).order(order)
        self.bucket.write(key, json.dumps({"format": FORMAT, "at": at}).encode())
