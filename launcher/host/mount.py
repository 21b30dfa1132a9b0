"""Mounting buckets with gcsfuse, which makes the checkpoint folder and data real folders on a cloud host."""

from __future__ import annotations

import errno
import os
import subprocess
import time
from pathlib import Path

from .errors import HostError

NEWEST_OPTION = "--metadata-cache-negative-ttl-secs"
# Other hosts must see a file as soon as it is closed, so nothing is cached. Many saves end by renaming a folder.
OPTIONS = (
    *("-o", "allow_other", "--implicit-dirs", "--file-mode=666", "--dir-mode=777", "--rename-dir-limit=200000"),
    *("--metadata-cache-ttl-secs=0", f"{NEWEST_OPTION}=0"),
)
FOR_READING = (
    *("-o", "allow_other", "-o", "ro", "--implicit-dirs"),
    *("--file-cache-cache-file-for-range-read", f"{NEWEST_OPTION}=0"),  # the next run's data may be new
)
UNIT = "tpu-stacks-checkpoints"
MOUNT_TIMEOUT = 120.0  # seconds
INSTALL_TIMEOUT = 900.0

# Run as root. It upgrades a gcsfuse that lacks the option named by its argument, if it is given one.
# The lock on apt's lists cannot be waited for, so it tries several times.
INSTALL = """\
set -eu
if command -v gcsfuse >/dev/null && { [ $# = 0 ] || gcsfuse --help | grep -q -e "$1"; }; then exit; fi
source=https://packages.cloud.google.com/apt key=/usr/share/keyrings/tpu-stacks-gcsfuse.asc
if ! grep -qrs gcsfuse- /etc/apt/sources.list.d; then
    curl -fsSL --retry 5 "$source/doc/apt-key.gpg" -o "$key"
    . /etc/os-release
    echo "deb [signed-by=$key] $source gcsfuse-$VERSION_CODENAME main" >/etc/apt/sources.list.d/tpu-stacks-gcsfuse.list
fi
for pause in 0 15 15 15 15; do
    sleep $pause
    apt-get -q update || true
    DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -qy -o DPkg::Lock::Timeout=120 install gcsfuse && exit
done
exit 1
"""


def folder_of(store: str) -> Path:
    """Outside the home folder, where an `rm -r` or a `du` would go through the whole bucket."""
    return Path(os.environ.get("LAUNCHER_MOUNT_DIR", "/mnt/tpu-stacks"), store.removeprefix("gs://"))


def folder_for_reading(bucket: str) -> Path:
    return folder_of(f"{bucket}+read-only")


def is_dead(folder: Path) -> bool:
    """Whether its gcsfuse has died. The kernel may answer `stat` from its cache, but never `statvfs`."""
    try:
        os.statvfs(folder)
    except OSError as error:
        return error.errno == errno.ENOTCONN
    return False


def _is_mounted(folder: Path) -> bool:
    return os.path.ismount(folder) and not is_dead(folder)


def _as_root(*argv: str | Path, timeout: float = 60) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["sudo", "-n", *argv], stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1, b"", str(error).encode())


def mount(store: str) -> None:
    """Mount the bucket as the checkpoint folder unless it is mounted, or raise."""
    if not _is_mounted(folder := folder_of(store)) and (reason := _start(UNIT, folder.name, folder, OPTIONS)):
        raise HostError(
            f"{store} could not be mounted as the checkpoint folder: {reason}. "
            "If your trainer writes to gs:// by itself, set mountBucket to false."
        )


def mount_for_reading(bucket: str, cache: Path) -> Path:
    """With a cache of the files last read, in a quarter of the free disk. A larger file is read from the bucket."""
    if not _is_mounted(folder := folder_for_reading(bucket)):
        (cache := cache / bucket).mkdir(parents=True, exist_ok=True)
        disk = os.statvfs(cache)
        caching = f"--cache-dir={cache}", f"--file-cache-max-size-mb={disk.f_bavail * disk.f_frsize // 4 >> 20}"
        if reason := _start(f"tpu-stacks-data-{bucket}", bucket, folder, (*FOR_READING, *caching)):
            raise HostError(
                f"gs://{bucket} could not be mounted for --data: {reason}. "
                "Check that the base's account tpus-worker-* has roles/storage.objectViewer on it."
            )
    return folder


def _reason(said: bytes) -> str:
    return (
        " ".join(said.decode(errors="replace").strip().splitlines()[-3:])[-600:].rstrip(".") or "gcsfuse gave no reason"
    )


def _start(unit: str, bucket: str, folder: Path, options: tuple[str, ...]) -> str:
    """Returns why it failed, or nothing.

    gcsfuse is a service with no ties to the login or to systemd's shutdown order. So the idle guard does not take it
    for work, and it goes on serving a job that saves while its preempted machine shuts down.
    """
    _as_root("umount", "--lazy", folder)  # what a gcsfuse that died has left
    _as_root("systemctl", "stop", unit)
    owner = [f"--uid={os.getuid()}", f"--gid={os.getgid()}"]  # only a file's owner may chmod it, as copying does
    service = ["systemd-run", f"--unit={unit}", "--collect", "--property=DefaultDependencies=no"]
    service += ["--property=OOMScoreAdjust=-900", "gcsfuse", "--foreground", *options, *owner, bucket, str(folder)]
    for step in (["sh", "-c", INSTALL, "sh", NEWEST_OPTION], ["mkdir", "-p", str(folder)], service):
        if (done := _as_root(*step, timeout=INSTALL_TIMEOUT)).returncode:
            return _reason(done.stderr or done.stdout)
    give_up = time.monotonic() + MOUNT_TIMEOUT
    while not os.path.ismount(folder):
        if time.monotonic() > give_up or _as_root("systemctl", "is-active", unit).returncode:
            return _reason(_as_root("journalctl", "--output=cat", "--lines=20", f"_SYSTEMD_UNIT={unit}.service").stdout)
        time.sleep(0.1)
    return ""
