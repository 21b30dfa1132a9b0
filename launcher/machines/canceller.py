"""A process that cancels the requests which another leaves behind, since that one can be killed outright.

It is told the list again at each change, and acts on the last one when its pipe closes.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Self

from launcher.cluster import INSIDE_VARIABLE
from launcher.common.errors import LauncherError
from launcher.google import api
from launcher.machines import inventory
from launcher.machines.found import Found
from launcher.machines.race import PROVISIONING_TIME

RUNNING = ("ACTIVE", "RUNNING", "STABLE", "ACTIVE_DEGRADED", "REACTIVATING")  # of queued requests, VMs and groups
UNSEEN = -1.0  # in place of the time at which a request was filed


class Canceller:
    def __init__(self) -> None:
        self.requests: dict[str, tuple[float, bool]] = {}  # by path: when it was filed, and whether it has lost
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process and self.process.stdin:
            with suppress(OSError):
                self.process.stdin.close()
            if not self.requests:
                self.process.kill()
                self.process.wait()

    def add(self, request: Found, has_lost: bool = False) -> None:
        if self.requests.get(request.path) != (entry := (request.created, has_lost)):
            self.requests[request.path] = entry
            self._tell()

    def add_unseen(self, *paths: str) -> None:
        """Requests that may have been filed just before Google stopped answering."""
        self.requests = dict.fromkeys(paths, (UNSEEN, False)) | self.requests
        self._tell()

    def forget(self, *paths: str) -> None:
        if [self.requests.pop(path) for path in paths if path in self.requests]:
            self._tell()

    def _tell(self) -> None:
        if os.environ.get(INSIDE_VARIABLE):  # it would die with the cloud watcher, whose successor goes on waiting
            return
        if self.process is None:
            argv, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
            self.process = subprocess.Popen(
                argv, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            )
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.write(json.dumps(self.requests).encode() + b"\n")


def _cancel(path: str, created: float, has_lost: bool) -> None:
    """Only that very request. One that runs already, and has not lost, may have a job on it.

    Of those that were never seen, only a group that waits is cancelled, since all others expire by themselves.
    """
    for _ in api.rounds(PROVISIONING_TIME, longest_pause=60):
        with suppress(LauncherError):
            request = inventory.look_up(path)
            if request is None or (request.state in RUNNING and not has_lost):
                return
            if request.created != created and (created, request.state) != (UNSEEN, "WAITING"):
                return
            if inventory.ask_to_delete(request):
                return


if __name__ == "__main__":
    lines = ["{}", *(line for line in sys.stdin if line.endswith("\n"))]
    inventory.in_parallel(lambda entry: _cancel(entry[0], *entry[1]), json.loads(lines[-1]).items())
