"""Commands that report on runs and on money."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import AnyStack, Json, RunName, StackName, duration_option, open_project, open_run
from launcher.cli.output import note, print_json
from launcher.common.errors import UsageError
from launcher.common.units import parse_since

Since = Annotated[
    float | None, typer.Option(metavar="TIME", help="Only from 12h or 7d ago, or from a date.", parser=parse_since)
]


class Level(StrEnum):
    STACK = "stack"
    RUN = "run"
    ATTEMPT = "attempt"


def runs(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Show one run's attempts, or compare several runs.")
    ] = None,
    stack: AnyStack = None,
    since: Since = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page. Default: on the latest run.")] = None,
    rehearsals: Annotated[bool, typer.Option("--rehearsals", help="Also list the runs of rehearsals.")] = False,
    as_json: Json = False,
) -> None:
    """List runs with their verdict, cost, last step and loss; show the timeline of one; or compare several.

    \b
    Examples:
      tpus runs --since 7d
      tpus runs my-run --html report.html
      tpus runs baseline higher-lr --html both.html
    """
    from launcher.cli import runs_view
    from launcher.runs import report

    if not names and html is None:
        found = report.runs(open_project(for_runs=True), stack, since, rehearsals)
        if as_json:
            return print_json(found)
        return runs_view.print_runs(found) if found else note("No runs. Start one with: tpus train")
    if since is not None:
        raise UsageError("--since chooses among all runs. Leave it out to see one.")
    if names and len(names) > 1:
        return _compare(names, stack, html, as_json)
    with open_run(stack, names[0] if names else None) as session:
        run = report.report(open_project(for_runs=True), session.bucket, session.history)
    if html:
        report.write_page(run, html)
        note(f"Wrote the report on run {run.run} to {html}.")
    if as_json:
        print_json(run)
    elif not html:
        runs_view.print_run(run)


def _compare(names: list[str], stack: str | None, html: Path | None, as_json: bool) -> None:
    from launcher.cli import runs_view
    from launcher.runs import comparison, comparison_page

    found = comparison.compare(open_project(for_runs=True), stack, names)
    if html:
        comparison_page.write(found, html)
        note(f"Wrote the comparison of {len(found.runs)} runs to {html}.")
    if as_json:
        print_json(found)
    elif not html:
        runs_view.print_comparison(found)


def health(
    name: RunName = None,
    stack: StackName = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="A live view, with the loss, until the end.")] = False,
    every: Annotated[float, duration_option("Between the updates of --watch.")] = 2,
    as_json: Json = False,
) -> None:
    """Show each host's state, step, loss, speed, disk and memory, with the run's ETA and cost so far.

    It points out a dead or lagging host, a pause in the steps, a NaN and a filling disk.

    \b
    Example:
      tpus health my-run --watch
    """

    from launcher.cli import health_view
    from launcher.common.records import encode
    from launcher.runs import health

    seconds = max(0.2, every)
    with open_run(stack, name) as session:
        if not watch:
            found = health.health(session)
            return print_json(found) if as_json else print(*health_view.lines(found), sep="\n")
        with suppress(KeyboardInterrupt):
            if not as_json:
                return health_view.show_live(health.watch(session, seconds))
            for found in health.watch(session, seconds):
                print(encode(found).decode(), flush=True)


def cost(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One run. Default: all.")] = None,
    stack: AnyStack = None,
    since: Since = None,
    by: Annotated[Level | None, typer.Option(help="One row for each. Default: an overview.")] = None,
    storage: Annotated[bool, typer.Option("--storage", help="What the bucket holds and costs, by run.")] = False,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, by default a row per attempt.")] = False,
) -> None:
    """Estimate what the machines have cost, by stack, run and attempt, and where the time went.

    It counts bare pulumi commands too, and still answers after a destroy or a stack rm.

    \b
    Examples:
      tpus cost
      tpus cost -s v4-32 --since 7d --by run --csv
      tpus cost --storage
    """
    from launcher.cli import cost_view
    from launcher.runs import costs

    if as_json and as_csv:
        raise UsageError("Choose one of --json and --csv.")
    if storage:
        if since is not None or by not in (None, Level.RUN):
            raise UsageError("--storage shows what the bucket holds now, by run. Leave --since and --by out.")
        return _storage(name, stack, by is not None, as_json, as_csv)
    if name and by == Level.STACK:
        raise UsageError("A run's cost goes by run or by attempt. Leave the name out for --by stack.")
    if name:
        with open_run(stack, name) as session:
            report = costs.cost_of_run(open_project(for_runs=True), session.bucket, session.history, since)
    else:
        report = costs.cost(open_project(for_runs=True), stack, since)
    if not (as_json or as_csv):
        return cost_view.print_report(report, by)
    for line in report.notes:
        note(f"Warning: {line}")
    return print_json(report) if as_json else cost_view.print_csv(report, by)


def _storage(name: str | None, stack: str | None, every_run: bool, as_json: bool, as_csv: bool) -> None:
    from launcher.cli import cost_view
    from launcher.storage import usage

    if name:
        with open_run(stack, name) as session:
            report = usage.storage_of_run(session.bucket, session.name, session.history.spec.cluster.stack)
    else:
        report = usage.storage(open_project(for_runs=True), stack)
    if as_json:
        return print_json(report)
    return cost_view.print_storage_csv(report) if as_csv else cost_view.print_storage(report, every_run)
