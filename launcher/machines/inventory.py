"""Finding and deleting what bears our labels in a project, whatever any stack's state says."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from launcher.cluster import Lease, MachineState
from launcher.common.errors import LauncherError, Unavailable
from launcher.common.progress import log
from launcher.common.units import duration, parse_duration
from launcher.google import api
from launcher.google.errors import Failure, classify
from launcher.machines import compute_api, tpu_api
from launcher.machines.found import Collection, Found

COLLECTIONS = tpu_api.COLLECTIONS | compute_api.COLLECTIONS  # by their name in a path
DELETE_TIMEOUT = "20m"  # unless LAUNCHER_DELETE_TIMEOUT is set
PENDING_TIMEOUT = 15 * 60.0  # seconds
_LASTING = (Failure.PERMISSION, Failure.CREDENTIALS, Failure.API_DISABLED)


class Incomplete(Unavailable):
    """Part of the project gave no answer. `found` is what the rest holds."""

    def __init__(self, message: str, found: list[Found], places: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.found = found
        self.places = places  # where only some zones or regions are the cause


def in_parallel[T, R](action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """All finish before the first error is raised."""
    with ThreadPoolExecutor(10) as pool:
        futures = [pool.submit(action, item) for item in items]
    return [future.result() for future in futures]


def _gather[T](search: Callable[[T], Iterable[Found]], items: Iterable[T], found: list[Found]) -> None:
    """Add what each search finds. If one fails, the error holds what the others found."""
    try:
        in_parallel(lambda item: found.extend(list(search(item))), items)
    except LauncherError as error:
        raise Incomplete(str(error), found) from error
    finally:
        found.sort(key=lambda item: item.path)


def find(project: str, owner: str | None = None) -> list[Found]:
    """Our nodes, requests, groups, VMs and loose disks everywhere. Raises `Incomplete` rather than leave any out."""
    found: list[Found] = []
    unreachable: list[str] = []

    def listed(collection: Collection) -> list[Found]:
        with api.calling(f"list the machines of project {project}"):
            return [
                item for item in collection.list_all(project, unreachable) if item.owner and owner in (None, item.owner)
            ]

    _gather(listed, COLLECTIONS.values(), found)
    if unreachable:
        places = ", ".join(sorted(set(unreachable)))
        message = f"Google gave no answer for {places}, where machines may be left. Try again later."
        raise Incomplete(message, found, unreachable)
    return found


def find_near(project: str, owner: str, zones: Sequence[str]) -> list[Found]:
    """A stack's resources. An outage in a place far from `zones` does not stand in the way."""
    try:
        return find(project, owner)
    except Incomplete as error:
        silent = tuple(place.rpartition("/")[2] for place in error.places)
        if silent and not any(zone.startswith(silent) for zone in zones):
            return error.found
        raise


def find_or_look_up(project: str, owner: str, paths: Sequence[str]) -> list[Found]:
    """A stack's resources. Where the list of all zones fails, the `paths` that it can have are looked up one by one."""
    try:
        return find(project, owner)
    except Incomplete as error:
        if not paths:
            raise
        found = [item for item in error.found if item.path not in paths]
    _gather(lambda path: [item] if (item := look_up(path)) and item.owner == owner else [], paths, found)
    return found


def _collection(path: str) -> Collection:
    return COLLECTIONS[path.split("/")[4]]


def look_up(path: str) -> Found | None:
    """What is at that path now, if anything. It needs no list. As in a list, a disk that a VM holds is left out."""
    item = api.look_up(_collection(path).service, path)
    return _collection(path).describe(path, item) if item and not item.get("users") else None


def becomes_ready(node: Found) -> bool:
    """Wait for a node that is on its way up. False if it fails, vanishes or takes too long."""
    for _ in api.rounds(PENDING_TIMEOUT):
        current = look_up(node.path)
        if current is None or current.condition is not MachineState.PENDING:
            return current is not None and current.condition is MachineState.READY
    return False


def delete(found: Sequence[Found]) -> None:
    """Delete them, and wait until Google confirms that they are gone. A VM's disk stays, and is found afterwards."""
    timeout = parse_duration(os.environ.get("LAUNCHER_DELETE_TIMEOUT") or DELETE_TIMEOUT)

    leases = {path: item.lease for item in found for path in item.paths}
    for paths in ({item.paths[0] for item in found}, {item.path for item in found if item.parent}):
        in_parallel(lambda path: _delete(path, leases[path], timeout), paths)


def ask_to_delete(item: Found) -> bool:
    """Whether Google has taken the deletion on. It does not wait, and does not ask twice."""
    try:
        if item.state != "DELETING":
            _collection(item.path).delete(item.path, False)
    except LauncherError:
        return False
    return True


def _delete(path: str, lease: str, timeout: float) -> None:
    """Refusals that may pass are retried. A later lease's resource of the same name is left alone."""
    state, refusal, kind, collection = "unknown", "", LauncherError, _collection(path)
    for _ in api.rounds(timeout):
        try:
            described = api.look_up(collection.service, path)
            if described is None or (current := collection.describe(path, described)).lease != lease:
                return
            state = current.state
            kind = Unavailable  # a deletion that Google has accepted ends in time
            if state != "DELETING":
                collection.delete(path, True)
        except LauncherError as error:
            kind = Unavailable if isinstance(error, Unavailable) else LauncherError
            if classify(str(error.__cause__ or error)) in _LASTING:
                raise kind(f"{path} is left (state {state}), and may bill. {error}") from error
            if not refusal:
                log.info("%s Trying again for up to %s.", error, duration(timeout))
            refusal = f" Google's last answer: {error.__cause__ or error}"
    raise kind(
        f"{path} is still there after {duration(timeout)} (state {state}), and may bill.{refusal}\n"
        "Try again with: tpus down"
    )


def delete_stack(
    project: str,
    owner: str,
    paths: Sequence[str],
    announce: Callable[[list[Found]], None] = lambda _: None,
    up_to: Lease | None = None,
    keep_disks: bool = False,
) -> None:
    """Delete all that bears the stack's label, and raise unless Google confirms that nothing is left.

    `paths` are as for `find_or_look_up`. `announce` hears of what is about to be deleted. With `up_to`, what a later
    lease has made is left alone, as when this computer slept in the middle of the teardown.
    """

    def doomed(found: list[Found]) -> list[Found]:
        found = [item for item in found if item.is_machine or not keep_disks]
        return [item for item in found if not (up_to and item.lease != up_to.id and item.created > up_to.opened)]

    for _ in range(3):  # a VM's disk shows only once the VM is gone, and the last look confirms
        try:
            left = doomed(find_or_look_up(project, owner, paths))
        except Incomplete as error:
            announce(doomed(error.found))
            delete(doomed(error.found))
            kind = Unavailable if isinstance(error.__cause__ or error, Unavailable) else LauncherError
            raise kind(f"Could not confirm that the machines are gone. {error}") from error
        if not left:
            return
        announce(left)
        delete(left)
    raise LauncherError("The stack's machines keep appearing. See `tpus list`, then run tpus down again.")
