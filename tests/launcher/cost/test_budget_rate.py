"""The rate at which --max-cost counts, and what the user is told of it."""

import logging

import pytest

from launcher.bucket.base import FolderBucket
from launcher.common.progress import log
from launcher.cost import budget, ledger, spans
from launcher.machines.live_prices import live_hourly
from tests.standins.fixtures import plant


@pytest.fixture
def told(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    return caplog


def test_with_no_live_price_a_spot_run_stops_when_its_reported_cost_reaches_the_cap(cloud, tmp_path, told):
    cloud.outages.add("cloudbilling")
    cluster, bucket = plant(cloud, "v4-32"), FolderBucket(str(tmp_path / "bucket"))
    ledger.record(bucket, cluster, 1000, 1.0, "created")
    stop = budget.schedule_budget_release(
        bucket, cluster, budget.budget_of(100, cluster, live_hourly(cluster)), since=1000, now=1000
    )
    assert spans.total(spans.spans(ledger.read(bucket), stop), lambda price: price.hourly) == pytest.approx(100)
    assert f"counts at $14.74 per hour (the catalog's price of {cluster.price.date})" in told.text


@pytest.mark.parametrize("for_project", [True, False])
def test_the_live_price_is_found_whether_or_not_the_login_has_to_name_the_project(cloud, told, for_project):
    cloud.billing.factor, cloud.billing.for_project = 2, for_project
    cluster = plant(cloud, "v4-32")
    assert budget.budget_of(100, cluster, live_hourly(cluster)).rate(cluster.price) == pytest.approx(
        2 * cluster.price.hourly
    )
    assert "(Google's price today)" in told.text
