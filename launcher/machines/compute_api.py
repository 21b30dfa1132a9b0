"""Instances, disks and managed groups of Compute Engine. A path is projects/P/zones/Z/COLLECTION/NAME."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from launcher.common import naming
from launcher.common.errors import Unavailable
from launcher.google import api
from launcher.google.api import Json
from launcher.google.errors import explained
from launcher.machines.catalog_tables import DISK_PRICE
from launcher.machines.found import Collection, Found, from_labels

OPERATION_TIMEOUT = 15 * 60  # seconds
HOURS_PER_MONTH = 730
BILLING = ("RUNNING", "PENDING_STOP", "STOPPING", "SUSPENDING")
STARTING = ("PENDING", "PROVISIONING", "STAGING", "REPAIRING")
ENDING = ("PENDING_STOP", "STOPPING", "SUSPENDING", "DEPROVISIONING")
GROUPS = "instanceGroupManagers"
HALTED = ("TERMINATED", "STOPPED", "SUSPENDED")


def look_up(path: str) -> Json | None:
    return api.look_up("compute", path)


def change(doing: str, method: str, path: str, body: object = None, **query: object) -> None:
    """Ask for a change, and wait until it is made. `doing` reads on from 'Could not'."""
    with api.calling(doing):
        operation = api.send(method, "compute", path, body, **query)
    finish(operation, path, doing)


def error_text(holder: Json) -> str:
    """The words of the errors that an operation or a status lists, if any."""
    errors = holder.get("error", {}).get("errors", [])
    return " ".join(f"{error.get('code')}: {error.get('message')}" for error in errors)


def metadata_of(vm: Json) -> dict[str, str]:
    return {item["key"]: item.get("value", "") for item in vm.get("metadata", {}).get("items", [])}


def finish(operation: Json, path: str, doing: str) -> None:
    """Wait for an operation on the resource at `path`, and raise its error."""
    zone_path = "/".join(path.split("/")[:4])
    for _ in api.rounds(OPERATION_TIMEOUT):
        with api.calling(doing):
            operation = api.get("compute", f"{zone_path}/operations/{operation['name']}")
        if text := error_text(operation):
            raise explained(doing, text)
        if operation.get("status") == "DONE":
            return
    raise Unavailable(f"Could not {doing}: Google is still working on it. See its state with: tpus list")


def ensure_disk(path: str, body: Json, doing: str) -> None:
    """Create the disk unless it exists, and wait until it can be used."""
    collection, _, name = path.rpartition("/")
    for _ in api.rounds(OPERATION_TIMEOUT):
        if (disk := look_up(path)) is None:
            change(doing, "POST", collection, {**body, "name": name})
        elif disk.get("status") == "READY":
            return
    raise Unavailable(f"Could not {doing}: {name} did not become ready. See its state with: tpus list")


def _disk_price(gigabytes: int) -> float:
    return round(gigabytes * DISK_PRICE / HOURS_PER_MONTH, 4)


def _describe_vm(path: str, vm: Json) -> Found:
    fields = from_labels(path, vm.get("labels", {}), vm.get("scheduling", {}).get("provisioningModel") == "SPOT")
    if vm["status"] in HALTED:
        fields["hourly"] = _disk_price(sum(int(disk["diskSizeGb"]) for disk in vm.get("disks", []) if disk.get("boot")))
    if f"/{GROUPS}/" in (maker := metadata_of(vm).get("created-by", "")):  # it names the project by number
        fields["parent"] = f"{path.rsplit('/', 2)[0]}/{GROUPS}/{maker.rpartition('/')[2]}"
    fields["bills"] = vm["status"] != "PENDING"
    return Found(kind="vm", state=vm["status"], created=api.instant(vm.get("creationTimestamp")), **fields)


def _describe_disk(path: str, disk: Json) -> Found:
    fields: Json = from_labels(path, disk.get("labels", {}), False) | {"hourly": _disk_price(int(disk["sizeGb"]))}
    created = api.instant(disk.get("creationTimestamp"))
    return Found(kind="disk", state=disk["status"], created=created, bills=True, **fields)


def topology_state(group: Json) -> str:
    """Of the links between a pod's chips. Empty for GPU VMs, and ACTIVATING even while the pod waits in line."""
    return next((each.get("state", "") for each in group.get("status", {}).get("appliedAcceleratorTopologies", [])), "")


def _group_state(group: Json) -> str:
    status, topology = group.get("status", {}), topology_state(group)
    vm_states = {state for state, count in status.get("currentInstanceStatuses", {}).items() if count}
    if topology in ("INCOMPLETE", "ACTIVATING") and vm_states <= {"pending", "nonExistent"}:
        return "WAITING"
    return topology or ("STABLE" if status.get("isStable") and group.get("targetSize") else "WAITING")


def _describe_group(path: str, group: Json) -> Found:
    """A group takes no labels, so ours are its description. It is its VMs that bill."""
    labels: dict[str, str] = {}
    with suppress(ValueError, TypeError):
        labels = dict(json.loads(group.get("description", "")))
    created = api.instant(group.get("creationTimestamp"))
    return Found(kind="group", state=_group_state(group), created=created, **from_labels(path, labels, False))


def _list(field: str, describe: Callable[[str, Json], Found], project: str, unreachable: list[str]) -> Iterator[Found]:
    ours = "name eq tpus-.*" if field == GROUPS else f"labels.{naming.OWNER_LABEL}:*"
    # By default, an outage in any one zone of the world fails the whole list.
    query = {"filter": ours, "returnPartialSuccess": "true"}
    for page in api.pages("compute", f"projects/{project}/aggregated/{field}", **query):
        unreachable += page.get("unreachables", [])
        for scope, listed in page.get("items", {}).items():
            if listed.get("warning", {}).get("code") in ("UNREACHABLE", "PARTIAL_SUCCESS"):
                unreachable.append(scope)
            for item in listed.get(field, []):
                if not item.get("users"):  # a disk that a VM holds is part of that VM
                    yield describe(f"projects/{project}/{scope}/{field}/{item['name']}", item)


def _delete(path: str, wait: bool) -> None:
    doing = f"delete {path.rpartition('/')[2]}"
    with api.calling(doing), api.unless_missing():
        operation = api.send("DELETE", "compute", path)
        if wait:
            finish(operation, path, doing)


COLLECTIONS = {
    field: Collection(service="compute", list_all=partial(_list, field, describe), describe=describe, delete=_delete)
    for field, describe in (("instances", _describe_vm), ("disks", _describe_disk), (GROUPS, _describe_group))
}
