"""The accelerators that a stack can ask for: their shapes, runtimes, zones and list prices."""

import re
from functools import cache

from msgspec.structs import replace

from launcher.cluster import Kind, Price
from launcher.common.errors import UsageError, suggestion
from launcher.common.records import Value
from launcher.machines import catalog_tables as tables

PRICE_DATE = tables.PRICE_DATE
CUSTOM = "custom"  # the accelerator of GPU VMs that match no shorthand


class Shape(Value, frozen=True, kw_only=True):
    accelerator: str  # for a TPU, the API's name
    kind: Kind
    family: str  # a TPU's generation, or a GPU's type
    chips: int  # TPU chips or GPUs, over all hosts
    hosts: int
    devices: int | None  # JAX devices over all hosts
    runtime: str | None  # a TPU's runtime version, or a VM's image family
    zones: tuple[str, ...] = ()  # where it is known to be offered
    machine_type: str | None = None

    def times(self, count: int) -> "Shape":
        """So many VMs or slices of this shape together."""
        devices = self.devices and self.devices * count
        return replace(self, hosts=self.hosts * count, chips=self.chips * count, devices=devices)


LOCAL = Shape(accelerator="local", kind="local", family="cpu", chips=0, hosts=1, devices=None, runtime=None)


def _tpu(family: str, size: int) -> Shape:
    generation = tables.GENERATIONS[family]
    chips = size // generation.counted_per_chip
    hosts = 1 if size <= 8 else chips // 4
    on_compute = tables.ON_COMPUTE.get(family)
    return Shape(
        accelerator=f"{generation.prefix}-{size}",
        kind="tpu",
        family=family,
        chips=chips,
        hosts=hosts,
        devices=chips * generation.devices_per_chip,
        runtime=generation.runtimes[0] if generation.runtimes else on_compute and on_compute.image_family,
        zones=tables.TPU_ZONES.get(_table_key(family, hosts), tables.TPU_ZONES[family]),
        machine_type=on_compute.machine_types[chips // hosts] if on_compute else None,
    )


def needs_compute(shape: Shape) -> bool:
    """Whether it is a TPU that the Cloud TPU API does not offer."""
    return shape.kind == "tpu" and not tables.GENERATIONS[shape.family].runtimes


def _table_key(family: str, hosts: int) -> str:
    return f"{family} pod" if hosts > 1 else family


def gpu_shape(machine_type: str, gpu_type: str, count: int) -> Shape:
    """One GPU VM, named by its shorthand if it has one."""
    name = next((name for name, row in tables.GPUS.items() if row == (machine_type, gpu_type, count)), CUSTOM)
    return Shape(
        accelerator=name,
        kind="gpu",
        family=gpu_type,
        chips=count,
        hosts=1,
        devices=count,
        runtime=tables.GPU_IMAGE_FAMILY,
        zones=tables.GPU_ZONES.get(gpu_type, ()),
        machine_type=machine_type,
    )


@cache
def shapes() -> dict[str, Shape]:
    """Every cloud accelerator, by name."""
    tpus = [_tpu(family, size) for family, generation in tables.GENERATIONS.items() for size in generation.sizes]
    return {found.accelerator: found for found in (*tpus, *(gpu_shape(*row) for row in tables.GPUS.values()))}


def shape(accelerator: str) -> Shape:
    """The shape of that name, in any letter case. `v5e-16` means `v5litepod-16`."""
    name = re.sub(r"^v5e(?=-|$)", "v5litepod", accelerator.strip().lower())
    name = re.sub(r"^(v?7x|tpu7|v7)(?=-|$)", "tpu7x", name)
    if name == LOCAL.accelerator:
        return LOCAL
    if name in shapes():
        return shapes()[name]
    raise UsageError(f"{accelerator!r} is not a known accelerator.{_nearest(name)} List them with: tpus catalog")


def _nearest(name: str) -> str:
    prefix, _, size = name.partition("-")
    for generation in tables.GENERATIONS.values():
        if generation.prefix == prefix and re.fullmatch(r"[0-9]{0,9}", size):
            return f" Did you mean {prefix}-{min(generation.sizes, key=lambda n: abs(n - int(size or 8)))}?"
    return suggestion(name, [*shapes(), LOCAL.accelerator])


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def known_zones() -> set[str]:
    return {zone for table in (tables.TPU_ZONES, tables.GPU_ZONES) for zones in table.values() for zone in zones}


def price(shape: Shape, region: str, spot: bool, flex_start: bool = False) -> Price:
    """The list price of all the shape's hosts. It is unknown where the tables have no row for the region."""
    if shape.kind == "local":
        return Price(hourly=0.0, on_demand=0.0, date=PRICE_DATE)
    if shape.kind == "tpu":
        rows = tables.TPU_PRICES.get(_table_key(shape.family, shape.hosts), tables.TPU_PRICES[shape.family])
        units = shape.chips
    else:
        rows, units = tables.GPU_PRICES.get(shape.accelerator, {}), shape.hosts
    if region not in rows:
        return Price(hourly=None, on_demand=None, date=PRICE_DATE)
    on_demand, discounted = rows[region]
    rate = tables.FLEX_START_PRICES.get(shape.family) if flex_start else discounted if spot else on_demand
    return Price(hourly=rate and round(rate * units, 4), on_demand=round(on_demand * units, 4), date=PRICE_DATE)


def transfer_price(bucket_region: str, region: str) -> float | None:
    """Dollars per GiB that machines in `region` read from the bucket. None where it is not known."""
    if bucket_region == region:
        return 0.0
    ends = (tables.CONTINENTS.get(name.partition("-")[0], "") for name in (bucket_region, region))
    return tables.TRANSFER_PRICES.get(frozenset(ends))
