"""How long a teardown waits for hosts and for the bucket, on a fake clock."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest

from launcher.common.errors import Unavailable
from launcher.history.status import Status
from launcher.runs import last_save
from launcher.stacks import latest_run, outage
from tests.support import samples

HOUR = 3600
TPU, ATTEMPT = samples.cluster(), SimpleNamespace(started=SimpleNamespace(hosts=1))


class Time:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def time(monkeypatch):
    fake = Time()
    for module in (last_save, outage):
        monkeypatch.setattr(module, "time", fake)
    return fake


def status(state, beat):
    return {0: Status(state=state, started=0, beat=beat, active_at=0)}


def no_answer(*_):
    raise Unavailable("The bucket gave no answer.")


@pytest.mark.parametrize(
    ("host", "limit", "waited"),
    [
        (lambda now: status("saving" if now < 5 * HOUR else "exited", now), math.inf, 5 * HOUR),
        (lambda now: status("saving", now), last_save.DESTROY_TIMEOUT, last_save.DESTROY_TIMEOUT),
        (lambda now: status("saving", min(now, HOUR)), math.inf, HOUR + 90),
        (lambda now: status("saving", now) if now <= HOUR else no_answer(), math.inf, HOUR + 90),
        (lambda now: status("running", now), math.inf, last_save.EXIT_TIMEOUT),
        (lambda _: {0: None}, math.inf, 90),
    ],
    ids=["long upload", "bare destroy", "dies saving", "outage while saving", "never ends", "never heard"],
)
def test_only_a_host_that_is_alive_and_saving_is_awaited_without_end(time, host, limit, waited):
    last_save.wait_for_hosts(TPU, ATTEMPT, lambda: host(time.now), limit)
    assert time.now == pytest.approx(waited, abs=3)


@pytest.mark.parametrize(
    ("state", "saved", "kept_for"),
    [("exited", True, None), ("exited", False, "run"), ("saving", False, "run"), ("running", False, None)],
    ids=["saved", "failed to save", "still uploading", "silent"],
)
def test_a_bare_destroy_keeps_the_hosts_that_are_known_to_hold_files(time, monkeypatch, state, saved, kept_for):
    monkeypatch.setattr(last_save, "machines_of", lambda _: mock.Mock(are_off=lambda _: False))
    journal = mock.Mock(run="run")
    journal.history.submission = SimpleNamespace(finished=None, number=0, live=mock.Mock(started=ATTEMPT.started))
    monkeypatch.setattr(last_save, "latest_journal", lambda *_: journal)
    said = Status(state=state, saved=saved, started=0, beat=0, active_at=0)
    monkeypatch.setattr(last_save, "view_hosts", lambda *_, now: [SimpleNamespace(index=0, status=said)])
    assert last_save.before_bare_destroy(mock.Mock(), mock.Mock(kind="tpu")) == kept_for


def test_an_unreadable_bucket_is_tried_for_a_while_and_then_keeps_no_machine(time, monkeypatch):
    monkeypatch.setattr(latest_run, "open_bucket", no_answer)
    assert latest_run.LatestRun.if_readable(mock.Mock(), mock.Mock()) is None
    assert time.now == pytest.approx(latest_run.BUCKET_TIMEOUT, abs=5)
