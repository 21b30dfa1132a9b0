"""What Google offers in a zone today. It says nothing of free capacity."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from launcher.cluster import Api
from launcher.common.errors import LauncherError, Unavailable
from launcher.google import api
from launcher.machines import catalog, hardware
from launcher.machines.catalog import Shape


def tpu_types(project: str, zone: str) -> list[str]:
    with api.calling(f"list the TPUs of {zone}"):
        listed = api.items("tpu", f"projects/{project}/locations/{zone}/acceleratorTypes", "acceleratorTypes")
    return [offered["type"] for offered in listed]


def runtimes(project: str, zone: str) -> list[str]:
    with api.calling(f"list the TPU runtimes of {zone}"):
        listed = api.items("tpu", f"projects/{project}/locations/{zone}/runtimeVersions", "runtimeVersions")
    return [offered["version"] for offered in listed]


def offers(project: str, zone: str, shape: Shape, through: Api = "tpu") -> bool:
    if shape.kind == "tpu" and through == "tpu":
        return shape.accelerator in tpu_types(project, zone)
    attached = hardware.takes_attached_gpus(shape.machine_type or "")
    wanted = f"acceleratorTypes/{shape.family}" if attached else f"machineTypes/{shape.machine_type}"
    return bool(api.look_up("compute", f"projects/{project}/zones/{zone}/{wanted}"))


def tpu_zones(project: str) -> dict[str, list[str]]:
    """The zones that offer each TPU type to this project."""

    def types(zone: str) -> list[str]:
        try:
            return tpu_types(project, zone)
        except LauncherError as error:
            if isinstance(error, Unavailable) or "access is unauthorized" not in str(error):
                raise
            return []

    with api.calling("list the zones that have TPUs"):
        zones = [each["locationId"] for each in api.items("tpu", f"projects/{project}/locations", "locations")]
    found: dict[str, list[str]] = {}
    with ThreadPoolExecutor(10) as pool:
        for zone, names in zip(zones, pool.map(types, zones), strict=True):
            for name in names:
                found.setdefault(name, []).append(zone)
    return found


def gpu_zones(project: str) -> dict[str, list[str]]:
    """The zones that offer each GPU type."""
    found: dict[str, list[str]] = {}
    with api.calling("list the zones that have GPUs"):
        for page in api.pages("compute", f"projects/{project}/aggregated/acceleratorTypes"):
            for scope, listed in page.get("items", {}).items():
                for offered in listed.get("acceleratorTypes", []):
                    found.setdefault(offered["name"], []).append(scope.rpartition("/")[2])
    return found


def zones_offering(project: str, shapes: Sequence[Shape]) -> dict[str, list[str]]:
    """By accelerator."""
    kinds = {shape.kind for shape in shapes}
    tpus = tpu_zones(project) if "tpu" in kinds else {}
    gpus = gpu_zones(project) if "gpu" in kinds else {}
    for shape in filter(catalog.needs_compute, shapes):
        tpus[shape.accelerator] = [zone for zone in shape.zones if offers(project, zone, shape, "compute")]
    return {shape.accelerator: tpus.get(shape.accelerator) or gpus.get(shape.family, []) for shape in shapes}
