"""Ending a run on purpose: how long the command waits, what the run's record says, and who closes it."""

import getpass
import os
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

from launcher.cluster import MachineState, Observed
from launcher.common.clock import Clock
from launcher.common.errors import LauncherError, Unavailable
from launcher.common.records import decode
from launcher.cost import metering
from launcher.history import events
from launcher.history.claims import Occupancy
from launcher.history.journal import Journal
from launcher.history.status import Status
from launcher.runs import cancel
from launcher.runs.decide import Timeouts
from launcher.runs.session import Session
from launcher.runs.watcher import Watcher
from launcher.train import earlier_run
from tests.support import samples
from tests.support.memory import MemoryBucket

HOUR = 3600.0


class FakeClock(Clock):
    at = 1000.0

    def now(self):
        return self.at

    def sleep(self, seconds):
        self.at += 30

    def every(self, seconds, task):
        return nullcontext()


def session_whose_host(state, until):
    """A run on one host, which is in `state` until that time and has exited after it."""
    clock = FakeClock()
    journal = Journal(MemoryBucket(clock.now), "run")
    journal.append(events.Opened(at=1, by="a", spec=samples.spec()))
    place = {"hosts": 1, "accelerator": "v4-8", "zone": "z", "resume_step": None, "budget_stop": None}
    journal.append(events.Started(at=2, by="a", attempt=1, nonce="n", **place))

    def poll(run, attempt):
        times = {"started": 2, "beat": clock.now(), "active_at": clock.now()}
        if clock.now() < until:
            return {0: Status(state=state, cause="cancelled", **times)}
        return {0: Status(state="exited", cause="cancelled", code=143, ended=until, saved=True, **times)}

    driver = mock.Mock(cluster=samples.cluster(hosts=1), bucket=journal.bucket, superseded=False, poll=poll)
    driver.observe.return_value = Observed(state=MachineState.READY, billing=1)
    watcher = Watcher(driver, journal, Timeouts(), clock)
    parts = {"journal": journal, "history": journal.history, "bucket": journal.bucket, "timeouts": Timeouts()}
    return SimpleNamespace(name="run", watcher=watcher, **parts)


def test_a_cancel_waits_for_a_last_upload_of_hours_and_says_who_gave_it():
    session = session_whose_host("saving", until=5 * HOUR)
    finished = cancel.cancel(session, close=False, how="tpus down")
    assert finished.at >= 5 * HOUR and session.history.submission.last_end.saved
    assert finished.detail == f"{getpass.getuser()}@{os.uname().nodename} ended it with tpus down"


def test_a_cancel_does_not_wait_for_ever_on_a_watcher_that_never_acts():
    session = session_whose_host("running", until=5 * HOUR)
    with mock.patch.object(session.watcher.presence, "rival"), pytest.raises(LauncherError, match="has not ended yet"):
        cancel.cancel(session)
    assert session.watcher.clock.now() < HOUR


def test_a_cancel_does_not_wait_for_ever_on_a_save_that_it_last_saw_before_an_outage():
    session = session_whose_host("saving", until=9 * HOUR)
    clock, refresh = session.watcher.clock, session.journal.refresh

    def fail_after_an_hour():
        assert clock.now() < 2 * HOUR, "it is still waiting"
        if clock.now() > HOUR:
            raise Unavailable("The bucket gave no answer.")
        return refresh()

    session.journal.refresh = fail_after_an_hour
    with pytest.raises(LauncherError, match="has not ended yet"):
        cancel.cancel(session)
    assert clock.now() > HOUR


def test_a_cancel_that_names_nobody_still_opens():
    assert decode(b'{"format": 1, "opened": 0, "grace": 30}', events.Cancel, "old").detail == "it was killed"


def ended_with_its_teardown_to_come(state, release):
    """As after `kill -9` of a `train --down` whose run had been cancelled."""
    session = session_whose_host("running", until=0)
    driver, journal = session.watcher.observer.driver, session.journal
    journal.append(events.Ended(at=3, by="a", verdict=events.Verdict.CANCELLED))
    journal.append(events.Finished(at=3, by="a", verdict=events.Verdict.CANCELLED, release=True))
    driver.observe.return_value, driver.queue.entries.return_value = Observed(state=state), []
    if release:
        metering.announce_release(journal.bucket, driver.cluster.lease, 4, release)
    session.driver, session.settle = driver, partial(Session.settle, session)
    return session


@pytest.mark.parametrize(
    ("state", "release", "closed"),
    [
        (MachineState.MISSING, "destroy", True),
        (MachineState.READY, "destroy", False),
        (MachineState.UNKNOWN, "destroy", False),
        (MachineState.MISSING, None, False),
        (MachineState.STOPPED, "stop", False),
    ],
)
def test_any_command_closes_a_run_whose_stack_is_known_to_be_destroyed(state, release, closed):
    session = ended_with_its_teardown_to_come(state, release)
    assert bool(session.settle().submission.closed) == closed
    assert not session.driver.release.called


@pytest.mark.parametrize("up", [True, False])
def test_the_next_train_finishes_a_teardown_only_if_it_makes_new_machines(up):
    session = ended_with_its_teardown_to_come(MachineState.READY, None)
    with (
        mock.patch.multiple(
            earlier_run,
            open_bucket=mock.Mock(),
            occupancy=lambda *_: Occupancy(1, session.journal),
            Session=lambda *_: session,
        ),
        nullcontext() if up else pytest.raises(earlier_run.Busy, match=r"It has ended.*tpus watch run"),
    ):
        earlier_run.EarlierRun(mock.Mock(options=mock.Mock(up=up)), ExitStack()).close(None)
    assert session.driver.release.called == up
