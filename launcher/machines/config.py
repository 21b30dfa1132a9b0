"""A stack's config, checked once for the Pulumi program and the launcher alike."""

import ipaddress
from collections.abc import Mapping
from typing import ClassVar

from launcher.cluster import Kind, Price
from launcher.common.errors import UsageError
from launcher.common.naming import SECRET_NAME, check_stack_name
from launcher.common.records import Value
from launcher.machines import catalog, hardware
from launcher.machines.catalog import Shape
from launcher.machines.kinds import TRAITS
from launcher.machines.settings import Settings, refuse

LONGEST_LEASE = 120 * 24  # hours; Compute Engine's bound on a termination time

_EVERY = ("accelerator", "spot", "maxHours", "idleMinutes", "hourlyRate", "watcher")
_CLOUD = (*_EVERY, "zones", "reserved", "disk", "mountBucket", "externalIps", "base", "allowCrossRegion")
KEYS = {
    "local": (*_EVERY, "hosts"),
    "tpu": (*_CLOUD, "queued", "queueHours", "runtimeVersion"),
    "gpu": (*_CLOUD, "hosts", "machineType", "gpuType", "gpuCount", "imageFamily", "bootDiskGb"),
    "base": ("region", "bucket", "secrets", "sshSourceRanges", "githubRepository"),
}
ALL_KEYS = {key for keys in KEYS.values() for key in keys}
_KINDS = {"local": "a local stack", "tpu": "a TPU stack", "gpu": "a GPU stack", "base": "a base stack"}
_NAME = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_REGION = r"[a-z]+-[a-z]+[0-9]+", "a region, such as us-central1"
_BUCKET = r"(gs://)?[a-z0-9][-_.a-z0-9]{1,61}[a-z0-9]/?", "a bucket's name: 3 to 63 letters, digits and dashes"


class ComputeConfig(Value, frozen=True, kw_only=True):
    shape: Shape  # of all hosts together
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
        return TRAITS[self.kind].is_cloud

    @property
    def accelerator(self) -> str:
        return self.shape.accelerator

    @property
    def hosts(self) -> int:
        return self.shape.hosts

    def price(self, zone: str = "") -> Price:
        """The price in `zone`, by default the first, with `hourlyRate` applied."""
        listed = catalog.price(self.shape, catalog.region_of(zone or next(iter(self.zones), "")), self.spot)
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
    shape = hardware.shape_of(settings)
    settings.allow(KEYS[shape.kind], _KINDS[shape.kind], ALL_KEYS)
    if shape.kind != "tpu":
        usual, most = (2, 256) if shape.kind == "local" else (1, 64)
        shape = shape.with_hosts(settings.whole("hosts", 1, most) or usual)
    reserved = settings.flag("reserved", False)
    spot = settings.flag("spot", not reserved)
    if spot and reserved:
        refuse("spot", "spot machines cannot come from a reservation. Set spot to false, or remove reserved.")
    idle, hourly_rate = settings.number("idleMinutes", 0, 7 * 24 * 60), settings.number("hourlyRate", 0, 1e6)
    # Deleting a reserved or granted TPU would save nothing, and it can be hard to get back.
    free_to_keep = shape.kind == "tpu" and not spot and (reserved or hourly_rate == 0)
    if idle is None and shape.kind != "local" and not free_to_keep:
        idle = 60.0
    warnings: list[str] = []
    zones = hardware.zones_of(settings, shape, warnings)
    disk = settings.text("disk", _NAME, "the name of a persistent disk in the machines' zone")
    if disk and len(zones) > 1:
        refuse("zones", f"disk {disk} is in one zone, so name just that one, such as {zones[0]}.")
    return ComputeConfig(
        shape=shape,
        zones=zones,
        spot=spot,
        queued=settings.flag("queued", False),
        queue_hours=settings.number("queueHours", 0.0001, 7 * 24) or 6.0,
        reserved=reserved,
        runtime_version=hardware.runtime_of(settings, shape, warnings),
        image_family=hardware.image_of(settings, shape),
        boot_disk_gb=settings.whole("bootDiskGb", 100, 65536) or 200,
        disk=disk,
        mount_bucket=settings.flag("mountBucket", False) if "mountBucket" in settings else None,
        external_ips=settings.flag("externalIps", True),
        base=settings.text("base", r"[-\w.]+(/[-\w.]+/[-\w.]+)?", "a stack's name", lower=False) or "base",
        allow_cross_region=settings.flag("allowCrossRegion", False),
        max_hours=settings.number("maxHours", 0.0001, LONGEST_LEASE),
        idle_minutes=idle or None,
        hourly_rate=hourly_rate,
        watcher=settings.flag("watcher", True),
        warnings=tuple(warnings),
    )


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
