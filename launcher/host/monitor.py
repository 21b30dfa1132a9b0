"""A supervisor's background work with the bucket: heartbeats, snapshots, and stop requests between the hosts.

Each kind has its own thread, so that a large upload delays neither a heartbeat nor a stop.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from . import artifacts, machine, stalls
from .errors import HostError
from .layout import FORMAT, LeaseKeys, StackKeys
from .limits import PEER_GRACE, SAVE_MARGIN, save_before

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .supervisor import Supervisor

SAVE_TIMEOUT = 600.0  # seconds of failed uploads after which a host reports its outputs as unsaved
RETRY_EVERY = 60.0  # seconds, after that
SCAN_SHARE = 0.05  # of the time, at most, goes to listing folders
DOWN_DELAY = 300.0  # seconds that a watcher gets to tear down a finished run before the cloud does


class JobMonitor:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.job = supervisor, supervisor.job
        self.bucket, self.keys, self.attempt = self.job.bucket, self.job.keys, self.job.attempt
        self.poll_every, self.copy_every = (2.0, 10.0) if self.job.remote else (0.5, 1.0)
        self.done, self.heartbeat_lock, self.backup_lock = threading.Event(), threading.Lock(), threading.Lock()
        self.log_size = self.steps_sent = 0
        self.deadline_stop: float | None = self.job.launch.get("deadline_stop")
        self.stop_writers: list[threading.Thread] = []
        self.snapshot_due = threading.Event()
        self.work = stalls.Work(time.time(), own_machine=self.job.remote)
        self.stall_check_at = 0.0

    def start(self) -> None:
        self._repeat(self._check_clock, 0.5)
        self._repeat(self._check_for_stop, self.poll_every)
        self._repeat(self._read_deadline, 3 * self.copy_every)
        self._repeat(self._heartbeat, self.copy_every)
        self._repeat(self._check_for_stall, stalls.look_every(self.job.spec["policy"]["stall_timeout"]))
        threading.Thread(target=self._take_snapshots, daemon=True).start()
        if self.job.index == 0:
            self._repeat(self._back_up_checkpoints, self.poll_every)

    def _repeat(self, task: Callable[[], float | None], every: float) -> None:
        """A task may return a longer pause than `every`."""

        def loop() -> None:
            pause = min(every, 0.5)
            while not self.done.wait(pause * self.job.slowness):
                pause = every
                with suppress(OSError, ValueError):
                    pause = max(every, task() or 0)

        threading.Thread(target=loop, daemon=True).start()

    def _check_clock(self) -> None:
        launch = self.job.launch
        limits = {"budget": launch.get("budget_stop"), "deadline": self.deadline_stop, "expiry": launch.get("save_at")}
        for cause, at in limits.items():
            if at is not None and time.time() >= at:
                self.supervisor.stops.append((cause, SAVE_MARGIN))
        if machine.has_notice(self.job.launch["platform"]):
            self.supervisor.stops.append(("notice", SAVE_MARGIN))
            self.snapshot_due.set()  # the disk is about to go, and the job may be too slow to end by then
            self._heartbeat()
            self.done.wait(1)  # an object takes one write a second

    def _check_for_stop(self) -> None:
        if stop := self.bucket.read_json(self.keys.stop(self.attempt)):
            self.supervisor.stops.append((stop["cause"], stop["grace"]))

    def _read_deadline(self) -> None:
        """`pulumi up` can move the deadline under a running job."""
        cluster = self.bucket.read_json(StackKeys(self.job.spec["cluster"]["owner"]).cluster)
        lease = cluster and cluster["lease"]
        if lease and lease["id"] == self.job.spec["cluster"]["lease"]["id"]:
            self.deadline_stop = lease["deadline"] and save_before(lease["opened"], lease["deadline"])

    def _take_snapshots(self) -> None:
        snapshots, pause = self.supervisor.snapshots, 0.5
        while True:
            self.snapshot_due.wait(pause * self.job.slowness)
            self.snapshot_due.clear()
            pause = self.copy_every
            with suppress(OSError, ValueError):
                if not snapshots.take():
                    pause /= 10  # the job is in the middle of a save, which is worth having as soon as it ends
            if self.supervisor.state != "running":
                return
            pause = max(pause, snapshots.scan_time / SCAN_SHARE)

    def _back_up_checkpoints(self) -> float:
        supervisor, backups = self.supervisor, self.job.backups
        with self.backup_lock:
            if supervisor.state == "running":
                backups.update(supervisor.processes.is_running)
        return backups.list_time / SCAN_SHARE

    def _check_for_stall(self) -> None:
        """A host on which the job looks stalled asks the others, until one shows that it is not."""
        supervisor, timeout, now = self.supervisor, self.job.spec["policy"]["stall_timeout"], time.time()
        if supervisor.cause or supervisor.code is not None:
            return
        if self.work.is_busy(now):
            supervisor.busy_at = now
        statuses = [supervisor.status()]
        if now < self.stall_check_at:
            return
        others = (host for host in range(self.job.launch["count"]) if host != self.job.index)
        lag = 0.0  # seconds by which the other hosts' statuses in the bucket may be out of date
        for host in others:
            if (left := stalls.time_left(statuses, timeout, now - lag, certain=False)[0]) > 0:
                self.stall_check_at = now + left
                return
            statuses += filter(None, [self.bucket.read_json(self.keys.status(self.attempt, host))])
            lag = 2 * self.copy_every * self.job.slowness
        left, reason = stalls.time_left(statuses, timeout, now - lag)
        self.stall_check_at = now + left
        if left <= 0:
            supervisor.detail = reason
            supervisor.stops.append(("stalled", PEER_GRACE))

    def _heartbeat(self) -> None:
        with self.heartbeat_lock:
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

    def stop_other_hosts(self, cause: str, grace: float) -> None:
        """Stop the other hosts, whether or not a launcher is watching."""

        def send() -> None:
            with suppress(OSError):
                stop = {"format": FORMAT, "cause": cause, "grace": grace}
                self.bucket.create(self.keys.stop(self.attempt), json.dumps(stop).encode())

        self.stop_writers.append(threading.Thread(target=send))
        self.stop_writers[-1].start()

    def finish(self) -> None:
        """Save everything, then publish the exit status."""
        supervisor, snapshots = self.supervisor, self.supervisor.snapshots
        for writer in self.stop_writers:
            writer.join()
        give_up, stored = time.monotonic() + SAVE_TIMEOUT, 0
        while time.monotonic() < give_up:
            try:
                with self.heartbeat_lock:
                    self._send_log()
                artifacts.save_all(self.job, snapshots, supervisor.status(), log_from=self.log_size)
                supervisor.saved = not snapshots.unreadable
                break
            except (OSError, ValueError):
                if len(snapshots.known) > stored:  # a long upload that goes forward in spite of errors
                    give_up, stored = time.monotonic() + SAVE_TIMEOUT, len(snapshots.known)
                time.sleep(self.poll_every)
        if supervisor.code == 0 and not supervisor.cause:
            with self.backup_lock, suppress(OSError):
                self.job.backups.drop()
        with self.heartbeat_lock:
            self.done.set()
            supervisor.state = "exited"
            with suppress(OSError):
                self._send_status()
            with suppress(OSError):
                self._ask_for_release()  # before a watcher can see the exit, and withdraw this for the next run
            supervisor.write_status()

    def keep_trying(self) -> None:
        """Files that are not in the bucket keep the machines from being released as idle, so never give up on them."""
        while artifacts.unsaved_marker(self.job).exists():
            time.sleep(RETRY_EVERY)
            with suppress(OSError, ValueError, HostError):
                artifacts.save_now(self.job, self.supervisor.status())

    def _ask_for_release(self) -> None:
        """With no watcher alive, the last host to finish lets the machines go where the run would have."""
        spec, cause = self.job.spec, self.supervisor.cause
        if not (spec["down"] or cause == "budget"):
            return
        statuses = []
        for host in range(self.job.launch["count"]):
            statuses.append(self.bucket.read_json(self.keys.status(self.attempt, host)))
            if not (statuses[-1] and statuses[-1]["saved"]):
                return
        causes = {status["cause"] for status in statuses}
        crashed = any(status["code"] for status in statuses)
        if "budget" in causes:
            limit, at = "budget", time.time()
        elif causes <= {None, "failed", "cancelled", "stalled"} and not (crashed and spec["policy"]["restarts"]):
            limit, at = "idle", time.time() + DOWN_DELAY
        else:
            return
        key = LeaseKeys(self.job.spec["cluster"]["lease"]["id"]).order(limit)
        self.bucket.write(key, json.dumps({"format": FORMAT, "at": at}).encode())
