"""What Google offers, where, and at what list price in US dollars. `catalog` turns these rules into shapes."""

from collections.abc import Mapping
from typing import NamedTuple

PRICE_DATE = "2026-12-31"  # when the prices were compiled; the spot prices among them may be months older


class Generation(NamedTuple):
    prefix: str
    counted_per_chip: int  # the N of a name counts cores in some generations and chips in others
    devices_per_chip: int
    sizes: tuple[int, ...]
    runtimes: tuple[str, ...]  # the default, then others of this generation


_UBUNTU = ("tpu-ubuntu2204-base", "tpu-ubuntu2004-base")
_BY_CHIP = (1, 4, 8, 16, 32, 64, 128, 256)

GENERATIONS = {
    "v2": Generation("v2", 2, 2, (8, 32, 128, 256, 512), (*_UBUNTU, "tpu-vm-base")),
    "v3": Generation("v3", 2, 2, (8, *(2**n for n in range(5, 12))), (*_UBUNTU, "tpu-vm-base")),
    "v4": Generation("v4", 2, 1, (8, 16, 32, 64, *range(128, 6145, 128)), (*_UBUNTU, "tpu-vm-v4-base")),
    "v5e": Generation("v5litepod", 1, 1, _BY_CHIP, ("v2-alpha-tpuv5-lite",)),
    "v5p": Generation("v5p", 2, 1, (8, 16, 32, 64, *range(128, 12289, 128)), ("v2-alpha-tpuv5",)),
    "v6e": Generation("v6e", 1, 1, _BY_CHIP, ("v2-alpha-tpuv6e", "v6e-ubuntu-2404")),
    "tpu7x": Generation("tpu7x", 2, 2, tuple(2**n for n in range(3, 11)), ()),
}


class OnCompute(NamedTuple):
    """How Compute Engine offers a generation."""

    machine_types: dict[int, str]  # by the chips of one VM
    topologies: dict[int, str]  # by the chips of a slice that has several VMs
    disk_type: str
    image_family: str


TPU_IMAGE_PROJECT = "ubuntu-os-accelerator-images"
_TPU_IMAGE = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
_CUBES = {8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8", 512: "8x8x8"}
_SQUARES = {16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
ON_COMPUTE = {
    "v5p": OnCompute({4: "ct5p-hightpu-4t"}, _CUBES, "pd-balanced", _TPU_IMAGE),
    "v6e": OnCompute({n: f"ct6e-standard-{n}t" for n in (1, 4, 8)}, _SQUARES, "hyperdisk-balanced", _TPU_IMAGE),
    "tpu7x": OnCompute({4: "tpu7x-standard-4t"}, _CUBES, "hyperdisk-balanced", "ubuntu-accel-2404-amd64-tpu-tpu7x"),
}


def _zones(**regions: str) -> tuple[str, ...]:
    return tuple(f"{region.replace('_', '-')}-{end}" for region, ends in regions.items() for end in ends.split())


# A row for "<generation> pod" covers the sizes with several hosts, where they differ.
TPU_ZONES = {
    "v2": _zones(us_central1="b c", europe_west4="a", asia_east1="c"),
    "v2 pod": _zones(us_central1="a", europe_west4="a"),
    "v3": _zones(us_central1="a b", europe_west4="a", us_east1="d"),
    "v3 pod": _zones(europe_west4="a", us_east1="d"),
    "v4": _zones(us_central2="b"),
    "v5e": _zones(
        us_central1="a",
        us_south1="a",
        us_west1="c",
        us_west4="a b",
        europe_west4="a b",
        us_east5="a b c",
        us_east1="c",
        asia_southeast1="b",
    ),
    "v5p": _zones(us_central1="a", us_east5="a b c", europe_west4="b", us_east1="d"),
    "v6e": _zones(
        us_central1="b a c",
        us_east1="d",
        us_east5="a b",
        us_south1="ai1b a",
        europe_west4="a",
        asia_northeast1="b",
        us_west1="c",
    ),
    "tpu7x": _zones(us_central1="c ai1a"),
}
# Where the Cloud TPU API offers flex-start.
FLEX_START_ZONES = {
    "v5e": _zones(us_west4="a"),
    "v5p": _zones(us_east5="a"),
    "v6e": _zones(us_east5="a", us_south1="ai1b", asia_northeast1="b"),
}


def _same(on_demand: float, spot: float, *regions: str) -> dict[str, tuple[float, float]]:
    return dict.fromkeys(regions, (on_demand, spot))


# (on demand, spot) per chip and hour, with the host VM. None is a price that Google does not publish.
TPU_PRICES: dict[str, Mapping[str, tuple[float, float | None]]] = {
    "v2": {"us-central1": (1.125, 0.3375), "europe-west4": (1.2375, 0.3156), "asia-east1": (1.305, 0.3915)},
    "v2 pod": _same(1.50, 0.3825, "us-central1", "europe-west4"),
    "v3": {"us-central1": (2.00, 0.51), "europe-west4": (2.20, 0.561)},
    "v3 pod": {"europe-west4": (2.00, 0.66), "us-east1": (2.00, 0.60)},
    "v4": {"us-central2": (3.22, 0.9215)},
    "v5e": {
        **_same(1.20, 0.2449, "us-central1", "us-east1", "us-west1"),
        **_same(1.20, 0.60, "us-east4", "us-east5"),
        "us-west4": (1.20, 0.48),
        "us-south1": (1.416, 0.5664),
        "europe-west1": (1.3213, 0.5285),
        "europe-west4": (1.56, 0.445),
        "asia-southeast1": (1.56, 0.78),
    },
    "v5p": {
        **_same(4.20, 0.8357, "us-central1", "us-east1"),
        "us-east5": (4.20, 1.68),
        "us-south1": (4.779, 1.3161),
        "europe-west4": (4.2525, 1.3485),
    },
    "v6e": {
        **_same(2.70, 0.5442, "us-central1", "us-east1", "us-west1"),
        "us-east5": (2.70, 1.215),
        "us-south1": (2.70, 1.35),
        "europe-west4": (2.97, 1.0375),
        "asia-northeast1": (3.24, 0.9435),
    },
    "tpu7x": {"us-central1": (12.00, None)},
}
FLEX_START_PRICES = {"v5p": 2.10, "v6e": 1.35, "tpu7x": 6.00}  # per chip and hour, in every region

GPU_IMAGE_PROJECT = "deeplearning-platform-release"
GPU_IMAGE_FAMILY = "common-cu129-ubuntu-2404-nvidia-580"

# (machine type, GPU type, GPUs)
GPUS = {
    "t4": ("n1-standard-8", "nvidia-tesla-t4", 1),
    "t4x2": ("n1-standard-16", "nvidia-tesla-t4", 2),
    "t4x4": ("n1-standard-32", "nvidia-tesla-t4", 4),
    "l4": ("g2-standard-8", "nvidia-l4", 1),
    "l4x2": ("g2-standard-24", "nvidia-l4", 2),
    "a100": ("a2-highgpu-1g", "nvidia-tesla-a100", 1),
    **{f"a100x{n}": (f"a2-highgpu-{n}g", "nvidia-tesla-a100", n) for n in (2, 4, 8)},
    "a100-80": ("a2-ultragpu-1g", "nvidia-a100-80gb", 1),
    "h100x8": ("a3-highgpu-8g", "nvidia-h100-80gb", 8),
}

# N1 machines take any of these cards. Other machine types come with theirs.
ATTACHED_GPUS = ("nvidia-tesla-t4", "nvidia-tesla-v100", "nvidia-tesla-p100", "nvidia-tesla-p4")
BUILT_IN_GPUS = {
    "g2-standard": "nvidia-l4",
    "a2-highgpu": "nvidia-tesla-a100",
    "a2-megagpu": "nvidia-tesla-a100",
    "a2-ultragpu": "nvidia-a100-80gb",
    "a3-highgpu": "nvidia-h100-80gb",
    "a3-megagpu": "nvidia-h100-mega-80gb",
}
G2_GPUS = {4: 1, 8: 1, 12: 1, 16: 1, 24: 2, 32: 1, 48: 4, 96: 8}  # by vCPUs
WITH_LOCAL_SSD = ("a2-ultragpu", "a3-", "a4-")
HYPERDISK_ONLY = ("a3-ultragpu", "a4", "g4-")  # these take no Persistent Disk

# GPUs are offered in many more zones than these, which are in the regions that have prices below.
GPU_ZONES = {
    "nvidia-tesla-t4": _zones(us_central1="a b c f"),
    "nvidia-l4": _zones(us_central1="a b c", europe_west4="a b c"),
    "nvidia-tesla-a100": _zones(us_central1="a b c f"),
    "nvidia-a100-80gb": _zones(us_central1="a c"),
    "nvidia-h100-80gb": _zones(us_central1="a b c"),
}

# (on demand, spot) per VM and hour, without disks.
GPU_PRICES = {
    "t4": {"us-central1": (0.73, 0.33)},
    "t4x2": {"us-central1": (1.46, 0.65)},
    "t4x4": {"us-central1": (2.92, 1.31)},
    "l4": {"us-central1": (0.854, 0.34), "europe-west4": (0.897, 0.387)},
    "l4x2": {"us-central1": (2.001, 0.80), "europe-west4": (2.102, 0.917)},
    "a100": {"us-central1": (3.673, 1.804)},
    "a100x2": {"us-central1": (7.347, 3.608)},
    "a100x4": {"us-central1": (14.694, 7.215)},
    "a100x8": {"us-central1": (29.387, 14.431)},
    "a100-80": {"us-central1": (5.03, 2.514)},
    "h100x8": {"us-central1": (87.83, 26.83)},
}

DISK_PRICE = 0.10  # per GB and month, for pd-balanced

CONTINENTS = {"us": "america", "northamerica": "america", "europe": "europe", "asia": "asia"}

# Per GiB read from a bucket in another region.
TRANSFER_PRICES = {
    frozenset({"america"}): 0.02,
    frozenset({"europe"}): 0.02,
    frozenset({"asia"}): 0.08,
    frozenset({"america", "europe"}): 0.05,
    frozenset({"america", "asia"}): 0.08,
    frozenset({"europe", "asia"}): 0.08,
}
