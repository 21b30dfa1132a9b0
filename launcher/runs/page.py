"""A run's report as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from launcher.common.units import duration, instant
from launcher.cost import wording
from launcher.cost.types import ACTIVITIES, RunReport

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 900, 340, 56, 24, 26, 42  # of the chart
LABEL_ROOM = 80  # between two marks that both get a label
NO_STEPS = '<p class="soft">The job printed no line such as <code>step 12 | loss 2.3</code>.</p>'
STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6675; --line: #dde2e9; --page: #fff; --mark: #c2302b;
  --waiting: #b9c1cc; --setup: #7ab8e0; --useful: #1f66b8; --redone: #e58a1f; --idle: #8a4fa3 }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --soft: #9aa5b4; --line: #303846; --page: #151920;
  --mark: #ff7b72; --waiting: #566070; --useful: #3f8be6; --setup: #a9d6f2 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 900px;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem } dt, footer, th, .soft { color: var(--soft) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.5rem } dd { margin: 0; white-space: pre-wrap }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--line); vertical-align: top;
  white-space: nowrap } td:last-child { white-space: normal; min-width: 4rem } th { font-weight: 500 }
svg { width: 100%; display: block } svg text { fill: var(--soft); font-size: 13px } .grid { stroke: var(--line) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round; stroke-linecap: round }
.mark { stroke: var(--mark); stroke-dasharray: 4 4 } svg .label { fill: var(--mark) }
.key { display: flex; flex-wrap: wrap; gap: .2rem 1.4rem; padding: 0; list-style: none }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; background: currentColor }
footer { margin-top: 2rem; font-size: .9rem }
""" + "".join(f".{activity} {{ color: var(--{activity}) }}" for activity in ACTIVITIES)


def head(title: str, style: str = "") -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{STYLE}{style}</style>
<h1>{escape(title)}</h1>"""


def render(run: RunReport) -> str:
    facts = "".join(f"<dt>{label}</dt><dd>{escape(value)}</dd>" for label, value in wording.facts(run))
    return f"""{head(f"Run {run.run}")}
<div class="soft">{escape(wording.state(run).capitalize() + (f": {run.detail}" if run.detail else ""))}</div>
<dl>{facts}</dl>
<h2>Loss</h2>{_loss_chart(run)}
<h2>Where the time went</h2>{_time_bar(run)}
<h2>Attempts</h2>{table(wording.ATTEMPT_COLUMNS, map(wording.attempt_row, run.attempts))}
<h2>Timeline</h2>{table(("When", "What"), [(instant(moment.at), moment.text) for moment in run.events])}
<footer>{"<br>".join(map(escape, run.notes))}</footer></html>
"""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f'<div class="table"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'


def legend(entries: Iterable[tuple[str, str]]) -> str:
    return '<ul class="key">' + "".join(f'<li><i class="{kind}"></i>{text}</li>' for kind, text in entries) + "</ul>"


def _time_bar(run: RunReport) -> str:
    """In order of time, without the gaps between a run's end and its --resume."""
    total, x, bars = run.time.total or 1, 0.0, []
    for start, end, activity in run.segments:
        width = (end - start) / total * WIDTH
        title = f"<title>{ACTIVITIES[activity]}, {duration(end - start)}</title>"
        bars.append(f'<rect class="{activity}" x="{x:.2f}" width="{width:.2f}" height="30">{title}</rect>')
        x += width
    seconds = {activity: getattr(run.time, activity) for activity in ACTIVITIES}
    key = legend((name, f"{ACTIVITIES[name]} {duration(s)} ({s / total:.0%})") for name, s in seconds.items())
    drawing = f'viewBox="0 0 {WIDTH} 30" fill="currentColor" role="img" aria-label="The time, from start to end"'
    return f"<svg {drawing}>{''.join(bars)}</svg>{key}"


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """About five round numbers within the range."""
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = max(least, next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 7))
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


class Axes:
    """A chart of loss against step, which has room for the given values."""

    def __init__(self, steps: Sequence[int], losses: Sequence[float]) -> None:
        self.first, self.last = min(steps), max(*steps, min(steps) + 1)
        pad = max((max(losses) - min(losses)) * 0.04, abs(losses[0]) * 1e-3, 1e-12)
        self.low, self.high = min(losses) - pad, max(losses) + pad

    def x(self, step: float) -> float:
        share = min(1, max(0, (step - self.first) / (self.last - self.first)))
        return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)

    def y(self, loss: float) -> float:
        return round(TOP + (self.high - loss) / (self.high - self.low) * (HEIGHT - TOP - BOTTOM), 1)

    def line(self, kind: str, curve: Sequence[tuple[int, float]]) -> str:
        points = " ".join(f"{self.x(step)},{self.y(loss)}" for step, loss in [*curve, *curve[-1:]])
        return f'<polyline class="{kind}" points="{points}"/>' if curve else ""

    def chart(self, drawn: Iterable[str]) -> str:
        x, y = self.x, self.y
        parts = [f'<text x="{WIDTH / 2}" y="{HEIGHT - 4}" text-anchor="middle">step</text>']
        for loss in _ticks(self.low, self.high):
            parts.append(f'<line class="grid" x1="{LEFT}" x2="{WIDTH - RIGHT}" y1="{y(loss)}" y2="{y(loss)}"/>')
            parts.append(f'<text x="{LEFT - 8}" y="{y(loss) + 4}" text-anchor="end">{loss:.5g}</text>')
        for step in _ticks(self.first, self.last, 1):
            parts.append(f'<text x="{x(step)}" y="{HEIGHT - BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>')
        drawing = f'viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Loss against step"'
        return f"<svg {drawing}>{''.join([*parts, *drawn])}</svg>"


def _loss_chart(run: RunReport) -> str:
    curves = {n: [(step, float(loss)) for _, step, loss in points if loss] for n, points in run.curves.items()}
    broken = next((step for curve in curves.values() for step, loss in curve if not abs(loss) < 1e300), None)
    remark = "" if broken is None else f"<p>The loss was not a finite number at step {broken:,}.</p>"
    finite = {n: kept for n, curve in curves.items() if (kept := [point for point in curve if abs(point[1]) < 1e300])}
    if not finite:
        return remark or NO_STEPS
    axes = Axes(
        [step for curve in curves.values() for step, _ in curve],
        [loss for curve in finite.values() for _, loss in curve],
    )
    parts, line = [], axes.line
    redone = []
    for number, curve in finite.items():
        again = min((later[0][0] for n, later in finite.items() if n > number), default=math.inf)
        parts.append(line("useful", [point for point in curve if point[0] <= again]))
        redone.append(line("redone", [point for point in curve if point[0] >= again]))
    parts += [*redone, *_marks((axes.x(step), state, text) for step, state, text in _breaks(run))]
    key = legend([("useful", "steps that were kept"), ("redone", "steps that were done again")]) if any(redone) else ""
    return axes.chart(parts) + key + remark


def _breaks(run: RunReport) -> Iterator[tuple[int, str, str]]:
    """The step at which each attempt was cut short, its verdict, and that in a sentence."""
    step = 0
    for each in run.attempts:
        step = each.step if each.step is not None else each.resume_step or step
        if each.state in ("preempted", "failed", "stalled", "over budget", "cancelled"):
            yield step, each.state, f"Attempt {each.attempt}: {each.state} at step {step:,}"


def _marks(marks: Iterable[tuple[float, str, str]]) -> Iterator[str]:
    labelled = -math.inf
    for x, state, text in sorted(marks):
        yield f'<line class="mark" x1="{x}" x2="{x}" y1="{TOP - 6}" y2="{HEIGHT - BOTTOM}"><title>{text}</title></line>'
        if x - labelled >= LABEL_ROOM:
            labelled = min(x, WIDTH - LABEL_ROOM / 2)
            yield f'<text class="label" x="{labelled}" y="{TOP - 12}" text-anchor="middle">{state}</text>'
