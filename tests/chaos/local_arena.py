"""The arena of the `local` cases: hosts behind relays and shims, and disks that can fill up."""

import os
import shlex
import shutil
import subprocess
from contextlib import suppress

from launcher.host.layout import HostPaths
from launcher.machines.local.pod import Pod, pod_folder
from launcher.ssh import identity
from tests.chaos.arena import HOSTS, Arena, command_line, empty, lines_of, private_mounts
from tests.chaos.relay import Relay

# Stands before tar and uv on a host, so that a sync or a set-up can be held in the middle.
SHIM = """#!/bin/sh
case "$PWD $*" in
*/spares/*) name=none ;;
*"/work --no-same-owner"*) name=unpack ;;
*" --no-same-owner"*) name=code ;;
*" -xzf - "*) name=agent ;;
*" pip compile "*) name=resolve ;;
*" pip install "*) name=install ;;
esac
gate={stage}/gate-$name-{host}
[ -e "$gate" ] && : >{stage}/at-$name
while [ -e "$gate" ]; do sleep 0.1; done
exec {program} "$@"
"""
# Moves the clock of the launcher and of Pulumi's Python by the seconds in a file.
CLOCK = """
import sys, time
true_time = time.time
def wrong_time():
    if sys._getframe(1).f_globals.get("__name__", "").startswith("grpc"):
        return true_time()  # its C core reads the system's clock, and would wait out the difference
    try:
        with open({file!r}) as file:
            return true_time() + float(file.read() or 0)
    except FileNotFoundError:
        return true_time()
time.time = wrong_time
"""
# In the launcher, a replacement or a teardown fails once for each error file, and new hosts wait for their shims.
MACHINES = """
import pathlib, sys
if sys.orig_argv[1:3] == ["-m", "launcher"]:
    from launcher.common.errors import LauncherError
    from launcher.machines.local.machines import LocalMachines
    stage = pathlib.Path({stage!r})

    def fail_if_told():
        for error in stage.glob("error-*"):
            error.unlink()
            raise LauncherError("the flux capacitor is sulking")

    def replace(self, *arguments, replace=LocalMachines.replace):
        fail_if_told()
        cluster = replace(self, *arguments)
        while (generation := self.pod.observe().generation) and not (stage / f"fitted-{{generation}}").exists():
            time.sleep(0.02)
        return cluster

    def delete(self, delete=LocalMachines.delete):
        fail_if_told()
        delete(self)

    LocalMachines.replace, LocalMachines.delete = replace, delete
"""


class LocalArena(Arena):
    def __init__(self, folder):
        super().__init__(folder)
        rig, self.disk = self.rig, self.rig.folder / "disk"
        for each in (self.disk, rig.bucket):
            each.mkdir(parents=True)
        mount = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs"]
        self.can_fill = private_mounts() and not any(
            subprocess.run([*mount, each], capture_output=True).returncode for each in (self.disk, rig.bucket)
        )
        (self.shims / "sitecustomize.py").write_text(
            CLOCK.format(file=str(self.stage / "clock")) + MACHINES.format(stage=str(self.stage))
        )
        rig.configure("local", hosts=HOSTS, hourlyRate=3600)
        rig.create("local")
        self.pod = Pod(pod_folder("local", rig.stack().owner))  # this gives the state its id, which every case keeps
        self._keep("down")
        rig.up("local")
        self.terms = self.pod.cluster()
        self._keep("up")
        self.relays, self.locks = [], []
        self.clear()

    def _keep(self, name):
        for folder in (self.rig.state, self.rig.bucket):
            shutil.copytree(folder, self.rig.folder / name / folder.name)

    def reset(self, case):
        rig, up = self.rig, case.moment != "creating"
        for folder in (self.disk, rig.state, rig.bucket):
            empty(folder)
        for folder in (rig.state, rig.bucket):
            shutil.copytree(rig.folder / ("up" if up else "down") / folder.name, folder, dirs_exist_ok=True)
        self.generation, self.full, self.small_disk = "", None, None
        self.begin(str(rig.bucket))
        if up:
            self.pod.create(self.terms, HOSTS, identity.public_key())

    def clear(self):
        self.close_relays()
        self.unlock()
        super().clear()
        self.pod.remove()

    def logs(self):
        return lines_of(self.pod.folder / "limits.log")

    def still_billing(self, case):
        if case.down and (self.pod.folder.exists() or not self.rig.stack().state().is_empty):
            yield "the stack is still up"

    def strays(self, case):
        """Hosts that are still up have their sshd and the process that holds their limits, and nothing else."""
        self.close_relays()
        lines = [command_line(process) for process in self.processes()]
        return [line for line in lines if case.down or not ("[listener]" in line or "machines.local.limits" in line)]

    def close_relays(self):
        for relay in self.relays:
            relay.close()
        self.relays = []

    def unlock(self):
        while self.locks:
            os.close(self.locks.pop())

    def paths(self, host):
        return HostPaths(self.pod.hosts(HOSTS)[host].home)

    def _tend(self):
        with suppress(OSError):  # the hosts are on their way in or out
            if (generation := self.pod.generation.read_text()) != self.generation:
                self._fit_hosts()
                self.generation = generation
                (self.stage / f"fitted-{generation}").touch()
        super()._tend()
        if self.full:
            self.fill(self.full)
        self._reap()

    def _fit_hosts(self):
        """New hosts get their shims and relays before the launcher reaches them."""
        self.close_relays()
        for index, host in enumerate(self.pod.hosts(HOSTS)):
            for name in ("tar", "uv"):
                shim = host.folder / "bin" / name
                program = shim.resolve() if shim.is_symlink() else shutil.which(name)
                stage, program = shlex.quote(str(self.stage)), shlex.quote(str(program))
                _swap(shim, SHIM.format(stage=stage, host=index, program=program))
            self.relays.append(Relay(host.port))
            _swap(host.folder / "port", str(self.relays[-1].port))
            if index == self.small_disk:
                empty(self.disk)
                self.paths(index).root.symlink_to(self.disk)

    def fill(self, disk):
        """Use up the disk, and whatever becomes free on it, until `make_room`."""
        self.full = disk
        with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
            while file.write(bytes(1 << 16)):
                pass

    def make_room(self):
        (self.full / "filler").unlink()
        self.full = None


def _swap(path, text):
    draft = path.with_suffix(".new")
    draft.write_text(text)
    draft.chmod(0o755)
    draft.replace(path)
