"""The components and their arguments. Each argument is the stack key of the same name, and is checked as that key is.

A component imports its resources only when it is made, since parts of Google's provider take seconds to load.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required, TypedDict, Unpack

import msgspec
import pulumi
from pulumi import ComponentResource, Output, ResourceOptions

from launcher.cluster import Kind
from launcher.common.errors import UsageError
from launcher.common.naming import NAME
from launcher.machines.config import BaseConfig, ComputeConfig, parse
from launcher.machines.settings import Settings
from pulumi_tpu_stacks import context


class BaseArgs(TypedDict, total=False):
    region: Required[str]
    """Of the bucket and the network, such as us-central1."""
    bucket: str
    """A bucket to use or to create. By default one is created, with a name of its own."""
    secrets: Sequence[str]
    """The names of secrets that hosts may read. Their values never pass through Pulumi."""
    ssh_source_ranges: Sequence[str]
    """The IPv4 ranges from which SSH is let in. By default, all."""
    github_repository: str
    """OWNER/NAME of a repository whose Actions may preview the stacks."""


class MachineArgs(TypedDict, total=False):
    spot: bool
    """True by default, unless `reserved`."""
    max_hours: float
    """The machines are released this long after the stack came up."""
    idle_minutes: float
    """The machines are released after this long without work. 60 by default in the cloud; 0 turns it off."""
    hourly_rate: float
    """Dollars per hour for all the machines, in place of the catalog's price."""
    watcher: bool
    """True by default: a watcher in the cloud takes a run over whenever no command of yours watches it."""


class CloudArgs(MachineArgs, total=False):
    base: str
    """The stack that exports a `Base` as its output `base`: STACK in this project, or ORGANIZATION/PROJECT/STACK."""
    zones: Sequence[str]
    """In order of preference. By default, those of the catalog's first region for the accelerator."""
    allow_cross_region: bool
    """Permits zones outside the bucket's region, where Google bills every byte that crosses."""
    reserved: bool
    """Take the machines from a reservation."""
    disk: str
    """A persistent disk in the machines' zone to attach."""
    mount_bucket: bool
    """True mounts the whole bucket, and False nothing. By default, only a job's checkpoint folder is mounted."""
    external_ips: bool
    """True by default. Without them, hosts are reached through IAP."""
    flex_start: bool
    """Wait in line, and then run unpreempted for up to a week."""
    queue_hours: float
    """How long to wait in line. 6 by default."""
    image_family: str
    """For VMs of Compute Engine: a FAMILY of Google's images, or PROJECT/FAMILY."""
    boot_disk_gb: int
    """For those too. 200 by default."""
    existing: str
    """The name of a TPU or a VM that someone else made. It is never deleted, replaced or stopped."""
    bucket: str
    """For an existing machine: a bucket to use in place of a base."""


class TpuArgs(CloudArgs, total=False):
    accelerator: Required[str | Sequence[str]]
    """Such as v4-32 or v5e-16, or several in order of preference. `tpus catalog` lists them."""
    queued: bool
    """Wait in line for capacity."""
    slices: int
    """The number of equal slices that make up one job. 1 by default."""
    api: Literal["tpu", "compute"]
    """Which of Google's APIs gives the TPU. By default the Cloud TPU API, or Compute Engine for TPU7x."""
    runtime_version: str
    """By default, the usual one for the TPU's generation."""


class GpuArgs(CloudArgs, total=False):
    accelerator: str | Sequence[str]
    """Such as l4 or a100x8, or several in order of preference. Without it, give `machine_type`."""
    hosts: int
    """The number of VMs. 1 by default."""
    machine_type: str
    gpu_type: str
    """For an N1 machine type, such as nvidia-tesla-t4."""
    gpu_count: int


class LocalArgs(MachineArgs, total=False):
    hosts: int
    """In each slice. 2 by default."""
    slices: int
    """1 by default."""


def _settings(args: Mapping[str, object]) -> dict[str, str]:
    """The arguments as a stack's config would hold them."""
    keys = {name: re.sub(r"_(.)", lambda letter: letter[1].upper(), name) for name in args}
    if unknown := next((name for name, value in args.items() if isinstance(value, Output)), None):
        raise UsageError(f"{unknown} must be a plain value, since it decides which resources there are.")
    values = Settings({keys[name]: value for name, value in args.items()}).values
    return {f"{NAME}:{key}": value for key, value in sorted(values.items())}


def _parse(settings: Mapping[str, str]) -> BaseConfig | ComputeConfig:
    config = parse(settings, pulumi.get_stack())
    for warning in config.warnings:
        pulumi.log.warn(warning)
    return config


def _as_json(record: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(record))


class Base(ComponentResource):
    """What outlives all machines: the APIs, the bucket, secrets, identities and the network. One serves a project.

    It is protected against `pulumi destroy`, so give it a stack of its own.
    """

    base: Output[dict[str, Any]]
    """Export this as `base`, where the machines' stacks look for it."""

    def __init__(self, name: str, opts: ResourceOptions | None = None, **args: Unpack[BaseArgs]) -> None:
        from pulumi_tpu_stacks import base

        super().__init__(f"{NAME}:index:Base", name, opts=opts)
        with context.plain_errors():
            config = _parse(_settings(args))
            assert isinstance(config, BaseConfig)
            self.base = base.create(config, context.child_of(self)).apply(_as_json)
        self.register_outputs({"base": self.base})


class _Machines(ComponentResource):
    cluster: Output[dict[str, Any]]
    """The hosts and their addresses, the bucket, the price and the deadline."""

    def __init__(self, name: str, kind: Kind, args: Mapping[str, object], opts: ResourceOptions | None) -> None:
        # All kinds share one type, so that a stack keeps its lease and its deadline when it changes kind.
        super().__init__(f"{NAME}:index:Machines", name, opts=opts)
        with context.plain_errors():
            config = _parse(settings := _settings(args))
            if not isinstance(config, ComputeConfig) or config.kind != kind:
                raise UsageError(f"{type(self).__name__} cannot make {args.get('accelerator')}. See: tpus catalog")
            if config.existing:
                from pulumi_tpu_stacks.existing_machine import create
            elif config.is_cloud and not config.is_plain:
                from pulumi_tpu_stacks.requested import create
            elif kind == "tpu":
                from pulumi_tpu_stacks.tpu import create
            elif kind == "gpu":
                from pulumi_tpu_stacks.gpu import create
            else:
                from pulumi_tpu_stacks.local import create
            self.cluster = create(config, settings, context.child_of(self)).apply(_as_json)
        self.register_outputs({"cluster": self.cluster})


class Tpu(_Machines):
    """A TPU or a pod of them, with the limits that the cloud holds it to and the record of what it costs."""

    def __init__(self, name: str, opts: ResourceOptions | None = None, **args: Unpack[TpuArgs]) -> None:
        super().__init__(name, "tpu", args, opts)


class GpuVms(_Machines):
    """GPU VMs and their boot disks, with the limits that the cloud holds them to and the record of what they cost."""

    def __init__(self, name: str, opts: ResourceOptions | None = None, **args: Unpack[GpuArgs]) -> None:
        super().__init__(name, "gpu", args, opts)


class LocalHosts(_Machines):
    """Hosts on this computer that behave like a spot pod, with folders for the bucket and the secrets."""

    def __init__(self, name: str, opts: ResourceOptions | None = None, **args: Unpack[LocalArgs]) -> None:
        super().__init__(name, "local", {**args, "accelerator": "local"}, opts)
