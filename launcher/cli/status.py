"""The `status` command."""

from contextlib import suppress
from typing import TYPE_CHECKING

import typer

from launcher.cli.options import AnyStack, Json, open_project, open_stack
from launcher.cli.output import print_json, print_table, printable
from launcher.common import clock
from launcher.common.errors import LauncherError
from launcher.common.phrases import counted
from launcher.common.units import dollars, duration, minute, per_hour

if TYPE_CHECKING:
    from launcher.pulumi.stack import PulumiStack
    from launcher.runs.status import RunStatus
    from launcher.stacks.overview import Overview, RunRow
    from launcher.stacks.status import StackStatus


def _run_lines(run: "RunStatus") -> list[str]:
    from launcher.cost.wording import NOT_RECOVERING

    ago, watch = run.last_watched and clock.now() - run.last_watched, run.watch
    words = [f"Run {run.name}: {NOT_RECOVERING if run.state == 'recovering' and not watch.is_covered else run.state}"]
    if run.attempt > 1:
        words.append(f"attempt {run.attempt}")
    if run.preemptions:
        words.append(counted(run.preemptions, "preemption"))
    if run.step is not None:
        age = "" if run.progress_age is None else f" ({duration(run.progress_age)} ago)"
        words.append(f"step {run.step}{f'/{run.total_steps}' if run.total_steps else ''}, loss {run.loss}{age}")
    lines = [", ".join(words) + (f"; {run.detail}" if run.detail else "")]
    if not run.finished:
        lines.append("Not watched yet" if ago is None else f"Last watched {duration(ago)} ago, from {run.watched_from}")
        if run.watcher_problem:
            lines.append(_cannot_start(run.watcher, run.watcher_problem, run.name))
        elif not watch.is_alive:
            lines[-1] += f". {run.watcher.capitalize()} will take over." if run.watcher else _watch_it(run.name)
    return lines


def _watch_it(run: str) -> str:
    return f". To have it recovered after a preemption: tpus watch {run}"


def _cannot_start(watcher: str, problem: str, run: str) -> str:
    return f"{watcher.capitalize()} cannot start: {problem}\nThe limits still hold. Meanwhile, run: tpus watch {run}"


def _state_in_queue(due: float) -> str:
    return f"queued for {minute(due)}" if due > clock.now() else "queued"


def _watcher(row: "RunRow") -> str | None:
    if (watch := row.watch) is None or (row.due and not watch.problem):
        return None
    return watch.by if watch.is_alive else f"{watch.watcher}, soon" if watch.is_covered else "NOBODY"


def _state(row: "RunRow") -> str:
    from launcher.cost.wording import NOT_RECOVERING

    if row.due:
        return _state_in_queue(row.due)
    return NOT_RECOVERING if row.state == "recovering" and _watcher(row) == "NOBODY" else row.state


def _print_overview(found: "Overview") -> None:
    rows = [
        (
            *(row.run, row.stack, _state(row), row.step, row.loss),
            *(row.preemptions, dollars(row.usd), row.ended and minute(row.ended), _watcher(row)),
        )
        for row in found.runs
    ]
    if rows:
        print_table(("RUN", "STACK", "STATE", "STEP", "LOSS", "PREEMPTIONS", "COST", "ENDED", "WATCHED BY"), rows)
    lines = [f"{row.run}: {row.detail}" for row in found.runs if row.detail and row.state != "cancelled"]
    for row in found.runs:
        if row.watch and row.watch.problem:
            lines.append(f"{row.run}: {_cannot_start(row.watch.watcher, row.watch.problem, row.run)}")
        elif _watcher(row) == "NOBODY":
            lines.append(f"{row.run}: nobody watches it{_watch_it(row.run)}")
    billing = ", ".join(f"{each.stack} at {per_hour(each.leases[-1].hourly_usd)}" for each in found.billing)
    lines += [*found.notes, f"Billing now: {billing}." if billing else "" if found.notes else "No machines bill now."]
    print(printable("\n".join(filter(None, lines))))


def _headline(found: "StackStatus") -> str:
    """The price is left out where the machines have been taken, stopped or not yet made."""
    is_plain = found.state == "ready" or found.detail.lower() in ("", found.state)
    state = found.state if is_plain else f"{found.state} ({found.detail})"
    if found.state == "missing" and found.queue and (found.run is None or found.run.finished):
        state = "no machines until its queued run starts"
    elif found.state == "missing" and found.run and found.run.state == "starting":
        state = "no machines yet"
    place = f"{found.accelerator} in {found.zone}" if found.zone else "on this computer"
    if found.slices > 1:
        place = f"{found.slices} slices {'of ' * bool(found.zone)}{place}"
    words = [f"{found.stack}: {state}", place]
    if found.state in ("ready", "pending", "unknown") and found.hourly_usd != 0:
        words.append(per_hour(found.hourly_usd) + ("" if found.state == "ready" else " when running"))
    return ", ".join(words)


def _print_status(found: "StackStatus") -> None:
    from launcher.stacks.limits_text import spelled_out

    if found.state == "down":
        print(f"{found.stack}: down. {found.detail}")
    else:
        print(printable(_headline(found)))
        for limit in found.limits:
            print(spelled_out(limit))
        if found.hosts:
            rows = [
                (h.index, h.name, f"{h.address}:{h.port}" if h.port else None, h.internal_address) for h in found.hosts
            ]
            print_table(("HOST", "NAME", "SSH", "INTERNAL"), rows)
    if found.run:
        print(printable("\n".join(_run_lines(found.run))))


def _print_queue(found: "StackStatus") -> None:
    for place, run in enumerate(found.queue, 1):
        print(f"Run {run.name}: {_state_in_queue(run.due)}, number {place} in line")
    if found.watcher_problem:
        print(printable(_cannot_start("its watcher", found.watcher_problem, found.queue[0].name)))


def _default_stack() -> "PulumiStack | None":
    with suppress(LauncherError):
        return open_stack(None)
    return None


def status(stack: AnyStack = None, as_json: Json = False) -> None:
    """Show what happened to the runs of all stacks: state, step, preemptions, cost, and who watches them.

    For one stack, and for the selected one or the only one up, it shows the machines, their limits and the queue.

    \b
    Examples:
      tpus status
      tpus status -s v4-32
    """
    from msgspec.structs import asdict

    from launcher.stacks import status

    chosen = open_stack(stack) if stack else _default_stack()
    found, everything = status.status(chosen) if chosen else None, None
    if found and not as_json:
        _print_status(found)
        _print_queue(found) if stack else print()
    if not stack:
        from launcher.stacks.overview import overview

        everything = overview(open_project(for_runs=True))
    if as_json:
        print_json({name: value for part in (found, everything) if part for name, value in asdict(part).items()})
    elif everything:
        _print_overview(everything)
    if found and found.state == "unknown":
        raise typer.Exit(1)
