"""The `train` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.job_options import job_options
from launcher.cli.options import DryRun, Hosts, Json, StackName, open_stack
from launcher.cli.output import INTERRUPTED, note, print_json, print_plan
from launcher.options.declared import TrainOptions

if TYPE_CHECKING:
    from launcher.options.merge import Options
    from launcher.train.plan import LaunchPlan


def _host_count(plan: "LaunchPlan") -> int:
    if not plan.options.up:
        return len((plan.cluster or plan.stack.cluster()).hosts)
    from launcher.stacks.config import compute_config

    return compute_config(plan.stack, plan.stack.settings()).hosts


@job_options(TrainOptions)
def train(
    *,
    stack: StackName = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once the job has started. The cloud watcher takes over.")
    ] = False,
    options: "Options",
    host: Hosts = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Sync the project, start a job on every host, and see it through preemptions.

    With no command it runs the built-in trainer. Ctrl-C detaches; under --down it saves and tears down.

    \b
    Examples:
      tpus train -s local
      tpus train -s v4-32 --up --down --detach --max-cost 200 -- python my_train.py --lr 3e-4
      tpus train -s v4-32 --queue -- python my_train.py --lr 1e-4
    """
    from launcher.cli import following
    from launcher.machines.connect import choose_hosts
    from launcher.runs import follow
    from launcher.train import plan as launch_plan
    from launcher.train import start

    plan = launch_plan.plan(open_stack(stack), options, detach)
    if host is not None:
        choose_hosts(host, _host_count(plan))
    if dry_run:
        return print_plan(start.plan_start(plan))
    if options.down:
        following.outlive_terminal()
    with following.terminate_as_interrupt():
        try:
            session = start.start(plan)
        except KeyboardInterrupt:
            advice = "" if options.down else f" See: tpus status -s {plan.stack.name}"
            note(f"\nInterrupted before the job started.{advice}")
            raise typer.Exit(INTERRUPTED) from None
        with session:
            if plan.detach and session.history.submission.is_under_way:
                following.leaving(session)
                return print_json(follow.result(session.history)) if as_json else print(session.name)
            logs = None if as_json or plan.detach else following.logs_of(session, host, None)
            following.see_through(session, logs, teardown_on_interrupt=options.down)
            following.conclude(session, as_json, options.into)
