"""The kinds of machine, and what each can do. Code outside this folder goes by these traits, and never by the kind."""

from dataclasses import dataclass
from typing import Protocol

from launcher.cluster import Api, Kind


@dataclass(frozen=True, kw_only=True)
class Traits:
    implementation: str  # its subclass of `Machines`, which is imported on first use
    platform: str  # JAX's name for the hardware
    is_cloud: bool = True  # it needs a bucket, and takes minutes where this computer takes seconds
    keeps_disk: bool = False  # a preemption or a limit only stops it, and it can be started again with its files
    holds_deadline: bool = False  # it needs no job in Cloud Scheduler for its deadline
    is_ours: bool = True  # the stack made it, and so may replace, stop and delete it


_COMPUTE = "launcher.machines.compute.machines:ComputeMachines"
_EXISTING = "launcher.machines.existing:ExistingMachine"

TRAITS = {
    "tpu": Traits(implementation="launcher.machines.tpu.machines:TpuMachines", platform="tpu"),
    "gpu": Traits(
        implementation="launcher.machines.gpu.machines:GpuMachines",
        platform="gpu",
        keeps_disk=True,
        holds_deadline=True,
    ),
    "local": Traits(
        implementation="launcher.machines.local.machines:LocalMachines",
        platform="cpu",
        is_cloud=False,
        holds_deadline=True,
    ),
    "compute tpu": Traits(implementation=_COMPUTE, platform="tpu"),
    "flex-start gpu": Traits(implementation=_COMPUTE, platform="gpu"),
    "existing tpu": Traits(implementation=_EXISTING, platform="tpu", holds_deadline=True, is_ours=False),
    "existing gpu": Traits(implementation=_EXISTING, platform="gpu", holds_deadline=True, is_ours=False),
}


class Described(Protocol):
    """A cluster, or the config that gives one."""

    @property
    def kind(self) -> Kind: ...
    @property
    def api(self) -> Api: ...
    @property
    def flex_start(self) -> bool: ...
    @property
    def existing(self) -> object: ...


def full_kind(described: Described) -> str:
    """The hardware together with the way in which it is got, as `TRAITS` names it."""
    kind = described.kind
    if described.existing:
        return f"existing {kind}"
    if kind == "gpu":
        return "flex-start gpu" if described.flex_start else kind
    return "compute tpu" if described.api == "compute" else kind


def traits_of(described: Described) -> Traits:
    return TRAITS[full_kind(described)]
