"""The processes of a running job: stopping them in the right order, and telling how they ended."""

from __future__ import annotations

import os
import signal
import sys
import time

from . import processes, signals
from .text import pack

TERMINATED = 128 + signal.SIGTERM
MOST_FILES = 100  # names of open files in a status
DRAIN = 1.0  # seconds between the trainer's exit and the signal to the rest, in which `tee` writes its last lines
# A shell that only puts a program in the background uses fewer CPU seconds than this, and starting Python uses more.
LEAST_JOB_CPU = 0.012
JUST_STARTED = 1.0  # seconds
HELPERS = {"sleep", "tail", "tee", "cat", "watch", "nvidia-smi", "ssh-agent", "gpg-agent", *signals.SHELLS}


class JobProcesses:
    """The supervisor has adopted the job's orphans, so every process of the job is below it."""

    def __init__(self, pid: int) -> None:
        self.pid, self.began = pid, time.monotonic()
        self.code: int | None = None
        self.seconds = 0.0  # that the first process and the commands that it waited for spent on the processor
        self.killed = False  # a signal ended the trainer wherever it was, as opposed to its exiting
        self.writing: list[str] = []  # the files that it was writing when last seen alive
        self.interrupted: list[str] = []  # the same when it got SIGTERM, since a handler may exit in mid-write
        self.signalled: float | None = None
        self.trainers: list[int] = []  # the processes that were given the chance to save
        self.sweep_at: float | None = None

    def is_running(self) -> bool:
        """Whether the trainer lives. Only Linux shows a death before it has been collected."""
        if sys.platform != "linux":
            return self.code is None
        return not self.killed and any(map(_is_alive, self.trainers or [self.pid]))

    def look_at_open_files(self) -> None:
        if not self.killed:
            files = processes.open_for_writing(os.getpid())
            self.writing = [pack(path) for path, appending in files.items() if not appending][:MOST_FILES]

    def signal_all(self, number: int) -> None:
        processes.signal_tree(os.getpid(), self.pid, number)

    def terminate(self) -> None:
        """SIGTERM for the trainer, and for the rest once it has gone. Where nothing handles the signal, for all."""
        job = processes.descendants(os.getpid())
        self.trainers, others = signals.recipients(job, os.getpid())
        with processes.paused([each.pid for each in job]):  # so that it opens no file between the look and the signal
            self.look_at_open_files()
            self.interrupted, self.signalled = self.writing, time.time()
            if self.trainers:
                processes.send([*others, *self.trainers], signal.SIGTERM)
            else:
                self.signal_all(signal.SIGTERM)

    def kill(self) -> None:
        if self.killed or (self.code is not None and not any(map(_is_alive, self.trainers))):
            self.signal_all(signal.SIGKILL)  # only what the trainer has left behind
            return
        with processes.paused([each.pid for each in processes.descendants(os.getpid())]):
            self.look_at_open_files()
            self.killed = True
            self.signal_all(signal.SIGKILL)

    def reap(self) -> bool:
        """Collect dead children. Says whether any process of the job is left."""
        try:
            while (found := os.wait4(-1, os.WNOHANG))[0]:
                pid, code, usage = found[0], os.waitstatus_to_exitcode(found[1]), found[2]
                if pid in (self.trainers or [self.pid]):
                    self.killed |= code < 0 or (code > 128 and code != TERMINATED)  # a shell reports a signal so
                if pid == self.pid:
                    self.code, self.seconds = code if code >= 0 else 128 - code, usage.ru_utime + usage.ru_stime
        except ChildProcessError:
            return processes.group_exists(self.pid)
        if self.trainers and not any(map(_is_alive, self.trainers)):
            self.sweep_at = self.sweep_at or time.monotonic() + DRAIN
            if time.monotonic() >= self.sweep_at:
                self.sweep_at = float("inf")
                self.signal_all(signal.SIGTERM)
        return True

    def abandoned(self) -> str | None:
        """The program that a shell started in the background in place of a job, and did not wait for.

        A helper, such as TensorBoard, is started before the real job instead, so it is older at the end, and the
        shell has waited for something that used the processor.
        """
        quick, ran_a_job = time.monotonic() - self.began < 2 * JUST_STARTED, self.seconds > LEAST_JOB_CPU
        if quick and ran_a_job:
            return None
        now = processes.uptime()
        time.sleep(0.1)  # until the shell's child has become that program
        for orphan in (each for each in processes.descendants(os.getpid()) if each.parent == os.getpid()):
            age = now - orphan.started
            for process in (orphan, *processes.descendants(orphan.pid)):
                is_program = process.name not in HELPERS and not signals.is_worker(process)
                if is_program and age >= 0 and (age < JUST_STARTED or (not ran_a_job and process.seconds > age / 4)):
                    return process.name
        return None


def _is_alive(pid: int) -> bool:
    try:
        return not processes.Process(pid).is_dead
    except OSError:
        return False
