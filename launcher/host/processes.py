"""Every process of a job, including those that left its process group."""

from __future__ import annotations

import os
import signal
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

PR_SET_CHILD_SUBREAPER = 36
FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat
TICKS = os.sysconf("SC_CLK_TCK")
PROC = "/proc"
KILL_TIMEOUT = 10.0  # seconds that killed processes get to go
PAUSE_TIMEOUT = 0.5  # seconds; a process of another user, or one that is stuck in a driver, never pauses


def adopt_orphans() -> None:
    """Become the parent of the job's daemons, so that none gets away. Only Linux can."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Process:
    """One line of the process table. What few callers need is read when it is asked for."""

    def __init__(self, pid: int) -> None:
        self.pid, self.folder = pid, f"{PROC}/{pid}"
        head, _, tail = _read(f"{self.folder}/stat").rpartition(b")")
        fields = tail.split()
        self.name, self.is_dead = head.partition(b"(")[2].decode(errors="replace"), fields[0] == b"Z"
        self.is_moving = fields[0] not in (b"T", b"t", b"Z", b"X")  # neither stopped nor dead
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.forked = bool(int(fields[6]) & FORKED_WITHOUT_EXEC)
        self.seconds = sum(map(int, fields[11:15])) / TICKS  # on the processor, with its dead children's
        self.start_ticks = int(fields[19])  # after the machine's boot
        self.started = self.start_ticks / TICKS
        self.handles_term = bool(int(fields[31]) >> (signal.SIGTERM - 1) & 1)

    @property
    def words(self) -> list[str]:
        with suppress(OSError):
            return _read(f"{self.folder}/cmdline").decode(errors="replace").rstrip("\0").split("\0")
        return []

    @property
    def variables(self) -> set[bytes]:
        """NAME=VALUE for each variable that it was started with."""
        with suppress(OSError):
            return set(_read(f"{self.folder}/environ").split(b"\0"))
        return set()

    @property
    def bytes_moved(self) -> int:
        with suppress(OSError):
            return sum(map(int, _read(f"{self.folder}/io").split()[1:4:2]))
        return 0


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path for each of thousands of files is slow
        return file.read()


def table() -> list[Process]:
    found = []
    for name in os.listdir(PROC) if sys.platform == "linux" else ():  # noqa: PTH208
        with suppress(OSError, ValueError, IndexError):
            found.append(Process(int(name)))
    return found


def _below(ancestors: list[int], listed: list[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in listed:
        children.setdefault(process.parent, []).append(process)
    found, queue = [], list(ancestors)
    while queue:
        for process in children.pop(queue.pop(), []):
            found.append(process)
            queue.append(process.pid)
    return found


def uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def descendants(ancestor: int) -> list[Process]:
    return [process for process in _below([ancestor], table()) if not process.is_dead]


def usage(ancestor: int, containers: bool) -> tuple[float, int] | None:
    """Processor seconds and bytes moved so far below `ancestor`. A container's processes hang below Docker instead."""
    listed = table()
    shims = [process.pid for process in listed if containers and process.name.startswith("containerd-shim")]
    found = _below([ancestor, *shims], listed)
    return (sum(each.seconds for each in found), sum(each.bytes_moved for each in found)) if listed else None


def open_for_writing(ancestor: int) -> dict[str, bool]:
    """The files of runs that processes below `ancestor` are writing, and whether each is only appended to.

    It is called every second, so it asks Linux for each process's children instead of reading the whole table.
    """
    found: dict[str, bool] = {}
    queue = [str(ancestor)]
    while queue:
        folder = f"/proc/{(pid := queue.pop())}"
        with suppress(OSError):
            for thread in os.listdir(f"{folder}/task"):  # noqa: PTH208
                with suppress(OSError):
                    queue += _read(f"{folder}/task/{thread}/children").decode().split()
            for descriptor in os.listdir(f"{folder}/fd") if pid != str(ancestor) else ():  # noqa: PTH208
                with suppress(OSError):
                    link = f"{folder}/fd/{descriptor}"
                    if os.lstat(link).st_mode & stat.S_IWUSR and "/runs/" in (path := os.readlink(link)):  # noqa: PTH115
                        flags = int(_read(f"{folder}/fdinfo/{descriptor}").split()[3], 8)
                        found[path] = bool(flags & os.O_APPEND)
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


@contextmanager
def paused(pids: list[int]) -> Iterator[None]:
    """Hold these processes still. One that is inside a system call, such as opening a file, first finishes that."""
    send(pids, signal.SIGSTOP)
    try:
        give_up = time.monotonic() + PAUSE_TIMEOUT
        while any(map(_has_moving_thread, pids)) and time.monotonic() < give_up:
            time.sleep(0.002)
        yield
    finally:
        send(reversed(pids), signal.SIGCONT)  # children first, so that no shell finds its command stopped


def _has_moving_thread(pid: int) -> bool:
    with suppress(OSError):
        return any(Process(int(thread)).is_moving for thread in os.listdir(f"{PROC}/{pid}/task"))  # noqa: PTH208
    return False


def signal_tree(ancestor: int, group: int, number: int) -> None:
    """Signal the job's process group and every other process below `ancestor`, each once."""
    send([-group, *(process.pid for process in descendants(ancestor) if process.group != group)], number)


def end_marked(variables: dict[str, str]) -> None:
    """Kill every process that was started with these variables, whoever its parent now is. Only Linux shows them."""
    wanted = {os.fsencode(f"{name}={value}") for name, value in variables.items()}
    give_up = time.monotonic() + KILL_TIMEOUT
    while time.monotonic() < give_up and (found := [each.pid for each in table() if wanted <= each.variables]):
        send(found, signal.SIGKILL)
        time.sleep(0.1)


def group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def detach(keep: set[int]) -> bool:
    """Fork a process that outlives the SSH session, with only the descriptors in `keep`. True in that process."""
    if os.fork():
        return False
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nothing, descriptor)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *keep}:  # noqa: PTH208
        with suppress(OSError):
            os.close(descriptor)
    return True
