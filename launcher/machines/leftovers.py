"""Finding and deleting a stack's machines by their labels alone, for a teardown that can trust no record of them."""

from collections.abc import Mapping
from contextlib import suppress

from launcher.base_output import Base
from launcher.cluster import Lease
from launcher.common.errors import UsageError
from launcher.common.progress import log
from launcher.common.units import per_hour
from launcher.machines.config import ComputeConfig, parse
from launcher.machines.found import Found, note_unmetered
from launcher.machines.local.pod import Pod, pod_folder
from launcher.machines.planned import planned_cluster


def find_leftovers(stack: str, owner: str, project: str, settings: Mapping[str, object]) -> list[Found]:
    """`settings` are those of the last `up`. They tell where to look if the list of all zones fails."""
    from launcher.machines import inventory

    return inventory.find_or_look_up(project, owner, possible_paths(project, stack, owner, settings))


def delete_leftovers(
    stack: str, owner: str, project: str | None, settings: Mapping[str, object], ledger: tuple[str, Lease] | None
) -> None:
    """On this computer, and in `project` if there is one. `ledger` is the bucket and lease that they bill under."""
    Pod(pod_folder(stack, owner)).remove()
    if not project:
        return
    from launcher.machines import inventory

    def announce(found: list[Found]) -> None:
        if ledger:
            note_unmetered(stack, *ledger, found)
        for item in found:
            cost = per_hour(item.hourly) if item.bills else "not billing now"
            log.warning("Deleting the %s %s in %s (%s, %s).", item.kind, item.name, item.zone, item.state, cost)

    inventory.delete_stack(project, owner, possible_paths(project, stack, owner, settings), announce)


def possible_paths(project: str, stack: str, owner: str, settings: Mapping[str, object]) -> list[str]:
    """Of every resource that a config can make, in each of its zones. None is known for a config that is not valid."""
    from launcher.machines.cloud import cloud_machines

    with suppress(UsageError):
        if isinstance(config := parse(settings), ComputeConfig):
            base, lease = Base(project=project, region="", store=""), Lease(id="", opened=0)
            places = [(zone, each.accelerator) for each in config.variants for zone in each.zones]
            clusters = [planned_cluster(config, stack, owner, lease, base, *place) for place in places]
            return [path for cluster in clusters for path in cloud_machines(cluster).paths()]
    return []
