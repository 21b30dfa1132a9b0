"""Reaching a stack's hosts, with host keys pinned from the cloud's API.

Addresses and keys are kept between commands. That is safe without asking the cloud again: only the very
machine whose key was pinned can complete a handshake, and any failure sends us back to the API.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.cluster import INSIDE_VARIABLE, Cluster, Host, HostChoice, MachineState, Observed
from launcher.common.errors import StackNotUp, Unavailable, UsageError
from launcher.common.home import cache
from launcher.common.progress import log
from launcher.common.records import Value, encode
from launcher.host.files import write_atomically
from launcher.machines import machines_of, traits_of
from launcher.ssh.connection import KeyRefused, Unreachable, WrongHostKey
from launcher.ssh.fleet import Fleet, HostFailure, results
from launcher.ssh.identity import public_key
from launcher.ssh.link import Link

BOOT_TIMEOUT = 120.0  # seconds for a cloud host's sshd, or a new key, to arrive


class Pins(Value, frozen=True, kw_only=True):
    created: tuple[Host, ...]  # the hosts in the stack's output when these were read
    generation: str
    hosts: tuple[Host, ...]
    keys: tuple[str, ...]


def pins_file(cluster: Cluster) -> Path:
    return cache("pins", f"{cluster.owner}-{cluster.lease.id}")


def known_pins(cluster: Cluster) -> Pins | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        pins = msgspec.json.decode(pins_file(cluster).read_bytes(), type=Pins)
        return pins if pins.created == cluster.hosts else None
    return None


def require_ready(cluster: Cluster, observed: Observed) -> None:
    if observed.state == MachineState.UNKNOWN:
        raise Unavailable(f"The cloud gave no answer about {cluster.stack}: {observed.detail}")
    if observed.state != MachineState.READY:
        pending = observed.state == MachineState.PENDING
        advice = "Wait for them, and see: tpus status" if pending else "Bring them back with: tpus up"
        state = f"{observed.state.value} ({observed.detail})"
        raise StackNotUp(f"The machines of {cluster.stack} are {state}. {advice} -s {cluster.stack}")


def fresh_pins(cluster: Cluster) -> Pins:
    machines = machines_of(cluster)
    observed = machines.observe()
    require_ready(cluster, observed)
    keys = tuple(machines.host_keys())
    if len(keys) != len(observed.hosts):
        raise Unavailable(f"The machines of {cluster.stack} changed while their keys were read. Try again.")
    pins = Pins(created=cluster.hosts, generation=observed.generation, hosts=observed.hosts, keys=keys)
    write_atomically(pins_file(cluster), encode(pins))
    return pins


def _as_reached(cluster: Cluster, hosts: Sequence[Host]) -> tuple[Host, ...]:
    if os.environ.get(INSIDE_VARIABLE) and traits_of(cluster).is_ours:  # another's machine is on another network
        return tuple(msgspec.structs.replace(host, address=host.internal_address) for host in hosts)
    return tuple(hosts)


def fleet_from(cluster: Cluster, pins: Pins) -> Fleet:
    is_direct = cluster.external_ips or os.environ.get(INSIDE_VARIABLE)
    hosts = _as_reached(cluster, pins.hosts)
    proxies = None if is_direct else machines_of(cluster).proxy_commands(pins.hosts)
    return Fleet(hosts, cluster.user, pins.keys, proxies, cluster.store, backs_off=traits_of(cluster).is_cloud)


def let_in(cluster: Cluster) -> None:
    whose = "the cloud watcher's" if os.environ.get(INSIDE_VARIABLE) else "this computer's"
    log.info("Adding %s SSH key to the hosts of %s.", whose, cluster.stack)
    machines_of(cluster).authorize(public_key())


def connect[T](
    cluster: Cluster,
    first: Callable[[Link], T],
    fleet: Fleet | None = None,
    hosts: list[int] | None = None,
    outcomes: dict[int, T | HostFailure] | None = None,
) -> tuple[Fleet, list[T]]:
    """A fleet whose chosen hosts have all answered `first`, and their answers. `first` may run more than once.

    `outcomes` are those of a first try that the caller has made with `fleet`.
    """
    pins = known_pins(cluster)
    fleet = fleet or (fleet_from(cluster, pins) if pins else None)
    outcomes = outcomes or (fleet.each(first, hosts) if fleet else {})
    timeout, give_up, admitted = BOOT_TIMEOUT if traits_of(cluster).is_cloud else 2, None, False
    try:
        while fleet is None or (missed := [o for o in outcomes.values() if isinstance(o, Unreachable)]):
            if fleet and give_up is not None:
                if time.monotonic() > give_up or any(isinstance(failure, WrongHostKey) for failure in missed):
                    break
                if not admitted and any(isinstance(failure, KeyRefused) for failure in missed):
                    let_in(cluster)
                    admitted, give_up = True, time.monotonic() + timeout
                else:
                    time.sleep(3 if traits_of(cluster).is_cloud else 0.5)
            latest = fresh_pins(cluster)
            give_up = give_up or time.monotonic() + timeout  # from here, as new hosts take a while to publish keys
            if fleet is None or latest != pins or fleet.hosts != _as_reached(cluster, latest.hosts):
                if fleet:
                    fleet.close()
                pins, fleet, outcomes = latest, fleet_from(cluster, latest), {}
            again = [index for index, outcome in outcomes.items() if isinstance(outcome, Unreachable)]
            outcomes |= fleet.each(first, again or hosts)
        return fleet, results("Connecting", outcomes)
    except BaseException:
        if fleet:
            fleet.close()
        raise


def slices_of(cluster: Cluster, fleet: Fleet, reached: int = 0) -> tuple[str, int] | None:
    """The address at which the slices meet, and their number. None for a single slice.

    That is worker 0 of slice 0, which on Compute Engine need not be host 0. `reached` is a host that has answered.
    """
    if cluster.slices == 1:
        return None
    address = None
    if reached < cluster.hosts_per_slice and traits_of(cluster).is_cloud:
        (address,) = fleet.all("Finding worker 0", lambda link: link.call("first_worker"), [reached])
    return address or fleet.hosts[0].internal_address, cluster.slices


def choose_hosts(choice: str | int | None, count: int, default: list[int] | None = None) -> list[int]:
    """Host indices from `--host`: a number, several with commas, or all. With no choice: `default`, else all."""
    if choice is None:
        return list(range(count)) if default is None else default
    words = [word.strip() for word in str(choice).lower().split(",")]
    if words == ["all"]:
        return list(range(count))
    if not all(word.isdecimal() and int(word) < count for word in words):
        raise UsageError(f"There is no host {choice}. Give a number from 0 to {count - 1}, several as 0,1, or all.")
    return sorted(set(map(int, words)))


def hosts_of(cluster: Cluster, choice: HostChoice, default: list[int] | None = None) -> list[int]:
    if isinstance(choice, Iterable) and not isinstance(choice, str):
        choice = ",".join(map(str, choice))
    return choose_hosts(choice, len(cluster.hosts), default)
