"""A resource in Google Cloud that bears our labels, as Google describes it, whether or not a Pulumi state knows it."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from launcher.bucket import open_bucket
from launcher.cluster import Lease, MachineState
from launcher.common import naming
from launcher.common.errors import UsageError, bookkeeping
from launcher.common.records import Value
from launcher.cost import metering
from launcher.machines import catalog

KEPT_DISK = "kept-"  # starts the name of a copy of a boot disk that outlasts a move, and of no machine


class Found(Value, frozen=True, kw_only=True):
    kind: str  # node, queued, group, vm or disk; a disk is listed only while no VM holds it
    path: str  # projects/PROJECT/zones or locations/ZONE/COLLECTION/NAME
    stack: str = ""  # as `naming.slug` spells it
    owner: str = ""
    lease: str = ""
    state: str = ""  # Google's word
    condition: MachineState = MachineState.UNKNOWN  # what that word means for a TPU
    created: float = 0.0
    accelerator: str = ""
    spot: bool = False
    hourly: float | None = None  # the list price while it bills; for a VM that is stopped, that of its disk
    bills: bool = False
    queued: bool = False  # a queued request, or a node that it made
    parent: str = ""  # the path of the queued request or the group that made it, and through which it is deleted

    @property
    def zone(self) -> str:
        return self.path.split("/")[3]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def place(self) -> str:
        return f"{self.zone}/{self.accelerator}"

    @property
    def is_machine(self) -> bool:
        """Whether it is, or may become, a machine."""
        return self.kind != "disk"

    @property
    def is_running(self) -> bool:
        return self.is_machine and self.state in ("READY", "RUNNING")

    @property
    def is_halted(self) -> bool:
        return self.kind == "vm" and self.state != "RUNNING"

    @property
    def paths(self) -> tuple[str, ...]:
        """What to delete, in order, so that it is gone."""
        return (self.parent, self.path) if self.parent else (self.path,)

    def is_among(self, paths: Container[str]) -> bool:
        return self.paths[0] in paths

    @property
    def is_kept_disk(self) -> bool:
        return self.kind == "disk" and self.name.startswith(KEPT_DISK)


@dataclass(frozen=True, kw_only=True)
class Collection:
    """How to list, read and delete one type of resource."""

    service: str
    # It takes a project, and a list to which it adds the zones or regions that gave no answer.
    list_all: Callable[[str, list[str]], Iterator[Found]]
    describe: Callable[[str, dict[str, Any]], Found]  # from its path and Google's description
    delete: Callable[[str, bool], None]  # asks, and with True waits for the operation


def from_labels(path: str, labels: Mapping[str, str], spot: bool) -> dict[str, Any]:
    """The fields of `Found` that every type of resource has in common."""
    accelerator, hourly = labels.get(naming.ACCELERATOR_LABEL, ""), None
    with suppress(UsageError):
        shape, flex_start = catalog.shape(accelerator), naming.RUN_SECONDS_LABEL in labels
        hourly = catalog.price(shape, catalog.region_of(path.split("/")[3]), spot, flex_start).hourly
        hourly = hourly and hourly / (shape.hosts if "/instances/" in path else 1)  # a pod's VM bills its share
    return {
        "path": path,
        "stack": labels.get(naming.STACK_LABEL, ""),
        "owner": labels.get(naming.OWNER_LABEL, ""),
        "lease": labels.get(naming.LEASE_LABEL, ""),
        "accelerator": accelerator,
        "spot": spot,
        "hourly": hourly,
    }


def note_unmetered(stack: str, bucket: str, lease: Lease, found: Iterable[Found]) -> None:
    """Record those that run although the ledger says that nothing bills."""
    with bookkeeping("record what the machines cost"):
        metering.note_unmetered(open_bucket(bucket), stack, lease, [item.created for item in found if item.is_running])
