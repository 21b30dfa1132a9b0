"""Runs one job, keeps its log, stops it when told to, and writes its exit status last."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import threading
import time
from contextlib import suppress

from . import artifacts, machine, processes, stalls
from .files import read_json, try_lock, write_json
from .job import Job
from .job_processes import JobProcesses
from .layout import FORMAT
from .limits import PEER_GRACE, SAVE_MARGIN
from .monitor import JobMonitor
from .secrets import Masker
from .snapshots import Snapshots
from .steps import Steps
from .text import object_name

TICK = 0.25
STACKS_WAIT = 2.0  # seconds for Python to print its stacks
KILL_TIMEOUT = 30.0  # seconds after SIGKILL at which a process stuck in a driver is left behind
MOST_LISTED = 20  # names of unsaved files in a status
RESERVED_SPACE = 64 << 10  # bytes set aside, so that the exit status can be written to a full disk


class Supervisor:
    def __init__(self, job: Job) -> None:
        self.job, self.steps, self.masker = job, Steps(), Masker(job.secrets.values())
        self.env = job.environment()
        self.state = "running"  # then saving, then exited
        self.started = self.active_at = self.busy_at = time.time()
        self.ended: float | None = None
        self.code: int | None = None
        self.cause: str | None = None  # why the job was signalled, if it was
        self.detail = ""  # what the cause or the exit status does not say
        self.saved, self.memory_kills = False, machine.memory_kills()
        self.processes = JobProcesses(0)
        self.output_seen = stalls.Output()
        self.snapshots = Snapshots(job, steps=lambda: self.steps.count, is_running=lambda: self.processes.is_running())
        self.stops: list[tuple[str, float]] = []  # requests from other threads and from signals: cause and grace
        self.kill_at = float("inf")
        self.stacks: list[bytes] | None = None
        self.writing = threading.Lock()
        self.monitor = JobMonitor(self)

    def status(self) -> dict[str, object]:
        snapshots = self.snapshots
        unsaved = [*snapshots.unreadable, *snapshots.unsaved, *snapshots.manifest["torn"]]
        return {
            "format": FORMAT,
            "state": self.state,
            "pid": self.processes.pid,
            "started": self.started,
            "beat": time.time(),
            "active_at": max(self.active_at, snapshots.changed_at, self.job.backups.written_at),
            "busy_at": self.busy_at,
            "ended": self.ended,
            "code": self.code,
            "cause": self.cause,
            "detail": self.detail,
            "killed": self.processes.killed,
            "writing": self.processes.writing,
            "interrupted": self.processes.interrupted,
            "signalled": self.processes.signalled,
            "saved": self.saved,
            "unsaved": [object_name(name.partition("/")[2]) for name in unsaved[:MOST_LISTED]],
            "unsaved_count": len(unsaved),
            "progress": self.steps.latest,
            **machine.vitals(),
        }

    def write_status(self) -> None:
        path = self.job.paths.status(self.job.run, self.job.attempt)
        with self.writing:
            for _ in range(2):
                try:
                    return write_json(path, self.status())
                except OSError:
                    (self.job.folder / "reserved-space").unlink(missing_ok=True)
        return None

    def start(self) -> None:
        job = self.job
        write_json(job.folder / "order.json", job.launch)
        write_json(job.paths.current, job.launch)
        write_json(artifacts.unsaved_marker(job), None)
        (job.folder / "reserved-space").write_bytes(bytes(RESERVED_SPACE))
        self.log = os.open(job.paths.log(job.run, job.attempt), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self.stops.append(("signal", SAVE_MARGIN)))
        # A preempted VM shuts down, and systemd then follows SIGTERM at once with SIGHUP. The job inherits this.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        processes.adopt_orphans()
        self.output, sink = os.pipe()
        job.paths.job_lock.unlink(missing_ok=True)
        held = try_lock(job.paths.job_lock)  # shows that the job lives, should this process die
        assert held is not None
        for remark in job.remarks:
            self.note(remark)
        argv = job.argv()
        try:
            self.process = subprocess.Popen(
                argv,
                cwd=job.work,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
                pass_fds=[held],
            )
            self.processes = JobProcesses(self.process.pid)
        except OSError as error:
            self.note(f"cannot run {argv[0]}: {error.strerror}")
            self.code, self.ended = 127 if isinstance(error, FileNotFoundError) else 126, time.time()
        os.close(sink)
        os.close(held)
        self.write_status()

    def supervise(self) -> None:
        self.monitor.start()
        if self.processes.pid:
            self._wait_for_job()
        else:
            self.monitor.stop_other_hosts("failed", PEER_GRACE)
        self._append(self.masker.flush())
        self.steps.feed(b"\n", time.time())
        self._keep_evidence()
        self.state = "saving"
        self.write_status()
        self.monitor.finish()

    def note(self, message: str) -> None:
        self._append(f"[tpus] {message}\n".encode(errors="replace"))

    def _append(self, data: bytes) -> None:
        with suppress(OSError):  # a full disk must not block or break the job's output
            while data:
                data = data[os.write(self.log, data) :]

    def _wait_for_job(self) -> None:
        sources, looked, written = [self.wake, self.output], 0.0, time.monotonic()
        tick = TICK * self.job.slowness
        while True:
            ready = select.select(sources, [], [], tick)[0]
            if self.wake in ready:
                os.read(self.wake, 4096)
            if self.output in ready and not self._read_output():
                sources.remove(self.output)
            now = time.monotonic()
            if self.wake not in ready and now - looked < tick:
                continue
            looked = now
            if asked := read_json(self.job.paths.stop(self.job.run, self.job.attempt)):
                self.stops.append((asked["cause"], asked["grace"]))
            while self.stops:
                self._stop(*self.stops.pop(0))
            if not self._reap() or now > self.kill_at + KILL_TIMEOUT:
                break
            if now >= self.kill_at:
                self.processes.kill()
            if now - written >= 4 * tick:
                written = now
                self.processes.look_at_open_files()
                self.write_status()
        if self.code is None:
            self.code, self.ended = 128 + signal.SIGKILL, time.time()
        while select.select([self.output], [], [], 0)[0] and self._read_output():
            pass

    def _read_output(self) -> bool:
        chunk = os.read(self.output, 1 << 20)
        if chunk:
            now, text, before = time.time(), self.masker.feed(chunk), self.steps.latest or {}
            self._append(text)
            self.steps.feed(text, now)
            stepped = (self.steps.latest or {}).get("step") != before.get("step")
            if not self.cause and (stepped or (now - self.active_at > TICK and self.output_seen.is_new(text))):
                self.active_at = now
            if self.stacks is not None:
                self.stacks.append(text)
        return bool(chunk)

    def _stop(self, cause: str, grace: float) -> None:
        """The first request sends the signal. Later ones can only bring the SIGKILL forward."""
        first = self.kill_at == float("inf")
        self.kill_at = min(self.kill_at, time.monotonic() + (STACKS_WAIT if cause == "stalled" else grace))
        if not first:
            return
        self.cause = cause
        self.write_status()
        self.monitor.stop_other_hosts(cause, grace)
        if cause == "stalled":
            self.stacks = []
            self.processes.look_at_open_files()
            self.processes.signal_all(signal.SIGABRT)
        else:
            self.processes.terminate()

    def _reap(self) -> bool:
        """Says whether any process of the job is left."""
        left = self.processes.reap()
        if self.code is not None or self.processes.code is None:
            return left
        self.process.returncode = self.processes.code
        if left and not (self.processes.code or self.cause or self.stops) and (program := self.processes.abandoned()):
            self.detail = f"its command put {program} in the background and exited. Remove the & and any nohup"
            self.note(self.detail)
        self.code, self.ended = 1 if self.detail and not self.cause else self.processes.code, time.time()
        if self.cause is None:
            if self.stops or machine.has_notice(self.job.launch["platform"]):  # the job heard of it before we did
                self._stop(*(self.stops.pop(0) if self.stops else ("notice", SAVE_MARGIN)))
                return left
            if self.code and (folder := self.job.dead_mount()):  # the next attempt mounts it again
                self.detail = f"the gcsfuse behind {folder} died"
                self.note(self.detail)
                self._stop("lost", PEER_GRACE)
                return left
            if self.code:
                self.detail = self.detail or self._death(self.code)
                self.monitor.stop_other_hosts("failed", PEER_GRACE)
            self.kill_at = time.monotonic() + PEER_GRACE
            if left:
                self.processes.signal_all(signal.SIGTERM)
        return left

    def _death(self, code: int) -> str:
        """What a signal or the kernel did to a failed job, if anything. A shell exits with 128 + the signal."""
        is_out_of_memory = machine.memory_kills() > self.memory_kills
        if code == 128 + signal.SIGKILL:
            by = "the kernel, as memory ran out" if is_out_of_memory else "something other than a lack of memory"
            return f"the job got SIGKILL (exit code {code}) from {by}"
        if is_out_of_memory:
            return f"the job exited with code {code}, after the kernel had killed a process as memory ran out"
        name = {128 + each: each.name for each in signal.Signals}.get(code)
        return f"the job ended with {name} (exit code {code})" if name else ""

    def _keep_evidence(self) -> None:
        masker = Masker(self.job.secrets.values())
        driver = masker.feed(machine.driver_log(self.started, self.env)) + masker.flush() if self.code else b""
        for name, data in (("stacks.txt", b"".join(self.stacks or [])), ("driver.log", driver)):
            if data:
                with suppress(OSError):
                    (self.job.folder / "evidence").mkdir(exist_ok=True)
                    (self.job.folder / "evidence" / name).write_bytes(data)


def _wait_for_commit(job: Job, launcher: int) -> bool:
    """Wait for the one write that starts the attempt on every host or on none: the run's next event.

    The launcher says on the pipe that it has written it. If the launcher goes away instead, this host tries to
    take the event's place, so that it and all the others reach the same answer.
    """
    key, give_up = job.keys.event(job.launch["commit"]), time.monotonic() + 3600
    while True:
        gone = time.monotonic() > give_up
        if select.select([launcher], [], [], 2 * job.slowness)[0]:
            if os.read(launcher, 1):
                return True
            gone = True
        try:
            if gone:
                reason = f"host {job.index} lost its connection to the launcher"
                event = {"format": FORMAT, "type": "aborted", "at": time.time(), "by": "", "reason": reason}
                job.bucket.create(key, json.dumps(event).encode())
            if event := job.bucket.read_json(key):
                return event.get("nonce") == job.launch["nonce"]
        except OSError:
            if time.monotonic() > give_up:
                return False
            time.sleep(1)


def fork_waiting(job: Job, busy: int) -> tuple[int, int]:
    """Fork a supervisor, which keeps the `busy` lock and waits.

    Returns a pipe on which a byte tells it to go, and one on which it says that the job has started.
    """
    go_read, go_write = os.pipe()
    done_read, done_write = os.pipe()
    if processes.detach(keep={busy, go_read, done_write}):
        try:
            if _wait_for_commit(job, go_read):
                _run(job, busy, done_write)
        finally:
            os._exit(0)
    for descriptor in (busy, go_read, done_write):
        os.close(descriptor)
    return go_write, done_read


def _run(job: Job, busy: int, done: int) -> None:
    supervisor = Supervisor(job)
    try:
        supervisor.start()
    except OSError as error:
        if supervisor.processes.pid:
            os.killpg(supervisor.processes.pid, signal.SIGKILL)
        os.write(done, f"the job could not start: {error}".encode())
        return
    with suppress(BrokenPipeError):
        os.write(done, b"ok")
    os.close(done)
    supervisor.supervise()
    os.close(busy)
    supervisor.monitor.keep_trying()
