"""The user's own preparation of a host: system packages, and set-up commands."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import shell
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
    """Once for each environment of a host. A line that changes the working folder, or installs a package that may lead
    into it, is repeated for each fresh one."""
    env = job.paths.envs / job.spec["lock"]
    for line in job.spec.get("setup", ()):
        digest = hashlib.sha256(json.dumps([line, job.spec["env"], job.spec["secrets"]], sort_keys=True).encode())
        for word in re.findall(r"[\w./-]{1,200}", line):
            if not word.startswith("/") and (job.work / word).is_file() and not (job.work / word).is_symlink():
                digest.update((job.work / word).read_bytes())
        if not (done := env / "set-up" / digest.hexdigest()).exists():
            before = _contents(job.work, env)
            _run(f"--setup {line!r}", shell.argv([line]), job)
            if _contents(job.work, env) == before:
                write_json(done, line)


def _contents(work: Path, env: Path) -> dict[str, int]:
    """The times of the working folder's entries, and of the installed packages' records."""
    paths = [str(record) for record in env.glob("lib/*/site-packages/*.dist-info/RECORD")]
    for folder, folders, files in os.walk(work):
        folders[:] = [name for name in folders if name != "__pycache__"]
        paths += [f"{folder}/{name}" for name in files] + [f"{folder}/{name}/" for name in folders]
    return {path: 0 if path.endswith("/") else os.lstat(path).st_ctime_ns for path in paths}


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
