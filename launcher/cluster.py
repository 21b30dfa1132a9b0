"""The `cluster` output that joins a stack to the launcher, and what the cloud says of it now."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

from launcher.common.records import Record, Value

Kind = Literal["local", "tpu", "gpu"]
Api = Literal["tpu", "compute"]  # the Cloud TPU API, or Compute Engine
ReleaseCause = Literal["destroy", "stop", "deadline", "idle", "budget"]
HostChoice = str | int | Sequence[int] | None  # "all", a number, or several
# By these, the launcher tells the Pulumi program which lease it expects, as JSON, and which zone to use.
LEASE_VARIABLE = "LAUNCHER_LEASE"
ZONE_VARIABLE = "LAUNCHER_ZONE"
DEFER_VARIABLE = "LAUNCHER_DEFER_MACHINES"  # has it declare all but the machines, which a queued run's watcher makes
INSIDE_VARIABLE = "LAUNCHER_INSIDE_NETWORK"  # set for the cloud watcher, which uses our hosts' internal addresses


class Price(Value, frozen=True, kw_only=True):
    """US dollars per hour for all of a stack's machines. None is an unknown price, which is never zero."""

    hourly: float | None
    on_demand: float | None
    date: str
    source: Literal["catalog", "live", "hourlyRate"] = "catalog"

    @property
    def for_budget(self) -> float | None:
        """The rate that a spending cap counts at: the one that `cost` reports, or else the on-demand price."""
        return self.on_demand if self.hourly is None else self.hourly


class Host(Value, frozen=True, kw_only=True):
    index: int
    name: str  # the VM's name
    address: str  # where SSH connects
    internal_address: str  # where the other hosts reach it
    port: int = 22


class Lease(Value, frozen=True, kw_only=True):
    """A stack's time from `up` to `destroy`. Machines replaced during it inherit its deadline."""

    id: str
    opened: float  # all instants are Unix times
    deadline: float | None = None
    starts: float | None = None  # for a lease that was opened ahead of --start-at: when maxHours begins to count


class CloudWatcher(Value, frozen=True, kw_only=True):
    """What watches a stack's runs while no command of the user's does."""

    job: str  # the path of its Cloud Run job; empty on `local`, where it is a background process
    notify_secret: str  # the path of the one secret that it can read, or a folder


class Candidate(Value, frozen=True, kw_only=True):
    """An accelerator in a zone, which a stack may get."""

    accelerator: str
    zone: str
    price: Price

    @property
    def place(self) -> str:
        return f"{self.zone}/{self.accelerator}"


class Cluster(Record, frozen=True, kw_only=True):
    """A stack's machines as of the last `up` or recovery. Live state and addresses come from `Machines.observe`."""

    stack: str
    owner: str  # an id of the state backend and the stack; part of the machines' names and labels
    lease: Lease
    kind: Kind
    accelerator: str
    name: str  # the node, the prefix of the VMs' names, or the local hosts' folder
    hosts: tuple[Host, ...]
    devices: int | None  # JAX devices over all hosts, where the hardware fixes it
    user: str  # the SSH login
    store: str  # the bucket: gs://BUCKET, or a folder
    vault: str  # the secret store: projects/PROJECT for Secret Manager, or a folder
    price: Price
    project: str = ""
    zone: str = ""
    spot: bool = True
    queued: bool = False
    external_ips: bool = True
    mount_bucket: bool = True  # whether jobs get the checkpoint folder as a mount
    idle_minutes: float | None = None
    watcher: CloudWatcher | None = None
    slices: int = 1  # `hosts` are those of slice 0, then those of slice 1, and so on
    api: Api = "tpu"  # that gives a TPU
    flex_start: bool = False
    existing: bool = False  # someone else made the machine, and `name` is theirs
    has_base: bool = True  # False for an existing machine that has only a bucket
    candidates: tuple[Candidate, ...] = ()  # all that it may get, where they wait in line together or differ in shape

    @property
    def place(self) -> str:
        """Tells it from the stack's other candidates."""
        return f"{self.zone}/{self.accelerator}"

    @property
    def hosts_per_slice(self) -> int:
        return len(self.hosts) // self.slices


class MachineState(StrEnum):
    READY = "ready"
    PENDING = "pending"  # queued, being created, starting or under repair: it may become ready by itself
    STOPPED = "stopped"  # stopped on purpose, with its disk
    PREEMPTED = "preempted"  # taken by the cloud, wholly or in part, or broken for good
    MISSING = "missing"  # the cloud confirms that it does not exist
    UNKNOWN = "unknown"  # no answer


class Observed(Value, frozen=True, kw_only=True):
    """What the cloud says of a stack's machines."""

    state: MachineState
    detail: str = ""  # the cloud's own word for the state, or why there is no answer
    generation: str = ""  # changes whenever any machine is created again or restarted
    hosts: tuple[Host, ...] = ()  # current addresses
    billing: float = 0.0  # the share of the machines that bills, from 0 to 1
    since: float | None = None  # when that share last changed, where the cloud tells
    changes: tuple[tuple[float, float], ...] = ()  # each VM's last start and stop: when, and the step in the share
    has_times: bool = True  # False for a TPU, whose starts and stops only its hosts' signs of life can date
    save_at: float | None = None  # when a job must start to save, since the machines' flex-start time is nearly up


GONE = (MachineState.PREEMPTED, MachineState.MISSING)
