"""What `cost`, `runs` and `health` report. Instants are Unix times, lengths are seconds, and money is US dollars."""

from typing import Literal, NamedTuple

from launcher.common.records import Value

Activity = Literal["waiting", "setup", "useful", "redone", "idle"]
ACTIVITIES: dict[Activity, str] = {
    "waiting": "waiting",
    "setup": "setup",
    "useful": "useful steps",
    "redone": "redone steps",
    "idle": "idle",
}

Point = tuple[float, int, str]  # time, step and loss, which is text since it may be nan


class Segment(NamedTuple):
    start: float
    end: float
    activity: Activity


class Bill(Value, frozen=True, kw_only=True):
    hours: float  # a stack with half of its machines billing counts half
    usd: float | None  # None where any of those hours has no price
    known_usd: float  # the cost of the hours that do have a price
    on_demand_usd: float | None
    saving_usd: float | None
    upper_bound: bool  # billing may have ended earlier, unseen


class TimeSplit(Value, frozen=True, kw_only=True):
    total: float
    waiting: float
    setup: float
    useful: float
    redone: float
    idle: float
    goodput: float | None  # useful over total


class LeaseCost(Bill, frozen=True, kw_only=True):
    lease: str
    accelerator: str  # the latest
    opened: float
    ended: float | None  # when it last billed; None while it does, or if it never did
    cause: str  # why its billing last changed, such as "created", "preempted" or "destroy"
    billing_now: bool
    hourly_usd: float | None
    price_dates: tuple[str, ...]  # of the listed prices that were used
    accelerators: tuple[str, ...] = ()  # all that billed, in order


class StackCost(Bill, frozen=True, kw_only=True):
    stack: str
    owner: str
    leases: tuple[LeaseCost, ...]
    outside_runs: Bill


class AttemptCost(Bill, frozen=True, kw_only=True):
    """An attempt, with the waiting and set-up that led to it."""

    attempt: int | None  # None for time that led to no attempt
    stack: str
    accelerator: str
    zone: str
    start: float
    end: float
    state: str
    detail: str
    resume_step: int | None
    step: int | None
    loss: str | None
    time: TimeSplit


class RunCost(Bill, frozen=True, kw_only=True):
    run: str
    stack: str  # the last one that the run used
    state: str  # a verdict, or queued, starting, running, stopping or recovering
    detail: str
    commit: str
    start: float
    end: float | None
    time: TimeSplit
    attempts: tuple[AttemptCost, ...]
    preemptions: int = 0
    command: str = ""
    step: int | None = None  # the last that the job reported, and its loss
    loss: str | None = None
    rehearsal: bool = False
    removed: bool = False  # by `clean`, so that only its cost is left
    unwatched: bool = False  # its state is recovering, but no watcher is at work and none will start


class CostReport(Value, frozen=True, kw_only=True):
    total_usd: float | None
    estimate: bool = True
    price_dates: tuple[str, ...]
    since: float | None
    at: float
    total: Bill
    time: TimeSplit  # summed over the runs
    stacks: tuple[StackCost, ...]
    runs: tuple[RunCost, ...]
    notes: tuple[str, ...] = ()
    watcher_hours: float = 0.0  # of the cloud watcher, which is in no other figure here
    watcher_usd: float = 0.0


class Moment(Value, frozen=True, kw_only=True):
    at: float
    text: str


class RunReport(RunCost, frozen=True, kw_only=True):
    events: tuple[Moment, ...]
    segments: tuple[Segment, ...]
    curves: dict[int, tuple[Point, ...]]  # by attempt
    notes: tuple[str, ...]  # what the cost leaves out or cannot know
