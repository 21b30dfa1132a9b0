"""The list of runs, and the story of one."""

from pathlib import Path

import msgspec

from launcher.bucket.base import Bucket
from launcher.common import clock
from launcher.cost import spans, timeline, wording
from launcher.cost.types import Moment, RunCost, RunReport
from launcher.history import events
from launcher.history.state import History
from launcher.project.root import Project
from launcher.runs import announce
from launcher.runs.cost_audit import RunLedger
from launcher.runs.costs import cost


def runs(
    project: Project, stack: str | None = None, since: float | None = None, rehearsals: bool = False
) -> list[RunCost]:
    """Oldest first. `since` chooses the runs that reach past it, and each is given whole."""
    listed = (run for run in cost(project, stack).runs if not run.removed and (rehearsals or not run.rehearsal))
    return [run for run in listed if run.end is None or run.end >= (since or 0)]


def report(project: Project, bucket: Bucket, history: History) -> RunReport:
    run_ledger = RunLedger.audited(project, bucket, history)
    history, now = run_ledger.history, clock.now()
    costs = run_ledger.cost(now=now)
    billed = {lease: spans.spans(entries, now) for lease, entries in run_ledger.leases.items()}
    return RunReport(
        **msgspec.structs.asdict(costs.runs[0]),
        events=tuple(_moments(history)),
        segments=tuple(
            s for period in timeline.periods(history, billed, run_ledger.curves, now) for s in period.segments
        ),
        curves={each.number: tuple(timeline.points_of(each, run_ledger.curves)) for each in history.attempts},
        notes=tuple(wording.caveats(costs)),
    )


def write_page(run: RunReport, path: Path) -> None:
    from launcher.runs import page

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page.render(run), encoding="utf-8")


def _moments(history: History) -> list[Moment]:
    told, moments = History(), []
    for event in history.events:
        told.add(event)
        if text := _text(told, event):
            moments.append(Moment(at=event.at, text=" ".join(text.split())))
    return moments


def _text(history: History, event: events.Event) -> str | None:
    cluster = history.spec.cluster
    match event:
        case events.Opened(queued=True):
            return "Queued."
        case events.Opened(owners=()) if len(history.submissions) > 1:
            return f"Continued with --resume, on {event.spec.cluster.stack}."
        case events.Watching():
            return "Another watcher took over."
        case events.Provisioned() if not history.submission.is_from_queue:
            return "The machines are up."
        case events.Replacing() if cluster.existing:
            return None if history.submission.postponed else f"Waiting for {cluster.name}."
        case events.Replacing():
            return "Getting the machines." if history.submission.needs_first_machines else "Replacing the machines."
        case events.Replaced() if not (event.moved_from or event.now):
            text = "The machines are back" if history.submission.attempts else "The machines are up"
            return f"{text}, in {event.zone}." if event.zone else f"{text}."
        case events.Closed(released=True) if cluster.existing:
            return f"{cluster.name} was left running, for its owner."
        case events.Closed(released=True):
            return "The machines were released."
    message = announce.message(history)
    return message.text if message else None
