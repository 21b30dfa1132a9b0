"""Where cases run, one after another: a project and a stack that are put back as they were before each.

An arena belongs to one process, which adopts all orphans below it. So its descendants are exactly the processes of the
case, and no others are ever signalled.
"""

import os
import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.bucket import open_bucket
from launcher.history.journal import Journal
from launcher.host.processes import adopt_orphans
from tests.support.rig import Rig

HOSTS, RUN = 3, "chaos"
BOUND = 420  # seconds for a whole case, on a busy computer


class Wrong(Exception):
    """The product broke a promise."""


def private_mounts():
    """Whether this process may mount. What it mounts is hidden from the rest of the computer, and goes with it."""
    try:
        os.unshare(os.CLONE_NEWNS)
    except (OSError, AttributeError):
        return False
    return subprocess.run(["mount", "--make-rprivate", "/"], capture_output=True).returncode == 0


def empty(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for entry in folder.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


class Arena:
    """`LocalArena` and `CloudArena` add the machines, with `reset`, `logs`, `still_billing` and `strays`."""

    hosts = HOSTS

    def __init__(self, folder, env=None):
        adopt_orphans()
        self.rig = rig = Rig(folder, env)
        os.environ.update(rig.env)
        self.stage, self.code, self.shims = (rig.folder / name for name in ("stage", "code", "shims"))
        for each in (self.stage, self.code, self.shims):
            each.mkdir()
        shutil.copy(Path(__file__).with_name("job.py"), self.code)
        self.commands, self.timers = [], []

    def begin(self, bucket_url):
        for folder in (self.stage, self.rig.home / "cache", self.rig.root / "collected"):
            empty(folder)
        self.timers, self.journal = [], Journal(open_bucket(bucket_url), RUN)
        self.give_up = time.monotonic() + BOUND

    def clear(self):
        """End whatever is left of a case."""
        while left := self.processes():
            send(left, psutil.Process.kill)
            time.sleep(0.02)
        for command in self.commands:
            command.wait()
        self.commands = []
        self._reap()

    def processes(self):
        return [each for each in psutil.Process().children(recursive=True) if is_alive(each)]

    def tpus(self, *words):
        path = self.stage / f"command-{len(self.commands)}.log"
        with path.open("w") as log:
            print("$ tpus", shlex.join(map(str, words)), file=log, flush=True)
            command = self.rig.popen("tpus", *words, stdout=log, env={"PYTHONPATH": str(self.shims)})
        command.said = lambda: path.read_text(errors="replace")
        self.commands.append(command)
        return command

    def events(self, kind=object):
        return [event for event in self.journal.refresh().events if isinstance(event, kind)]

    def when(self, condition, act):
        self.timers.append((condition, act))

    def after(self, seconds, act):
        due = time.monotonic() + seconds
        self.when(lambda: time.monotonic() >= due, act)

    def until(self, condition, what):
        """The condition's first true value. The arena is tended only while this waits."""
        while True:
            self._tend()
            if value := condition():
                return value
            if time.monotonic() > self.give_up:
                raise Wrong(f"after {BOUND} s, still waiting for {what}")
            time.sleep(0.05)

    def pause(self, seconds):
        due = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= due, "time to pass")

    def _tend(self):
        for timer in list(self.timers):
            if timer[0]():
                self.timers.remove(timer)
                timer[1]()

    def _reap(self):
        started = {command.pid for command in self.commands if command.poll() is None}
        while True:
            try:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return
            if ended is None or ended.si_pid in started:
                return
            os.waitpid(ended.si_pid, 0)


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def command_line(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def send(processes, signal):
    for process in processes:
        with suppress(psutil.Error):
            signal(process)
