"""What every kind of machine can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common.errors import UsageError
from launcher.machines.kinds import traits_of


class Guard(NamedTuple):
    """What a replacement calls between its steps, since it can take an hour and no lock keeps others out."""

    check: Callable[[], None]  # before each change; raises if the machines were released or another watcher took over
    announce: Callable[[Cluster], None]  # before machines are made, with what they are going to be
    tries_again: bool = False  # after an outage, as a watcher does, so that requests can keep their places in line


@dataclass(frozen=True, kw_only=True)
class Move:
    """A watcher's decision that GPU VMs, or the slices that are left, have waited long enough for the rest."""

    keep: tuple[int, ...] = ()  # the hosts whose boot disks hold files that exist nowhere else
    tag: str = ""  # tells this move's copies of those disks from another's, so that a repeated move makes each once


class Machines(ABC):
    """One stack's machines, through the API of whoever runs them. Every call can be repeated.

    Where that API gives no answer, a call raises `Unavailable`.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.traits = cluster, traits_of(cluster)

    @abstractmethod
    def observe(self) -> Observed:
        """The live state, within about 30 seconds. No answer is the state UNKNOWN, not an error."""

    @abstractmethod
    def host_keys(self) -> list[str]:
        """Each host's 'ssh-ed25519 BASE64', in host order. Waits a bounded time for new machines to publish them."""

    @abstractmethod
    def authorize(self, public_key: str) -> None:
        """Let this key log in, keeping all other keys. It may take a minute to reach the hosts."""

    @abstractmethod
    def start(self) -> None:
        """Start the machines that are stopped, leave the others alone, and wait. May raise `NoCapacity`."""

    @abstractmethod
    def stop(self) -> None:
        """Stop all machines, keeping their disks, and wait. Raises `UsageError` with the reason where they can't."""

    @abstractmethod
    def replace(self, guard: Guard, move: Move | None) -> Cluster:
        """Bring back machines that were lost, and return what and where they are now."""

    @abstractmethod
    def discard(self) -> None:
        """Give up machines that are broken or not needed for now, in such a way that `replace` brings them back."""

    @abstractmethod
    def delete(self) -> None:
        """Delete the machines with their disks, wherever they are, and confirm that none is left."""

    def are_off(self, observed: Observed) -> bool:
        """Whether it is certain that no host runs."""
        states = (MachineState.MISSING, MachineState.STOPPED, MachineState.PREEMPTED)
        return observed.state in states and not observed.billing

    def can_be_started(self, observed: Observed) -> bool:
        """Whether the machines are off and still have their disks."""
        preempted = observed.state is MachineState.PREEMPTED
        return observed.state is MachineState.STOPPED or (preempted and self.traits.keeps_disk)

    def check_stoppable(self) -> None:  # noqa: B027
        """Raises `UsageError` with the reason where these machines cannot be stopped and started."""

    def check_replaceable(self) -> None:  # noqa: B027
        """Raises with the remedy where this user's watcher could not bring these machines back."""

    def stop_waiting(self, for_good: bool = True) -> None:  # noqa: B027
        """Withdraw the requests that wait in line. `for_good` also ends the wait of whoever filed them."""

    def proxy_commands(self, hosts: Sequence[Host]) -> list[list[str]] | None:
        """For each host, a command whose stdin and stdout reach its sshd. None where hosts are reached directly."""
        return None

    def limits_failure(self) -> str | None:
        """Why the stack's limits are not being carried out, and the remedy. None if nothing shows a fault."""
        return None

    def hurry_check(self) -> None:  # noqa: B027
        """Have the limits and the queue checked now, where that is otherwise done once a minute."""

    def preemptible_hosts(self) -> list[int]:
        """The running hosts that `preempt` can take."""
        raise UsageError(f"Only a local stack can be preempted on purpose, and {self.cluster.stack} is in the cloud.")

    def preempt(self, hosts: Sequence[int], notice: float) -> None:
        """Do to some of the `preemptible_hosts` what Google does to spot machines, after `notice` seconds' warning."""
        raise NotImplementedError
