"""The arithmetic of `cost`: from entries and histories to dollars."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from launcher.common.phrases import command_line
from launcher.cost import spans as billing
from launcher.cost.records import LedgerEntry
from launcher.cost.spans import Span
from launcher.cost.timeline import Curves, Period, ends_of, periods
from launcher.cost.types import ACTIVITIES, AttemptCost, Bill, CostReport, LeaseCost, RunCost, StackCost, TimeSplit
from launcher.history.rehearsals import is_rehearsal
from launcher.history.state import History
from launcher.host.text import unpack

Leases = Mapping[str, Sequence[LedgerEntry]]  # each lease's entries in time order, by its id


def bill(spans: Iterable[Span], start: float = 0, end: float = float("inf")) -> Bill:
    """What the spans cost between two instants."""
    within = [(span, hours) for span in spans if (hours := span.hours(start, end))]
    return _bill(
        hours=sum(hours for _, hours in within),
        usd=billing.total((span for span, _ in within), lambda price: price.hourly, start, end),
        known_usd=sum(hours * (span.price.hourly or 0) for span, hours in within),
        on_demand_usd=billing.total((span for span, _ in within), lambda price: price.on_demand, start, end),
        upper_bound=any(not span.exact and span.end <= end for span, _ in within),
    )


def _bill(usd: float | None, on_demand_usd: float | None, **rest: Any) -> Bill:
    saving = None if usd is None or on_demand_usd is None else on_demand_usd - usd
    return Bill(usd=usd, on_demand_usd=on_demand_usd, saving_usd=saving, **rest)


def _sum(amounts: Sequence[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known, 0.0) if len(known) == len(amounts) else None


def added(bills: Sequence[Bill]) -> Bill:
    return _bill(
        hours=sum(each.hours for each in bills),
        usd=_sum([each.usd for each in bills]),
        known_usd=sum(each.known_usd for each in bills),
        on_demand_usd=_sum([each.on_demand_usd for each in bills]),
        upper_bound=any(each.upper_bound for each in bills),
    )


def _fields(amount: Bill) -> dict[str, Any]:
    return {name: getattr(amount, name) for name in Bill.__struct_fields__}


def _split(seconds: Mapping[str, float]) -> TimeSplit:
    total = sum(seconds.values())
    return TimeSplit(total=total, goodput=seconds["useful"] / total if total else None, **seconds)


def _added_time(splits: Sequence[TimeSplit]) -> TimeSplit:
    return _split({activity: sum(getattr(each, activity) for each in splits) for activity in ACTIVITIES})


def lease_cost(entries: Sequence[LedgerEntry], now: float, since: float = 0) -> LeaseCost:
    """What one lease has cost, from its entries in time order."""
    spans, last = billing.spans(entries, now), entries[-1]
    ongoing = bool(spans) and spans[-1].ongoing
    starts = {span.start for span in spans if span.end > since}
    return LeaseCost(
        **_fields(bill(spans, since)),
        lease=last.lease.id,
        accelerator=last.accelerator,
        opened=last.lease.opened,
        ended=spans[-1].end if spans and not ongoing else None,
        cause=last.cause,
        billing_now=ongoing,
        hourly_usd=last.price.hourly,
        price_dates=tuple(sorted({s.price.date for s in spans if s.end > since and s.price.source != "hourlyRate"})),
        accelerators=tuple(dict.fromkeys(entry.accelerator for entry in entries if entry.share and entry.at in starts)),
    )


def _attempt_cost(period: Period, spans: Sequence[Span], curves: Curves, since: float, state: str) -> AttemptCost:
    attempt, cluster = period.attempt, period.spec.cluster
    ended, points = attempt.ended if attempt else None, ends_of(attempt, curves) if attempt else ()
    seconds: dict[str, float] = dict.fromkeys(ACTIVITIES, 0.0)
    for start, end, activity in period.segments:
        seconds[activity] += max(0, end - max(start, since))
    return AttemptCost(
        **_fields(bill(spans, max(period.start, since), period.end)),
        attempt=attempt.number if attempt else None,
        stack=cluster.stack,
        accelerator=attempt.started.accelerator if attempt else cluster.accelerator,
        zone=attempt.started.zone if attempt else cluster.zone,
        start=period.start,
        end=period.end,
        state=ended.verdict.value if ended else state if attempt else "not started",
        detail=ended.detail if ended else "",
        resume_step=attempt.started.resume_step if attempt else None,
        step=points[-1][1] if points else None,
        loss=points[-1][2] if points else None,
        time=_split(seconds),
    )


def run_cost(
    history: History, parts: Sequence[Period], billed: Mapping[str, Sequence[Span]], curves: Curves, since: float = 0
) -> RunCost:
    """What some of a run's periods have cost. `billed` holds each lease's spans, by its id."""
    attempts = []
    for period in parts:
        spans = billed.get(period.spec.cluster.lease.id, ())
        attempts.append(_attempt_cost(period, spans or _unmetered(period), curves, since, history.state))
    finished = history.submission.finished
    last = next((each for each in reversed(attempts) if each.step is not None), None)
    return RunCost(
        **_fields(added(attempts)),
        run=history.spec.run,
        stack=parts[-1].spec.cluster.stack,
        state=history.state,
        detail=finished.detail if finished else "",
        commit=history.spec.commit,
        start=parts[0].start,
        end=parts[-1].end if finished else None,
        time=_added_time([attempt.time for attempt in attempts]),
        attempts=tuple(attempts),
        preemptions=history.preemptions,
        command=command_line([unpack(word).encode(errors="replace").decode() for word in history.spec.command]),
        step=last.step if last else None,
        loss=last.loss if last else None,
        rehearsal=is_rehearsal(history.spec),
    )


def _unmetered(period: Period) -> list[Span]:
    """A job ran although the ledger has nothing on its machines, so all of its time counts."""
    return [Span(period.start, period.end, 1.0, period.spec.cluster.price, False, False)] if period.attempt else []


def _outside(spans: Sequence[Span], taken: Sequence[Period], since: float) -> Bill:
    """What a lease billed while no run had it."""
    gaps, start = [], since
    for period in sorted(taken, key=lambda period: period.start):
        if period.start > start:
            gaps.append(bill(spans, start, period.start))
        start = max(start, period.end)
    return added([*gaps, bill(spans, start)])


def report(
    leases: Leases,
    histories: Sequence[History],
    curves: Mapping[str, Curves],
    now: float,
    since: float | None = None,
    owner: str | None = None,
    removed: Sequence[History] = (),
) -> CostReport:
    """The leases and runs that reach past `since`, of one stack's `owner` or of all. `curves` are by run id."""
    floor = since or 0
    billed = {lease: billing.spans(entries, now) for lease, entries in leases.items()}
    runs, taken = [], defaultdict(list)
    gone = set(removed)
    for history in sorted([*removed, *histories], key=lambda history: history.submission.opened.at):
        steps = curves.get(history.spec.id, {})
        parts = periods(history, billed, steps, now)
        if parts := [period for period in parts if period.end >= floor and owner in (None, period.spec.cluster.owner)]:
            runs.append(replace(run_cost(history, parts, billed, steps, floor), removed=history in gone))
        for period in parts:
            taken[period.spec.cluster.lease.id].append(period)
    by_stack = defaultdict(list)
    for entries in sorted(leases.values(), key=lambda entries: entries[0].at):
        cost, last = lease_cost(entries, now, floor), entries[-1]
        if owner in (None, last.owner) and (cost.hours or last.at >= floor):
            by_stack[last.stack, last.owner].append(cost)
    stacks = [
        StackCost(
            **_fields(added(costs)),
            stack=stack,
            owner=stack_owner,
            leases=tuple(costs),
            outside_runs=added([_outside(billed[cost.lease], taken[cost.lease], floor) for cost in costs]),
        )
        for (stack, stack_owner), costs in sorted(by_stack.items())
    ]
    unmetered = [
        bill(_unmetered(period), floor) for lease, parts in taken.items() if not billed.get(lease) for period in parts
    ]
    total = added([*stacks, *unmetered])
    return CostReport(
        total_usd=total.usd,
        price_dates=tuple(sorted({date for costs in by_stack.values() for cost in costs for date in cost.price_dates})),
        since=since,
        at=now,
        total=total,
        time=_added_time([run.time for run in runs]),
        stacks=tuple(stacks),
        runs=tuple(runs),
    )
