"""Commands that prepare and check a stack's hosts."""

from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.job_options import job_options
from launcher.cli.options import DryRun, Json, StackName, open_stack
from launcher.cli.output import print_json, print_plan, print_table
from launcher.options.declared import PackageOptions

if TYPE_CHECKING:
    from launcher.options.merge import Options


@job_options(PackageOptions)
def setup(
    *,
    stack: StackName = None,
    options: "Options",
    from_run: Annotated[str | None, typer.Option(metavar="NAME", help="Restore this run's exact packages.")] = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Install Python and the project's packages on every host. `train` does this by itself when they change.

    \b
    Examples:
      tpus setup --pip wandb --python 3.13
      tpus setup --from-run my-run
    """
    from launcher.options.merge import check_from_run
    from launcher.stacks import setup

    check_from_run(from_run, options)
    if dry_run:
        return print_plan(setup.plan(open_stack(stack), options, from_run).steps())
    done = setup.setup(open_stack(stack), options, from_run)
    if as_json:
        return print_json(done)
    what = f"Python {done.python} and {len(done.packages)} packages"
    count = len(done.changed)
    print(f"Installed {what} on {count} hosts." if count else f"Nothing to do: every host has {what}.")


@job_options(PackageOptions, command=False)
def verify(*, stack: StackName = None, options: "Options", as_json: Json = False) -> None:
    """Check the platform, the devices, a collective, the checkpoint location, the limits and the cloud watcher.

    \b
    Example:
      tpus verify -s v4-32
    """
    from launcher.stacks import verify

    checks = verify.verify(open_stack(stack), options)
    if as_json:
        print_json(checks)
    else:
        print_table(("CHECK", "RESULT", "DETAIL"), [(c.name, "ok" if c.ok else "FAILED", c.detail) for c in checks])
    if not all(c.ok for c in checks):
        raise typer.Exit(1)
