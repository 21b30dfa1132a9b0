"""Nodes and queued requests of the Cloud TPU API. A path is projects/P/locations/Z/{nodes,queuedResources}/NAME."""

from collections.abc import Callable, Iterator
from functools import partial

from launcher.cluster import MachineState
from launcher.common.errors import Unavailable
from launcher.google import api
from launcher.google.api import Json
from launcher.google.errors import explained
from launcher.machines.found import Collection, Found, from_labels

OPERATION_TIMEOUT = 40 * 60  # seconds; creating a large pod takes longest

NODE_STATES = {
    "READY": MachineState.READY,
    **dict.fromkeys(("CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING"), MachineState.PENDING),
    **dict.fromkeys(("STOPPING", "STOPPED"), MachineState.STOPPED),
    # Google's UNKNOWN means that a repair failed. Ours means that Google did not answer.
    **dict.fromkeys(("PREEMPTED", "TERMINATED", "DELETING", "HIDING", "HIDDEN", "UNKNOWN"), MachineState.PREEMPTED),
}
REQUEST_STATES = {
    **dict.fromkeys(("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"), MachineState.PENDING),
    **dict.fromkeys(("SUSPENDING", "SUSPENDED", "FAILED", "DELETING"), MachineState.PREEMPTED),
}


def path_of(project: str, zone: str, name: str, queued: bool = False) -> str:
    return f"projects/{project}/locations/{zone}/{'queuedResources' if queued else 'nodes'}/{name}"


def look_up(path: str) -> Json | None:
    return api.look_up("tpu", path)


def node_condition(word: str, spot: bool, unlisted: MachineState) -> MachineState:
    """What a node's state means. `unlisted` stands for one that is newer than this code."""
    condition = NODE_STATES.get(word, unlisted)
    return MachineState.PREEMPTED if condition is MachineState.STOPPED and spot else condition  # spot can't restart


def request_state(request: Json) -> str:
    return request.get("state", {}).get("state", "")


def request_failure(request: Json) -> str:
    return request.get("state", {}).get("failedData", {}).get("error", {}).get("message", "")


def requested_node(request: Json) -> Json:
    return next((spec.get("node", {}) for spec in request.get("tpu", {}).get("nodeSpec", [])), {})


def change(doing: str, method: str, path: str, body: object = None, **query: object) -> None:
    """Ask for a change, and wait until it is made. `doing` reads on from 'Could not'."""
    with api.calling(doing):
        operation = api.send(method, "tpu", path, body, **query)
    finish(operation, doing)


def finish(operation: Json, doing: str, service: str = "tpu") -> None:
    """Wait for the operation, and raise its error."""
    for _ in api.rounds(OPERATION_TIMEOUT):
        if not operation.get("done"):
            with api.calling(doing):
                operation = api.get(service, operation["name"])
        if error := operation.get("error"):
            raise explained(doing, f"Error code {error.get('code')}, message: {error.get('message')}")
        if operation.get("done"):
            return
    raise Unavailable(f"Could not {doing}: Google is still working on it. See its state with: tpus list")


def _describe_node(path: str, node: Json) -> Found:
    state, spot = node.get("state", ""), node.get("schedulingConfig", {}).get("spot", False)
    request = node.get("queuedResource", "").rpartition("/")[2]
    return Found(
        kind="node",
        state=state,
        condition=node_condition(state, spot, MachineState.PENDING),
        created=api.instant(node.get("createTime")),
        bills=state == "READY",
        queued=bool(request),
        parent=f"{path.rsplit('/', 2)[0]}/queuedResources/{request}" if request else "",
        **from_labels(path, node.get("labels", {}), spot),
    )


def _describe_request(path: str, request: Json) -> Found:
    return Found(
        kind="queued",
        state=request_state(request),
        condition=REQUEST_STATES.get(request_state(request), MachineState.PENDING),
        created=api.instant(request.get("createTime")),
        queued=True,
        **from_labels(path, requested_node(request).get("labels", {}), "spot" in request),
    )


def _list(field: str, describe: Callable[[str, Json], Found], project: str, unreachable: list[str]) -> Iterator[Found]:
    for page in api.pages("tpu", f"projects/{project}/locations/-/{field}"):
        unreachable += page.get("unreachable", [])
        for item in page.get(field, []):  # its name may hold the project's number in place of its id
            yield describe(f"projects/{project}/{item['name'].split('/', 2)[2]}", item)


def _delete(path: str, wait: bool, **query: str) -> None:
    doing = f"delete {path.rpartition('/')[2]}"
    with api.calling(doing), api.unless_missing():
        operation = api.send("DELETE", "tpu", path, None, **query)
        if wait:
            finish(operation, doing)


COLLECTIONS = {
    "queuedResources": Collection(
        service="tpu",
        list_all=partial(_list, "queuedResources", _describe_request),
        describe=_describe_request,
        delete=partial(_delete, force="true"),
    ),
    "nodes": Collection(
        service="tpu", list_all=partial(_list, "nodes", _describe_node), describe=_describe_node, delete=_delete
    ),
}
