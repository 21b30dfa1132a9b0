"""Events in words, for the terminal and for notifications."""

from typing import NamedTuple

from launcher.common.phrases import counted, named_hosts
from launcher.common.units import duration, per_hour
from launcher.history import events
from launcher.history.events import Verdict
from launcher.history.state import History
from launcher.runs import actions


class Message(NamedTuple):
    text: str
    title: str = ""  # set where the event is worth a notification


def outcome(verdict: Verdict, detail: str) -> str:
    verb = verdict.value if verdict in (Verdict.SUCCEEDED, Verdict.FAILED, Verdict.STALLED) else f"was {verdict.value}"
    if "\n" in detail:
        return f"{verb}. {detail}"
    return f"{verb}: {detail.rstrip('.')}." if detail else f"{verb}."


def ending(history: History) -> str:
    """How the run ended, in a sentence. The record says which host failed first even where there is only one."""
    submission = history.submission
    assert submission.finished
    detail = submission.finished.detail
    if submission.attempts and submission.attempts[-1].started.hosts == 1:
        detail = detail.replace("host 0 failed first, with exit code", "the job exited with code")
    return f"Run {history.spec.run} {outcome(submission.finished.verdict, detail)}"


def message(history: History) -> Message | None:
    """What to say of the latest event, if anything."""
    event, submission, run = history.events[-1], history.submission, history.spec.run
    match event:
        case events.Opened() if event.owners and not event.queued:
            return Message(f"It is the turn of run {run}, on {event.spec.cluster.stack}.")
        case events.Started():
            hosts = f"{counted(event.hosts, 'host')} of {submission.spec.cluster.stack}"
            if event.attempt == 1:
                return Message(f"Run {run} started on {hosts}.", f"{run} started" if submission.is_from_queue else "")
            found = event.resumed_from or (event.resume_step is not None and f"step {event.resume_step}")
            origin = f"from {found}" if found else "with no complete checkpoint"
            return Message(f"Run {run} started again on {hosts}, {origin} (attempt {event.attempt}).", f"{run} resumed")
        case events.Aborted() if submission.attempts or not event.refused:
            return Message(f"The job was not started on any host. {event.reason}")
        case events.Stopping():
            reasons = {"budget": "--max-cost is reached", "deadline": "maxHours is nearly over"}
            reasons["expiry"] = "the machines' flex-start time is nearly up"
            reason = event.detail or reasons.get(event.cause, f"the run is {event.cause}")
            return Message(f"Stopping the job, as {reason}. It has {duration(event.grace)} to end.")
        case events.Ended(expired=True):
            text = f"Attempt {submission.attempts[-1].number} of {run} was stopped, as {event.detail}."
            return Message(f"{text} The run goes on in a new request.", f"{run} waits for new machines")
        case events.Ended(verdict=Verdict.PREEMPTED | Verdict.STALLED):
            text = f"Attempt {submission.attempts[-1].number} of {run} {outcome(event.verdict, event.detail)}"
            return Message(text, f"{run} {event.verdict.value}")
        case events.Ended(verdict=Verdict.FAILED) if (
            submission.count(Verdict.FAILED) <= submission.spec.policy.restarts
        ):
            return Message(f"Attempt {submission.attempts[-1].number} of {run} {outcome(event.verdict, event.detail)}")
        case events.Postponed():
            first_error = event.cause == "error" and sum(each.cause == "error" for each in submission.postponed) == 1
            verb = "release" if submission.finished else "replace" if submission.attempts else "get"
            title = f"{run} cannot {verb} its machines yet" if first_error else ""
            return Message(f"{event.reason}\nTrying again in {duration(event.until - event.at)}.", title)
        case events.Replacing() if event.discard and submission.aborts and not submission.postponed:
            return Message("No job can be started on these machines, so they are replaced.")
        case events.Replaced() if event.moved_from or event.now:
            text = f"Run {run} moved from {event.moved_from} to {event.zone}."
            if got := event.now:
                text = f"Run {run} goes on with {got.accelerator} in {got.zone}, in place of {event.changed_from}"
                text += f", at {per_hour(got.price.hourly)}."
            if event.kept_disks:
                text += f" The disks of {named_hosts(event.kept_disks)} are kept until the stack is down: tpus list"
            return Message(text, f"{run} now has {event.now.accelerator}" if event.now else "")
        case events.Finished():
            return Message(f"Run {run} {outcome(event.verdict, event.detail)}", f"{run} {event.verdict.value}")
        case events.Closed() if event.problem:
            return Message(
                f"After run {run}, {event.problem}",
                f"{run} lost files" if event.released else f"{run} left its machines running",
            )
    return None


def intention(history: History, action: actions.Action) -> str:
    """A watcher's next action, for --dry-run."""
    submission, run = history.submission, history.spec.run
    match action:
        case _ if submission.closed:
            return f"do nothing: run {run} has ended ({history.state})"
        case actions.Stop():
            return f"stop the job on every host: {action.detail or action.cause}"
        case actions.EndAttempt() | actions.FinishRun():
            return f"record that run {run} {outcome(action.verdict, action.detail).rstrip('.')}, and go on from there"
        case actions.Begin():
            return f"give run {run} its turn on {action.cluster.stack}"
        case actions.Provision():
            return f"create the machines of {submission.spec.cluster.stack}, then start run {run}"
        case actions.Replace():
            return f"replace the machines of {submission.spec.cluster.stack}, then resume run {run}"
        case actions.Launch():
            return f"start attempt {len(history.attempts) + 1} of run {run}"
        case actions.CloseRun():
            releasing = submission.finished and submission.finished.release
            return f"close run {run} and release its machines" if releasing else f"close run {run}"
    return f"follow run {run}, which needs nothing now"
