"""What can be asked for, where, and at what price: from the built-in tables, or from Google."""

from collections.abc import Callable, Sequence

from launcher.cluster import Kind, Price
from launcher.common.errors import UsageError
from launcher.common.progress import phase
from launcher.common.records import Value
from launcher.google import access
from launcher.machines import catalog
from launcher.machines.catalog import Shape
from launcher.project.root import Project


class Offer(Value, frozen=True, kw_only=True):
    """US dollars per hour for the whole accelerator. None is unknown."""

    region: str
    zones: tuple[str, ...]
    spot: float | None
    on_demand: float | None
    date: str
    source: str


class Entry(Value, frozen=True, kw_only=True):
    accelerator: str
    kind: Kind
    family: str
    chips: int
    hosts: int
    devices: int | None
    runtime: str | None
    machine_type: str | None
    zones: tuple[str, ...]
    prices: tuple[Offer, ...]


def _chosen(name: str | None) -> list[Shape]:
    """One accelerator, a TPU generation, `tpu` or `gpu`; by default all."""
    group = (name or "").strip().lower().replace("v5litepod", "v5e")
    shapes = [shape for shape in catalog.shapes().values() if not group or group in (shape.family, shape.kind)]
    return shapes or [catalog.shape(name or "")]


def _entry(shape: Shape, zones: Sequence[str], price: Callable[[Shape, str], Price | None]) -> Entry:
    offers = []
    for region in dict.fromkeys(map(catalog.region_of, zones)):
        near = tuple(zone for zone in zones if catalog.region_of(zone) == region)
        known = price(shape, near[0]) or catalog.price(shape, region, spot=True)
        offers.append(
            Offer(
                region=region,
                zones=near,
                spot=known.hourly,
                on_demand=known.on_demand,
                date=known.date,
                source=known.source,
            )
        )
    described = {name: getattr(shape, name) for name in Entry.__struct_fields__ if name not in ("zones", "prices")}
    return Entry(**described, zones=tuple(zones), prices=tuple(offers))


def entries(name: str | None = None) -> list[Entry]:
    return [_entry(shape, shape.zones, lambda *_: None) for shape in _chosen(name)]


def _configured_project() -> str | None:
    from launcher.pulumi.stack_file import read_yaml

    project = Project.search()
    files = [project.stack_file(name) for name in project.stack_names()] if project else []
    return next(filter(None, ((read_yaml(file).get("config") or {}).get("gcp:project") for file in files)), None)


def live_entries(name: str | None = None, project: str | None = None) -> list[Entry]:
    """Where Google lists no price, the built-in one stands in, and says so by its `source`."""
    from launcher.machines import live_prices, offerings

    shapes, project = _chosen(name), project or _configured_project() or access.default_project()
    if not project:
        raise UsageError(f"What is offered depends on the project. Give --project. {access.NAME_A_PROJECT}")
    with phase("Asking Google"):
        zones = offerings.zones_offering(project, shapes)

        def price(shape: Shape, zone: str) -> Price | None:
            return live_prices.listed_price(shape, zone, spot=True, project=project)

        return [_entry(shape, sorted(zones[shape.accelerator]), price) for shape in shapes]
