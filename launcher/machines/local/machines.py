"""The machines of a `local` stack, behind the interface that all kinds share."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.cluster import Cluster, Observed
from launcher.common.errors import StackNotUp
from launcher.machines.interface import Guard, Machines, Move
from launcher.machines.local.pod import Pod
from launcher.ssh import identity


class LocalMachines(Machines):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.pod = Pod(Path(cluster.name))

    def observe(self) -> Observed:
        return self.pod.observe()

    def host_keys(self) -> list[str]:
        with suppress(FileNotFoundError):
            if keys := [host.host_key for host in self.pod.hosts()]:
                return keys
        raise StackNotUp(f"Hosts of {self.cluster.stack} are gone. Create them with: tpus up -s {self.cluster.stack}")

    def authorize(self, public_key: str) -> None:
        for host in self.pod.hosts():
            if host.is_running():
                host.authorize(public_key)

    def start(self) -> None:
        self.pod.start()

    def stop(self) -> None:
        self.pod.stop()

    def discard(self) -> None:
        self.pod.preempt(range(len(self.pod.hosts())), self.observe().generation)

    def replace(self, guard: Guard, move: Move | None) -> Cluster:
        guard.check()
        guard.announce(self.cluster)
        count, size, alive = len(self.cluster.hosts), self.cluster.hosts_per_slice, self.preemptible_hosts()
        lost_slices = {index // size for index in range(count) if index not in alive}
        if len(lost_slices) < self.cluster.slices and self.cluster.slices > 1:
            self.pod.replace_hosts([i for i in range(count) if i // size in lost_slices], identity.public_key())
        else:
            self.pod.create(self.cluster, count, identity.public_key())
        return self.cluster

    def delete(self) -> None:
        self.pod.remove()

    def are_off(self, observed: Observed) -> bool:
        """A local stack stops billing when one host is lost, though the others live on."""
        return not self.preemptible_hosts()

    def preemptible_hosts(self) -> list[int]:
        return [index for index, host in enumerate(self.pod.hosts()) if host.is_running()]

    def preempt(self, hosts: Sequence[int], notice: float) -> None:
        generation = self.observe().generation
        if notice:
            self.pod.give_notice(hosts)
            time.sleep(notice)
        self.pod.preempt(hosts, generation)
