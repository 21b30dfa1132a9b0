"""Which hosts a hands-on command uses, and which folder on them."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from launcher.cluster import Cluster, HostChoice
from launcher.common.errors import UsageError, suggestion
from launcher.common.phrases import named_hosts
from launcher.common.progress import OnProgress, log, phase
from launcher.common.units import duration
from launcher.host import peers
from launcher.host.text import pack
from launcher.machines import traits_of
from launcher.machines.connect import connect, hosts_of, slices_of
from launcher.ssh.fleet import Fleet, FleetError
from launcher.ssh.link import Link
from launcher.ssh.stream import ask

Folder = Literal["run", "synced", "home"]
FOLDERS = ("run", "synced", "home")
LISTING_TIMEOUT = 900.0  # seconds for a host to walk a large folder
ENTER_TIMEOUT = 600.0  # seconds; the project's own packages may have to be built


def one_host(cluster: Cluster, choice: HostChoice, what: str) -> int:
    first, *others = hosts_of(cluster, choice, [0])
    if others:
        raise UsageError(f"{what} reaches one host. Give its number, as in: --host {first}")
    return first


def check_folder(folder: str | None) -> None:
    if folder not in (None, *FOLDERS):
        raise UsageError(f"--in takes run, synced or home.{suggestion(str(folder).lower(), FOLDERS)}")


def grouped[T](values: Mapping[int, T]) -> dict[T, list[int]]:
    groups = defaultdict(list)
    for host, value in sorted(values.items()):
        groups[value].append(host)
    return groups


def readable(path: str) -> str:
    """The path with escapes for bytes that are not UTF-8, which neither JSON nor a terminal takes."""
    return os.fsencode(path).decode(errors="backslashreplace")


def byte_counter(total: int, on_progress: OnProgress | None) -> Callable[[int], None]:
    """A function with which several threads add up the bytes that they have sent."""
    lock, done = threading.Lock(), 0

    def add(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            if on_progress:
                on_progress(done, max(total, done))

    return add


def connect_and_ask(
    cluster: Cluster, hosts: list[int], doing: str, function: str, timeout: float = 60, **arguments: object
) -> tuple[Fleet, dict[int, Any]]:
    """Connect to the hosts, and call a function of the package `host` on each. Returns the answers by host."""
    return _connect(cluster, hosts, doing, lambda link: ask(link, function, timeout, **arguments))


def _connect(
    cluster: Cluster, hosts: list[int], doing: str, first: Callable[[Link], Any]
) -> tuple[Fleet, dict[int, Any]]:
    try:
        fleet, answers = connect(cluster, first, hosts=hosts)
    except FleetError as error:
        raise (FleetError(doing, error.failures, len(hosts)) if error.refused else error) from None
    return fleet, dict(zip(hosts, answers, strict=True))


def _describe(workdir: Mapping[str, Any], age: float) -> str:
    packages = "the packages of the latest setup" if workdir["packages"] else "no packages (add them with: tpus setup)"
    if workdir["kind"] == "run":
        newer = " For the packages set up since, first run: tpus sync" if workdir["newer_packages"] else ""
        return f"{workdir['shown']}, the code of run {workdir['run']}, with its environment.{newer}"
    if workdir["kind"] == "synced":
        more = f" and the variables of run {workdir['run']}" if workdir["run"] else ""
        return f"{workdir['shown']}, the code synced {duration(age)} ago, with {packages}{more}."
    return f"the home folder, with {packages}."


@dataclass
class ReadyHosts:
    """Hosts that are ready to start a command."""

    cluster: Cluster
    fleet: Fleet
    workdirs: dict[int, dict[str, Any]]  # by host

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fleet.close()

    def where(self) -> list[str]:
        """Hosts that differ only in the age of their code share a line."""
        lines = []
        for hosts in grouped({host: _describe(workdir, age=0) for host, workdir in self.workdirs.items()}).values():
            first = self.workdirs[hosts[0]]
            lines.append(f"on {named_hosts(hosts)} in {_describe(first, first['age'])}")
        return lines

    @cached_property
    def _slices(self) -> tuple[str, int] | None:
        return slices_of(self.cluster, self.fleet, next(iter(self.workdirs)))

    def variables(self, host: int, given: Mapping[str, str] | None = None) -> dict[str, str]:
        """The variables by which hosts find each other. A host keeps its number when only some are chosen."""
        address, port = self.fleet.hosts[0].internal_address, next(iter(self.workdirs.values()))["port"]
        position = address, port, len(self.fleet.hosts), host
        packed = {name: pack(value) for name, value in (given or {}).items()}
        ours = peers.for_launcher(*position) | peers.for_slices(self._slices, len(self.fleet.hosts), host)
        return peers.for_torch(*position) | packed | ours


def enter(cluster: Cluster, hosts: list[int], folder: Folder | None, look_only: bool = False) -> ReadyHosts:
    """Every chosen host gets ready, or none starts anything. `look_only` is for a dry run."""
    check_folder(folder)
    facts = {
        "platform": traits_of(cluster).platform,
        "store": cluster.store,
        "lease": cluster.lease.id,
        "mount": cluster.mount_bucket,
    }
    doing = "Entering the environment"

    def enter_host(link: Link) -> Any:
        return ask(
            link, "workdir.enter", ENTER_TIMEOUT, choice=folder, host=link.index, port=link.index == hosts[0], **facts
        )

    if look_only:
        return ReadyHosts(cluster, *connect_and_ask(cluster, hosts, doing, "workdir.find", choice=folder))
    with phase("Connecting", quiet=True):
        ready = ReadyHosts(cluster, *_connect(cluster, hosts, doing, enter_host))
    for line in ready.where():
        log.info("Running %s", line)
    return ready
