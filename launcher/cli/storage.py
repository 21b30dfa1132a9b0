"""The `clean` command."""

import sys
from typing import Annotated

import typer

from launcher.cli.options import AnyStack, DryRun, Json, Yes, duration_option, open_project
from launcher.cli.output import note, print_json, print_plan, printable
from launcher.cli.progress_bar import progress_bar
from launcher.common.errors import LauncherError, UsageError
from launcher.common.phrases import files_of_size
from launcher.common.units import dollars


def clean(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Runs to remove.")] = None,
    stack: AnyStack = None,
    older_than: Annotated[float | None, duration_option("Choose your runs that ended this long ago, as 30d.")] = None,
    rehearsals: Annotated[bool, typer.Option("--rehearsals", help="Choose the runs of your rehearsals.")] = False,
    keep_checkpoints: Annotated[
        int | None,
        typer.Option(metavar="N", help="Remove no run, only all but the N newest checkpoints. Default runs: yours."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Empty the bucket of -s, but for the cost ledger.")] = False,
    min_age: Annotated[float | None, duration_option("Spare newer code, data and scratch. Default: 1d.")] = None,
    yes: Yes = False,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Remove chosen runs or their older checkpoints, and the code, data and scratch that nothing refers to.

    It shows the sizes and asks first. What a run that has not ended needs stays, and so does every run's cost.

    \b
    Examples:
      tpus clean
      tpus clean my-run other-run
      tpus clean --older-than 30d --keep-checkpoints 1
    """
    from launcher.storage import clean as cleaning
    from launcher.storage import plan, usage

    choice = plan.Choice(
        runs=names or (),
        older_than=older_than,
        rehearsals=rehearsals,
        keep_checkpoints=keep_checkpoints,
        everything=everything,
        min_age=plan.MIN_AGE if min_age is None else min_age,
    )
    planned = plan.plan(open_project(for_runs=True), stack, choice)
    result = cleaning.preview(planned)

    def total() -> str:
        usd = sum(usage.monthly_usd(each.bucket, each.bytes) for each in result.removed)
        amount = files_of_size(sum(each.files for each in result.removed), result.bytes)
        return f"{amount}, which cost about {dollars(usd)} a month" if usd else amount

    if dry_run and as_json:
        return print_json(result)
    if dry_run and planned.targets:
        print_plan([*planned.steps(), f"in all, remove {total()}"])
    elif planned.targets:
        note("\n".join(["To be removed for good:", *(f"  - {line}" for line in plan.describe(result.removed))]))
    for line in planned.notes:
        note(line)
    if not dry_run:
        if planned.targets and not yes:
            _ask(total())
        with progress_bar("Removing") as progress:
            result = cleaning.clean(planned, progress)
    if as_json:
        print_json(result)
    elif not planned.targets:
        print("Nothing to remove. See what the bucket holds with: tpus cost --storage")
    elif not dry_run:
        print(printable(f"Removed {total()}."))


def _ask(total: str) -> None:
    if not sys.stdin.isatty():
        raise UsageError(f"Nothing was removed, since there is no terminal to ask at. To remove {total}, add --yes.")
    if not typer.confirm(f"Remove {total}?", err=True):
        raise LauncherError("Nothing was removed.")
