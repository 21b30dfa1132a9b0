"""What a stack is doing now."""

from functools import partial

from msgspec.structs import replace

from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.cluster import Cluster, Host, MachineState, Observed
from launcher.common import clock
from launcher.common.errors import StackNotUp, bookkeeping
from launcher.common.meanwhile import meanwhile
from launcher.common.records import Value
from launcher.cost import budget
from launcher.history.journal import open_journal
from launcher.history.queue import RunQueue
from launcher.machines import machines_of
from launcher.pulumi.stack import PulumiStack
from launcher.runs.driver import StackDriver
from launcher.runs.session import Session, start_finding_latest_run
from launcher.runs.status import RunStatus, run_status, watch_of
from launcher.runs.turns import DESTROYED, lease_end
from launcher.stacks.limits_status import LimitsStatus, check_limits
from launcher.stacks.limits_text import limits


class QueuedRun(Value, frozen=True, kw_only=True):
    name: str
    due: float


class StackStatus(Value, frozen=True, kw_only=True):
    stack: str
    state: str  # a MachineState, or down
    detail: str = ""
    accelerator: str | None = None
    zone: str | None = None
    spot: bool | None = None
    slices: int = 1
    hosts: tuple[Host, ...] = ()
    hourly_usd: float | None = None
    deadline: float | None = None
    idle_minutes: float | None = None
    limits: tuple[str, ...] = ()  # in words, followed by any doubt that they hold
    limits_failing: bool = False
    run: RunStatus | None = None
    queue: tuple[QueuedRun, ...] = ()  # in order
    watcher_problem: str = ""  # why the cloud watcher cannot start for them


def status(stack: PulumiStack) -> StackStatus:
    cluster, down, latest_run = None, "", start_finding_latest_run(stack)
    try:
        cluster = stack.cluster()
    except StackNotUp as error:
        down = str(error)
    try:
        bucket = open_bucket(cluster.store if cluster else stack.bucket_url())
    except StackNotUp:
        return StackStatus(stack=stack.name, state="down", detail=down)
    line = meanwhile(partial(_queue, bucket, cluster.owner)) if cluster else None
    name = latest_run(bucket, cluster.owner if cluster else stack.owner)
    found = _with_run(stack, bucket, cluster, down, name)
    return replace(found, **line.result()) if line else found


def _queue(bucket: Bucket, owner: str) -> dict[str, object]:
    with bookkeeping("look at the stack's queue"):
        if waiting := RunQueue.of(bucket.url, owner).waiting():
            runs = tuple(QueuedRun(name=each.spec.run, due=each.spec.since) for each in waiting)
            return {"queue": runs, "watcher_problem": watch_of(bucket, waiting[0]).problem}
    return {}


def _with_run(stack: PulumiStack, bucket: Bucket, cluster: Cluster | None, down: str, name: str | None) -> StackStatus:
    run, observed, limits_status = None, None, check_limits(cluster) if cluster else None
    asked = meanwhile(machines_of(cluster).observe) if cluster else None
    if name:
        journal = open_journal(bucket, name)
        same = cluster and cluster.lease.id == journal.history.spec.cluster.lease.id
        driver = StackDriver(cluster, current=True) if cluster and same else None
        with Session(stack.project, journal, driver) as session:
            run = run_status(session)
            observer = session.watcher.observer
            observed = observer.machines if same and observer.asked_at > 0 else None
    if cluster is None or limits_status is None or asked is None:
        return StackStatus(stack=stack.name, state="down", detail=down, run=run)
    observed = observed or _recorded(cluster, asked.result())
    if observed.state is MachineState.MISSING and lease_end(bucket, cluster.lease, clock.now()) == DESTROYED:
        down = f"Its machines are gone. Create them with: tpus up -s {stack.name}"  # Pulumi has yet to hear of it
        return StackStatus(stack=stack.name, state="down", detail=down, run=run)
    return _with_machines(cluster, observed, limits_status(observed), run)


def _recorded(cluster: Cluster, observed: Observed) -> Observed:
    """The machines are looked at again first: they may have been replaced while the run's hosts gave no answer."""
    if observed.billing < 1 and (observed := machines_of(cluster).observe()).billing < 1:
        with bookkeeping("record what the machines cost"):
            budget.reconcile(open_bucket(cluster.store), cluster, observed, clock.now())
    return observed


def _with_machines(cluster: Cluster, observed: Observed, held: LimitsStatus, run: RunStatus | None) -> StackStatus:
    return StackStatus(
        stack=cluster.stack,
        state=observed.state.value,
        detail=observed.detail,
        accelerator=cluster.accelerator,
        zone=cluster.zone or None,
        spot=cluster.spot,
        slices=cluster.slices,
        hosts=observed.hosts,
        hourly_usd=cluster.price.hourly,
        deadline=cluster.lease.deadline,
        idle_minutes=cluster.idle_minutes,
        limits=(*limits(cluster, clock.now()), *held.failures, *held.unchecked),
        limits_failing=bool(held.failures),
        run=run,
    )
