"""A pod of loopback hosts, which a background process (`limits.py`) holds to its limits."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common import clock
from launcher.common.errors import StackNotUp
from launcher.common.home import home
from launcher.common.records import decode, encode
from launcher.host.files import locked, try_lock, write_atomically
from launcher.host.layout import HostPaths
from launcher.machines.local import sshd


def pod_folder(stack: str, owner: str) -> Path:
    return home() / "hosts" / f"{stack}-{owner}"


class Pod:
    """A folder with one subfolder for each host, and a few small files that say what state they are in."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.terms = folder / "terms.json"  # the Cluster whose limits are held
        self.generation = folder / "generation"  # written last: a random word, then the number of hosts
        self.stopped = folder / "stopped"
        self.preempted = folder / "preempted"
        self.limits_lock = folder / "keeper.lock"  # held by the process that holds the limits

    def changing(self) -> AbstractContextManager[None]:
        return locked(self.folder.parent / "lock")

    def hosts(self, count: int | None = None) -> list[sshd.SshHost]:
        """The first `count` hosts; by default, as many as the pod was made with."""
        if count is None:
            count = int((self._generation() or "0").split()[-1])
        return [sshd.SshHost(self.folder / str(index)) for index in range(count)]

    def cluster(self) -> Cluster | None:
        try:
            return decode(self.terms.read_bytes(), Cluster, str(self.terms))
        except FileNotFoundError:
            return None

    def observe(self) -> Observed:
        generation = self._generation()
        if not generation:
            return Observed(state=MachineState.MISSING, detail="deleted")
        hosts = self.hosts()
        addresses = tuple(
            Host(index=i, name=f"host-{i}", address=sshd.ADDRESS, internal_address=sshd.ADDRESS, port=host.port)
            for i, host in enumerate(hosts)
        )
        dead = [str(index) for index, host in enumerate(hosts) if not host.is_running()]
        if since := _modified(self.stopped):
            state, detail = MachineState.STOPPED, "stopped"
        elif (since := _modified(self.preempted)) or dead:
            state, detail = MachineState.PREEMPTED, f"lost host {', '.join(dead)}" if dead else "preempted"
        else:
            state, detail, since = MachineState.READY, "running", _modified(self.generation)
        billing = float(state is MachineState.READY)
        return Observed(
            state=state, detail=detail, generation=generation, hosts=addresses, billing=billing, since=since
        )

    def create(self, terms: Cluster, count: int, public_key: str) -> None:
        """Make new hosts, in place of anything that an interrupted call left."""
        with self.changing():
            self.erase()
            try:
                self.hold(terms)
                self._boot(count, [public_key])
            except BaseException:
                self.erase()
                raise

    def replace_hosts(self, indexes: Sequence[int], public_key: str) -> None:
        """The other hosts keep their processes and their disks."""
        with self.changing():
            hosts = self.hosts()
            sshd.remove([hosts[index] for index in indexes])
            self._boot(len(hosts), [public_key])
            self.preempted.unlink(missing_ok=True)

    def reserve(self, terms: Cluster) -> None:
        """A pod with no hosts yet, whose background process starts the watcher that makes them."""
        with self.changing():
            self.erase()
            self.hold(terms)

    def hold(self, terms: Cluster) -> None:
        """Have the background process hold these limits from now on."""
        from launcher.machines.local import processes

        write_atomically(self.terms, encode(terms))
        lock = try_lock(self.limits_lock)
        if lock is None:
            return
        argv = [sys.executable, "-P", "-m", "launcher.machines.local.limits", str(self.folder)]
        env = {**os.environ, processes.VARIABLE: str(self.folder)}
        with os.fdopen(lock) as held, (self.folder / "limits.log").open("ab") as log:
            process = subprocess.Popen(
                argv, stdin=held, stdout=log, stderr=log, env=env, cwd="/", start_new_session=True
            )
        processes.mark(process.pid, self.folder)

    def start(self) -> None:
        with self.changing():
            terms = self.cluster()
            if terms is None or not self._generation():
                raise StackNotUp("The local hosts are gone. Create them with: tpus up")
            if self.stopped.exists():
                self.hold(terms)
                self._boot(len(self.hosts()), [])

    def stop(self) -> None:
        with self.changing():
            if self.observe().state is MachineState.READY:
                self.stopped.touch()
            sshd.end(self.hosts())

    def give_notice(self, indexes: Sequence[int]) -> None:
        hosts = self.hosts()
        for index in indexes:
            write_atomically(HostPaths(hosts[index].home).notice, str(clock.now()).encode())

    def preempt(self, indexes: Sequence[int], generation: str) -> None:
        """Take these hosts away with their disks, unless the pod has been replaced meanwhile."""
        with self.changing():
            if self._generation() == generation:
                hosts = self.hosts()
                if not self.preempted.exists():
                    self.preempted.touch()
                sshd.remove([hosts[index] for index in indexes])

    def remove(self) -> None:
        if self.folder.exists():
            with self.changing():
                self.erase()

    def erase(self) -> None:
        """`remove`, for a caller who is already `changing` the pod."""
        from launcher.machines.local import processes

        folders = self._host_folders()
        self.generation.unlink(missing_ok=True)
        processes.end(self.folder)
        sshd.remove([sshd.SshHost(folder) for folder in folders])
        sshd.remove_tree(self.folder)

    def remove_hosts(self) -> None:
        """The pod stays, with its background process."""
        folders = self._host_folders()
        self.generation.unlink(missing_ok=True)
        sshd.remove([sshd.SshHost(folder) for folder in folders])

    def _host_folders(self) -> set[Path]:
        return {host.folder for host in self.hosts()} | set(self.folder.glob("[0-9]*"))

    def _boot(self, count: int, keys: list[str]) -> None:
        sshd.start(self.hosts(count), keys)
        write_atomically(self.generation, f"{os.urandom(6).hex()} {count}".encode())
        self.stopped.unlink(missing_ok=True)

    def _generation(self) -> str:
        with suppress(FileNotFoundError):
            return self.generation.read_text()
        return ""


def _modified(path: Path) -> float | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime
    return None
