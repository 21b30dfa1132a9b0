"""A run's health as text, and as a live view."""

import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise

from launcher.cli.output import printable, table_lines
from launcher.common.units import dollars, duration, size
from launcher.cost import wording
from launcher.cost.wording import NOT_RECOVERING
from launcher.runs.health import NOBODY_WATCHES, Health
from launcher.runs.host_health import HostHealth

CHART_ROWS = 8
HEALTHY_STATES = ("running", "done")
_BRAILLE, _DOTS = 0x2800, ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # by column, then row


def _headline(health: Health) -> str:
    is_left = any(each.startswith(NOBODY_WATCHES) or "watcher cannot start" in each for each in health.problems)
    state = NOT_RECOVERING if health.state == "recovering" and is_left else health.state
    words = [f"Run {health.run} on {health.stack}: {state}"]
    if health.attempt > 1:
        words.append(f"attempt {health.attempt}")
    return ", ".join(words) + (f"; {health.detail}" if health.detail else "")


def _cost_and_eta(health: Health) -> str:
    cost = f"Cost{'' if health.finished else ' so far'}: {wording.amount(health.cost)}."
    if health.eta is None:
        return cost
    more = f", for about {dollars(health.remaining_usd)} more" if health.remaining_usd else ""
    return f"{cost} ETA: {duration(health.eta)}{more}."


def _row(host: HostHealth) -> tuple[object, ...]:
    def used(free: int | None, total: int | None) -> str | None:
        return f"{1 - free / total:.0%} of {size(total)}" if free is not None and total else None

    step = None if host.step is None else f"{host.step}/{host.total_steps}" if host.total_steps else host.step
    age = None if host.progress_age is None else f"{duration(host.progress_age)} ago"
    disk, memory = used(host.disk_free, host.disk_total), used(host.memory_free, host.memory_total)
    return host.host, host.state, step, host.loss and f"{float(host.loss):.5g}", host.speed, age, disk, memory


def lines(health: Health, most_hosts: int | None = None) -> list[str]:
    """Where not all hosts fit, those in trouble and those that report steps come first."""
    hosts = sorted(health.hosts, key=lambda host: (host.state in HEALTHY_STATES, host.step is None))[:most_hosts]
    header = ("HOST", "STATE", "STEP", "LOSS", "SPEED", "LAST STEP", "DISK", "MEMORY")
    table = table_lines(header, map(_row, sorted(hosts, key=lambda host: host.host))) if hosts else []
    hidden = [f"and {len(health.hosts) - len(hosts)} more hosts"] if len(hosts) < len(health.hosts) else []
    problems = [f"! {problem}" for problem in health.problems]
    return [printable(line) for line in (_headline(health), _cost_and_eta(health), *table, *hidden, *problems)]


def chart(curve: Sequence[tuple[int, str]], width: int) -> list[str]:
    """Loss against step, in braille dots."""
    points = [(step, float(loss)) for step, loss in curve if math.isfinite(float(loss))]
    if len(points) < 2:
        return []
    steps, losses = zip(*points, strict=True)
    first, last, low, high = min(steps), max(steps), min(losses), max(losses)
    labels = [f"{high:.4g}", *[""] * (CHART_ROWS - 2), f"{low:.4g}"]
    margin = max(map(len, labels))
    columns = max(10, width - margin - 2)
    cells = [[0] * columns for _ in range(CHART_ROWS)]
    placed = [
        (
            (step - first) / (last - first or 1) * (2 * columns - 1),
            (high - loss) / (high - low or 1) * (4 * CHART_ROWS - 1),
        )
        for step, loss in points
    ]
    for (x0, y0), (x1, y1) in pairwise(placed):
        count = max(1, math.ceil(max(abs(x1 - x0), abs(y1 - y0))))
        for part in range(count + 1):
            x, y = round(x0 + (x1 - x0) * part / count), round(y0 + (y1 - y0) * part / count)
            cells[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    rows = ["".join(chr(_BRAILLE + cell) if cell else " " for cell in row) for row in cells]
    axis = f"{'loss':>{margin}}  step {first}"
    drawn = [f"{label:>{margin}} │{row}".rstrip() for label, row in zip(labels, rows, strict=True)]
    return [*drawn, axis + f"{last:>{margin + 2 + columns - len(axis)}}"]


def show_live(updates: Iterable[Health]) -> None:
    """Redraws in place on a terminal. Piped, it prints one update after another."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(highlight=False)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        for health in updates:
            print(*lines(health), "", sep="\n", flush=True)
        return
    with Live(console=console, auto_refresh=False) as live:
        for health in updates:
            width, height = shutil.get_terminal_size()
            room = max(2, height - CHART_ROWS - 8 - len(health.problems))
            view = [*lines(health, room), "", *chart(health.curve, min(width, 120))]
            styled = [Text(line, "red" if line.startswith("! ") else "") for line in view]
            live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(styled), refresh=True)
