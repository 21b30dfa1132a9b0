"""How a run is doing, host by host."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial

from launcher.common import clock
from launcher.common.errors import Unavailable
from launcher.common.progress import log
from launcher.common.records import Value
from launcher.cost.timeline import unbroken_curve
from launcher.cost.types import Bill
from launcher.runs import host_health
from launcher.runs.cost_audit import RunLedger
from launcher.runs.host_health import HostHealth
from launcher.runs.session import Session
from launcher.runs.status import settled_status, watch_of

NOBODY_WATCHES = "Nobody is watching, so the run is not recovered."
UNWATCHED = 120.0  # seconds since a watcher's last sign of life
REMEMBERED = 600.0  # seconds of earlier looks, which show a disk filling


class Health(Value, frozen=True, kw_only=True):
    run: str
    stack: str
    state: str  # a verdict, or queued, starting, running, stalled, stopping or recovering
    detail: str
    finished: bool
    attempt: int
    hosts: tuple[HostHealth, ...]
    eta: float | None  # seconds to the last step, at this attempt's pace
    cost: Bill
    remaining_usd: float | None  # over the ETA
    problems: tuple[str, ...]
    curve: tuple[tuple[int, str], ...]  # step and loss, each step once


def health(session: Session, earlier: Health | None = None, elapsed: float = 0) -> Health:
    """One look, which asks each host once. `earlier` is a look from `elapsed` seconds ago."""
    bucket = session.bucket
    watch, run_ledger = session.settle_while(
        lambda history: bucket.together(partial(watch_of, bucket, history), partial(RunLedger.read, bucket, history))
    )
    status = settled_status(session, watch)
    history, observer = session.history, session.watcher.observer
    live = history.submission.live
    hosts = observer.hosts if live and observer.attempt == live.number else session.host_views()
    rows = host_health.rows(hosts, session.timeouts.stale if live else -1)
    same = earlier.hosts if earlier and earlier.attempt == status.attempt else ()
    problems = host_health.problems(hosts, rows, same, elapsed)
    advice = f"Run: tpus watch {session.name}"
    if status.watcher_problem:
        problems.append(f"{status.watcher.capitalize()} cannot start: {status.watcher_problem} {advice}")
    elif (
        not (live or status.finished or status.watcher)
        and history.submission.attempts
        and clock.now() - (status.last_watched or 0) > UNWATCHED
    ):
        problems.append(f"{NOBODY_WATCHES} {advice}")
    eta = host_health.eta(hosts) if status.state == "running" else None
    hourly = session.driver.cluster.price.hourly
    return Health(
        run=session.name,
        stack=history.spec.cluster.stack,
        state=status.state,
        detail=status.detail,
        finished=status.finished,
        attempt=status.attempt,
        hosts=tuple(rows),
        eta=eta,
        cost=run_ledger.cost().total,
        remaining_usd=None if eta is None or hourly is None else eta * hourly / 3600,
        problems=tuple(problems),
        curve=tuple(unbroken_curve(history, run_ledger.curves)),
    )


def watch(session: Session, every: float) -> Iterator[Health]:
    """Looks until the run has finished, over the same connections. It recovers nothing."""
    looks: deque[tuple[float, Health]] = deque()
    while not (looks and looks[-1][1].finished):
        if looks:
            time.sleep(every)
        now = clock.now()
        while len(looks) > 1 and (now - looks[0][0] > REMEMBERED or looks[0][1].attempt != looks[-1][1].attempt):
            looks.popleft()
        try:
            looks.append((now, health(session, looks[0][1], now - looks[0][0]) if looks else health(session)))
        except Unavailable as error:
            if not looks:
                raise
            log.warning("%s", error)
        else:
            yield looks[-1][1]
