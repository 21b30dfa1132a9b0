"""Holding a run at a chosen moment, so that a seed strikes the same spot however busy the computer is."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.history.events import Closing, Replacing, Started
from launcher.host.files import read_json
from launcher.machines.local import sshd
from tests.chaos.arena import HOSTS, RUN, Wrong

FIRST_LOSS = "step5"  # where a run is preempted, if the fault is to strike its recovery
GATES = {"step": "step8", "writing": "write8", "checkpoint": "save9", "outputs": "end", "prepared": "unpack"}


def supervisor(arena, host):
    """The process that holds the host for a job, once it has left the agent that made it."""
    lock = str(arena.paths(host).busy.resolve())
    for process in sshd.processes(arena.pod.hosts(HOSTS)[host]):
        with suppress(psutil.Error):
            is_agent = process.parent().name().startswith("sshd")
            if not is_agent and any(file.path == lock for file in process.open_files()):
                return process
    return None


class Moment:
    """`begin` starts the command and returns with the run held. `release` lets it go on."""

    def __init__(self, arena, case):
        self.arena, self.case = arena, case
        self.gate = GATES.get(case.moment, case.moment)
        self.attempt = 1 + case.recovering

    def begin(self, start):
        arena, case = self.arena, self.case
        if case.recovering:
            self._close(FIRST_LOSS, 0)
        else:
            self._prepare()
        self.command = start()
        if case.recovering:
            self._reach(FIRST_LOSS)
            self._lose_machines()
            (arena.stage / f"gate-{FIRST_LOSS}-0").unlink()
        getattr(self, f"_{case.moment.lower().replace(' ', '_')}", lambda: self._reach(self.gate))()

    def release(self):
        for gate in self.arena.stage.glob("gate-*"):
            gate.unlink()

    def _close(self, gate, host):
        (self.arena.stage / f"gate-{gate}-{host}").touch()

    def _until(self, condition, what):
        self.arena.until(lambda: condition() or self.command.poll() is not None, what)
        if self.command.poll() is not None:
            raise Wrong(f"train ended before {what}")

    def _reach(self, gate):
        self._until((self.arena.stage / f"at-{gate}").exists, f"the gate {gate}")

    def _writing(self):
        """The victim has a file half written, for long enough that a snapshot would take it."""
        self._reach(self.gate)
        self.arena.pause(2.5)


class LocalMoment(Moment):
    def release(self):
        self.arena.unlock()
        super().release()
        for relay in self.arena.relays:
            relay.hold = lambda: False

    def _lose_machines(self):
        self.arena.pod.preempt([self.case.seed % HOSTS], self.arena.generation)
        self._prepare()

    def _prepare(self):
        moment, host = self.case.moment, self.case.host
        if moment in ("creating", "replacing", "destroying"):
            self.pod_lock = self._lock(self.arena.pod.folder.parent / "lock")
        self._close("unpack" if moment == "go" else self.gate, (host + (moment == "prepared")) % HOSTS)

    def _lock(self, path):
        self.arena.locks.append(os.open(path, os.O_RDWR | os.O_CREAT))
        fcntl.flock(self.arena.locks[-1], fcntl.LOCK_EX)
        return path.stat().st_ino

    def _changing_hosts(self):
        """The launcher, or in a first start Pulumi's provider, is waiting for the lock on the hosts."""

        def waiting():
            locks = Path("/proc/locks").read_text().splitlines()
            return any("->" in line and f":{self.pod_lock} " in line for line in locks)

        self._until(waiting, "a change of the hosts")

    _creating = _replacing = _destroying = _changing_hosts

    def _prepared(self):
        """The victim waits for the word to start, while another host is still preparing."""
        self._reach("unpack")
        self._until(lambda: supervisor(self.arena, self.case.host), "a supervisor")

    def _go(self):
        """The start is in the bucket, and the victim has not heard."""
        arena, host = self.arena, self.case.host
        self._reach("unpack")
        relay, start = arena.relays[host], arena.rig.bucket / arena.journal.keys.event(len(arena.events()))
        relay.hold = start.exists
        (arena.stage / f"gate-unpack-{host}").unlink()
        self._until(lambda: relay.holding and len(arena.events(Started)) == self.attempt, "the start")

    def _outputs(self):
        """The victim's job has succeeded, and its result is not yet in the bucket."""
        paths = self.arena.paths(self.case.host)
        self._reach("end")
        self._lock(paths.attempt(RUN, self.attempt) / "upload.lock")
        (self.arena.stage / f"gate-end-{self.case.host}").unlink()
        self._until(lambda: read_json(paths.status(RUN, self.attempt))["state"] == "saving", "the job's end")

    def _replaced(self):
        """New hosts are up, and the replacement is not yet on record."""
        old = self.arena.generation
        self._until(lambda: self.arena.events(Replacing) and self.arena.generation != old, "new hosts")

    def _closing(self):
        self._until(lambda: self.arena.events(Closing), "the teardown")
