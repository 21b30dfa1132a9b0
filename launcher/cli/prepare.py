"""The commands that come before a stack has machines: init, preflight and plan."""

import os
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import DryRun, Json, StackName, open_stack
from launcher.cli.output import note, print_json, print_plan, printable


def init(
    state: Annotated[
        str | None, typer.Option(metavar="gs://BUCKET", help="Share Pulumi's state in this bucket, made if need be.")
    ] = None,
    project: Annotated[str | None, typer.Option(help="The GCP project of that bucket.")] = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="Also copy the built-in trainer, to change it.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Set this folder up: write Pulumi.yaml, infra/ and stacks/, and create the Pulumi stacks.

    Nothing is overwritten. Beside your own infra/, training/ or Pulumi.yaml, the files go to tpu_stacks/. In a project
    that setuptools builds, the folders go to .tpu-stacks/. An infra/ from an earlier release is moved to infra.old/.

    \b
    Example:
      tpus init
    """
    from launcher.common.errors import UsageError
    from launcher.pulumi.backend import Backend
    from launcher.stacks.init import Init

    if project and not state:
        raise UsageError("--project goes with --state. For the stacks, run: export GOOGLE_CLOUD_PROJECT=PROJECT")
    task = Init(Path.cwd(), state, project, trainer)
    if dry_run:
        print_plan(task.plan())
        return
    ready = task.run()
    note("Try it with: tpus train -s local --up --down")
    has_passphrase = os.environ.keys() & {"PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE"}
    if not has_passphrase and not Backend.of(ready).is_service:
        command = ready.pulumi_command("up -s local")
        note(f"The stacks hold no secrets, so their passphrase is empty. For `{command}`, first run:")
        note("  export PULUMI_CONFIG_PASSPHRASE=")


def preflight(stack: StackName = None, json: Json = False) -> None:
    """Check Pulumi, credentials, project, APIs, permissions and zones, and give the fix for each failure.

    \b
    Example:
      tpus preflight -s v4-32
    """
    from launcher.project.root import Project
    from launcher.pulumi.backend import selected_stack
    from launcher.stacks import preflight as workflow

    project = Project.find()
    name = stack or selected_stack(project)
    checks = workflow.preflight(project, open_stack(name) if name else None)
    if json:
        print_json(checks)
    else:
        for check in checks:
            print(printable(f"{'ok' if check.ok else 'FAILED':8}{check.name}: {check.detail}"))
            for line in check.fix.splitlines():
                print(printable(f"{'':10}{line}"))
    if name is None:
        note("To check a stack's config, permissions and zones as well, add -s STACK.")
    if not all(check.ok for check in checks):
        raise typer.Exit(1)


def plan(
    stack: StackName = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    json: Json = False,
) -> None:
    """Preview `pulumi up`: what changes, the cost per hour before and after, and any job that it would end.

    \b
    Example:
      tpus plan -s v4-32
    """
    from launcher.cli.plan_view import as_markdown, as_text
    from launcher.common.errors import UsageError
    from launcher.stacks import plan as workflow

    if markdown and json:
        raise UsageError("Choose one of --markdown and --json.")
    result, machines = workflow.preview(open_stack(stack))
    if json:
        print_json(result)
    else:
        print(printable("\n".join((as_markdown if markdown else as_text)(result, machines))))
