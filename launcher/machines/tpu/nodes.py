"""What any node of the Cloud TPU API can be asked, whoever made it. Each is named by its path."""

import hashlib
import re
from collections.abc import Callable, Sequence

from google.api_core import exceptions

from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common.errors import StackNotUp, Unavailable
from launcher.google import api
from launcher.google.api import Json
from launcher.machines import endpoints, guests, tpu_api
from launcher.machines.inventory import in_parallel

METADATA_TIMEOUT = 180.0  # seconds of trying to change it while others change the node


def hosts(node: Json) -> tuple[Host, ...]:
    name = node["name"].rpartition("/")[2]
    workers = node.get("networkEndpoints", [])[:: len(node.get("networkConfigs", ())) or 1]
    return tuple(
        endpoints.host(
            index, f"{name}-w-{index}", worker.get("ipAddress", ""), worker.get("accessConfig", {}).get("externalIp")
        )
        for index, worker in enumerate(workers)
    )


def observed(node: Json | None, spot: bool) -> Observed:
    if node is None:
        return Observed(state=MachineState.MISSING, detail="not found")
    word, health, workers = node.get("state", ""), node.get("health", "HEALTHY"), hosts(node)
    state, detail = tpu_api.node_condition(word, spot, MachineState.UNKNOWN), word
    if state is MachineState.READY and (health == "UNHEALTHY_MAINTENANCE" or not workers):
        state = MachineState.PENDING
    if health not in ("HEALTH_UNSPECIFIED", "HEALTHY"):
        detail += f" ({health}: {node.get('healthDescription', '')})"
    # The API has no start time, but a node that was stopped comes back with new addresses.
    addresses = hashlib.sha256(repr([(host.address, host.port) for host in workers]).encode()).hexdigest()[:8]
    generation = f"{node.get('id', 0)}-{addresses}"
    return Observed(state=state, detail=detail, generation=generation, hosts=workers, billing=float(word == "READY"))


def get(path: str, stack: str) -> Json:
    node = tpu_api.look_up(path)
    if node is None:
        raise StackNotUp(f"{path.rpartition('/')[2]} is gone. Create it again with: tpus up -s {stack}")
    return node


def attributes(cluster: Cluster, paths: Sequence[str], key: str) -> list[str | None]:
    """One guest attribute of every worker, from one call for each node. Like gcloud, it takes any namespace."""

    def read(path: str) -> list[str | None]:
        workers, count = [], cluster.hosts_per_slice
        with api.calling("read the hosts' guest attributes"), api.unless_missing():
            workers = api.RETRY(api.send)("POST", "tpu", f"{path}:getGuestAttributes", {}).get("guestAttributes", [])
        values = [guests.attribute(worker, key) for worker in workers]
        if len(values) == count and all(values):
            return values
        word, name = get(path, cluster.stack).get("state", ""), path.rpartition("/")[2]
        if tpu_api.NODE_STATES.get(word) in (MachineState.PREEMPTED, MachineState.STOPPED):
            raise Unavailable(f"{name} is {word}. Bring it back with: tpus up -s {cluster.stack}")
        return values if len(values) == count else [None] * count

    return [value for values in in_parallel(read, paths) for value in values]


def host_keys(cluster: Cluster, paths: Sequence[str]) -> list[str]:
    return guests.await_host_keys(lambda: attributes(cluster, paths, guests.KEY_TYPE))


def tunnels(cluster: Cluster, paths: Sequence[str], wanted: Sequence[Host]) -> list[list[str]]:
    for _ in api.rounds(guests.KEY_TIMEOUT, longest_pause=3):
        known = attributes(cluster, paths, "hostname")
        names = [known[host.index] or "" for host in wanted]
        if all(re.fullmatch(r"[a-z][-a-z0-9]*", name) for name in names):  # the hosts write them
            return guests.tunnels(cluster, names)
    raise Unavailable("The hosts have not published their VM names, which IAP needs. Try again in a minute.")


def edit_metadata(path: str, stack: str, edit: Callable[[dict[str, str]], dict[str, str]]) -> None:
    """Metadata is written whole, with no guard against another writer, so the result is read back."""
    doing = f"update the SSH keys and settings of {path.rpartition('/')[2]}"
    for _ in api.rounds(METADATA_TIMEOUT):
        metadata = get(path, stack).get("metadata", {})
        if (changed := edit(metadata)) == metadata:
            return
        with api.calling(doing):
            try:
                operation = api.send("PATCH", "tpu", path, {"metadata": changed}, updateMask="metadata")
            except exceptions.Conflict:
                continue
        tpu_api.finish(operation, doing)
    raise Unavailable(f"Could not {doing}: something else keeps changing it. Try again.")
