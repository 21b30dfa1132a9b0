import pytest

from launcher.machines import catalog
from launcher.machines.live_prices import listed_price, live_price
from launcher.stacks.catalog import entries, live_entries


def test_live_prices_pick_the_right_skus(cloud):
    cloud.billing.factor = 2
    for name in ("v2-8", "v2-32", "v4-32", "v5e-16", "v5p-8", "v6e-8"):
        shape = catalog.shape(name)
        live, listed = (
            live_price(name, shape.zones[0], True),
            catalog.price(shape, catalog.region_of(shape.zones[0]), True),
        )
        assert (live.hourly, live.on_demand) == pytest.approx((2 * listed.hourly, 2 * listed.on_demand)), name
        assert live.for_budget == live.hourly


def test_a_gpu_vm_costs_its_cards_cores_and_memory(cloud):
    two = catalog.shape("a100x4").times(2)
    assert listed_price(two, "us-central1-a", False).hourly == pytest.approx(2 * 14.694, abs=0.01)


def test_no_sku_and_no_answer_give_no_price(cloud):
    assert live_price("l4", "us-central1-a", True) is None
    cloud.outages.add("cloudbilling")
    assert live_price("v4-8", "us-central2-b", True) is None


def test_the_live_catalog_shows_what_this_project_is_offered(cloud):
    cloud.refuse("us-east5-a", "zone")
    (built_in,), (live,) = entries("v5p-8"), live_entries("v5p-8")
    assert set(built_in.zones) - set(live.zones) == {"us-east5-a"}
    assert {offer.source for offer in live.prices} == {"live"}
    assert {offer.source for offer in live_entries("l4")[0].prices} == {"catalog"}
