"""Where a run's time went, from its events, its machines' billing and the steps that it reported."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from launcher.cost.spans import Span
from launcher.cost.types import Activity, Point, Segment
from launcher.history.events import Replacing, Spec, Verdict, Watching
from launcher.history.state import Attempt, History, Submission

# A job that ran on after its last step for longer than both of these counts as idle from that step.
PAUSE = 300.0  # seconds
PAUSE_STEPS = 20  # times the length of a step

Points = Sequence[Point]
Curves = Mapping[int, Points]  # by attempt


@dataclass(frozen=True)
class Period:
    """An attempt with the time that led up to it. A run's periods cover all of its time, once."""

    spec: Spec
    attempt: Attempt | None  # None for time that led to no attempt
    start: float
    end: float
    segments: tuple[Segment, ...]


def points_of(attempt: Attempt, curves: Curves) -> Points:
    """The stored curve, which can lag, with the first and last step that the attempt's verdict recorded."""
    points, last = curves.get(attempt.number, ()), attempt.ended.progress if attempt.ended else None
    if last is None or (points and points[-1][0] >= last.at):
        return points
    return [*(points or [(last.first_at, last.first_step, "")]), (last.at, last.step, last.loss)]


def ends_of(attempt: Attempt, curves: Curves) -> Points:
    """The first and the last step. An attempt that has ended needs no curve, so a thousand runs are quick to read."""
    points = points_of(attempt, {} if attempt.ended else curves)
    return [points[0], points[-1]] if points else []


def began_at_step(attempt: Attempt, points: Points) -> int:
    """The step that the job really went on from. Its own reports outrank the checkpoint that it was offered."""
    offered = attempt.started.resume_step
    if not points:
        return offered or 0
    first = points[0][1]
    if offered is not None and offered <= first:
        return offered
    return 0 if attempt.number == 1 else max(0, first - 1)


def unbroken_curve(history: History, curves: Curves) -> list[tuple[int, str]]:
    """Step and loss over all attempts. A step that was done again counts as it was last done."""
    curve: list[tuple[int, str]] = []
    for attempt in history.attempts:
        if points := [(step, loss) for _, step, loss in points_of(attempt, curves) if loss]:
            curve = [point for point in curve if point[0] < points[0][0]] + points
    return curve


def periods(history: History, billed: Mapping[str, Sequence[Span]], curves: Curves, now: float) -> list[Period]:
    """A run's time, split by attempt. `billed` holds each lease's spans, by its id."""
    points = {attempt.number: ends_of(attempt, curves) for attempt in history.attempts}
    kept = _kept_steps(history.attempts, points)
    found = []
    for submission, following in pairwise([*history.submissions, None]):
        assert submission
        if submission.queued:  # it is dated by when it is due, or by when it left the queue
            at = submission.finished.at if submission.finished else submission.spec.since
            found.append(Period(submission.spec, None, at, at, ()))
            continue
        spans = billed.get(submission.spec.cluster.lease.id, ())
        events = history.events[submission.number : following.number if following else None]
        resumed = [event.at for event in events if isinstance(event, Watching | Replacing)]
        start, last = submission.spec.since, _submission_end(submission, spans, now)
        for attempt, after in pairwise([*submission.attempts, None]):
            assert attempt
            began = max(start, attempt.started.at)
            stopped = max(began, _job_end(attempt, spans, now))
            end = max(stopped, _handover(attempt, after, resumed) if after else last)
            job = _during(attempt, began, stopped, points[attempt.number], kept.get(attempt.number), points)
            segments = (*_between(start, began, spans, "setup"), *job, *_between(stopped, end, spans, "idle"))
            found.append(Period(submission.spec, attempt, start, end, tuple(s for s in segments if s.end > s.start)))
            start = end
        if not submission.attempts:
            found.append(
                Period(submission.spec, None, start, max(start, last), tuple(_between(start, last, spans, "setup")))
            )
    return found


def _kept_steps(attempts: Sequence[Attempt], points: Curves) -> dict[int, int]:
    """For each attempt that was followed by others, the last of its steps that none of them did again."""
    reports_steps = any(points.values())
    kept: dict[int, int] = {}
    lowest: int | None = None
    for attempt in reversed(attempts):
        if lowest is not None:
            kept[attempt.number] = lowest
        if points[attempt.number] or attempt.started.resume_step is not None or not reports_steps:
            began = began_at_step(attempt, points[attempt.number])
            lowest = began if lowest is None else min(lowest, began)
    return kept


def _job_end(attempt: Attempt, spans: Sequence[Span], now: float) -> float:
    if attempt.ended:
        return min(attempt.ended.until or attempt.ended.at, attempt.ended.at)
    return min(now, spans[-1].end) if spans else now


def _handover(attempt: Attempt, after: Attempt, resumed: Sequence[float]) -> float:
    """When a watcher began work on the next attempt."""
    noticed = attempt.ended.at if attempt.ended else after.started.at
    return next((at for at in resumed if noticed <= at <= after.started.at), noticed)


def _submission_end(submission: Submission, spans: Sequence[Span], now: float) -> float:
    """A verdict may be recorded days late. A run that gives its machines up lasts until they are gone."""
    finished, last = submission.finished, submission.last_end
    if finished is None:
        return now
    end = finished.at
    if last and last.verdict == finished.verdict:
        end = min(end, _job_end(submission.attempts[-1], spans, now))
    if finished.release and spans:
        return max(end, min(submission.closed.at if submission.closed else now, spans[-1].end))
    return end


def _between(start: float, end: float, spans: Sequence[Span], activity: Activity) -> Iterator[Segment]:
    """Time with no job is `activity` while machines bill, and else waiting."""
    for span in spans:
        if span.end > start and span.start < end:
            if span.start > start:
                yield Segment(start, span.start, "waiting")
            yield Segment(max(start, span.start), min(end, span.end), activity)
            start = span.end
    if end > start:
        yield Segment(start, end, "waiting")


def _during(attempt: Attempt, start: float, end: float, points: Points, kept: int | None, run: Curves) -> list[Segment]:
    verdict, base = attempt.ended.verdict if attempt.ended else None, began_at_step(attempt, points)
    if not points:
        if verdict == Verdict.STALLED and not (kept is not None and kept > base):
            return [Segment(start, end, "idle")]
        if any(run.values()) and verdict != Verdict.SUCCEEDED:
            return [Segment(start, end, "setup")]
        return [Segment(start, end, "redone" if kept is not None and kept <= base else "useful")]
    (first_at, first_step, _), (last_at, last_step, _) = points[0], points[-1]
    each = (last_at - first_at) / (last_step - first_step) if last_step > first_step else 0  # seconds
    lead = (first_step - base) * each
    stepping = min(end, max(start, first_at - lead if first_at - lead >= start else first_at))
    hung = verdict == Verdict.STALLED or (
        verdict != Verdict.SUCCEEDED and end - last_at > max(PAUSE, PAUSE_STEPS * each)
    )
    quiet = min(end, max(stepping, last_at)) if hung else end
    lost = quiet
    if kept is not None and kept < last_step:
        lost = min(quiet, max(stepping, first_at + (kept - first_step) * each))
    return [
        Segment(start, stepping, "setup"),
        Segment(stepping, lost, "useful"),
        Segment(lost, quiet, "redone"),
        Segment(quiet, end, "idle"),
    ]
