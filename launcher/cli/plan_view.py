"""A plan as text for a terminal, and as Markdown for a pull request."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher.common.phrases import counted
from launcher.common.units import dollars

if TYPE_CHECKING:
    from launcher.stacks.plan import Plan


def _danger(plan: "Plan") -> str | None:
    if plan.ends_run:
        return f"This REPLACES the machines that are running {plan.ends_run}. The job loses what it has not saved."
    return "This replaces the machines." if plan.replaces_machines else None


def _cost(plan: "Plan") -> str:
    before, after = plan.hourly_before, plan.hourly_after
    if not plan.price_date:
        return "Cost per hour: no machines. Storage bills by use."
    difference = ""
    if before is not None and after is not None and before != after:
        difference = f" ({'+' if after > before else '-'}{dollars(abs(after - before))})"
    text = f"Cost per hour: {dollars(before)} now, {dollars(after)} after{difference}. Prices of {plan.price_date}."
    if plan.watcher_hourly:
        text += f" The cloud watcher adds {dollars(plan.watcher_hourly)} while it watches a run."
    return text


def _rows(plan: "Plan") -> Iterator[tuple[str, str, str, str]]:
    for change in plan.changes:
        yield change.action, change.type.rpartition(":")[2], change.name, ", ".join(change.properties)


def _summary(plan: "Plan") -> str:
    count = len(plan.changes)
    return counted(count, "change") if count else "no changes"


def as_text(plan: "Plan") -> Iterator[str]:
    yield f"{plan.stack}: {_summary(plan)}"
    for action, kind, name, causes in _rows(plan):
        yield f"  {action:8}{kind} {name}{f' ({causes})' if causes else ''}"
    yield _cost(plan)
    yield from (f"Warning: {warning}" for warning in plan.warnings)
    if danger := _danger(plan):
        yield f"\n!!! {danger}"


def _escaped(text: str) -> str:
    """Text that GitHub shows as it is. A zero-width space keeps an @ from mentioning anyone."""
    return re.sub(r"[\\`*_\[\]<>|#~&$]", r"\\\g<0>", " ".join(text.split())).replace("@", "@\u200b")


def as_markdown(plan: "Plan") -> Iterator[str]:
    yield f"### {_escaped(plan.stack)}: {_summary(plan)}\n"
    if danger := _danger(plan):
        yield f"> [!{'CAUTION' if plan.ends_run else 'WARNING'}]\n> **{_escaped(danger)}**\n"
    yield f"{_escaped(_cost(plan))}\n"
    if plan.changes:
        yield "| Action | Type | Name | Because of |\n|---|---|---|---|"
        yield from (f"| {' | '.join(map(_escaped, row))} |" for row in _rows(plan))
        yield ""
    yield from (f"- {_escaped(warning)}" for warning in plan.warnings)
