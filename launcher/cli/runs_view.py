"""Runs as text."""

from collections.abc import Sequence

from launcher.cli.output import print_table, printable
from launcher.common.units import duration, instant, minute
from launcher.cost import wording
from launcher.cost.types import RunCost, RunReport


def print_runs(runs: Sequence[RunCost]) -> None:
    rows = [
        (
            run.run,
            run.stack,
            run.state,
            minute(run.start),
            duration(run.time.total),
            sum(each.attempt is not None for each in run.attempts),
            wording.amount(run),
            run.commit or None,
        )
        for run in runs
    ]
    print_table(("RUN", "STACK", "STATE", "STARTED", "DURATION", "ATTEMPTS", "COST", "COMMIT"), rows)


def print_run(run: RunReport) -> None:
    print(printable(f"Run {run.run}: {run.state}" + (f"; {run.detail}" if run.detail else "")))
    for label, value in wording.facts(run):
        print(printable(f"  {label + ':':<10}{value}"))
    print(f"  {'Time:':<10}{wording.time_split(run.time)}\n")
    print_table([column.upper() for column in wording.ATTEMPT_COLUMNS], map(wording.attempt_row, run.attempts))
    print()
    for moment in run.events:
        print(printable(f"{instant(moment.at)}  {moment.text}"))
    print("", *map(printable, run.notes), sep="\n")
