"""Several runs on one HTML page, with their loss curves in one chart."""

from html import escape
from pathlib import Path

from launcher.cost.types import RunReport
from launcher.runs import page
from launcher.runs.comparison import Comparison, difference_row, result_rows

COLOURS = ("#2f7ed8", "#e58a1f", "#1a9e77", "#d6457a", "#8f6bd1", "#8c8c2a", "#27b0c7", "#8a8f98")
STYLE = "td, td:last-child { white-space: pre-wrap; min-width: 6rem } table { table-layout: fixed; min-width: %drem }"


def write(comparison: Comparison, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(render(comparison), encoding="utf-8")


def render(comparison: Comparison) -> str:
    header = ("", *(run.run for run in comparison.runs))
    style = STYLE % (8 * len(header)) + "th { white-space: normal }"
    style += "".join(map(_line_style, range(len(comparison.runs))))
    differences = page.table(header, map(difference_row, comparison.differences))
    return f"""{page.head(f"{len(comparison.runs)} runs compared", style)}
<h2>Loss</h2>{_chart(comparison.runs)}
<h2>Results</h2>{page.table(header, result_rows(comparison))}
<h2>What differs</h2>{differences if comparison.differences else '<p class="soft">No difference was found.</p>'}
<footer>{"<br>".join(map(escape, comparison.notes))}</footer></html>
"""


def _line_style(index: int) -> str:
    """Once the colours are used up, they come again with dashes."""
    dashes, colour = divmod(index, len(COLOURS))
    dashed = f"; stroke-dasharray: {4 * dashes} 4; border-radius: 50%" if dashes else ""
    return f".run-{index} {{ color: {COLOURS[colour]}{dashed} }}"


def _curve(run: RunReport) -> list[tuple[int, float]]:
    """Over all attempts. A step that was done again counts as it was last done."""
    curve: list[tuple[int, float]] = []
    for stored in run.curves.values():
        if points := [(step, float(loss)) for _, step, loss in stored if loss]:
            curve = [point for point in curve if point[0] < points[0][0]] + points
    return curve


def _chart(runs: tuple[RunReport, ...]) -> str:
    finite, labels = [], []
    for run in runs:
        curve = _curve(run)
        finite.append([point for point in curve if abs(point[1]) < 1e300])
        broken = next((step for step, loss in curve if not abs(loss) < 1e300), None)
        remark = " (no steps)" if not curve else "" if broken is None else f" (not finite at step {broken:,})"
        labels.append(escape(run.run) + remark)
    legend = page.legend((f"run-{index}", label) for index, label in enumerate(labels))
    if not (points := [point for curve in finite for point in curve]):
        return legend
    axes = page.Axes([step for step, _ in points], [loss for _, loss in points])
    return axes.chart(axes.line(f"run-{index}", curve) for index, curve in enumerate(finite)) + legend
