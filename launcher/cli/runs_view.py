"""Runs as text."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from launcher.cli.output import print_table, printable
from launcher.common.units import duration, instant, minute
from launcher.cost import wording
from launcher.cost.types import RunCost, RunReport

if TYPE_CHECKING:
    from launcher.runs.comparison import Comparison

LONGEST_COMMAND = 60  # characters, in the list of runs
MOST_OF_A_KIND = 20  # differences, such as files


def print_runs(runs: Sequence[RunCost]) -> None:
    rows = [
        (
            run.run,
            run.stack,
            wording.state(run),
            minute(run.start),
            duration(run.time.total),
            sum(each.attempt is not None for each in run.attempts),
            wording.amount(run),
            run.commit or None,
            run.step,
            wording.loss(run.loss),
            _cut(run.command),
        )
        for run in runs
    ]
    header = ("RUN", "STACK", "STATE", "STARTED", "DURATION", "ATTEMPTS", "COST", "COMMIT", "STEP", "LOSS", "COMMAND")
    print_table(header, rows)


def _cut(command: str) -> str:
    """The middle goes, since the arguments that tell runs apart tend to come last."""
    line, half = " ".join(command.split()), LONGEST_COMMAND // 2
    return line if len(line) <= LONGEST_COMMAND else f"{line[: half - 3]}...{line[-half:]}"


def print_comparison(found: "Comparison") -> None:
    from launcher.runs.comparison import difference_row, result_rows

    rows, counts = result_rows(found), Counter[str]()
    for each in found.differences:
        counts[each.kind] += 1
        if each.kind != "command" and counts[each.kind] <= MOST_OF_A_KIND:
            rows.append(difference_row(each))
    print_table(("RUN", *(run.run for run in found.runs)), rows)
    for kind, count in counts.items():
        if count > MOST_OF_A_KIND:
            print(f"These are {MOST_OF_A_KIND} of the {count:,} {kind}s that differ. See all with --json or --html.")
    print()
    if counts["command"]:
        print_table(("RUN", "COMMAND"), [(run.run, run.command) for run in found.runs])
    elif found.differences or found.notes:
        print(printable(f"The command is the same: {found.runs[0].command}"))
    else:
        print("The command, variables, code and packages are the same.")
    for line in found.notes:
        print(printable(line))


def print_run(run: RunReport) -> None:
    print(printable(f"Run {run.run}: {wording.state(run)}" + (f"; {run.detail}" if run.detail else "")))
    for label, value in wording.facts(run):
        print(printable(f"  {label + ':':<10}{value}"))
    print(f"  {'Time:':<10}{wording.time_split(run.time)}\n")
    print_table([column.upper() for column in wording.ATTEMPT_COLUMNS], map(wording.attempt_row, run.attempts))
    print()
    for moment in run.events:
        print(printable(f"{instant(moment.at)}  {moment.text}"))
    print("", *map(printable, run.notes), sep="\n")
