"""Setbacks that must cost a run neither its watcher, its machines nor its outputs."""

import errno
import itertools
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec.structs import replace

from launcher.cluster import MachineState, Observed
from launcher.common.errors import InUse, NoCapacity, Released
from launcher.cost.records import ReleaseOrder
from launcher.history import events
from launcher.history.claims import claim
from launcher.history.journal import Journal
from launcher.history.queue import RunQueue
from launcher.host.layout import LeaseKeys
from launcher.host.limits import SAVE_MARGIN
from launcher.runs import collect, logs
from launcher.runs.actions import Replace
from launcher.runs.decide import LOCAL
from launcher.runs.driver import StackDriver
from launcher.runs.watcher import Watcher
from launcher.ssh.connection import Unreachable, WrongHostKey
from launcher.ssh.fleet import FleetError
from launcher.ssh.link import Refused
from launcher.train import start
from tests.support import samples
from tests.support.memory import MemoryBucket

READY, PREEMPTED = MachineState.READY, MachineState.PREEMPTED
CUT = Unreachable("the SSH connection was lost")


def failed(failure):
    return FleetError("Resolving packages", {0: failure}, 1)


@pytest.fixture
def watcher():
    bucket = MemoryBucket()
    journal = Journal(bucket, "run")
    journal.append(events.Opened(at=1, by="a", spec=samples.spec()))
    return Watcher(mock.Mock(cluster=samples.cluster(), bucket=bucket, superseded=False), journal, LOCAL)


def test_a_watcher_outlasts_a_full_disk_but_not_every_error(watcher):
    watcher.journal.append(events.Finished(at=2, by="a", verdict=events.Verdict.SUCCEEDED))
    errors = [OSError(errno.ENOSPC, "No space left on device"), PermissionError(errno.EACCES, "Permission denied")]
    with mock.patch.object(watcher.journal.bucket, "create", side_effect=errors), pytest.raises(PermissionError):
        watcher.watch()
    assert watcher.watch()


def test_a_release_that_hosts_asked_for_after_a_seeming_crash_does_not_end_the_recovery(watcher):
    order = LeaseKeys("lease").order("idle")
    watcher.journal.bucket.write(order, b"{}")
    watcher.executor.driver.replace.side_effect = lambda *_: (
        None if not watcher.journal.bucket.exists(order) else pytest.fail("it stands")
    )
    watcher.executor.perform(Replace())
    assert watcher.submission.replaced


@pytest.mark.parametrize(
    ("answers", "state", "saved"),
    [([CUT, True], READY, True), ([CUT] * 3, READY, False), ([CUT], PREEMPTED, True)],
)
def test_a_cut_connection_does_not_count_as_saved_outputs(tmp_path, answers, state, saved):
    driver = StackDriver(samples.cluster(store=str(tmp_path)))
    driver._each = mock.Mock(side_effect=[{0: True, 1: answer} for answer in answers])
    driver.observe = lambda: Observed(state=state)
    if saved:
        driver.save("run", 1, ())
    else:
        with pytest.raises(FleetError, match="host 1"):
            driver.save("run", 1, ())
    assert driver._each.call_count == len(answers)


def test_collect_goes_on_without_a_host_that_does_not_answer_but_not_without_one_that_cannot_save():
    session = mock.MagicMock()
    session.history.submission.closed = None
    session.driver.save.side_effect = [failed(CUT), failed(Refused("HTTP 403"))]
    collect.refresh(session, ["*.json"])
    with pytest.raises(FleetError, match="403"):
        collect.refresh(session, ["*.json"])


@pytest.mark.parametrize(("first", "shown"), [(b"step 1 | loss 2\n", [0]), (b"compiling\n", [0, 1])])
def test_the_log_moves_to_another_host_only_if_host_0_reports_no_steps(watcher, first, shown):
    place = {"hosts": 2, "accelerator": "v4-16", "zone": "z", "resume_step": None, "budget_stop": None}
    watcher.journal.append(events.Started(at=2, by="a", attempt=1, nonce="n", **place))
    for host, text in enumerate([first, b"step 1 | loss 2\n"]):
        watcher.journal.bucket.write(watcher.journal.keys.log_part(1, host, 0), text)
    journal = watcher.journal
    session = SimpleNamespace(
        history=journal.history, journal=journal, bucket=watcher.journal.bucket, driver=mock.Mock(fleet=None)
    )
    with mock.patch.object(logs, "_reporter", side_effect=[None, 1]):
        assert [piece.host for piece in logs.pieces(session, 1) if piece.data] == shown


def first_start(watcher, outcomes, states=(READY,)):
    """The state of a run once it has started or ended. Preparing has `outcomes`, and the cloud tells of `states`."""
    driver, clock = watcher.observer.driver, [1000.0]
    told = itertools.chain(states, itertools.repeat(states[-1]))
    driver.observe.side_effect = lambda: Observed(state=next(told))
    driver.complete.side_effect = lambda spec, _: spec
    driver.prepare.side_effect = outcomes
    with (
        mock.patch.object(watcher.clock, "now", lambda: clock[0]),
        mock.patch.object(watcher.clock, "sleep", lambda seconds: clock.insert(0, clock.pop() + seconds)),
    ):
        watcher.watch(3600, done=lambda: bool(watcher.submission.attempts))
    return watcher.journal.history.state


def test_a_first_start_survives_a_cut_connection_and_a_preemption(watcher):
    assert first_start(watcher, [failed(CUT), 2], [READY, PREEMPTED, READY]) == "running"
    assert watcher.observer.driver.replace.call_count == 1


def test_a_first_start_does_not_repeat_a_refusal(watcher):
    assert first_start(watcher, [failed(Refused("no such package")), 2]) == "failed"
    assert "no such package" in watcher.submission.finished.detail


def test_a_first_start_soon_gives_up_on_hosts_that_never_answer_and_keeps_them(watcher):
    assert first_start(watcher, itertools.repeat(failed(WrongHostKey("another key")))) == "failed"
    assert watcher.submission.finished.at - 1000 < 2 * LOCAL.stale
    assert not watcher.observer.driver.replace.called


def test_a_first_start_leaves_released_machines_gone(watcher):
    watcher.observer.driver.replace.side_effect = Released("they were released")
    assert first_start(watcher, [2], [PREEMPTED]) == "cancelled"


@pytest.mark.parametrize(("error", "released"), [(NoCapacity("full"), True), (InUse("locked"), False)])
def test_the_budget_is_held_during_up_and_a_refused_up_spares_only_anothers_machines(error, released):
    bucket, cluster = MemoryBucket(), samples.cluster("tpu", 2, 36.0)
    queue = RunQueue(bucket, bucket, cluster.owner)
    driver, held = mock.Mock(cluster=cluster, bucket=bucket, queue=queue, superseded=False), []

    def provision(_):
        held.append(bucket.load(LeaseKeys(cluster.lease.id).order("budget"), ReleaseOrder).at)
        raise error

    driver.provision.side_effect = provision
    watcher = Watcher(driver, Journal(bucket, "run"), LOCAL)
    watcher.open(replace(samples.spec(), cluster=cluster, up=True, down=True, budget=events.Budget(usd=36)))
    assert watcher.watch()
    assert held == [pytest.approx(time.time() + 3600 + SAVE_MARGIN, abs=60)]
    assert (watcher.journal.history.state, driver.release.called) == ("failed", released)


@pytest.mark.parametrize("closed", [False, True])
def test_down_after_a_failed_start_spares_a_run_that_is_still_saving(watcher, closed):
    journal, cluster = watcher.journal, samples.cluster()
    claim(journal.bucket, cluster.owner, "run")
    journal.append(events.Finished(at=2, by="a", verdict=events.Verdict.SUCCEEDED, release=True))
    if closed:
        journal.append(events.Closed(at=3, by="a"))
    with (
        mock.patch.object(RunQueue, "of", lambda _, owner: RunQueue(journal.bucket, journal.bucket, owner)),
        mock.patch.object(start, "active_run", lambda _: None),
        mock.patch("launcher.stacks.down.take_down") as down,
    ):
        start._Start(mock.Mock(stack=mock.Mock(owner=cluster.owner), is_queued=False)).abandon(KeyboardInterrupt())
    assert down.called == closed
