"""Running one case, and holding the product to its promises."""

import time
import traceback
from collections import Counter
from dataclasses import dataclass

from launcher.history.events import Replaced, Started, Verdict
from tests.chaos import job
from tests.chaos.arena import RUN, Wrong, lines_of
from tests.chaos.cases import Case
from tests.chaos.cloud_faults import CloudFaults
from tests.chaos.faults import LocalFaults
from tests.standins import mounts

SETTLE = 30  # seconds for processes that are on their way out


@dataclass(frozen=True)
class Outcome:
    case: Case
    state: str  # passed, failed or skipped
    seconds: float = 0
    report: str = ""


def run(arena, case):
    if case.fault.endswith("full") and not case.in_cloud and not arena.can_fill:
        return Outcome(case, "skipped", report="this user may not mount a tmpfs")
    if case.in_cloud and not mounts.can_mount():
        return Outcome(case, "skipped", report="this user may not mount with gcsfuse")
    started, faults = time.monotonic(), (CloudFaults if case.in_cloud else LocalFaults)(arena, case)
    try:
        arena.reset(case)
        started = time.monotonic()
        faults.play()
        wrongs = [*_result(arena), *_starts(arena, case, faults), *_leftovers(arena, case)]
    except Wrong as wrong:
        wrongs = [str(wrong)]
    except Exception:
        wrongs = [f"the rig broke: {traceback.format_exc()}"]
    wrongs += lines_of(arena.stage / "wrongs")
    said = [command.said() for command in arena.commands] + arena.logs()
    wrongs += ["a traceback was shown"] * any("Traceback (most recent" in text for text in said)
    events = [f"{type(event).__name__} {_told(event)}" for event in arena.events()]
    arena.clear()
    report = "\n".join([*wrongs, *said, "Events:", *events]) if wrongs else ""
    return Outcome(case, "failed" if wrongs else "passed", time.monotonic() - started, report)


def _told(event):
    return " ".join(str(getattr(event, name, "")) for name in ("by", "verdict", "detail", "reason", "problem")).strip()


def _result(arena):
    submission = arena.journal.refresh().submission
    if not (submission.closed and submission.finished.verdict == Verdict.SUCCEEDED):
        yield f"the run should have succeeded, and is {arena.journal.history.state}"
    results = [lines_of(arena.rig.root / f"collected/{RUN}/result-{host}") for host in range(arena.hosts)]
    if results != [[job.unbroken(arena.hosts)]] * arena.hosts:
        yield f"the collected results are not an unbroken run's: {results}"
    kept = {path.name: path.read_bytes() for path in arena.rig.root.glob(f"collected/{RUN}/best-*")}
    if kept != {f"best-{host}-{job.STEPS}": bytes([job.STEPS]) * 100_000 for host in range(arena.hosts)}:
        yield f"the working folders' files are not an unbroken run's: {sorted(kept)}"


def _starts(arena, case, faults):
    starts = Counter(tuple(map(int, line.split())) for line in lines_of(arena.stage / f"starts-{RUN}"))
    attempts = [event.attempt for event in arena.events(Started)]
    struck = (
        faults.moment.attempt
        if faults.lethal and case.moment not in ("step", "writing", "checkpoint", "outputs")
        else None
    )
    for attempt in sorted({attempt for attempt, _ in starts} | set(attempts)):
        counts = [starts[attempt, host] for host in range(arena.hosts)]
        if attempt not in attempts or max(counts) > 1 or (min(counts) == 0 and attempt != struck):
            yield f"attempt {attempt} of {attempts} started this often on each host: {counts}"
    allowed = case.recovering + faults.restarts
    if len(attempts) > 1 + allowed or len(arena.events(Replaced)) > allowed + faults.more_replacements:
        yield f"it took {len(attempts)} attempts and {len(arena.events(Replaced))} replacements, for {allowed} losses"


def _leftovers(arena, case):
    def left():
        return [*arena.still_billing(case), *(f"left running: {line}" for line in arena.strays(case))]

    give_up = time.monotonic() + SETTLE
    arena.until(lambda: not left() or time.monotonic() > give_up, "machines and processes to end")
    return left()
