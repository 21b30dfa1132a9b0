"""The last steps of a run that has its verdict: saving its files, and releasing the machines or passing them on."""

from contextlib import suppress
from functools import partial

from launcher.cluster import MachineState
from launcher.common.errors import (
    LauncherError,
    Unavailable,
    UsageError,
    bookkeeping,
)
from launcher.history import events
from launcher.history.claims import holder
from launcher.history.events import Verdict
from launcher.history.queue import RunQueue
from launcher.history.state import Submission
from launcher.host.layout import LeaseKeys
from launcher.runs import decide, handover
from launcher.runs.recorder import Recorder


def close(recorder: Recorder, tear_down: bool) -> None:
    submission, driver, run = recorder.submission, recorder.driver, recorder.journal.run
    assert submission.finished
    release, problem, kept, handed_over = submission.finished.release, "", False, False
    if release and tear_down:
        last = recorder.journal.history.events[-1]
        if not (isinstance(last, events.Closing) and last.by == recorder.presence.id):
            recorder.record(events.Closing)
        if submission.queued and (latest := driver.latest()):  # the stack may have a newer lease than it was queued on
            driver.follow(latest)
        driver.observe()
    has_budget = submission.spec.budget and not submission.queued
    is_current = bool(release or has_budget) and not driver.superseded
    ours = is_current and holder(recorder.bucket, driver.cluster.owner) in (None, run)
    if release and tear_down and is_current and not ours and submission.queued:
        handover.owe_down(driver, driver.queue.entries())
    unsaved = submission.last_end is not None and not submission.last_end.saved
    if unsaved or (release and tear_down and ours):
        recorder.presence.enter(recorder.clock.now())
        try:
            problem, kept = _save(recorder) if unsaved else ("", False)
            if release and tear_down and ours and not kept:
                destroy, now = handover.is_to_destroy(driver, submission), recorder.clock.now()
                handed_over = not handover.release_unless_needed(driver, now, destroy, recorder.journal.history)
        except UsageError:
            raise  # the fault is on this computer, so the run stays open for a watcher that can close it
        except LauncherError as error:
            if decide.may_retry_close(submission, recorder.timeouts, recorder.clock.now()):
                recorder.postpone(error)
                return
            problem, kept = (
                f"its machines may still bill: {error}\nEnd them with: tpus down -s {driver.cluster.stack}",
                True,
            )
    if kept:  # a later run's teardown would take the files
        with bookkeeping("cancel the queued runs"):
            driver.queue.abandon(f"the machines were kept after run {run}", recorder.clock.now())
    if ours and has_budget and not (kept or release):
        recorder.bucket.delete(LeaseKeys(driver.cluster.lease.id).order("budget"))
    if submission.replacing and not release:  # the watcher that filed a request may have died in the wait
        with bookkeeping("withdraw the request for machines"):
            driver.stop_waiting()
    if submission.needs_first_machines and not (submission.queued or release):
        with bookkeeping("end a lease that has no machines"):
            if driver.observe().state == MachineState.MISSING and not driver.superseded:
                driver.park()
    recorder.record(events.Closed, released=release and ours and not (kept or handed_over), problem=problem)
    if submission.opened.entry and not submission.spec.sweep:
        recorder.journal.alongside(partial(_remove_entry, driver.queue, submission))


def _remove_entry(queue: RunQueue, submission: Submission) -> None:
    with suppress(Unavailable):  # the cloud watcher then does it
        queue.remove(submission.opened.entry, may_notify=bool(submission.spec.notify))


def _save(recorder: Recorder) -> tuple[str, bool]:
    """Have hosts that could not save try again. Returns what went wrong, and whether the machines must be kept."""
    submission, end = recorder.submission, recorder.submission.last_end
    assert submission.finished and end
    lost = f"these files are not in the bucket: {end.lost or 'the last that the job wrote'}"
    try:
        saved = recorder.driver.save(recorder.journal.run, submission.attempts[-1].number, submission.spec.collect)
    except LauncherError as error:
        if submission.finished.verdict == Verdict.OVER_BUDGET:
            return lost, False
        unanswered = submission.finished.release and not getattr(error, "refused", False)
        if unanswered and decide.may_retry_close(submission, recorder.timeouts, recorder.clock.now()):
            raise
        return f"the machines were kept, as {lost}. {error}", True
    return "" if saved >= set(end.unsaved_hosts) else lost, False
