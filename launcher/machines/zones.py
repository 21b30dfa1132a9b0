"""Which accelerators and zones a stack may use, and trying them in turn. `up` and recovery both do it this way."""

from collections.abc import Callable, Mapping, Sequence

from launcher.base_output import Base
from launcher.cluster import Candidate, Cluster
from launcher.common.errors import LauncherError, NoCapacity, UsageError, is_permanent
from launcher.common.progress import log, phase
from launcher.common.units import per_hour
from launcher.google.errors import Failure, classify, error_type, explained
from launcher.machines import catalog
from launcher.machines.config import ComputeConfig

IN_EVERY_ZONE = (Failure.API_DISABLED, Failure.CREDENTIALS)


def transfer_warning(base: Base, zone: str) -> str:
    """Empty for a zone in the bucket's region."""
    if catalog.region_of(zone) == base.region:
        return ""
    rate = catalog.transfer_price(base.region, catalog.region_of(zone))
    price = "an unknown price" if rate is None else f"${rate:.2f} per GiB"
    return f"{zone} is outside the bucket's region, {base.region}: data and checkpoints cross at {price}"


def candidates(config: ComputeConfig, base: Base) -> list[Candidate]:
    """What the stack may get, in order of preference: the first accelerator in each of its zones, then the next."""
    allowed = [
        variant.candidate(zone)
        for variant in config.variants
        for zone in variant.zones
        if config.allow_cross_region or catalog.region_of(zone) == base.region
    ]
    if not allowed:
        raise UsageError(
            f"Config key zones: {transfer_warning(base, config.zones[0])}. Choose zones in {base.region}, name a base "
            f"stack in {catalog.region_of(config.zones[0])} with the key base, or set allowCrossRegion to true."
        )
    return allowed


def allowed_zones(config: ComputeConfig, base: Base) -> list[str]:
    return list(dict.fromkeys(candidate.zone for candidate in candidates(config, base)))


def create_in_first[Place: (Candidate, Cluster)](
    places: Sequence[Place],
    create: Callable[[Place], None],
    is_anything_left: Callable[[], bool],
    clear: Callable[[str], None],
    not_tried: Sequence[str] = (),
) -> Place:
    """Try the places until one has the machines, and return it. Nothing of the stack exists beforehand.

    What a failed `create` leaves in its zone is cleared before the next is tried, so two sets never exist.
    """
    refusals = {}
    for place in places:
        accelerator, zone = place.accelerator, place.zone
        try:
            with phase(f"Creating {accelerator} in {zone}, at {per_hour(place.price.hourly)}"):
                create(place)
        except LauncherError as error:
            if not error.reason:  # the zone is not to blame
                raise
            failure, final = classify(error.reason), explained(f"create {accelerator} in {zone}", error.reason)
            if failure in IN_EVERY_ZONE or error.reason.startswith("Config key"):
                raise final from error
            if failure in (Failure.TRANSIENT, Failure.ALREADY_EXISTS) and is_anything_left():
                raise final from error  # the machines may be sound, and then the next try adopts them
            clear(zone)
            refusals[accelerator, zone] = error.reason
            is_full = error_type(error.reason) is NoCapacity
            log.info("%s %s.", zone, f"has no {accelerator} free" if is_full else f"did not create {accelerator}")
        else:
            return place
    raise no_zone(refusals, not_tried)


def no_zone(refusals: Mapping[tuple[str, str], str], not_tried: Sequence[str] = ()) -> LauncherError:
    """The error for what Google said of each accelerator and zone. It is permanent only if every answer is."""
    errors = [error_type(text)() for text in refusals.values()]
    most_hopeful = min(errors, key=lambda error: (not isinstance(error, NoCapacity), is_permanent(error)))
    all_full = all(isinstance(error, NoCapacity) for error in errors)
    accelerators = dict.fromkeys(accelerator for accelerator, _ in refusals)
    places_by_text: dict[str, list[str]] = {}
    for (accelerator, zone), text in refusals.items():
        place = f"{accelerator} in {zone}" if len(accelerators) > 1 else zone
        places_by_text.setdefault(f"{text.rstrip('. ')}.", []).append(place)
    wanted = " or ".join(accelerators)
    lines = [f"No zone had {wanted} free." if all_full else f"Could not create {wanted} in any zone."]
    lines += [f"  {', '.join(places)}: {text}" for text, places in places_by_text.items()]
    lines += [f"  Not tried: {reason}. allowCrossRegion permits it." for reason in not_tried]
    lines += dict.fromkeys(classify(text).advice for text in refusals.values())
    return type(most_hopeful)("\n".join(lines))
