"""A stack that is up, with a relay in front of its hosts, and the steps of a researcher's day on it."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from benchmarks import measure, source_tree
from benchmarks.measure import Sample
from benchmarks.relay import Relay
from launcher.common.records import encode
from launcher.host.files import is_locked
from launcher.host.layout import HostPaths
from launcher.machines import connect
from launcher.machines.local import processes, sshd
from launcher.machines.local.pod import Pod as LocalPod
from launcher.machines.local.sshd import SshHost, remove_tree
from tests.support.rig import LAUNCHER, Rig, wait_for

ROUND_TRIP = 0.04  # seconds


class Pod:
    """The job shows which version of the code it got, then lives until `finish`."""

    def __init__(self, rig: Rig, stack: str, hosts: list[SshHost], tree: Path) -> None:
        self.rig, self.stack, self.hosts, self.tree = rig, stack, hosts, tree
        self.env = {name: value for name, value in rig.env.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self.gate = rig.folder / "gate"
        os.mkfifo(self.gate)
        self.job = f"read v <{source_tree.EDITED}; printf $v >~/ran; : <{shlex.quote(str(self.gate))}"
        self.relay = Relay([host.port for host in hosts])
        (nothing := rig.folder / "nothing").mkdir()
        (nothing / "README").touch()
        self.tpus("train", "--no-jax", "--sync", nothing, "--", "true")  # installs the agent and an environment
        self.reach_through_relay()

    def reach_through_relay(self) -> None:
        """Change the addresses that the launcher remembers. It checks the hosts' keys as ever."""
        with self.rig.active():
            cluster = self.rig.stack(self.stack).cluster()
            pins = connect.fresh_pins(cluster)
            hosts = tuple(msgspec.structs.replace(host, port=self.relay.ports[host.index]) for host in pins.hosts)
            connect.pins_file(cluster).write_bytes(encode(msgspec.structs.replace(pins, hosts=hosts)))

    def tpus(self, command: str, *words: object, before: tuple[str, ...] = (), every_stack: bool = False) -> Sample:
        """`before` is a command that runs the launcher."""
        return self.run([*before, *LAUNCHER, command, *(() if every_stack else ("-s", self.stack)), *words])

    def run(self, argv: Sequence[object]) -> Sample:
        self.relay.reset()
        sample = measure.run(argv, self.rig.root, self.env)
        sample.connections, sample.ssh_bytes = self.relay.connections.copy(), self.relay.uploaded.total()
        return sample

    def launch(self, before: tuple[str, ...] = ()) -> Sample:
        """`train --detach`, which returns once the job has started on every host."""
        stored = self.stored()
        sample = self.tpus("train", "--detach", "--no-jax", "--sync", self.tree, "--", self.job, before=before)
        sample.bucket_bytes = sample.bucket_bytes or sum(size for _, size in self.stored() - stored)
        self.expect_job()
        return sample

    def stored(self) -> set[tuple[Path, int]]:
        """What launchers have put in a folder that serves as the bucket."""
        patterns = ("bundles/*", "summaries/*", "stacks/*/claims/*", "runs/*/events/*", "runs/*/watched.json")
        return {(path, path.stat().st_size) for pattern in patterns for path in self.rig.bucket.glob(pattern)}

    def expect_job(self) -> None:
        """A time counts only if every host ran the latest code."""
        wanted = (self.tree / source_tree.EDITED).read_text()
        for ran in (host.home / "ran" for host in self.hosts):
            wait_for(lambda ran=ran: ran.exists() and ran.read_text() == wanted)
            ran.unlink()

    def finish(self) -> None:
        """Let the job end, and wait until the hosts have tidied up, as they would while the researcher edits."""
        with self.gate.open("r+b", buffering=0):
            give_up = time.monotonic() + measure.TIME_LIMIT
            while self._is_busy():
                assert time.monotonic() < give_up, "the hosts are still busy"
                time.sleep(0.1)
        os.sync()  # the hosts share a disk, which would otherwise still be writing their copies of the tree

    def _is_busy(self) -> bool:
        with suppress(psutil.Error):
            return not all(process.name().startswith(("sshd", "gcsfuse")) for process in self._processes())
        return True

    def _processes(self) -> list[psutil.Process]:
        return processes.find(*(host.folder for host in self.hosts))

    def end_housekeeping(self) -> None:
        """Spare the benchmark the wait for copies that no launch will use."""
        for process in self._processes():
            with suppress(psutil.Error):
                if process.nice() == 19:
                    process.kill()

    def relaunch(self, before: tuple[str, ...] = ()) -> Sample:
        """After one edit."""
        self.finish()
        source_tree.edit(self.tree)
        return self.launch(before)

    def relaunch_at_once(self) -> Sample:
        """After one edit, with no pause: the job has only just ended, and the hosts have not tidied up."""
        with self.gate.open("r+b", buffering=0):
            source_tree.edit(self.tree)
            wait_for(lambda: not any(is_locked(HostPaths(host.home).job_lock) for host in self.hosts))
        return self.launch()

    def first_launch(self, before: tuple[str, ...] = ()) -> Sample:
        """With no trace of the code on this computer, in the bucket or on a host. The packages stay installed."""
        self.finish()
        for kind in ("digests", "bundles"):
            shutil.rmtree(self.rig.home / "cache" / kind, ignore_errors=True)
        for paths in (HostPaths(host.home) for host in self.hosts):
            remove_tree(paths.bundles)
            remove_tree(paths.spares)
            remove_tree(paths.runs)
        self.drop_bundles()
        return self.launch(before)

    def drop_bundles(self) -> None:
        remove_tree(self.rig.bucket / "bundles")

    def wipe(self) -> None:
        """Quicker than the stack's own teardown, which removes one host's files after another's."""
        sshd.end(self.hosts)
        homes = b"\0".join(bytes(host.home) for host in self.hosts)
        subprocess.run(["xargs", "-0", "-P", "4", "-n", "1", "rm", "-rf"], input=homes)

    def archive_size(self) -> int:
        return max(path.stat().st_size for path in HostPaths(self.hosts[0].home).bundles.iterdir())


@contextmanager
def local_pod(folder: Path, hosts: int, tree: Path, **config: object) -> Iterator[Pod]:
    with Rig(folder) as rig:
        rig.configure("local", hosts=hosts, **config)
        rig.up("local")
        pod = Pod(rig, "local", LocalPod(Path(rig.cluster().name)).hosts(), tree)
        try:
            yield pod
        finally:
            rig.tpus("kill", "-s", "local", check=False)  # else a background watcher would replace the wiped hosts
            pod.relay.close()
            pod.wipe()
