"""What `pulumi up` would change, what that costs, and whose job it would end."""

from launcher.bucket import open_bucket
from launcher.common.errors import LauncherError
from launcher.common.progress import phase
from launcher.common.records import Value
from launcher.cost import watcher_time
from launcher.history.journal import holder
from launcher.pulumi.stack import PulumiStack
from launcher.pulumi.updates import Change
from launcher.stacks.latest_run import running_job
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


def plan(stack: PulumiStack) -> Plan:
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
            run = holder(open_bucket(state.store), stack.owner)
            run = run and running_job(stack)  # asks the hosts, which a pull request's identity cannot
        except LauncherError as error:
            if run is None:
                warnings.append(f"Could not tell whether a job is running on the machines: {error}")
    return Plan(
        stack=stack.name,
        changes=tuple(changes),
        hourly_before=before.price.hourly if before else 0.0,
        hourly_after=after.price.hourly if after else 0.0,
        price_date=after.price.date if after else "",
        replaces_machines=replaces,
        ends_run=run,
        warnings=tuple(warnings),
        watcher_hourly=watcher_time.HOURLY if after and after.watcher and after.watcher.job else None,
    )
