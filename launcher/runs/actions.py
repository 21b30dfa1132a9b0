"""What a watcher can do next."""

from dataclasses import dataclass

from launcher.cluster import Cluster, ReleaseCause
from launcher.history.events import Verdict
from launcher.history.status import HostView, StopCause


@dataclass(frozen=True)
class Wait:
    warning: str = ""
    settling: bool = False  # a verdict is moments away
    title: str = ""  # set where the warning is worth a notification


@dataclass(frozen=True)
class Stop:
    cause: StopCause
    grace: float
    detail: str = ""


@dataclass(frozen=True)
class EndAttempt:
    verdict: Verdict
    detail: str = ""
    culprit: HostView | None = None
    frozen: bool = False  # a host went silent while the cloud called it ready
    cause: ReleaseCause | None = None
    expired: bool = False  # the machines' flex-start time is up


@dataclass(frozen=True)
class Begin:
    """Give a queued run its turn."""

    cluster: Cluster  # the stack as it is now
    share: float | None = None  # of a sweep's budget


@dataclass(frozen=True)
class Provision:
    """Create the machines of a run that was started with --up, or take the stack over for one from the queue."""


@dataclass(frozen=True)
class Replace:
    discard: str = ""  # a generation of machines to give up although the cloud has not taken them
    move: bool = False  # GPU VMs, or the slices that are left, have waited long enough for the rest, so try elsewhere
    expired: bool = False  # the flex-start time of `discard` is up


@dataclass(frozen=True)
class Launch:
    """Prepare the hosts, and start the next attempt on all of them."""


@dataclass(frozen=True)
class FinishRun:
    verdict: Verdict
    detail: str = ""
    code: int | None = None
    cause: ReleaseCause | None = None
    keep_machines: bool = False  # someone else has the stack, so not even --down releases them
    lacks_machines: bool = False  # the cloud would not give any


@dataclass(frozen=True)
class CloseRun:
    tear_down: bool = True  # False where someone else has already destroyed the machines


Action = Wait | Stop | EndAttempt | Begin | Provision | Replace | Launch | FinishRun | CloseRun
