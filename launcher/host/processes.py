"""Every process of a job, including those that left its process group."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
DYING = 10.0  # seconds that killed processes get to go


def adopt_orphans() -> None:
    """Become the parent of the job's daemons, so that none gets away. Only Linux can."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(ancestor: int) -> dict[int, int]:
    """The process group of each process below `ancestor`, by process id."""
    children: dict[int, list[tuple[int, int]]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _, parent, its_group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            children.setdefault(int(parent), []).append((int(path.name), int(its_group)))
    found, queue = {}, [ancestor]
    while queue:
        for pid, group in children.pop(queue.pop(), []):
            found[pid] = group
            queue.append(pid)
    return found


def signal_tree(ancestor: int, group: int, number: int) -> None:
    """Signal the job's process group and every other process below `ancestor`, each once."""
    strays = [pid for pid, its_group in descendants(ancestor).items() if its_group != group]
    for target in (-group, *strays):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)


def end_marked(variables: dict[str, str]) -> None:
    """Kill every process that was started with these variables, whoever its parent now is. Only Linux shows them."""
    wanted = {os.fsencode(f"{name}={value}") for name, value in variables.items()}
    give_up, found = time.monotonic() + DYING, True
    while found and time.monotonic() < give_up:
        found = False
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if wanted <= set((path / "environ").read_bytes().split(b"\0")):
                    os.kill(int(path.name), signal.SIGKILL)
                    found = True
        time.sleep(0.1 * found)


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
