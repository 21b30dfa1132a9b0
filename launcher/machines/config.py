"""A stack's config, checked once for the Pulumi program and the launcher alike."""

import ipaddress
from collections.abc import Mapping
from typing import ClassVar

from msgspec.structs import replace

from launcher.cluster import Api, Candidate, Kind, Price
from launcher.common.errors import UsageError
from launcher.common.naming import SECRET_NAME, check_stack_name
from launcher.common.records import Value
from launcher.machines import catalog, hardware
from launcher.machines.catalog import Shape
from launcher.machines.kinds import traits_of
from launcher.machines.settings import Settings, refuse

LONGEST_LEASE = 120 * 24  # hours; Compute Engine's bound on a termination time
LONGEST_FLEX_START, SHORTEST_FLEX_START = 7 * 24 * 3600, 600  # seconds
MOST_REQUESTS = 32  # that the cloud's check may have to cancel; their URLs must fit its 32 kB of arguments

UNNAMED_RESERVATION = "A TPU from Compute Engine takes only a reservation that it names, and stacks cannot name one."

_EVERY = ("accelerator", "spot", "maxHours", "idleMinutes", "hourlyRate", "watcher")
_CLOUD = (*_EVERY, "zones", "reserved", "disk", "mountBucket", "externalIps", "base", "allowCrossRegion")
_WAYS = ("flexStart", "queueHours", "imageFamily", "bootDiskGb", "existing", "bucket")
KEYS = {
    "local": (*_EVERY, "hosts", "slices"),
    "tpu": (*_CLOUD, *_WAYS, "queued", "slices", "api", "runtimeVersion"),
    "gpu": (*_CLOUD, *_WAYS, "hosts", "machineType", "gpuType", "gpuCount"),
    "base": ("region", "bucket", "secrets", "sshSourceRanges", "githubRepository"),
}
ALL_KEYS = {key for keys in KEYS.values() for key in keys}
_ONLY_FOR_OURS = ["idleMinutes", "reserved", "disk", "flexStart", "queued", "queueHours", "slices", "hosts"]
_ONLY_FOR_OURS += ["runtimeVersion", "imageFamily", "bootDiskGb"]
_KINDS = {"local": "a local stack", "tpu": "a TPU stack", "gpu": "a GPU stack", "base": "a base stack"}
_NAME = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_REGION = r"[a-z]+-[a-z]+[0-9]+", "a region, such as us-central1"
_BUCKET = r"(gs://)?[a-z0-9][-_.a-z0-9]{1,61}[a-z0-9]/?", "a bucket's name: 3 to 63 letters, digits and dashes"


class ComputeConfig(Value, frozen=True, kw_only=True):
    """With a list of accelerators, it is that of the first, and holds those of the others."""

    shape: Shape  # of all hosts together, in all slices
    others: tuple["ComputeConfig", ...] = ()
    slices: int = 1
    api: Api = "tpu"
    flex_start: bool = False
    existing: str = ""
    bucket: str = ""  # for an existing machine, in place of a base
    zones: tuple[str, ...] = ()
    spot: bool = True
    queued: bool = False
    queue_hours: float = 6.0
    reserved: bool = False
    runtime_version: str | None = None
    image_family: str | None = None  # PROJECT/FAMILY
    boot_disk_gb: int = 200
    disk: str | None = None
    mount_bucket: bool | None = None  # None mounts only the checkpoint folder; true adds /gcs/BUCKET, at boot
    external_ips: bool = True
    base: str = "base"
    allow_cross_region: bool = False
    max_hours: float | None = None
    idle_minutes: float | None = None  # with the default applied; None is off
    hourly_rate: float | None = None
    watcher: bool = True
    warnings: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        return self.shape.kind

    @property
    def is_cloud(self) -> bool:
        return traits_of(self).is_cloud

    @property
    def accelerator(self) -> str:
        return self.shape.accelerator

    @property
    def hosts(self) -> int:
        return self.shape.hosts

    @property
    def variants(self) -> list["ComputeConfig"]:
        """One for each accelerator, in order of preference."""
        return [self, *self.others]

    def variant(self, accelerator: str) -> "ComputeConfig":
        return next(each for each in self.variants if each.accelerator == accelerator)

    @property
    def is_plain(self) -> bool:
        """Whether Pulumi's Google provider can express the machines. All others are made from the stored requests."""
        return not (self.others or self.queued or self.slices > 1 or self.api == "compute" or self.existing)

    @property
    def run_seconds(self) -> int:
        """For how long flex-start machines are asked for. Google grants a shorter time sooner."""
        wanted = round(self.max_hours * 3600) if self.max_hours else LONGEST_FLEX_START
        return min(max(wanted, SHORTEST_FLEX_START), LONGEST_FLEX_START)

    def candidate(self, zone: str) -> Candidate:
        return Candidate(accelerator=self.accelerator, zone=zone, price=self.price(zone))

    def price(self, zone: str = "") -> Price:
        """The price in `zone`, by default the first, with `hourlyRate` applied."""
        region = catalog.region_of(zone or next(iter(self.zones), ""))
        listed = catalog.price(self.shape, region, self.spot, self.flex_start)
        if self.hourly_rate is None:
            return listed
        on_demand = listed.on_demand or self.hourly_rate
        return Price(hourly=self.hourly_rate, on_demand=on_demand, date=listed.date, source="hourlyRate")


class BaseConfig(Value, frozen=True, kw_only=True):
    region: str
    bucket: str | None = None
    secrets: tuple[str, ...] = ()
    ssh_source_ranges: tuple[str, ...] = ("0.0.0.0/0",)
    github_repository: str | None = None
    warnings: tuple[str, ...] = ()
    is_cloud: ClassVar[bool] = True


def parse(raw: Mapping[str, object], stack: str = "") -> ComputeConfig | BaseConfig:
    """Check the config. Keys may carry the project's namespace. With `stack`, its name is checked too."""
    settings = Settings(raw)
    check_stack_name(stack)
    if "accelerator" in settings or "machineType" in settings:
        return _compute(settings)
    if "region" in settings:
        settings.allow(KEYS["base"], _KINDS["base"], ALL_KEYS)
        return _base(settings)
    settings.allow(sorted(ALL_KEYS), "a stack", ())
    raise UsageError(
        "The stack's config has neither an accelerator nor a region. For machines, run: pulumi config set "
        "accelerator v4-8. For a base stack, run: pulumi config set region us-central1"
    )


def _compute(settings: Settings) -> ComputeConfig:
    shapes, warnings = hardware.shapes_of(settings), list[str]()
    settings.allow(KEYS[shapes[0].kind], _KINDS[shapes[0].kind], ALL_KEYS)
    apis = [hardware.api_of(settings, shape) for shape in shapes]
    if settings.flag("flexStart", False):
        shapes = [
            hardware.with_flex_start_zones(shape) if (shape.kind, api) == ("tpu", "tpu") else shape
            for shape, api in zip(shapes, apis, strict=True)
        ]
    zones = hardware.zones_of(settings, shapes, warnings)
    first, *others = (_variant(settings, *each, warnings) for each in zip(shapes, apis, zones, strict=True))
    config = replace(first, others=tuple(others), warnings=tuple(warnings))
    _check_together(settings, config)
    _check_existing(settings, config)
    return config


def _variant(settings: Settings, shape: Shape, api: Api, zones: tuple[str, ...], warnings: list[str]) -> ComputeConfig:
    """The config for one of the accelerators."""
    slices = settings.whole("slices", 1, 256) or 1
    if slices > 1 and shape.family in ("v2", "v3"):
        refuse("slices", f"Google joins slices only of v4 and later, and not of {shape.accelerator}.")
    usual, most = (2, 256) if shape.kind == "local" else (1, 64)
    whole = shape.times((settings.whole("hosts", 1, most) or usual) * slices)
    if shape.kind == "local" and whole.hosts > most:
        refuse("slices", f"that makes {whole.hosts} local hosts, and the most is {most}. Lower it, or hosts.")

    reserved, flex_start = settings.flag("reserved", False), settings.flag("flexStart", False)
    spot = settings.flag("spot", not (reserved or flex_start))
    if spot and reserved:
        refuse("spot", "spot machines cannot come from a reservation. Set spot to false, or remove reserved.")
    if flex_start and (spot or reserved):
        refuse("spot" if spot else "reserved", "flex-start machines are neither spot nor reserved. Remove one key.")
    if flex_start and not settings.flag("queued", True):
        refuse("queued", "flex-start machines always wait in line. Remove queued.")

    uses_reservation = reserved and not (shape.kind == "tpu" and api == "compute")
    if reserved and not uses_reservation:
        warnings.append(f"Config key reserved: {shape.accelerator} bills on demand. {UNNAMED_RESERVATION}")
    existing = settings.text("existing", _NAME, "the name of a TPU or a VM") or ""
    bucket = (settings.text("bucket", *_BUCKET) or "").removeprefix("gs://").rstrip("/")
    external_ips = settings.flag("externalIps", True)
    idle, hourly_rate = settings.number("idleMinutes", 0, 7 * 24 * 60), settings.number("hourlyRate", 0, 1e6)
    # Deleting a reserved or granted TPU would save nothing, and it can be hard to get back.
    free_to_keep = shape.kind == "tpu" and not (spot or flex_start) and (uses_reservation or hourly_rate == 0)
    if idle is None and shape.kind != "local" and not (free_to_keep or existing):
        idle = 60.0
    base = settings.text("base", r"[-\w.]+(/[-\w.]+/[-\w.]+)?", "a stack's name", lower=False)
    return ComputeConfig(
        shape=whole,
        slices=slices,
        api=api,
        flex_start=flex_start,
        existing=existing,
        bucket=bucket,
        zones=zones,
        spot=spot,
        queued=settings.flag("queued", flex_start),
        queue_hours=settings.number("queueHours", 0.0001, 7 * 24) or 6.0,
        reserved=reserved,
        runtime_version=hardware.runtime_of(settings, shape, api, warnings),
        image_family=hardware.image_of(settings, shape, api),
        boot_disk_gb=settings.whole("bootDiskGb", 100, 65536) or 200,
        disk=settings.text("disk", _NAME, "the name of a persistent disk in the machines' zone"),
        mount_bucket=settings.flag("mountBucket", False) if "mountBucket" in settings else None,
        external_ips=external_ips,
        base=base or ("" if bucket else "base"),
        allow_cross_region=settings.flag("allowCrossRegion", False),
        max_hours=settings.number("maxHours", 0.0001, LONGEST_LEASE),
        idle_minutes=idle or None,
        hourly_rate=hourly_rate,
        watcher=settings.flag("watcher", not existing or (external_ips and not bucket)),
    )


def _check_together(settings: Settings, config: ComputeConfig) -> None:
    """What cannot be told from one accelerator alone."""
    variants = config.variants
    zones = list(dict.fromkeys(zone for each in variants for zone in each.zones))
    if config.disk and len(zones) > 1:
        refuse("zones", f"disk {config.disk} is in one zone, so name just that one, such as {zones[0]}.")
    if config.disk and config.queued and config.others:
        refuse("disk", "two requests that are granted together would both attach it. Name just one accelerator.")
    for key in ("imageFamily", "bootDiskGb"):
        if key in settings and not any(each.image_family for each in variants):
            refuse(key, "the Cloud TPU API has no such setting. Remove it, or set api to compute.")
    if "runtimeVersion" in settings and not any(each.runtime_version for each in variants):
        refuse("runtimeVersion", "Compute Engine takes an imageFamily in its place. Remove it.")
    if "queueHours" in settings and config.kind == "gpu" and not config.flex_start:
        refuse("queueHours", "GPU VMs wait in line only with flexStart. Set that to true, or remove queueHours.")
    count = sum(len(each.zones) * (1 if each.queued and each.api == "tpu" else each.slices) for each in variants)
    if count > MOST_REQUESTS and not config.is_plain:
        problem = f"the accelerators, zones and slices make {count} requests, and the most is {MOST_REQUESTS}."
        refuse("slices" if config.slices > 1 else "zones", f"{problem} Name fewer.")


def _check_existing(settings: Settings, config: ComputeConfig) -> None:
    if not config.existing:
        if "bucket" in settings:
            refuse("bucket", "machines that a stack makes use the bucket of its base. Move the key there.")
        return
    for key in _ONLY_FOR_OURS:
        if key in settings:
            refuse(key, f"it does not apply to an existing machine. Remove it with: pulumi config rm {key}")
    if config.others:
        refuse("accelerator", f"name just the one that {config.existing} has.")
    if "zones" not in settings or len(config.zones) != 1:
        refuse("zones", f"name just the one that {config.existing} is in.")
    if config.api == "compute" and config.hosts > 1:
        refuse("existing", "a pod on Compute Engine is a group of VMs, and only a single VM or a TPU node can be used.")
    if config.mount_bucket:
        refuse("mountBucket", "true mounts the bucket at boot, which is up to the machine's owner. Remove it.")
    if config.bucket and config.base:
        refuse("bucket", "it takes the place of a base. Remove one of the two keys.")
    if config.watcher and (config.bucket or not config.external_ips):
        refuse("watcher", "the cloud watcher needs a base, and an external address on an existing machine. Remove it.")


def _base(settings: Settings) -> BaseConfig:
    region = settings.values["region"].lower()
    if region in catalog.known_zones():
        refuse("region", f"{region} is a zone. Did you mean {catalog.region_of(region)}?")
    ranges = settings.texts("sshSourceRanges", r".+", "a range of addresses")
    bucket = settings.text("bucket", *_BUCKET)
    repository = r"[-\w]+/[-\w.]+", "a GitHub repository, written as OWNER/NAME"
    return BaseConfig(
        region=settings.text("region", *_REGION) or refuse("region", "it is empty. Name one, such as us-central1."),
        bucket=bucket and bucket.removeprefix("gs://").rstrip("/"),
        secrets=settings.texts("secrets", SECRET_NAME, "a variable's name, such as HF_TOKEN", lower=False) or (),
        ssh_source_ranges=("0.0.0.0/0",) if ranges is None else tuple(map(_address_range, ranges)),
        github_repository=settings.text("githubRepository", *repository, lower=False),
    )


def _address_range(text: str) -> str:
    try:
        network = ipaddress.IPv4Network(text, strict=False)
    except ValueError:
        refuse("sshSourceRanges", f"{text!r} is not an IPv4 address or range, such as 203.0.113.0/24.")
    if str(network.network_address) != text.partition("/")[0]:
        refuse("sshSourceRanges", f"{text} does not start its range. Did you mean {network}?")
    return str(network)
