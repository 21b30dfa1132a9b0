import pytest

from launcher.common.errors import UsageError
from launcher.machines import catalog


@pytest.mark.parametrize(
    ("name", "chips", "hosts", "devices", "runtime"),
    [
        ("v2-8", 4, 1, 8, "tpu-ubuntu2204-base"),
        ("v3-2048", 1024, 256, 2048, "tpu-ubuntu2204-base"),
        ("v4-16", 8, 2, 8, "tpu-ubuntu2204-base"),
        ("v4-384", 192, 48, 192, "tpu-ubuntu2204-base"),
        ("v5e-1", 1, 1, 1, "v2-alpha-tpuv5-lite"),
        (" V5E-16 ", 16, 4, 16, "v2-alpha-tpuv5-lite"),
        ("v5litepod-64", 64, 16, 64, "v2-alpha-tpuv5-lite"),
        ("v5p-12288", 6144, 1536, 6144, "v2-alpha-tpuv5"),
        ("v6e-8", 8, 1, 8, "v2-alpha-tpuv6e"),
    ],
)
def test_tpu_shapes(name, chips, hosts, devices, runtime):
    shape = catalog.shape(name)
    assert (shape.chips, shape.hosts, shape.devices, shape.runtime) == (chips, hosts, devices, runtime)


def test_gpu_shorthands():
    gpus = {name: shape.machine_type for name, shape in catalog.shapes().items() if shape.kind == "gpu"}
    assert (len(gpus), gpus["a100x8"], gpus["l4x2"]) == (11, "a2-highgpu-8g", "g2-standard-24")


@pytest.mark.parametrize(
    ("name", "region", "spot", "on_demand"),
    [
        ("v4-8", "us-central2", 3.69, 12.88),
        ("v4-32", "us-central2", 14.74, 51.52),
        ("v6e-8", "europe-west4", 8.30, 23.76),
        ("v2-8", "us-central1", 1.35, 4.50),
        ("v2-32", "us-central1", 6.12, 24.00),
        ("a100", "us-central1", 1.80, 3.67),
    ],
)
def test_prices_count_chips(name, region, spot, on_demand):
    price = catalog.price(catalog.shape(name), region, spot=True)
    assert (round(price.hourly, 2), round(price.on_demand, 2)) == (spot, on_demand)


def test_an_unknown_price_is_not_zero():
    assert catalog.price(catalog.shape("a100"), "asia-east1", spot=True).hourly is None
    assert catalog.transfer_price("us-central1", "me-west1") is None
    assert catalog.transfer_price("us-central1", "europe-west4") == 0.05


def test_a_zone_may_end_in_several_letters():
    assert catalog.region_of("us-south1-ai1b") == "us-south1"


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("v4-33", "mean v4-32"),
        ("v5e", "mean v5litepod-8"),
        ("a10", "mean a100"),
        ("tpu7x-12", "mean tpu7x-"),
        ("", ""),
    ],
)
def test_an_unlisted_accelerator_is_refused(name, hint):
    with pytest.raises(UsageError, match=hint or "not a known"):
        catalog.shape(name)


@pytest.mark.parametrize(("name", "chips", "hosts"), [("tpu7x-8", 4, 1), ("tpu7x-16", 8, 2), ("tpu7x-128", 64, 16)])
def test_a_tpu7x_chip_is_two_devices(name, chips, hosts):
    shape = catalog.shape(name)
    assert (shape.chips, shape.devices, shape.hosts) == (chips, 2 * chips, hosts)
