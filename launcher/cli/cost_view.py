"""A cost report as tables and as CSV."""

import csv
import sys
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from launcher.cli.output import print_table, printable
from launcher.common.units import dollars, duration, instant, per_hour, size
from launcher.cost import wording
from launcher.cost.types import ACTIVITIES, AttemptCost, Bill, CostReport, RunCost, StackCost, TimeSplit
from launcher.storage.usage import Held, StorageReport

LATEST = 20  # runs in the default table
ROW_COLUMNS = ("stack", "run", "attempt", "state", "start", "end")
BILL_COLUMNS = ("hours", "usd", "on_demand_usd", "saving_usd", "upper_bound")
TIME_COLUMNS = (*(f"{activity}_seconds" for activity in ACTIVITIES), "goodput")


def print_report(report: CostReport, by: str | None) -> None:
    if not (report.stacks or report.runs):
        since = f" since {instant(report.since)}" if report.since else " yet"
        return print(f"No machines have billed{since}. Total: $0.00")
    if report.stacks and by in (None, "stack"):
        _print_stacks(report)
    if report.runs and by != "stack":
        _print_runs(report.runs if by else report.runs[-LATEST:], by)
        if not by and len(report.runs) > LATEST:
            print(f"These are the latest {LATEST} of {len(report.runs):,} runs. See all with --by run.\n")
    if report.runs:
        goodput = wording.percent(wording.goodput(*report.runs))
        print(f"Time in runs: {wording.time_split(report.time)}. Goodput {goodput}.")
    since = f" since {instant(report.since)}" if report.since else ""
    print(f"Total{since}: {wording.amount_with_saving(report.total)}")
    for line in wording.caveats(report):
        print(printable(line))
    print("See what the bucket holds and costs with: tpus cost --storage")


def print_storage(report: StorageReport, every_run: bool) -> None:
    if not report.rows:
        return print("Nothing is stored.")
    for bucket in dict.fromkeys(row.bucket for row in report.rows):
        held = [row for row in report.rows if row.bucket == bucket]
        runs = [row for row in held if row.run]
        shown = runs if every_run else runs[:LATEST]
        rows = [_storage_row(row.run or "", row.stack, [row]) for row in shown]
        if smaller := runs[len(shown) :]:
            rows.append(_storage_row(f"({len(smaller):,} more; see --by run)", None, smaller))
        rows += [_storage_row(f"({row.kind})", None, [row]) for row in held if not row.run]
        print(printable(f"In {bucket}:"))
        print_table(("RUN", "STACK", "FILES", "CHECKPOINTS", "SIZE", "PER MONTH"), rows)
        print()
    print(f"Total: {size(report.bytes)}, {dollars(report.usd_per_month)} a month. Free space with: tpus clean --help")
    if report.usd_per_month:
        print(f"An estimate at ${report.usd_per_gib_month:.3f} per GiB, the list price in us-central1.")


def _storage_row(name: str, stack: str | None, held: list[Held]) -> tuple[object, ...]:
    files, checkpoints = sum(row.files for row in held), sum(row.checkpoint_bytes for row in held)
    amounts = size(sum(row.bytes for row in held)), dollars(sum(row.usd_per_month for row in held))
    return name, stack, f"{files:,}", size(checkpoints) if checkpoints else None, *amounts


def print_storage_csv(report: StorageReport) -> None:
    writer, columns = csv.writer(sys.stdout, lineterminator="\n"), Held.__struct_fields__
    writer.writerow(columns)
    writer.writerows([_csv_cell(getattr(row, column)) for column in columns] for row in report.rows)


def _billing_state(stack: StackCost) -> str:
    last = stack.leases[-1]
    if last.billing_now:
        price = per_hour(last.hourly_usd)
        return f"billing at {price}" if last.hourly_usd is None else f"billing {price}"
    words = {"destroy": "destroyed", "stop": "stopped", "requested": "requested", "preempted": "preempted"}
    return words.get(last.cause) or ("not confirmed" if last.cause == "unconfirmed" else f"released ({last.cause})")


def _accelerators(stack: StackCost) -> str:
    """Those that billed. A lease in which none did shows the one that it asked for."""
    return ", ".join(
        dict.fromkeys(name for lease in stack.leases for name in lease.accelerators or [lease.accelerator])
    )


def _print_stacks(report: CostReport) -> None:
    names = Counter(stack.stack for stack in report.stacks)
    rows = [
        (
            f"{stack.stack} ({stack.owner})" if names[stack.stack] > 1 else stack.stack,
            _accelerators(stack),
            duration(stack.hours * 3600),
            wording.amount(stack),
            wording.amount(stack.outside_runs),
            _billing_state(stack),
        )
        for stack in report.stacks
    ]
    print_table(("STACK", "ACCELERATOR", "BILLED", "COST", "OUTSIDE RUNS", "NOW"), rows)
    print()


def _print_runs(runs: tuple[RunCost, ...], by: str | None) -> None:
    def row(name: str, attempt: object, part: RunCost | AttemptCost) -> tuple[object, ...]:
        times = [duration(getattr(part.time, activity)) for activity in ACTIVITIES]
        return (
            name,
            attempt,
            part.stack,
            wording.state(part) if isinstance(part, RunCost) else part.state,
            *times,
            wording.percent(wording.goodput(part)),
            wording.amount(part),
        )

    rows = []
    for run in runs:
        name = f"{run.run} (removed)" if run.removed else run.run
        if by != "run":
            rows += [row(name, each.attempt, each) for each in run.attempts]
        if by == "run" or (by is None and len(run.attempts) > 1):
            rows.append(row(name, "all", run))
    print_table(("RUN", "ATTEMPT", "STACK", "STATE", *map(str.upper, ACTIVITIES), "GOODPUT", "COST"), rows)
    print()


def _csv_cell(value: object) -> object:
    """Text that starts like a formula gets a leading quote, so that a spreadsheet does not run it."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return f"{value:.6f}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else value


def print_csv(report: CostReport, by: str | None) -> None:
    """Rows of one level, so that a column's sum is the total. An unknown amount is an empty cell."""
    writer, dates = csv.writer(sys.stdout, lineterminator="\n"), " ".join(report.price_dates)
    writer.writerow((*ROW_COLUMNS, *BILL_COLUMNS, *TIME_COLUMNS, "estimated_at_prices_of"))
    writer.writerows(map(_csv_cell, (*row, dates)) for row in _csv_rows(report, by or "attempt"))


def _csv_rows(report: CostReport, by: str) -> Iterator[tuple[object, ...]]:
    def figures(start: float | None, end: float | None, bill: Bill, time: TimeSplit | None = None) -> list[object]:
        instants = [at and datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds") for at in (start, end)]
        times = [time and getattr(time, name) for name in (*ACTIVITIES, "goodput")]
        return [*instants, *(getattr(bill, name) for name in BILL_COLUMNS), *times]

    for run in report.runs:
        if by == "run":
            yield run.stack, run.run, None, run.state, *figures(run.start, run.end, run, run.time)
        for each in run.attempts if by == "attempt" else ():
            yield each.stack, run.run, each.attempt, each.state, *figures(each.start, each.end, each, each.time)
    for stack in report.stacks:
        if by == "stack":
            yield (
                stack.stack,
                None,
                None,
                _billing_state(stack),
                *figures(stack.leases[0].opened, stack.leases[-1].ended, stack),
            )
        elif stack.outside_runs.hours:
            yield stack.stack, None, None, "outside runs", *figures(None, None, stack.outside_runs)
