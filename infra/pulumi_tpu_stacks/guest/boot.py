"""Prepares a host, then writes /run/tpu-stacks/ready, or /run/tpu-stacks/failed with the reason."""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from launcher.host.files import write_atomically
from launcher.host.google import RestBucket, attribute, metadata
from launcher.host.layout import FORMAT, HostPaths, LeaseKeys
from pulumi_tpu_stacks.guest import mounts, settings
from pulumi_tpu_stacks.guest.system import BootError, attempt, path, run

GUARD = "tpu-stacks-idle"
SAVE, SAVER = "tpu-stacks-save", "/run/tpu-stacks-save.sh"
DRIVER_TIMEOUT = 900  # seconds; some images install the driver at first boot
LIMITS = "".join(f"{who} - memlock unlimited\n{who} - nofile 1048576\n" for who in ("*", "root"))


def start_guard() -> None:
    """First of all, so that a host whose boot fails is still released."""
    attempt("systemctl", "stop", GUARD)
    properties = ("Restart=always", "RestartSec=10", "After=network-online.target", "OOMScoreAdjust=-900")
    options = [f"--property={text}" for text in (*properties, f"WorkingDirectory={Path.cwd()}")]
    run("systemd-run", f"--unit={GUARD}", "--collect", *options, sys.executable, "-m", "pulumi_tpu_stacks.guest.idle")


def tune(boot: settings.Boot) -> None:
    write_atomically(path("/etc/security/limits.d/tpu-stacks.conf"), LIMITS.encode())
    # Upgrades hold apt's lock after boot, and restart services under a running job.
    attempt("systemctl", "disable", "--now", "apt-daily.timer", "apt-daily-upgrade.timer", "unattended-upgrades")
    # Without lingering, logind removes a detached job's shared memory when the last session closes.
    attempt("loginctl", "enable-linger", boot["user"])


def prepare_tpu(family: str) -> None:
    logs = path("/tmp/tpu_logs")
    logs.mkdir(parents=True, exist_ok=True)
    if not logs.is_symlink():
        logs.chmod(0o1777)
    huge_pages = path("/sys/kernel/mm/transparent_hugepage/enabled")
    if family not in ("v2", "v3", "v4") and huge_pages.exists():
        huge_pages.write_text("always")


def await_driver() -> None:
    give_up = time.monotonic() + DRIVER_TIMEOUT
    while (done := attempt("nvidia-smi", "-L", timeout=120)).returncode:
        if time.monotonic() > give_up:
            said = (done.stderr or done.stdout).strip()
            raise BootError(f"The NVIDIA driver did not come up ({said}). Set imageFamily to an image that has one.")
        time.sleep(5)


def setting(key: str) -> str:
    """The metadata server can miss a beat while the network comes up."""
    for pause in (1, 2, 4, 8):
        try:
            return metadata(f"instance/attributes/{key}")
        except OSError:
            time.sleep(pause)
    return metadata(f"instance/attributes/{key}")


def save_what_was_cut_off(user: str) -> None:
    """A VM that was stopped under its job has files that the bucket lacks, and is never idle until they are saved.

    The launcher's agent does it, as the job's user, and systemd runs it again until no marker is left.
    """
    paths = HostPaths(path(os.path.expanduser(f"~{user}")))  # noqa: PTH111
    markers = [marker.name.rpartition(".") for marker in paths.unsaved.glob("*")]
    agents = sorted(paths.root.glob("agent/*/__main__.py"), key=lambda file: file.parent.stat().st_mtime)
    if markers and agents:
        calls = (json.dumps({"op": "save", "run": run, "attempt": int(n), "patterns": []}) for run, _, n in markers)
        script = 'agent=$1 markers=$2; shift 2; printf "%s\\n" "$@" | python3 -IS "$agent"; [ -z "$(ls "$markers")" ]'
        write_atomically(path(SAVER), script.encode())
        options = [f"--unit={SAVE}", "--collect", f"--uid={user}", "--property=Restart=on-failure"]
        attempt(
            "systemd-run", *options, "--property=RestartSec=60", "sh", path(SAVER), agents[-1], paths.unsaved, *calls
        )


def claim_win() -> None:
    """Name this machine as the race's winner unless one is named, so that the cloud cancels the other requests."""
    with suppress(OSError):
        if text := attribute(settings.RACE):
            race: settings.Race = json.loads(text)
            claim = json.dumps({"format": FORMAT, "place": race["place"]})
            RestBucket(race["store"]).create(LeaseKeys(race["lease"]).winner, claim.encode())


def prepare() -> None:
    start_guard()
    boot: settings.Boot = json.loads(setting(settings.BOOT))
    claim_win()
    save_what_was_cut_off(boot["user"])
    tune(boot)
    if boot["family"].startswith("nvidia"):
        await_driver()
    else:
        prepare_tpu(boot["family"])
    if boot["disk"]:
        mounts.mount_disk(boot["disk"], path(boot["device"]), boot["writable"], setting(settings.UNUSED_DISK) == "yes")
    if boot["bucket"]:
        mounts.mount_bucket(boot["bucket"])


def main() -> None:
    try:
        prepare()
    except (BootError, OSError) as error:
        write_atomically(path("/run/tpu-stacks/failed"), f"{error}\n".encode())
        sys.exit(str(error))
    write_atomically(path("/run/tpu-stacks/ready"), b"")


if __name__ == "__main__":
    main()
