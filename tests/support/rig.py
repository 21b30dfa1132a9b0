"""A project as `tpus init` writes it, with its own homes and Pulumi state, for end-to-end tests.

with Rig(tmp_path) as rig:
    rig.configure("local", hosts=3)
    rig.up("local")
    rig.tpus("status", "-s", "local").stdout
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import yaml

from launcher.cluster import Cluster
from launcher.common.records import decode
from launcher.machines.local.pod import Pod
from launcher.project import scaffold
from launcher.project.root import Project
from launcher.pulumi.stack import PulumiStack
from tests.standins import mounts

CHECKOUT = Path(__file__).resolve().parents[2]
LAUNCHER = (sys.executable, "-m", "launcher")


def wait_for(condition, timeout=60):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.05)
    return value


class Rig:
    def __init__(self, folder, env=None):
        """`env` adds variables, such as the stand-in cloud's."""
        self.folder = Path(folder).resolve()
        self.root = self.folder / "my project"
        self.home = self.folder / "launcher home"
        self.bucket = self.home / "bucket"
        self.state = self.folder / "state"
        self.state.mkdir(parents=True)
        scaffold.write(Project(self.root, self.root))
        self.own_env = {
            **(env or {}),
            "LAUNCHER_HOME": str(self.home),
            "PULUMI_HOME": str(self.folder / "pulumi home"),
            "PULUMI_BACKEND_URL": f"file://{self.state}",
            "PULUMI_CONFIG_PASSPHRASE": "",
        }
        self.env = {**os.environ, **self.own_env}
        self.created = set()
        if "STORAGE_EMULATOR_HOST" in self.own_env and not mounts.can_mount():
            for file in self.root.glob("stacks/*.yaml"):
                if "accelerator" in (text := file.read_text()) and "accelerator: local" not in text:
                    self.configure(file.stem.removeprefix("Pulumi."), mountBucket=False)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """End what `popen` started and every local host, whatever state the stacks are in."""
        for process in self._started:
            self.kill(process)
        for folder in self.home.glob("hosts/*/"):
            Pod(folder).remove()

    def configure(self, stack, **config):
        """Set keys in a stack's file, making it if need be. None removes a key."""
        file = self.root / "stacks" / f"Pulumi.{stack}.yaml"
        settings = yaml.safe_load(file.read_text()) if file.exists() else {"config": {}}
        if not file.exists() and config.get("accelerator", "local") != "local" and not mounts.can_mount():
            config.setdefault("mountBucket", False)
        for key, value in config.items():
            settings["config"].pop(key, None)
            settings["config"][key if ":" in key else f"tpu-stacks:{key}"] = value
        settings["config"] = {key: value for key, value in settings["config"].items() if value is not None}
        file.write_text(yaml.safe_dump(settings))

    def run(self, *argv, check=True, env=None, cwd=None, input="", timeout=240):
        done = subprocess.run(
            [str(word) for word in argv],
            cwd=cwd or self.root,
            env={**self.env, **(env or {})},
            input=input,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
        assert not check or done.returncode == 0, f"{argv} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"
        return done

    def pulumi(self, *words, **options):
        """A bare Pulumi command. A stack that it names with -s is created on first use."""
        if "-s" in words:
            self.create(words[words.index("-s") + 1])
        return self.run("pulumi", "--non-interactive", *words, **options)

    def create(self, stack):
        if stack not in self.created:
            with self.active():
                self.stack(stack).ensure_exists()
            self.created.add(stack)

    def up(self, stack="local", **options):
        return self.pulumi("up", "-yf", "-s", stack, **options)

    def destroy(self, stack="local", **options):
        return self.pulumi("destroy", "-yf", "-s", stack, **options)

    def outputs(self, stack):
        return json.loads(self.pulumi("stack", "output", "--json", "-s", stack).stdout)

    def exported(self, stack):
        """The cluster as Pulumi's output has it, where `cluster` gives the launcher's view."""
        return decode(json.dumps(self.outputs(stack)["cluster"]).encode(), Cluster, stack)

    def tpus(self, *words, **options):
        return self.run(*LAUNCHER, *words, **options)

    def json(self, *words, **options):
        at = words.index("--") if "--" in words else len(words)
        return json.loads(self.tpus(*words[:at], "--json", *words[at:], **options).stdout)

    def popen(self, *argv, env=None, **options):
        """Start a command in its own process group; a first word `tpus` means the launcher. Output is in `.stdout`."""
        argv = [*LAUNCHER, *argv[1:]] if argv[0] == "tpus" else argv
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            [str(word) for word in argv],
            env={**self.env, **(env or {})},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored if pytest is a background job
            **{"cwd": self.root, **defaults, **options},
        )
        self._started.append(process)
        return process

    def freeze(self, process):
        """Halt a command with all that it has started."""
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                member.suspend()

    def kill(self, process, spare=""):
        """SIGKILL a command with all under it, as a power cut would. Hosts live on, and a module named in `spare`."""
        with suppress(psutil.Error):
            if process.poll() is None:
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
                spared = {p for member in family if _is_host(member) for p in [member, *member.children(True)]}
                for member in family:
                    with suppress(psutil.Error):
                        if member not in spared and not (spare and spare in member.cmdline()):
                            member.kill()
        process.wait()

    @contextmanager
    def active(self):
        """Gives this process the rig's environment, for calling workflows directly."""
        with mock.patch.dict(os.environ, self.env):
            yield

    def stack(self, name="local"):
        """For use inside `active`."""
        return PulumiStack(Project.find(self.root), name)

    def cluster(self, name="local"):
        with self.active():
            return self.stack(name).cluster()


def _is_host(process):
    with suppress(psutil.Error):
        return process.name().startswith("sshd") or "launcher.machines.local.limits" in process.cmdline()
    return False
