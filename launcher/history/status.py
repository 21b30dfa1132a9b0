"""What hosts say of a job."""

from typing import Literal

from launcher.common.records import Record, Value

# notice: the cloud announced a preemption. signal: the supervisor got SIGTERM. lost: a host or its machine has gone.
# expiry: the machines' flex-start time is nearly up.
StopCause = Literal["failed", "notice", "signal", "lost", "stalled", "cancelled", "budget", "deadline", "expiry"]


class Progress(Value, frozen=True, kw_only=True):
    """From the job's latest line with a step and a loss."""

    step: int
    total: int | None
    loss: str  # text, since it may be nan
    speed: str | None
    at: float
    first_step: int
    first_at: float
    longest_gap: float


class Status(Record, frozen=True, kw_only=True):
    """A supervisor's report. Its instants are on the host's clock."""

    state: Literal["running", "saving", "exited", "lost"]  # lost: the supervisor died, or the host restarted
    started: float
    beat: float
    active_at: float  # the last sign of progress: new output, or a change in the job's files or checkpoints
    busy_at: float = 0  # when it last computed or moved data
    ended: float | None = None
    code: int | None = None
    cause: StopCause | None = None
    detail: str = ""  # what the cause or the exit status does not say
    killed: bool = False  # a signal ended the job wherever it was, so it may have left a file half written
    interrupted: tuple[str, ...] = ()  # the paths of the files that it was writing when it got SIGTERM
    signalled: float | None = None  # when that was
    saved: bool = False
    unsaved: tuple[str, ...] = ()  # the largest of the files that the bucket lacks
    unsaved_count: int = 0
    progress: Progress | None = None
    disk_free: int | None = None
    disk_total: int | None = None
    memory_free: int | None = None
    memory_total: int | None = None
    now: float | None = None  # this and the next are set in replies over SSH
    doomed: bool = False  # the notice of preemption still stands


class Stop(Record, frozen=True, kw_only=True):
    cause: StopCause
    grace: float


class Curve(Record, frozen=True, kw_only=True):
    points: tuple[tuple[float, int, str], ...]  # time, step and loss, thinned to about a thousand


class HostView(Value, frozen=True, kw_only=True):
    """One host's part in an attempt, over SSH where it answers and else from its heartbeat in the bucket."""

    index: int
    reachable: bool
    status: Status | None  # None on a reachable host: its disk has no trace of the attempt
    silent: float = 0.0  # seconds since the status was known to hold

    @property
    def exited(self) -> bool:
        return self.status is not None and self.status.state == "exited"

    @property
    def vanished(self) -> bool:
        """It answers, and the job is gone with no exit status."""
        return self.reachable and (self.status is None or self.status.state == "lost")

    def age(self, at: float) -> float:
        """Seconds since an instant on the host's clock, without trusting that clock to match ours."""
        assert self.status
        return (self.status.now or self.status.beat) - at + self.silent


def progress_host(hosts: "tuple[HostView, ...] | list[HostView]") -> HostView | None:
    """The host that reports steps. On a TPU, JAX's process 0 can be any worker, and differ between attempts."""
    return next((host for host in hosts if host.status and host.status.progress), None)
