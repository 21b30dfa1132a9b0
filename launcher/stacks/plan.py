"""What `pulumi up` would change, what that costs, and whose job it would end."""

from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.cluster import Candidate, Cluster
from launcher.common.errors import LauncherError
from launcher.common.progress import phase
from launcher.common.records import Value
from launcher.cost import watcher_time
from launcher.history.claims import holder
from launcher.history.journal import open_journal
from launcher.pulumi.stack import PulumiStack
from launcher.pulumi.updates import Change
from launcher.stacks.up import BaseUpdate, ComputeUpdate


class Plan(Value, frozen=True, kw_only=True):
    stack: str
    changes: tuple[Change, ...]
    hourly_before: float | None  # None is an unknown price; a stack with no machines costs 0
    hourly_after: float | None
    price_date: str
    replaces_machines: bool
    ends_run: str | None  # the running job whose machines would be replaced
    warnings: tuple[str, ...]
    watcher_hourly: float | None = None  # of the cloud watcher, which bills only while it runs; None with none
    candidates: tuple[Candidate, ...] = ()  # of a race, each with its price


def plan(stack: PulumiStack) -> Plan:
    return preview(stack)[0]


def preview(stack: PulumiStack) -> tuple[Plan, Cluster | None]:
    """The plan, and the machines that the stack would have after it. A base has none."""
    update = BaseUpdate(stack) if stack.is_base else ComputeUpdate(stack)
    state, warnings = update.state, list(stack.config().warnings)
    if not state.export:
        stack.ensure_exists()
    before, after = (update.present, update.cluster) if isinstance(update, ComputeUpdate) else (None, None)
    with phase(f"Previewing {stack.name}"):
        changes = update.updates.preview()
    replaces = isinstance(update, ComputeUpdate) and update.takes_machines(changes)
    run = None
    if replaces and state.store:
        try:
            run = holder(bucket := open_bucket(state.store), stack.owner)
            if run and _has_finished(stack, bucket, run):  # asks the hosts, which a pull request's identity cannot
                run = None
        except LauncherError as error:
            if run is None:
                warnings.append(f"Could not tell whether a job is running on the machines: {error}")
    found = Plan(
        stack=stack.name,
        changes=tuple(changes),
        hourly_before=before.price.hourly if before else 0.0,
        hourly_after=after.price.hourly if after else 0.0,
        price_date=after.price.date if after else "",
        replaces_machines=replaces,
        ends_run=run,
        warnings=tuple(warnings),
        watcher_hourly=watcher_time.HOURLY if after and after.watcher and after.watcher.job else None,
        candidates=after.candidates if after else (),
    )
    return found, after


def _has_finished(stack: PulumiStack, bucket: Bucket, run: str) -> bool:
    """A preview changes no machine, so hosts that refuse this computer's key are judged by their heartbeats."""
    from launcher.runs.session import Session

    with Session(stack.project, open_journal(bucket, run)) as session:
        session.driver.may_add_key = False
        return bool(session.history.submission.finished or session.settle().submission.finished)
