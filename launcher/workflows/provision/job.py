"""The job that is on a stack's machines. The watcher and SSH load only once it is asked about."""

from functools import partial

from launcher.adapters.stack import PulumiStack
from launcher.values.errors import StackNotUp
from launcher.workflows.provision.steps import Step


def running_job(stack: PulumiStack) -> str | None:
    from launcher.workflows.runs.session import active_run

    try:
        return active_run(stack)
    except StackNotUp:
        return None


def stop_job(stack: PulumiStack, run: str) -> Step:
    from launcher.workflows.runs.cancel import kill

    return Step(f"stop run {run}, giving it time to save", partial(kill, stack, run))
