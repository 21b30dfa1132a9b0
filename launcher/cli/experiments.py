"""Commands that work on temporary copies of a stack."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.job_options import job_options
from launcher.cli.options import DryRun, Json, StackName, Yes, duration_option, open_project, open_stack
from launcher.cli.output import INTERRUPTED, note, print_json, print_plan, print_table, printable, show_only_warnings
from launcher.common.phrases import shortened
from launcher.common.units import dollars, duration
from launcher.options.declared import RehearseOptions, SweepOptions

if TYPE_CHECKING:
    from launcher.experiments.results import Rehearsal, SweepResult
    from launcher.options.merge import Options

NAME_HELP = "What the runs' names begin with."


@job_options(
    SweepOptions,
    name=NAME_HELP,
    max_cost="One budget for all the runs.",
    into="Gets a folder of collected files per run. Default: collected.",
)
def sweep(
    *,
    stack: StackName = None,
    param: Annotated[
        list[str] | None, typer.Option("--param", "-p", metavar="NAME=A,B", help="Values for {NAME}. Several: a grid.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Parameter sets, as CSV or JSON Lines.")
    ] = None,
    copies: Annotated[int, typer.Option(metavar="N", help="Copies of the stack that run at once.")] = 1,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Queue the runs on the stack itself, which is up.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once the runs are queued.")] = False,
    options: "Options",
    yes: Yes = False,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Run a command once per parameter set, on temporary copies of a stack, and tear them all down.

    Short of --in-place, the stack itself need not be up. The built-in trainer gets each parameter as key=value.

    \b
    Examples:
      tpus sweep -s v4-8 --copies 2 --max-cost 100 -p lr=1e-3,3e-4 -p seed=1,2 -- python t.py --lr {lr} --seed {seed}
      tpus sweep -s v4-8 --in-place --detach --from sets.csv
    """
    from launcher.experiments import parameters, sweep_plan
    from launcher.experiments.sweep import Sweep

    sets = parameters.combine(parameters.read_sets(source) if source else [], [*map(parameters.axis, param or ())])
    plan = sweep_plan.plan(open_stack(stack), sets, copies, options, in_place, detach)
    for line in plan.price_lines():
        (print if dry_run else note)(line)
    if dry_run:
        return print_plan(plan.steps())
    if plan.price.hourly != 0 and sys.stdin.isatty() and not yes:
        typer.confirm("Start?", abort=True, err=True)
    running, code = Sweep(plan), 0
    try:
        result = running.run()
    except KeyboardInterrupt:
        result, code = running.result(), INTERRUPTED
    if as_json:
        print_json(result)
    elif running.is_handed_over:
        print(*(each.run for each in result.runs), sep="\n")
        stacks = ", ".join(each.name for each in running.stacks)
        note(f"The runs are queued on {stacks}, and go on without this computer. Come back with: tpus status")
    else:
        _print_sweep(result, has_copies=not in_place)
    raise typer.Exit(code or int(not (result.ok or running.is_handed_over)))


def _print_sweep(result: "SweepResult", has_copies: bool) -> None:
    rows = [
        (r.run, *r.parameters.values(), r.state, r.step, r.loss, duration(r.seconds), dollars(r.usd))
        for r in result.runs
    ]
    print_table(("RUN", *result.runs[0].parameters, "STATE", "STEP", "LOSS", "DURATION", "COST"), rows)
    reasons: dict[str, list[str]] = {}
    for each in result.runs:
        reasons.setdefault(each.detail, []).append(each.run)
    for reason, runs in reasons.items():
        if reason:
            print(printable(f"{shortened(runs, 1)}: {reason}"))
    losses = {r.run: float(r.loss) for r in result.runs if r.loss and r.state == "succeeded"}
    if finite := [run for run, loss in losses.items() if math.isfinite(loss)]:
        print(f"Lowest last loss: {min(finite, key=losses.__getitem__)}")
    print(f"Total: {dollars(result.total_usd)}, an estimate.{' Every copy is destroyed.' * has_copies}")


@job_options(RehearseOptions, name=NAME_HELP)
def rehearse(
    *,
    stack: Annotated[str, typer.Option("--stack", "-s", metavar="STACK", help="The local stack to copy.")] = "local",
    hosts: Annotated[int | None, typer.Option(metavar="N", help="Default: as many as the stack has.")] = None,
    notice: Annotated[float, duration_option("Between SIGTERM and the preemption.")] = 0,
    compare: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Compare only these files.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Files, or fields of JSON and CSV, that may differ.")
    ] = None,
    options: "Options",
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Find out on this computer whether a trainer survives a preemption.

    It runs twice on a temporary local stack, unbroken and preempted. The exit status is 0 only if it resumed, rather
    than started again, and its outputs match.

    \b
    Example:
      tpus rehearse -- python my_train.py --steps 200 --save-every 20
    """
    from launcher.experiments import rehearse
    from launcher.pulumi.stack import PulumiStack

    chosen = PulumiStack(open_project(), stack) if stack == "local" else open_stack(stack)
    plan = rehearse.plan(chosen, options, hosts, notice, compare or (), ignore or ())
    if dry_run:
        return print_plan(plan.steps())
    show_only_warnings()  # the steps of three runs would bury the verdict
    result = rehearse.rehearse(plan)
    (print_json if as_json else _print_rehearsal)(result)
    raise typer.Exit(int(not result.ok))


def _print_rehearsal(result: "Rehearsal") -> None:
    words = {True: "yes", False: "NO", None: "CANNOT TELL"}
    if result.ok:
        verdict = "Passed: it survives a preemption."
    elif False in (result.resumed.answer, result.outputs_match.answer):
        verdict = "FAILED: a preemption would lose its progress or change its results."
    else:
        verdict = "CANNOT TELL whether it survives a preemption."
    lines = [
        verdict,
        f"Resumed:       {words[result.resumed.answer]}. {result.resumed.detail}",
        f"Outputs match: {words[result.outputs_match.answer]}. {result.outputs_match.detail}",
        *(f"  - {difference}" for difference in result.differences[:20]),
    ]
    if result.skipped:
        lines.append(f"Not compared:  {shortened(result.skipped, 8)}")
    lines.append(f"The runs are {result.unbroken_run} and {result.preempted_run}. See one with: tpus logs RUN")
    print(printable("\n".join(lines)))
