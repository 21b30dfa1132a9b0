"""Options that several commands share, and opening the project, stack or run that they name."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.output import printable
from launcher.common.units import parse_duration

if TYPE_CHECKING:
    from launcher.project.root import Project
    from launcher.pulumi.stack import PulumiStack
    from launcher.runs.ownership import Consent
    from launcher.runs.session import Session

StackName = Annotated[
    str | None,
    typer.Option("--stack", "-s", metavar="STACK", help="Default: Pulumi's selected stack, else the only one up."),
]
AnyStack = Annotated[str | None, typer.Option("--stack", "-s", metavar="STACK", help="Default: every stack.")]
RunName = Annotated[str | None, typer.Argument(metavar="[NAME]", help="The run. Default: the stack's latest.")]
Hosts = Annotated[str | None, typer.Option("--host", metavar="N|all", help="A host, several as 0,2, or all.")]
In = Annotated[
    str | None,
    typer.Option("--in", metavar="run|synced|home", help="The folder. Default: the latest run's or sync's."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Command = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND]", help="Several words are an argument list. One word is a shell line."),
]
Attempt = Annotated[int | None, typer.Option("--attempt", metavar="N", min=1, help="One attempt, counted from 1.")]
MaxSync = Annotated[float | None, typer.Option("--max-sync-mb", metavar="MB", help="Its size limit. Default: 500.")]


def duration_option(text: str) -> Any:
    """An option that takes 90, 15m or 2h, and gives the command seconds."""
    return typer.Option(metavar="DURATION", help=text, parser=lambda value: parse_duration(str(value)))


def open_project(for_runs: bool = False) -> "Project":
    from launcher.project.root import Project

    return Project.for_runs() if for_runs else Project.find()


def open_run(stack: str | None, name: str | None) -> "Session":
    from launcher.runs.session import find_run

    return find_run(open_project(for_runs=True), stack, name)


def consent(force: bool) -> "Consent":
    """Questions are asked only at a terminal."""
    from launcher.runs.ownership import Consent

    return Consent(force, lambda question: sys.stdin.isatty() and typer.confirm(printable(question), err=True))


def open_stack(name: str | None, fresh: bool = False) -> "PulumiStack":
    from launcher.pulumi.stack import PulumiStack

    return PulumiStack.select(open_project(), name, fresh)
