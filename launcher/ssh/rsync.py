"""Running rsync over OpenSSH, between this computer and the hosts of one stack."""

import os
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from launcher.common.errors import LauncherError
from launcher.host.files import DRAFT
from launcher.ssh import openssh
from launcher.ssh.connection import Unreachable
from launcher.ssh.link import Refused

OLDEST = (3, 1)  # macOS comes with 2.6.9 or openrsync, which lack --info=progress2
MOST_AT_ONCE = 32  # hosts; each takes an rsync and an ssh process here
READ_EVERY = 0.01  # seconds. rsync prints a line for each file, and waking for each would slow small files down
OPTIONS = (
    *("--links", "--perms", "--times", "--omit-dir-times", "--chmod=ug-s,Du+rwx", f"--exclude={DRAFT}*"),
    "--checksum",  # size and time cannot tell versions apart, since all files of a run's code have the same time
    "--whole-file",  # changed weights differ throughout, and looking for what they share is slower than sending them
    *("--from0", "--info=progress2", "--no-human-readable", "--outbuf=none"),
)


def program() -> str:
    path = openssh.find_program("rsync")
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout if path else ""
    version = re.match(r"rsync +version v?(\d+)\.(\d+)", said)
    if not (path and version and (int(version[1]), int(version[2])) >= OLDEST):
        raise LauncherError(
            f"copy needs rsync 3.1 or later, and {f'{path} is older' if path else 'this computer has none'}."
            " Install it with: brew install rsync (or sudo apt install rsync)"
        )
    return path


class Rsync:
    """Threads share one. Leaving the `with` block ends the transfers that still run, which remove their partial files.

    The paths to send go to rsync in a file, so that neither a shell nor rsync takes a name for a pattern.
    """

    def __init__(self, path: str, config: Path, on_bytes: Callable[[int], object]) -> None:
        """`path` is from `program`, and `config` from `openssh.write_config`."""
        # rsync splits --rsh into words by its own rules, in which a doubled quote stands for one.
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in openssh.command(config))
        self._argv, self._on_bytes = [path, *OPTIONS, f"--rsh={shell}"], on_bytes
        self._slots = threading.Semaphore(MOST_AT_ONCE)
        self._starting, self._closed = threading.Lock(), False
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._closed = True
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait()

    def upload(self, host: str, paths: Sequence[str], target: str, options: Sequence[str]) -> None:
        # With the "old" arguments, every version of rsync leaves the quoting for the host's shell to its caller.
        self._run(paths, [*options, "/", f"{host}:{shlex.quote(target)}"], old_arguments=True)

    def download(self, host: str, paths: Sequence[str], target: str, options: Sequence[str]) -> None:
        self._run(paths, [*options, f"{host}:/", target if target.startswith("/") else f"./{target}"])

    def _run(self, paths: Sequence[str], arguments: list[str], old_arguments: bool = False) -> None:
        env = {**os.environ, "RSYNC_OLD_ARGS": str(int(old_arguments)), "RSYNC_PROTECT_ARGS": "0"}
        with self._slots, tempfile.TemporaryFile() as listing:
            listing.write(b"\0".join(map(os.fsencode, paths)))
            listing.seek(0)
            with self._starting:
                if self._closed:
                    raise Refused("the copy was interrupted")
                process = subprocess.Popen(
                    [*self._argv, "--files-from=-", *arguments],
                    stdin=listing,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=env,
                    start_new_session=True,
                )
                self._processes.append(process)
            with process:
                said = self._follow(process)
        if process.returncode:
            raise (Unreachable if process.returncode == openssh.FAILED else Refused)(said)

    def _follow(self, process: subprocess.Popen[bytes]) -> str:
        """Report progress until rsync ends. Returns the first of its other lines, which are its errors."""
        assert process.stdout
        done, said = 0, list[str]()
        for line in _lines(process.stdout.fileno()):
            if progress := re.match(r" *(\d+) +\d+%", line):
                self._on_bytes(int(progress[1]) - done)
                done = int(progress[1])
            elif line.strip() and len(said) < 5:
                said.append(line.strip())
        return "\n".join(said)


def _lines(pipe: int) -> Iterator[str]:
    """rsync ends its lines of progress with a carriage return."""
    rest = b""
    while chunk := os.read(pipe, 1 << 16):
        *lines, rest = re.split(rb"[\r\n]", rest + chunk)
        yield from (line.decode(errors="backslashreplace") for line in lines)
        time.sleep(READ_EVERY)
    yield rest.decode(errors="backslashreplace")
