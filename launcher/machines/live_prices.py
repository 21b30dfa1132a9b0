"""Today's list prices, from the Cloud Billing Catalog."""

import datetime
import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from google.api_core import exceptions

from launcher.cluster import Cluster, Price
from launcher.common.errors import LauncherError, UsageError
from launcher.common.home import cache
from launcher.common.progress import log
from launcher.common.records import Value
from launcher.google import api
from launcher.host.files import write_atomically
from launcher.machines import catalog
from launcher.machines.catalog import Shape

COMPUTE_SERVICE = "6F81-5844-456A"
OLD_TPU_SERVICE = "E000-3F24-B8AA"  # v2 to v4, priced per four chips
KEPT_FOR = 3600  # seconds; the catalog is tens of megabytes, and changes at most daily

_CARDS = {
    "nvidia-tesla-t4": "Nvidia Tesla T4",
    "nvidia-tesla-v100": "Nvidia Tesla V100",
    "nvidia-tesla-p100": "Nvidia Tesla P100",
    "nvidia-tesla-p4": "Nvidia Tesla P4",
    "nvidia-l4": "Nvidia L4",
    "nvidia-tesla-a100": "Nvidia Tesla A100",
    "nvidia-a100-80gb": "Nvidia (Tesla )?A100 80GB",
    "nvidia-h100-80gb": "Nvidia H100 80GB",
}
_RUNNING = r"( attached to (Spot )?Preemptible VMs)? running in "
_TIER = r"((Spot )?Preemptible )?"  # anchoring on it leaves out reserved, committed and defined-duration SKUs


class Sku(Value, frozen=True, kw_only=True):
    description: str
    spot: bool
    regions: list[str]
    rate: float


def live_price(accelerator: str, zone: str, spot: bool, project: str = "") -> Price | None:
    """The price of one TPU or GPU VM. None where Google lists none or does not answer."""
    shape = catalog.shape(accelerator)
    try:
        return listed_price(shape, zone, spot, project)
    except LauncherError as error:
        log.warning("No live price. %s", error)
        return None


def listed_price(shape: Shape, zone: str, spot: bool, project: str = "") -> Price | None:
    """The price of the whole shape. No answer raises."""
    if shape.kind == "local":
        return None
    service = OLD_TPU_SERVICE if shape.family in ("v2", "v3", "v4") else COMPUTE_SERVICE
    skus = [sku for sku in _skus(service, project) if catalog.region_of(zone) in sku.regions]
    parts = _parts(shape)
    hourly, on_demand = (_total(parts, [sku for sku in skus if sku.spot == tier]) for tier in (spot, False))
    if hourly is None:
        return None
    return Price(hourly=hourly, on_demand=on_demand, date=datetime.date.today().isoformat(), source="live")


def _total(parts: list[tuple[str, float]], skus: list[Sku]) -> float | None:
    rates = [[sku.rate for sku in skus if re.match(pattern, sku.description, re.IGNORECASE)] for pattern, _ in parts]
    if not parts or not all(rates):
        return None
    return round(sum(max(found) * units for found, (_, units) in zip(rates, parts, strict=True)), 4)


def _parts(shape: Shape) -> list[tuple[str, float]]:
    """The SKUs that the shape is billed by, as patterns, with how many units of each."""
    if shape.family in ("v2", "v3", "v4"):
        pod = ""
        if shape.family != "v4":  # v2 and v3 have one SKU that says Pod, and one that does not
            pod = r"(?=.*\bPod\b)" if shape.hosts > 1 else r"(?!.*\bPod\b)"
        return [(rf"{_TIER}Tpu-?{shape.family}\b{pod}", shape.chips / 4)]
    if shape.kind == "tpu":
        return [(f"Tpu{shape.family.removeprefix('tpu')}{_RUNNING}", shape.chips)]
    size = _machine_size(shape.machine_type or "")
    if size is None or shape.family not in _CARDS:
        return []
    series, cpus, gibibytes = size
    return [
        (f"{_CARDS[shape.family]} GPU{_RUNNING}", shape.chips),
        (f"{_TIER}{series} Instance Core running in ", cpus * shape.hosts),
        (f"{_TIER}{series} Instance Ram running in ", gibibytes * shape.hosts),
    ]


def _machine_size(machine_type: str) -> tuple[str, float, float] | None:
    """The series as SKUs name it, vCPUs and GiB of memory."""
    per_unit = {
        "n1-standard": ("N1 Predefined", 1, 3.75),
        "n1-highmem": ("N1 Predefined", 1, 6.5),
        "g2-standard": ("G2", 1, 4),
        "a2-highgpu": ("A2", 12, 85),
        "a2-ultragpu": ("A2", 12, 170),
        "a3-highgpu": ("A3", 26, 234),
    }
    match = re.fullmatch(r"(.+)-(\d+)g?", machine_type)
    if not match or match[1] not in per_unit:
        return None
    series, cpus, gibibytes = per_unit[match[1]]
    return series, cpus * int(match[2]), gibibytes * int(match[2])


def _skus(service: str, project: str) -> list[Sku]:
    kept = cache("prices", re.sub(r"\W", "-", f"{api.endpoint('cloudbilling')}/{service}"))
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if 0 <= time.time() - (written := kept.stat().st_mtime) < KEPT_FOR:
            return _read(kept, written)
    with api.calling("read Google's prices"):
        try:
            skus = _download(service, project)
        except exceptions.Forbidden:  # naming a project takes a permission, which a service account may not need
            if not project:
                raise
            skus = _download(service, "")
    write_atomically(kept, msgspec.json.encode(skus))
    return skus


def _download(service: str, project: str) -> list[Sku]:
    """Prices belong to no project, so a person's login has to name one in which the API is on, as a base leaves it."""
    query = {"pageSize": 5000, "$userProject": project or None}
    pages = api.pages("cloudbilling", f"services/{service}/skus", **query)
    return [sku for page in pages for listed in page.get("skus", []) if (sku := _sku(listed))]


@lru_cache(maxsize=4)
def _read(kept: Path, _written: float) -> list[Sku]:
    return msgspec.json.decode(kept.read_bytes(), type=list[Sku])


def _sku(listed: dict[str, Any]) -> Sku | None:
    usage, description = listed.get("category", {}).get("usageType"), listed.get("description", "")
    if usage not in ("OnDemand", "Preemptible") or not re.search(r"(?i)tpu|gpu|(N1|G2|A2|A3) .*Instance", description):
        return None
    tiers = [tier for info in listed.get("pricingInfo", [])[:1] for tier in info["pricingExpression"]["tieredRates"]]
    rate = max((int(t["unitPrice"].get("units", 0)) + t["unitPrice"].get("nanos", 0) / 1e9 for t in tiers), default=0)
    if not rate:
        return None
    return Sku(description=description, spot=usage == "Preemptible", regions=listed["serviceRegions"], rate=rate)


def live_hourly(cluster: Cluster) -> float | None:
    """Today's price of all the cluster's machines, where the stack goes by the catalog's and Google gives one."""
    if cluster.price.source != "catalog" or cluster.flex_start:
        return None
    with suppress(UsageError):  # a custom machine type is not in the catalog
        if (live := live_price(cluster.accelerator, cluster.zone, cluster.spot, cluster.project)) and live.hourly:
            return live.hourly * (len(cluster.hosts) if cluster.kind == "gpu" else cluster.slices)
    return None
