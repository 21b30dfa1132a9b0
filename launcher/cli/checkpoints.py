"""The `checkpoints` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import DryRun, Json, RunName, StackName, open_project
from launcher.cli.output import note, print_json, print_plan, print_table, printable
from launcher.cli.progress_bar import progress_bar
from launcher.common import units
from launcher.common.errors import LauncherError

if TYPE_CHECKING:
    from launcher.runs.checkpoint_transfer import CheckpointFolder

checkpoints = typer.Typer(
    help="List a run's checkpoints, and move one in or out.\n\n\b\nExample:\n  tpus checkpoints list my-run",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _checkpoints_of(stack: str | None, name: str | None, new: bool = False) -> "CheckpointFolder":
    from launcher.runs.checkpoint_transfer import find

    return find(open_project(), stack, name, new)


@checkpoints.command("list")
def list_(
    name: RunName = None,
    stack: StackName = None,
    everything: Annotated[bool, typer.Option("--all", help="Also those that are being written or cut off.")] = False,
    as_json: Json = False,
) -> None:
    """List a run's complete checkpoints, oldest first. The machines need not be up.

    \b
    Example:
      tpus checkpoints list my-run
    """
    from launcher.runs.checkpoint_transfer import list_checkpoints

    found = list_checkpoints(stored := _checkpoints_of(stack, name), everything)
    if as_json:
        return print_json(found)
    if not found:
        return note(f"Run {stored.run} has no complete checkpoint.")
    rows = [
        (
            each.step,
            "complete" if each.complete else "incomplete",
            units.size(each.bytes),
            each.modified and units.instant(each.modified),
            each.location,
        )
        for each in found
    ]
    print_table(("STEP", "STATE", "SIZE", "WRITTEN", "LOCATION"), rows)


@checkpoints.command()
def latest(
    name: RunName = None,
    stack: StackName = None,
    path: Annotated[bool, typer.Option("--path", help="Print its location, and not its step.")] = False,
    as_json: Json = False,
) -> None:
    """Print the latest complete checkpoint's step.

    If its name has no step, it prints its location. With no checkpoint it fails, and --json prints null.

    \b
    Example:
      tpus checkpoints latest my-run --path
    """
    from launcher.runs import checkpoint_transfer

    found = checkpoint_transfer.latest(stored := _checkpoints_of(stack, name))
    if as_json:
        print_json(found)
    if found is None:
        run = stored.run
        raise LauncherError(f"Run {run} has no complete checkpoint. See what it is doing: tpus runs {run}")
    if not as_json:
        print(printable(found.location) if path or found.step is None else found.step)


@checkpoints.command()
def upload(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A run that has ended, or a new name.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="One checkpoint.")],
    stack: StackName = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="Default: the number in the folder's name.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite that step if the run has it.")] = False,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Give a run a checkpoint to start or resume from.

    \b
    Example:
      tpus checkpoints upload tuned ./pretrained/5000 -s v4-32
      tpus train --name tuned -s v4-32
    """
    from launcher.runs import checkpoint_transfer

    plan = checkpoint_transfer.plan_upload(_checkpoints_of(stack, name, new=True), folder, step, replace)
    if dry_run:
        return print_plan(plan.steps())
    with progress_bar("Uploading") as progress:
        saved = checkpoint_transfer.upload(plan, progress)
    if as_json:
        return print_json(saved)
    print(printable(f"Uploaded step {saved.step} of run {name} ({units.size(saved.bytes)}) to {saved.location}"))
    note(f"To train from it: tpus train {'--resume' if plan.started else '--name'} {name}")


@checkpoints.command()
def download(
    name: RunName = None,
    stack: StackName = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="Default: the latest complete one.")] = None,
    into: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: collected/NAME/checkpoints.")] = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Fetch one complete checkpoint, and print where it is.

    \b
    Example:
      tpus checkpoints download my-run --step 5000 --into weights
    """
    from launcher.runs import checkpoint_transfer

    plan = checkpoint_transfer.plan_download(_checkpoints_of(stack, name), step, into)
    if dry_run:
        return print_plan(plan.steps())
    with progress_bar("Downloading") as progress:
        folder = checkpoint_transfer.download(plan, progress)
    if as_json:
        return print_json({"run": plan.saves.run, "step": plan.checkpoint.step, "folder": folder})
    print(printable(str(folder)))
