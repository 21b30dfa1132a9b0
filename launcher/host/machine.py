"""The host itself: its start-up, its accelerator, its notice of preemption, and its vital signs."""

from __future__ import annotations

import os
import re
import resource
import time
from contextlib import suppress
from pathlib import Path

from .errors import HostError
from .layout import BOOT_SETTINGS, HostPaths

BOOT_TIMEOUT = 1200  # seconds; a GPU VM installs its driver at first boot
TPU_LOGS = "/tmp/tpu_logs"
DRIVER_LOG_TAIL = 256 << 10


def wait_for_boot(platform: str) -> None:
    """Wait for the startup script: a job that starts before a disk is mounted writes to the wrong one."""
    folder, give_up = Path(os.environ.get("LAUNCHER_BOOT_DIR", "/run/tpu-stacks")), time.monotonic() + BOOT_TIMEOUT
    while platform != "cpu" and not (folder / "ready").exists():
        if (folder / "failed").exists():
            raise HostError(f"the startup script failed: {(folder / 'failed').read_text().strip()}")
        if not folder.exists() and _is_anothers():
            return
        if time.monotonic() > give_up:
            raise HostError("the startup script has not finished. See: sudo journalctl -u google-startup-scripts")
        time.sleep(0.5)


def _is_anothers() -> bool:
    """Whether someone else made this machine, so that it runs no startup script of ours."""
    from .google import attribute

    with suppress(OSError):
        return attribute(BOOT_SETTINGS) is None
    return False


def _tpu_devices() -> list[Path]:
    return [*Path("/dev").glob("accel*"), *Path("/dev/vfio").glob("[0-9]*")]


def prepare_accelerator(platform: str) -> None:
    """Raise the limits that libtpu and NCCL need, and clear libtpu's lock if no process has the chips."""
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        with suppress(ValueError, OSError):
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (hard, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    lock = Path("/tmp/libtpu_lockfile")
    if platform == "tpu" and lock.exists() and _tpu_devices():
        import subprocess

        holders = ["sudo", "-n", "find", "/proc", "-maxdepth", "3", "-path", "/proc/[0-9]*/fd/*"]
        holders += ["(", "-lname", "/dev/accel*", "-o", "-lname", "/dev/vfio/*", ")"]
        if not subprocess.run(holders, capture_output=True).stdout:
            subprocess.run(["sudo", "-n", "rm", "-f", lock], capture_output=True)


def has_notice(platform: str) -> bool:
    """Whether the machine is about to be preempted."""
    if platform == "cpu":
        return HostPaths().notice.exists()
    from .google import metadata

    try:
        return metadata("instance/preempted").strip() == "TRUE"
    except OSError:
        return False


def driver_log(since: float, env: dict[str, str]) -> bytes:
    """The end of the TPU driver's logs that were written after `since`. Some crashes leave no other trace."""
    folder = env.get("TPU_LOG_DIR") or (TPU_LOGS if _tpu_devices() else None)
    parts = []
    for path in sorted(Path(folder).glob("*")) if folder else ():
        with suppress(OSError):
            if not path.is_symlink() and path.stat().st_mtime >= since - 1:
                with path.open("rb") as file:
                    file.seek(max(0, path.stat().st_size - DRIVER_LOG_TAIL))
                    parts.append(f"--- {path.name}\n".encode(errors="replace") + file.read())
    return b"".join(parts)


def memory_kills() -> int:
    """How many processes Linux has killed for want of memory since it booted."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M)))
    return 0


def vitals() -> dict[str, int | None]:
    """Bytes of disk and memory. Memory is unknown where there is no /proc."""
    disk, memory = os.statvfs(HostPaths().root), {}
    with suppress(OSError):
        found = re.findall(r"(MemTotal|MemAvailable): +(\d+)", Path("/proc/meminfo").read_text())
        memory = {name: int(kilobytes) * 1024 for name, kilobytes in found}
    return {
        "disk_free": disk.f_bavail * disk.f_frsize,
        "disk_total": (disk.f_blocks - disk.f_bfree + disk.f_bavail) * disk.f_frsize,
        "memory_free": memory.get("MemAvailable"),
        "memory_total": memory.get("MemTotal"),
    }


def free_port() -> int:
    """The first of two free ports, below the range that outgoing connections use."""
    import socket

    while True:
        port = 20000 + int.from_bytes(os.urandom(2), "big") % 6000 * 2
        with suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port
