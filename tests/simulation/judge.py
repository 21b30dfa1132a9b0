"""Whether a history kept every promise, by what the simulated world knows to be true."""

from dataclasses import dataclass
from itertools import pairwise

from launcher.cost import ledger
from launcher.cost import spans as billing
from launcher.history.events import Verdict
from launcher.history.journal import Journal
from launcher.host.limits import SAVE_MARGIN
from launcher.runs.follow import result
from tests.simulation.world import BEAT, HOUR, RATE

MARGIN = SAVE_MARGIN + 60  # the stated one: time to save, and the cloud's check once a minute


@dataclass
class Outcome:
    verdicts: list
    attempts: int
    watchers: int
    cost_error: float  # as a share of the true bill
    overrun: float  # the most seconds of billing past a budget
    faults: list
    way: str
    lost: float  # the most seconds for which the machines of a race's loser ran


def judge(world, specs, excuses, watchers):
    faults, journals = world.faults, [Journal(world.bucket, spec.run) for spec in specs]
    histories = [journal.refresh() for journal in journals]
    begun = [history for history in histories if not history.submission.queued]
    if world.share or (world.machine and not world.machine.born):
        faults.append("a machine was left behind")
    lost = world.line.longest_loss if world.line else 0
    if world.line and world.line.requests:
        faults.append("a request was left in line")
    if lost > 61:
        faults.append(f"a race's loser ran for {lost:.0f} s")
    if world.bucket.items(f"queues/{world.cluster.owner}/"):
        faults.append("the queue is not empty, so the check goes on billing")
    for before, after in pairwise(begun):
        if not before.submission.closed or after.spec.since < before.submission.closed.at - 2:
            faults.append(f"{after.spec.run} did not wait for its turn")
    faults += [
        f"{spec.run} began early"
        for spec, each in zip(specs, histories, strict=True)
        if each.spec.since < spec.since - 2
    ]
    for journal in journals:
        faults += _faults_of_run(world, journal, excuses)
    overruns = [0.0]
    for history, following in pairwise([*begun, None]):
        finished, budget = history.submission.finished, history.spec.budget
        seconds = world.billed_by(following.spec.since if following else world.now) - world.billed_by(
            history.spec.since
        )
        if finished and finished.cause == "budget" and seconds / HOUR * RATE < 0.9 * budget.usd:
            faults.append(f"it was over budget at {seconds / HOUR * RATE / budget.usd:.0%} of the cap")
        if budget and (not following or finished.cause == "budget"):  # else the rest is the next run's to wait for
            dearest = max((each.price.hourly for each in world.cluster.candidates), default=RATE)
            overruns.append((seconds * RATE - budget.usd * HOUR) / dearest)
    if max(overruns) > MARGIN:
        faults.append(f"{max(overruns):.0f} s of billing past the budget")
    spans = billing.spans(ledger.read(world.bucket), world.now)
    error = billing.total(spans, lambda price: price.hourly) / (world.billed / HOUR * RATE) - 1
    losses = sum(tick.cause == "preempted" for tick in ledger.read(world.bucket))  # each is dated by a last heartbeat
    allowed = max(0.01 * world.billed, BEAT * max(1, losses))  # seconds
    last = ledger.read(world.bucket)[-1]
    if error > 0 and last.cause == "destroy" and not last.exact:  # `cost` then says "at most"
        allowed += sum(end - start for start, end in world.outages["bucket"] if 0 <= last.at - end < 60)
    if abs(error) * world.billed > allowed:
        faults.append(f"cost is off by {error:+.1%} of {world.billed:.0f} s")
    verdicts = [history.state for history in histories]
    way = "race" if world.line else "slices" if world.cluster.slices > 1 else world.cluster.kind
    attempts = sum(len(each.attempts) for each in histories)
    return Outcome(verdicts, attempts, watchers, error, max(overruns), faults, way, lost)


def _faults_of_run(world, journal, excuses):
    history, truth = journal.history, world.runs[journal.run]
    finished, told = history.submission.finished, result(history)
    verdict = finished.verdict if finished else None
    if not history.submission.closed:
        yield "the run never closed"
    if verdict == Verdict.SUCCEEDED and not truth.complete:
        yield "a false success"
    if told.ok and not truth.has_model:
        yield "a success without its last files"
    job = next((job for job in reversed(world.jobs.values()) if job.truth is truth), None)
    has_ended_well = job and job.processes[0].code == 0 and job.work >= truth.target
    if has_ended_well and not (truth.has_model or "model.pt" in told.detail):
        yield f"the model was lost without a word: {told.detail}"
    if verdict not in {Verdict.SUCCEEDED, *excuses} or (verdict == Verdict.FAILED and finished.code != 7):
        yield f"it ended as {verdict}: {finished and finished.detail}"
    if finished and finished.cause == "deadline" and finished.at < world.cluster.lease.deadline - 310:
        yield "it met its deadline early"
    for number, event in enumerate(history.events):
        # An event may be written late, by a watcher that slept or met an outage, but never before its time.
        written = world.bucket.objects[journal.keys.event(number)][1]
        if not written - 1000 < event.at < written + 2:
            yield f"{type(event).__name__} has the wrong time"
