"""All our machines, in the cloud and on this computer, whether or not a stack knows them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from launcher.base_output import Base
from launcher.cluster import Cluster
from launcher.common import clock
from launcher.common.errors import LauncherError
from launcher.common.home import home
from launcher.common.progress import log
from launcher.common.records import Value
from launcher.google.access import default_project
from launcher.machines import lifecycle
from launcher.machines.local.pod import Pod
from launcher.project.root import Project
from launcher.pulumi.backend import Backend
from launcher.pulumi.stack import PulumiStack, listed
from launcher.pulumi.state import State


class Machine(Value, frozen=True, kw_only=True):
    kind: str  # node, queued, group, vm, disk or local
    name: str
    stack: str
    project: str
    zone: str
    accelerator: str
    state: str
    age_seconds: float
    hourly_usd: float | None  # what it bills now; None is unknown
    owned: bool  # whether a stack holds it, so that destroying the stack removes it
    mine: bool  # whether it was made from this Pulumi state


class Listing(Value, frozen=True, kw_only=True):
    machines: tuple[Machine, ...]
    problems: tuple[str, ...]  # why the list may be incomplete


def list_machines(project: Project, gcp_project: str | None = None) -> Listing:
    """`gcp_project` None means those of the base stacks, else the one in Google's variables."""
    backend = Backend.of(project)
    states = states_up(project, backend)
    for state in states.values():
        if state.damage:
            log.warning("%s", state.damage)
    mine = set(states)
    if not backend.is_service:
        mine |= {backend.owner(name) for name in {*project.stack_names(), *listed(project, backend)}}
    bases = [base for state in states.values() if (base := state.base)]
    machines, problems = list(_local(states, mine)), []
    for name in [gcp_project] if gcp_project else known_projects(states.values()):
        found, problem = _cloud(name, states, mine, bases)
        machines += found
        problems += problem
    return Listing(machines=tuple(machines), problems=tuple(problems))


def states_up(project: Project, backend: Backend) -> dict[str, State]:
    """Of the stacks that have resources, by owner."""
    stacks = [PulumiStack(project, name, backend) for name in listed(project, backend, only_up=True)]
    return {stack.owner: stack.salvaged_state() for stack in stacks}


def known_projects(states: Iterable[State]) -> list[str]:
    """The GCP projects of the stacks, else the one in Google's variables."""
    if projects := {project for state in states if (project := state.base.project if state.base else state.project)}:
        return sorted(projects)
    return [name] if (name := default_project()) else []


def _local(states: dict[str, State], mine: set[str]) -> Iterator[Machine]:
    for folder in sorted(home().glob("hosts/*/")):
        pod = Pod(folder)
        if cluster := pod.cluster():
            observed = pod.observe()
            known = cluster.owner in states and bool(states[cluster.owner].machines)
            yield Machine(
                kind="local",
                name=folder.name,
                stack=cluster.stack,
                project="",
                zone="",
                accelerator=cluster.accelerator,
                state=observed.state.upper(),
                age_seconds=clock.now() - cluster.lease.opened,
                hourly_usd=(cluster.price.hourly or 0.0) * observed.billing,
                owned=known or (cluster.owner not in mine and _published(cluster.store, cluster.owner) is not None),
                mine=cluster.owner in mine,
            )


def _published(bucket: str, owner: str) -> Cluster | None:
    with suppress(LauncherError):
        return lifecycle.published(bucket, owner)
    return None


def _cloud(
    project: str, states: dict[str, State], mine: set[str], bases: list[Base]
) -> tuple[list[Machine], list[str]]:
    from launcher.machines import inventory

    @cache
    def cluster_of(owner: str) -> Cluster | None:
        """A teammate's stack is known by the copy of its output in the shared bucket."""
        if owner in mine:
            return lifecycle.current(cluster) if owner in states and (cluster := states[owner].cluster) else None
        return next(filter(None, (_published(base.store, owner) for base in bases)), None)

    try:
        found, problems = inventory.find(project), []
    except inventory.Incomplete as error:
        found, problems = error.found, [str(error)]
    machines = []
    for item in sorted(found, key=lambda each: (each.stack, each.name, each.kind)):
        cluster = cluster_of(item.owner)
        is_of_lease = cluster is not None and cluster.lease.id == item.lease
        held = is_of_lease and cluster is not None and item.zone == cluster.zone
        is_racing = is_of_lease and cluster is not None and any(it.place == item.place for it in cluster.candidates)
        hourly = item.hourly if item.bills else 0.0
        if cluster and held and item.is_running and item.accelerator == cluster.accelerator:
            hourly = cluster.price.hourly  # with hourlyRate, if the stack sets it
            hourly = hourly and hourly / (len(cluster.hosts) if item.kind == "vm" else cluster.slices)
        owned = held or is_racing or item.is_among(states.get(item.owner, State({})).paths)
        machines.append(
            Machine(
                kind=item.kind,
                name=item.name,
                stack=item.stack,
                project=project,
                zone=item.zone,
                accelerator=item.accelerator if item.is_machine else "",
                state=item.state,
                age_seconds=clock.now() - item.created,
                hourly_usd=hourly,
                owned=owned or (cluster is not None and item.is_kept_disk),
                mine=item.owner in mine,
            )
        )
    return machines, problems
