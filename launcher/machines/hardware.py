"""The config keys that choose hardware, checked against the catalog."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from launcher.cluster import Api
from launcher.common.errors import UsageError, suggestion
from launcher.machines import catalog
from launcher.machines import catalog_tables as tables
from launcher.machines.catalog import Shape
from launcher.machines.settings import Settings, refuse

_WORD = r"[a-z0-9][-.a-z0-9]*"


def shapes_of(settings: Settings) -> list[Shape]:
    """The accelerators, in order. A GPU VM's shape is for one host, after `machineType`, `gpuType` and `gpuCount`."""
    names = settings.texts("accelerator", r".+", "an accelerator", lower=False)
    if names is None or [name.lower() for name in names] == [catalog.CUSTOM]:
        return [_gpu(settings, None)]
    try:
        shapes = list(dict.fromkeys(map(catalog.shape, names or [""])))
    except UsageError as error:
        refuse("accelerator", str(error))
    if other := next((shape for shape in shapes if shape.kind != shapes[0].kind), None):
        problem = f"{shapes[0].accelerator} and {other.accelerator} need different packages."
        refuse("accelerator", f"{problem} List only TPUs, or only GPUs.")
    for key in ("machineType", "gpuType", "gpuCount"):
        if key in settings and len(shapes) > 1:
            refuse(key, "it describes one kind of VM. Remove it, or name just one accelerator.")
    return [_gpu(settings, shape) if shape.kind == "gpu" else shape for shape in shapes]


def api_of(settings: Settings, shape: Shape) -> Api:
    """Which of Google's APIs gives a TPU."""
    asked = settings.text("api", "tpu|compute", "tpu or compute")
    if shape.kind != "tpu" or asked == "tpu" or not (asked or catalog.needs_compute(shape)):
        if catalog.needs_compute(shape):
            refuse("api", f"the Cloud TPU API does not offer {shape.accelerator}. Remove api, or set it to compute.")
        return "tpu"
    if (offered := tables.ON_COMPUTE.get(shape.family)) is None:
        refuse("api", f"Compute Engine offers {', '.join(tables.ON_COMPUTE)}, but not {shape.family}. Remove api.")
    if shape.hosts > 1 and shape.chips not in offered.topologies:
        sizes = ", ".join(map(str, offered.topologies))
        refuse("api", f"on Compute Engine a pod has {sizes} chips, and {shape.accelerator} has {shape.chips}.")
    return "compute"


def with_flex_start_zones(shape: Shape) -> Shape:
    """For flex-start through the Cloud TPU API."""
    if shape.family not in tables.FLEX_START_ZONES:
        refuse("flexStart", f"Google does not offer it for {shape.family}. Set queued to true instead.")
    return replace(shape, zones=tables.FLEX_START_ZONES[shape.family])


def _gpu(settings: Settings, shorthand: Shape | None) -> Shape:
    machine = settings.text("machineType", r"[a-z0-9]+(-[a-z0-9]+)+", "a machine type, such as n1-standard-16")
    machine = machine or (shorthand and shorthand.machine_type) or refuse("machineType", "a custom VM needs one.")
    card = settings.text("gpuType", _WORD, "a GPU type, such as nvidia-tesla-t4")
    count = settings.whole("gpuCount", 1, 16)
    if built_in := built_in_gpus(machine):
        for key, asked, fixed in zip(("gpuType", "gpuCount"), (card, count), built_in, strict=True):
            if asked not in (None, fixed):
                refuse(key, f"{machine} comes with {fixed}, not {asked}. Remove {key}, or change machineType.")
        return catalog.gpu_shape(machine, *built_in)
    card = card or (shorthand and shorthand.family) or refuse("gpuType", f"name the GPU of {machine}.")
    count = count or (shorthand.chips if shorthand else 1)
    if takes_attached_gpus(machine):
        if card not in tables.ATTACHED_GPUS:
            hint = suggestion(card, tables.ATTACHED_GPUS) or f" It takes {', '.join(tables.ATTACHED_GPUS)}."
            refuse("gpuType", f"{machine} cannot take {card}.{hint}")
        counts = (1, 2, 4, 8) if card.endswith("v100") else (1, 2, 4)
        if count not in counts:
            nearest = min(counts, key=lambda valid: abs(valid - count))
            refuse("gpuCount", f"a VM cannot have {count} of {card}. The nearest valid value is {nearest}.")
    elif not re.match(r"[ag]\d", machine):
        refuse("machineType", f"{machine} takes no GPUs. Use an N1 type, such as n1-standard-8, or an A or G type.")
    return catalog.gpu_shape(machine, card, count)


def takes_attached_gpus(machine_type: str) -> bool:
    return machine_type.startswith(("n1-", "custom-"))


def boot_disk_type(shape: Shape) -> str:
    """For a VM of Compute Engine."""
    if shape.kind == "tpu":
        return tables.ON_COMPUTE[shape.family].disk_type
    return "hyperdisk-balanced" if (shape.machine_type or "").startswith(tables.HYPERDISK_ONLY) else "pd-balanced"


def built_in_gpus(machine_type: str) -> tuple[str, int] | None:
    """The type and number of the GPUs that a machine type comes with, where the catalog knows them."""
    series, _, size = machine_type.rpartition("-")
    if series not in tables.BUILT_IN_GPUS:
        return None
    if series == "g2-standard":
        counts = {str(cpus): count for cpus, count in tables.G2_GPUS.items()}
    else:
        counts = {f"{count}g": count for count in (1, 2, 4, 8, 16)}
    if size not in counts:
        refuse(
            "machineType", f"there is no {machine_type}.{suggestion(machine_type, (f'{series}-{n}' for n in counts))}"
        )
    return tables.BUILT_IN_GPUS[series], counts[size]


def zones_of(settings: Settings, shapes: Sequence[Shape], warnings: list[str]) -> list[tuple[str, ...]]:
    """For each shape, those of `zones` that may have it. By default, the catalog's zones in its first region."""
    zones = settings.texts("zones", r"[a-z]+-[a-z]+[0-9]+(-[a-z0-9]+)?", "a zone, such as us-central2-b")
    if not zones:
        return [_default_zones(shape) for shape in shapes]
    names = " or ".join(shape.accelerator for shape in shapes)
    listed = list(dict.fromkeys(zone for shape in shapes for zone in shape.zones))
    for zone in (zone for zone in zones if zone not in listed):
        hint = suggestion(zone, listed) or (f" Did you mean {listed[0]}?" if listed else "")
        if zone.count("-") == 1:
            refuse("zones", f"{zone} is a region, not a zone.{hint}")
        if not any(_may_offer(zone, shape) for shape in shapes):
            refuse("zones", f"{zone} does not offer {names}.{hint} Its zones: {', '.join(listed)}.")
        warnings.append(
            f"Config key zones: the catalog does not list {names} in {zone}, so it is tried as given. "
            "Ask Google with: tpus preflight"
        )
    for shape in shapes:
        if not any(_may_offer(zone, shape) for zone in zones):
            refuse("zones", f"none of them offers {shape.accelerator}. Its zones: {', '.join(shape.zones)}.")
    return [tuple(zone for zone in zones if _may_offer(zone, shape)) for shape in shapes]


def _default_zones(shape: Shape) -> tuple[str, ...]:
    if not shape.zones and shape.kind != "local":
        refuse("zones", f"name a zone that offers {shape.family}, such as us-central1-a.")
    return tuple(zone for zone in shape.zones if catalog.region_of(zone) == catalog.region_of(shape.zones[0]))


def _may_offer(zone: str, shape: Shape) -> bool:
    """The catalog has every TPU of the zones that it lists for any TPU. Of other zones, and of GPUs, it knows less."""
    is_known = shape.kind == "tpu" and any(zone in listed for listed in tables.TPU_ZONES.values())
    return not is_known or zone in (*shape.zones, *catalog.shape(shape.accelerator).zones)


def runtime_of(settings: Settings, shape: Shape, api: Api, warnings: list[str]) -> str | None:
    if shape.kind != "tpu" or api == "compute":
        return None
    runtime = settings.text("runtimeVersion", _WORD, f"a runtime version, such as {shape.runtime}")
    if runtime is None or runtime in tables.GENERATIONS[shape.family].runtimes:
        return runtime or shape.runtime
    meant = [family for family, generation in tables.GENERATIONS.items() if runtime in generation.runtimes]
    marks = {"v5e": r"v5-?lite|v5e", "v5p": r"v5p|tpuv5$", "v6e": r"v6e", "v4": r"-v4\b"}
    meant = meant or [family for family, mark in marks.items() if re.search(mark, runtime)]
    if meant and shape.family not in meant:
        refuse(
            "runtimeVersion", f"{runtime} is for {', '.join(meant)}, not {shape.family}. Did you mean {shape.runtime}?"
        )
    warnings.append(f"Config key runtimeVersion: the catalog does not list {runtime}. It has {shape.runtime}.")
    return runtime


def image_of(settings: Settings, shape: Shape, api: Api) -> str | None:
    """PROJECT/FAMILY. A bare family is one of Google's own images for that hardware."""
    if shape.kind != "gpu" and api != "compute":
        return None
    family = settings.text("imageFamily", f"({_WORD}/)?{_WORD}", "an image family, as FAMILY or PROJECT/FAMILY")
    if family == "pytorch-latest-gpu":
        refuse("imageFamily", f"Google has retired {family}. Did you mean {tables.GPU_IMAGE_FAMILY}?")
    project, usual = tables.GPU_IMAGE_PROJECT, tables.GPU_IMAGE_FAMILY
    if shape.kind == "tpu":
        project, usual = tables.TPU_IMAGE_PROJECT, tables.ON_COMPUTE[shape.family].image_family
    return family if family and "/" in family else f"{project}/{family or usual}"
