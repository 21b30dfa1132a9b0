"""The user's own preparation of a host: system packages, and set-up commands."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from . import scan, shell
from .errors import HostError
from .files import write_json
from .job import Job
from .secrets import Masker

TIMEOUT = 3000.0  # seconds for one command; the launcher waits an hour for the whole preparation

# Run as root. The lock on apt's lists cannot be waited for, and a machine that has just booted often holds it.
APT = """\
for pause in 0 15 15 15 15; do sleep $pause; apt-get -q update && break; done
DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -qy -o DPkg::Lock::Timeout=300 install -- "$@"
"""


def _is_installed(package: str) -> bool:
    name, _, version = package.partition("=")
    argv = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Version}\\n", "--", name]
    lines = subprocess.run(argv, capture_output=True, text=True).stdout.splitlines()
    return any(line == f"installed {version}" or (not version and line.startswith("installed ")) for line in lines)


def install_apt(packages: Sequence[str]) -> None:
    """Local hosts are the user's own computer, so they only check, and only where that has apt."""
    is_local = bool(os.environ.get("LAUNCHER_LOCAL"))
    if not packages or (is_local and not shutil.which("dpkg-query")):
        return
    missing = [package for package in packages if not _is_installed(package)]
    if missing and is_local:
        raise HostError(f"local hosts install no system packages. Run: sudo apt install {' '.join(missing)}")
    if missing:
        _run(f"installing {', '.join(missing)} with apt", ["sudo", "-n", "sh", "-c", APT, "sh", *missing])


def run_setup(job: Job) -> None:
    """Once for each environment of a host. What changes the working folder is repeated for each fresh one."""
    for line in job.spec.get("setup", ()):
        inputs = json.dumps([line, job.spec["lock"], job.spec["env"], job.spec["secrets"]], sort_keys=True)
        done = job.paths.envs / job.spec["lock"] / "set-up" / hashlib.sha256(inputs.encode()).hexdigest()
        if done.exists():
            continue
        synced = scan.synced_names(job.work)
        before = scan.scan(job.work.parent, synced, (), "")[0], set(job.work.iterdir())
        _run(f"--setup {line!r}", shell.argv([line]), job)
        if (scan.scan(job.work.parent, synced, (), "")[0], set(job.work.iterdir())) == before:
            write_json(done, line)


def _run(doing: str, argv: list[str], job: Job | None = None) -> None:
    """Its output goes to a file, since a server that it leaves running would keep a pipe open."""
    with tempfile.TemporaryFile() as output:
        env, folder = (job.environment(), job.work) if job else (None, None)
        try:
            code = subprocess.run(
                argv, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=TIMEOUT
            ).returncode
        except subprocess.TimeoutExpired:
            raise HostError(f"{doing} did not finish within {TIMEOUT / 60:.0f} minutes") from None
        if code:
            output.seek(max(0, output.seek(0, os.SEEK_END) - (1 << 20)))
            masker = Masker(job.secrets.values() if job else ())
            said = (masker.feed(output.read()) + masker.flush()).decode(errors="replace").strip().splitlines()
            raise HostError("\n".join([f"{doing} failed, with exit code {code}", *said[-15:]]))
