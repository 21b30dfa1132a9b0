"""A run: an immutable spec, and the events that are appended to it."""

from enum import StrEnum
from typing import Literal

from launcher.cluster import Candidate, Cluster, Price, ReleaseCause
from launcher.common.records import Record, Value
from launcher.history.status import Progress, StopCause


class Verdict(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    PREEMPTED = "preempted"
    STALLED = "stalled"
    OVER_BUDGET = "over budget"
    CANCELLED = "cancelled"


class Bundle(Value, frozen=True, kw_only=True):
    """The code, as digests of archives in the bucket: a whole tree, and the changes since."""

    base: str
    patch: str = ""


class Packages(Value, frozen=True, kw_only=True):
    """What was asked for. A lock is what it resolved to."""

    python: str
    platform: str
    source: str = ""  # the package list's path in the bundle
    pip: tuple[str, ...] = ()
    jax: bool = True  # add JAX if nothing else asks for it
    key: str = ""  # a digest of the other fields and of the list's contents
    editable: tuple[str, ...] = ()  # the project's own packages, as ./folder[extras], which then stand for `source`
    members: tuple[str, ...] = ()  # likewise, the pyproject.toml of a workspace's members that are no packages
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    logins: tuple[str, ...] = ()  # servers' URLs, with ${NAME} in place of each user name or password
    env: dict[str, str] = {}  # the settings of uv and pip among the job's variables


class Policy(Value, frozen=True, kw_only=True):
    preemptions: int = 50
    restarts: int = 0
    stalls: int = 2
    stall_timeout: float | None = None  # None adapts to the job; 0 never calls a stall


class Budget(Value, frozen=True, kw_only=True):
    usd: float
    live: tuple[Price, float] | None = None  # a listed price, and what it really was per hour at the start

    def rate(self, price: Price) -> float | None:
        return self.live[1] if self.live and self.live[0] == price else price.for_budget


class Spec(Value, frozen=True, kw_only=True):
    run: str
    id: str  # random; also the W&B run id
    cluster: Cluster  # as it was at the start, so that the run can be recovered while its stack has no machines
    since: float  # when the run began to use, or to wait for, its machines
    command: tuple[str, ...]  # one word is a shell line; packed with host.text.pack, as are the values of env
    bundle: Bundle
    packages: Packages
    lock: str  # empty until the first attempt has resolved the packages
    env: dict[str, str] = {}
    secrets: dict[str, str] = {}  # name to version, never to value; the first attempt fills the versions in
    data: tuple[str, ...] = ()  # PATH=URL, for each path in the working folder that leads to data
    setup: tuple[str, ...] = ()  # shell lines that prepare a host
    resume_arg: str | None = None
    policy: Policy = Policy()
    budget: Budget | None = None
    up: bool = False  # the stack is brought up for this run, so `cluster` is what that was expected to give
    down: bool = False
    collect: tuple[str, ...] = ()
    notify: tuple[str, ...] = ()  # names of variables or secrets
    sweep: str = ""  # the name of the sweep that it is part of
    commit: str = ""  # git's, with -dirty after it where the tree differed
    started_by: str = ""  # user@computer
    project: str = ""  # the project's root folder on that computer


class _Event(Record, frozen=True, kw_only=True, tag=str.lower):
    at: float
    by: str  # the watcher that wrote it; empty from a host


class Opened(_Event, frozen=True, kw_only=True):
    """The first event, and the first of each `train --resume`.

    A queued run is opened again when its turn comes, with the machines and the time that it then has.
    """

    spec: Spec
    entry: str = ""  # its name in the stack's queue
    owners: tuple[str, ...] = ()  # for a run that was queued: the stacks in whose queues it waited
    queued: bool = False  # it has yet to get its turn, and `spec.since` is the earliest time for that


class Watching(_Event, frozen=True, kw_only=True):
    """Another watcher has taken the run over."""


class Started(_Event, frozen=True, kw_only=True):
    """Writing this is what starts an attempt on every host."""

    attempt: int
    nonce: str
    hosts: int
    accelerator: str
    zone: str
    resume_step: int | None
    budget_stop: float | None
    resumed_from: str = ""  # the checkpoint, in words
    lock: str = ""  # this and the next complete the spec, since only the hosts can look them up
    secrets: dict[str, str] = {}


class Aborted(_Event, frozen=True, kw_only=True):
    """A start that did not happen on any host."""

    reason: str
    refused: bool = False  # a host or the cloud said no, as opposed to not answering
    never_reached: bool = False  # the watcher has at no time had an answer from all the hosts
    broken: bool = False  # a machine's startup script failed, or its host key is not the one that it published


class Stopping(_Event, frozen=True, kw_only=True):
    cause: StopCause
    grace: float
    detail: str = ""


class Ended(_Event, frozen=True, kw_only=True):
    verdict: Verdict
    detail: str = ""
    code: int | None = None  # of the host that failed first
    host: int | None = None
    until: float | None = None  # when the job last ran; `at` is when a watcher noticed
    progress: Progress | None = None
    progress_host: int | None = None
    saved: bool = True  # no host that is still there has files that the bucket lacks
    unsaved_hosts: tuple[int, ...] = ()  # those whose disk may hold files that the bucket lacks, lost hosts included
    cause: ReleaseCause | None = None  # the release or limit that ended it
    lost: str = ""  # the files that hosts had written and the bucket lacked, in words
    frozen: bool = False  # a host went silent while the cloud called it ready
    expired: bool = False  # the machines' flex-start time was up, which counts as no preemption


class Provisioned(_Event, frozen=True, kw_only=True):
    """The stack that was brought up for the run has its machines, or a queued run has taken the stack over."""


class Replacing(_Event, frozen=True, kw_only=True):
    discard: str = ""  # a generation of machines that is broken, although the cloud has not taken it
    expired: bool = False  # it is given up since its flex-start time is up


class Postponed(_Event, frozen=True, kw_only=True):
    """A replacement or a teardown failed, and is tried again."""

    reason: str
    until: float
    cause: Literal["capacity", "outage", "error"] = "capacity"  # in an outage, the cloud gave no answer


class Replaced(_Event, frozen=True, kw_only=True):
    zone: str
    moved_from: str = ""  # the zone that GPU VMs left
    kept_disks: tuple[int, ...] = ()  # the hosts whose boot disks were kept there
    changed_from: str = ""  # the accelerator that the run had, where it now has another
    now: Candidate | None = None  # that other one, with its price


class Finished(_Event, frozen=True, kw_only=True):
    verdict: Verdict
    detail: str = ""
    code: int | None = None
    release: bool = False  # the machines are to be given up
    cause: ReleaseCause | None = None  # the release or limit that ended the run


class Closing(_Event, frozen=True, kw_only=True):
    """A teardown is under way."""


class Closed(_Event, frozen=True, kw_only=True):
    """Nothing is left for a watcher to do."""

    released: bool = False
    problem: str = ""  # why the machines were kept against the run's wishes


AttemptEvent = Started | Aborted | Stopping | Ended
MachineEvent = Provisioned | Replacing | Postponed | Replaced
Event = Opened | Watching | AttemptEvent | MachineEvent | Finished | Closing | Closed


class Summary(Record, frozen=True, kw_only=True):
    """A copy of a run's first events, up to when it last opened or closed."""

    events: tuple[Event, ...]


class Claim(Record, frozen=True, kw_only=True):
    run: str
    opened: int = 0  # the number of its Opened event, so that a run that is resumed claims the stack anew


class Cancel(Record, frozen=True, kw_only=True):
    opened: int  # the number of the Opened event that it applies to, so that a resumed run is not cancelled again
    grace: float
    by: str = ""  # user@computer
    how: str = ""  # the command or key, such as "tpus down" or "Ctrl-C"

    @property
    def detail(self) -> str:
        """For the run's verdict."""
        return f"{self.by} ended it with {self.how}" if self.by else "it was killed"


CLOUD_WATCHER, BACKGROUND_WATCHER = "the cloud watcher", "the background watcher"  # in place of a computer's name


class Beat(Record, frozen=True, kw_only=True):
    """A watcher's sign of life."""

    at: float
    computer: str
