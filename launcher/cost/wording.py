"""Figures of the reports in words, the same in a terminal and on a page."""

from launcher.common.units import dollars, duration, instant, minute
from launcher.cost.types import ACTIVITIES, AttemptCost, Bill, CostReport, RunCost, RunReport, TimeSplit

ATTEMPT_COLUMNS = ("Attempt", "Machines", "Started", "Duration", "Steps", "Loss", "Goodput", "Cost", "Verdict")
NOT_RECOVERING = "interrupted"  # shown in place of `recovering` where no watcher is at work, and none will start


def state(run: RunCost) -> str:
    return NOT_RECOVERING if run.unwatched else run.state


def amount(bill: Bill) -> str:
    if bill.usd is None:
        return f"{dollars(bill.known_usd)} + unknown" if bill.known_usd else "unknown"
    return f"at most {dollars(bill.usd)}" if bill.upper_bound and bill.usd > 0 else dollars(bill.usd)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def goodput(*parts: RunCost | AttemptCost) -> float | None:
    """None where all failed without a step. Their time counts as useful only because a job need not print steps."""
    attempts = [each for part in parts for each in (part.attempts if isinstance(part, RunCost) else [part])]
    if all(part.state == "failed" for part in parts) and all(each.step is None for each in attempts):
        return None
    total = sum(part.time.total for part in parts)
    return sum(part.time.useful for part in parts) / total if total else None


def loss(text: str | None) -> str:
    return f"{float(text):.5g}" if text else "-"


def _steps(attempt: AttemptCost) -> str:
    if attempt.step is None:
        return "-"
    resumed = attempt.resume_step is not None and attempt.resume_step <= attempt.step
    return f"{attempt.resume_step} to {attempt.step}" if resumed else f"to {attempt.step}"


def attempt_row(each: AttemptCost) -> tuple[str, ...]:
    return (
        str(each.attempt or "-"),
        f"{each.accelerator} in {each.zone}" if each.zone else each.accelerator,
        minute(each.start),
        duration(each.time.total),
        _steps(each),
        loss(each.loss),
        percent(goodput(each)),
        amount(each),
        each.state,
    )


def facts(run: RunReport) -> list[tuple[str, str]]:
    share = goodput(run)
    found = {
        "Command": run.command,
        "Commit": run.commit,
        "Stack": run.stack,
        "Started": instant(run.start),
        "Duration": duration(run.time.total) + ("" if share is None else f", with a goodput of {percent(share)}"),
        "Cost": amount_with_saving(run),
    }
    return [(label, value) for label, value in found.items() if value]


def time_split(time: TimeSplit) -> str:
    return ", ".join(f"{label} {duration(getattr(time, activity))}" for activity, label in ACTIVITIES.items())


def amount_with_saving(bill: Bill) -> str:
    """Only the amount where nothing is saved, or a price is unknown."""
    if not (bill.saving_usd and bill.saving_usd > 0 and bill.on_demand_usd):
        return amount(bill)
    share = percent(bill.saving_usd / bill.on_demand_usd)
    saved, on_demand = dollars(bill.saving_usd), dollars(bill.on_demand_usd)
    return f"{amount(bill)}, which is {saved} ({share}) less than the {on_demand} that on-demand would cost"


def caveats(report: CostReport) -> list[str]:
    prices = f"list prices of {', '.join(report.price_dates)}" if report.price_dates else "the stacks' hourlyRate"
    lines = [f"An estimate for the machines alone, at {prices}. Disks, storage and network are not in it."]
    if report.watcher_hours:
        price = dollars(report.watcher_usd) if report.watcher_usd >= 0.01 else "less than $0.01"
        lines.append(f"The cloud watcher adds {price}, for {duration(report.watcher_hours * 3600)}.")
    if report.total.upper_bound:
        lines.append('"At most" is an upper bound: nobody saw when those machines stopped billing.')
    if report.total.usd is None:
        lines.append("Some machines have no known price. Set hourlyRate in their stack, and later hours get one.")
    return [*lines, *report.notes]
