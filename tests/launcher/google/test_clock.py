"""Money and limits are counted on the cloud's clock, whatever this computer's says."""

import time
from types import SimpleNamespace

import pytest

from launcher.bucket import gcs, open_bucket
from launcher.common import clock
from launcher.google import api, dates
from launcher.machines import machines_of
from tests.standins import web
from tests.standins.fixtures import plant

HOUR = 3600


@pytest.fixture
def laptop(monkeypatch):
    """Call it with the seconds by which the wall clock is off. Both clocks of what it returns can then be moved."""

    def start(off=0):
        errors = SimpleNamespace(wall=off, steady=0)
        wrong = clock.CloudClock(lambda: time.time() + errors.wall, lambda: steady() + errors.steady)
        monkeypatch.setattr(clock, "shared", wrong)
        monkeypatch.setattr(clock, "steady", lambda: steady() + errors.steady)
        return errors

    steady = clock.steady
    api._session.cache_clear()
    gcs._client.cache_clear()
    return start


@pytest.fixture
def asks(cloud, monkeypatch):
    """The requests that were made only to learn the time."""
    made, ask = [], dates._ask
    monkeypatch.setattr(dates, "_ask", lambda endpoint: (made.append(endpoint), ask(endpoint)))
    return made


def is_right():
    before, read, after = time.time(), clock.now(), time.time()
    return before - 5 < read < after + 5


@pytest.mark.parametrize("off", [-600, 600, 48 * HOUR])
def test_the_first_reading_is_right_on_a_computer_whose_clock_is_wrong(asks, laptop, off):
    laptop(off)
    open_bucket("gs://bucket")
    assert is_right() and is_right()
    assert len(asks) == 1


@pytest.mark.parametrize("service", ["storage", "tpu", "compute"])
def test_any_answer_from_google_tells_the_time_with_no_further_request(cloud, asks, laptop, service):
    cluster = plant(cloud, "l4" if service == "compute" else "v4-8")
    laptop(600)
    if service == "storage":
        open_bucket("gs://bucket").read("absent")
    else:
        machines_of(cluster).observe()
    assert is_right()
    assert not asks


@pytest.mark.parametrize("which", ["wall", "steady"])
@pytest.mark.parametrize("jump", [HOUR, -HOUR])
def test_a_jump_of_either_clock_changes_nothing(cloud, laptop, which, jump):
    errors = laptop()
    open_bucket("gs://bucket").read("absent")
    setattr(errors, which, jump)
    assert is_right()


def test_a_jump_changes_nothing_while_the_cloud_is_out_of_reach(cloud, laptop):
    errors = laptop(600)
    open_bucket("gs://bucket").read("absent")
    gone = web.serve(None)
    gone.server_close()
    dates.set_clock_by(SimpleNamespace(send=print), f"http://127.0.0.1:{gone.server_port}")
    errors.wall += HOUR
    assert is_right()


@pytest.mark.parametrize("headers", [{}, {"Date": "soon"}, {"Date": "Mon, 01 Jan 2024 00:00:00 GMT", "Age": "90"}])
def test_an_answer_that_is_undated_or_from_a_cache_is_not_believed(cloud, laptop, headers):
    laptop()
    session = SimpleNamespace(send=lambda: SimpleNamespace(headers=headers))
    dates.set_clock_by(session, cloud.url)
    assert is_right()
    session.send()
    assert is_right()


def test_whole_second_dates_and_slow_answers_leave_a_right_clock_exactly_as_it_is():
    uptime = [50.25]
    right = clock.CloudClock(wall=lambda: 1000 + uptime[0], steady=lambda: uptime[0])
    right.follow(lambda: None)
    for date, asked, answered in [(1050, 50.5, 50.75), (1060, 60.75, 90.0), (1200, 100.0, 200.5)]:
        uptime[0] = answered
        right.correct(date, asked)
        assert right.now() == 1000 + answered
