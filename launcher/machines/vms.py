"""What any VM of Compute Engine can be asked, whoever made it. Each is named by its path."""

from collections.abc import Callable, Mapping, Sequence

from google.api_core import exceptions

from launcher.cluster import Host
from launcher.common.errors import StackNotUp, Unavailable
from launcher.google import api
from launcher.google.api import Json
from launcher.machines import compute_api, endpoints, guests
from launcher.machines.inventory import in_parallel

METADATA_TIMEOUT = 120.0  # seconds of trying to change it while others change the VM


def host(index: int, vm: Json) -> Host:
    card = vm["networkInterfaces"][0]
    external = next((access.get("natIP") for access in card.get("accessConfigs", [])), None)
    return endpoints.host(index, vm["name"], card.get("networkIP", ""), external)


def metadata_items(entries: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in entries.items()]


def get(path: str, stack: str) -> Json:
    vm = compute_api.look_up(path)
    if vm is None:
        raise StackNotUp(f"{path.rpartition('/')[2]} is gone. Create it again with: tpus up -s {stack}")
    return vm


def published_key(path: str) -> str | None:
    with api.calling(f"read the host key of {path.rpartition('/')[2]}"), api.unless_missing():
        attributes = api.get("compute", f"{path}/getGuestAttributes", queryPath="hostkeys/")
        return guests.attribute(attributes, guests.KEY_TYPE)
    return None


def host_keys(paths: Sequence[str], stack: str) -> list[str]:
    known: dict[str, str | None] = {}

    def read(path: str) -> str | None:
        known[path] = known.get(path) or published_key(path)
        if not known[path] and (vm := get(path, stack))["status"] in compute_api.HALTED:
            raise Unavailable(f"{vm['name']} is {vm['status']}. Start it with: tpus start -s {stack}")
        return known[path]

    return guests.await_host_keys(lambda: in_parallel(read, paths))


def edit_metadata(path: str, stack: str, edit: Callable[[dict[str, str]], dict[str, str]]) -> None:
    doing = f"update the SSH keys and settings of {path.rpartition('/')[2]}"
    for _ in api.rounds(METADATA_TIMEOUT):
        vm = get(path, stack)
        if (entries := edit(compute_api.metadata_of(vm))) == compute_api.metadata_of(vm):
            return
        body = {"fingerprint": vm["metadata"]["fingerprint"], "items": metadata_items(entries)}
        with api.calling(doing):
            try:
                operation = api.send("POST", "compute", f"{path}/setMetadata", body)
            except exceptions.PreconditionFailed:
                continue
        compute_api.finish(operation, path, doing)
        return
    raise Unavailable(f"Could not {doing}: something else keeps changing it. Try again.")
