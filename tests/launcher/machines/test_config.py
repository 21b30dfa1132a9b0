import re
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from launcher.common.errors import UsageError
from launcher.machines.config import KEYS, parse

ROOT = Path(__file__).parents[3]
ALL_KEYS = sorted({key for keys in KEYS.values() for key in keys})


@pytest.mark.parametrize("file", sorted(ROOT.glob("stacks/*.yaml")), ids=lambda file: file.stem)
def test_shipped_stacks_are_clean_also_with_their_comments_switched_on(file):
    text = file.read_text()
    assert not re.search(r"^\s*(gcp:project|encryptionsalt)", text, re.MULTILINE)
    for variant in (text, text.replace("# tpu-stacks:", "tpu-stacks:")):
        assert parse(yaml.safe_load(variant)["config"]).warnings == ()


def test_every_key_is_documented():
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/stacks.md").read_text(), re.MULTILINE)) >= set(ALL_KEYS)


@pytest.mark.parametrize(
    "zones", ['["us-east5-a","us-east5-b"]', "us-east5-a, US-EAST5-B", ["us-east5-a", "us-east5-b"]]
)
def test_a_list_is_read_however_it_was_set(zones):
    config = parse({"tpu-stacks:accelerator": "V5E-16", "tpu-stacks:zones": zones, "gcp:project": "p"})
    assert (config.accelerator, config.zones) == ("v5litepod-16", ("us-east5-a", "us-east5-b"))


@pytest.mark.parametrize(
    ("raw", "idle"),
    [
        ({"accelerator": "v4-8"}, 60),
        ({"accelerator": "v4-8", "spot": "False"}, 60),
        ({"accelerator": "v4-8", "spot": "False", "hourlyRate": "9"}, 60),
        ({"accelerator": "v4-8", "spot": "False", "hourlyRate": "0"}, None),
        ({"accelerator": "v4-8", "reserved": "true"}, None),
        ({"accelerator": "v6e-8", "reserved": "true", "api": "compute"}, 60),
        ({"accelerator": "l4", "spot": "false"}, 60),
        ({"accelerator": "l4", "idleMinutes": "0"}, None),
        ({"accelerator": "local"}, None),
    ],
)
def test_the_idle_limit_is_on_wherever_keeping_machines_costs_money(raw, idle):
    assert parse(raw).idle_minutes == idle


def test_prices_follow_hosts_zone_and_hourly_rate():
    assert parse({"accelerator": "a100", "hosts": "3"}).price().hourly == pytest.approx(3 * 1.804)
    assert parse({"accelerator": "v5e-8"}).price("us-west4-a").hourly == pytest.approx(8 * 0.48)
    assert parse({"accelerator": "v4-8", "hourlyRate": "0"}).price().for_budget == 0


def test_a_changed_gpu_vm_never_keeps_the_shorthands_price():
    config = parse({"accelerator": "t4", "machineType": "n1-highmem-16", "gpuCount": "2", "hosts": "2"})
    assert (config.accelerator, config.shape.devices, config.price().hourly) == ("custom", 4, None)
    assert parse({"machineType": "a2-highgpu-4g"}).accelerator == "a100x4"


def test_a_zone_that_the_catalog_lacks_only_warns():
    (warning,) = parse({"accelerator": "v6e-8", "zones": "southamerica-west1-a"}).warnings
    assert "southamerica-west1-a" in warning


@pytest.mark.parametrize(
    ("raw", "key", "nearest"),
    [
        ({"acelerator": "v4-8"}, "acelerator", "accelerator"),
        ({"accelerator": "v4-8", "zone": "us-central2-b"}, "zone", "zones"),
        ({"accelerator": "v4-8", "max_hours": "1"}, "max_hours", "maxHours"),
        ({"accelerator": "v4-8", "hosts": "2"}, "hosts", "does not apply"),
        ({"accelerator": "l4", "queued": "true"}, "queued", "does not apply"),
        ({"accelerator": "v4-30"}, "accelerator", "v4-32"),
        ({"accelerator": "v5e-16", "zones": "us-central2-b"}, "zones", "us-central1-a"),
        ({"accelerator": "v4-8", "zones": "us-central1-a"}, "zones", "us-central2-b"),
        ({"accelerator": "v4-8", "zones": "us-central2"}, "zones", "us-central2-b"),
        ({"accelerator": "v4-8", "spot": "true", "reserved": "true"}, "spot", "false"),
        ({"accelerator": "v4-8", "spot": "ture"}, "spot", "true"),
        ({"accelerator": "v6e-8", "runtimeVersion": "v2-alpha-tpuv5-lite"}, "runtimeVersion", "v2-alpha-tpuv6e"),
        ({"accelerator": "v5p-8", "runtimeVersion": "tpu-ubuntu2204-base"}, "runtimeVersion", "v2-alpha-tpuv5"),
        ({"accelerator": "v4-8", "maxHours": "2h"}, "maxHours", "no unit"),
        ({"accelerator": "v4-8", "maxHours": "nan"}, "maxHours", "not a number"),
        ({"accelerator": "v4-8", "maxHours": "0"}, "maxHours", "out of range"),
        ({"accelerator": "l4", "bootDiskGb": "20"}, "bootDiskGb", "100"),
        ({"accelerator": "l4", "gpuCount": "2"}, "gpuCount", "comes with 1"),
        ({"accelerator": "t4", "gpuCount": "3"}, "gpuCount", "2"),
        ({"accelerator": "l4", "disk": "data"}, "zones", "us-central1-a"),
        ({"accelerator": "l4", "imageFamily": "pytorch-latest-gpu"}, "imageFamily", "common-cu129"),
        ({"accelerator": "local", "hosts": "1.5"}, "hosts", "2"),
        ({"region": "us-central2-b"}, "region", "us-central2"),
        ({"region": "us-central2", "sshSourceRanges": "10.1.2.3/8"}, "sshSourceRanges", "10.0.0.0/8"),
        ({"region": "us-central2", "githubRepository": 'a/b" || true'}, "githubRepository", "OWNER/NAME"),
    ],
)
def test_bad_config_names_the_key_and_the_way_out(raw, key, nearest):
    with pytest.raises(UsageError, match=f"^Config key {key}: .*{nearest}"):
        parse(raw)


def test_a_stack_name_too_long_for_gcp_is_refused():
    with pytest.raises(UsageError, match="too long"):
        parse({"accelerator": "v4-8"}, "x" * 41)


@given(
    st.sampled_from([{"accelerator": "v4-8"}, {"accelerator": "t4"}, {"region": "us-central1"}, {}]),
    st.dictionaries(st.sampled_from(ALL_KEYS), st.text(max_size=8) | st.floats() | st.lists(st.integers()), max_size=2),
)
def test_any_config_is_accepted_or_refused_in_words(start, changes):
    with suppress(UsageError):
        assert parse(start | changes)


@pytest.mark.parametrize("listed", ['["v6e-16","v5e-16"]', "V6E-16, v5e-16", ["v6e-16", "v5litepod-16"]])
def test_each_accelerator_of_a_list_gets_the_zones_that_offer_it(listed):
    config = parse({"accelerator": listed, "zones": ["us-east5-b", "us-west4-a"]})
    zones = {each.accelerator: each.zones for each in config.variants}
    assert list(zones) == ["v6e-16", "v5litepod-16"]
    assert ("us-east5-b" in zones["v6e-16"], "us-west4-a" in zones["v6e-16"]) == (True, False)


def test_slices_multiply_hosts_devices_and_price():
    one, four = parse({"accelerator": "v6e-16"}), parse({"accelerator": "v6e-16", "slices": 4})
    assert (four.hosts, four.shape.devices) == (4 * one.hosts, 64)
    assert four.price().hourly == pytest.approx(4 * one.price().hourly)
    assert parse({"accelerator": "local", "hosts": 3, "slices": 2}).hosts == 6


def test_flex_start_waits_in_line_is_not_spot_and_is_asked_for_no_longer_than_needed():
    config = parse({"accelerator": "v6e-8", "flexStart": True, "maxHours": 5})
    assert (config.queued, config.spot, config.run_seconds) == (True, False, 5 * 3600)
    assert parse({"accelerator": "l4", "flexStart": True, "maxHours": 500}).run_seconds == 7 * 24 * 3600


LAB = {"accelerator": "v4-8", "existing": "lab", "zones": "us-central2-b"}


def test_an_existing_machine_has_no_idle_limit_and_with_only_a_bucket_no_watcher():
    assert (parse(LAB).idle_minutes, parse(LAB).watcher) == (None, True)
    alone = parse(LAB | {"bucket": "gs://mine/"})
    assert (alone.bucket, alone.base, alone.watcher) == ("mine", "", False)


@pytest.mark.parametrize(
    ("raw", "key"),
    [
        ({"accelerator": ["v6e-8", "l4"]}, "accelerator"),
        ({"accelerator": "v3-8", "slices": 2}, "slices"),
        ({"accelerator": "v6e-8", "slices": 64}, "slices"),
        ({"accelerator": "l4", "slices": 2}, "slices"),
        ({"accelerator": "v4-8", "api": "compute"}, "api"),
        ({"accelerator": "tpu7x-8", "api": "tpu"}, "api"),
        ({"accelerator": "v4-8", "flexStart": True}, "flexStart"),
        ({"accelerator": "v6e-8", "flexStart": True, "spot": True}, "spot"),
        ({"accelerator": "v6e-8", "bootDiskGb": 300}, "bootDiskGb"),
        ({"accelerator": "v6e-8", "bucket": "mine"}, "bucket"),
        ({"accelerator": "v4-8", "existing": "lab"}, "zones"),
        (LAB | {"idleMinutes": 5}, "idleMinutes"),
        (LAB | {"bucket": "mine", "watcher": True}, "watcher"),
    ],
)
def test_ways_that_do_not_go_together_are_refused_by_key(raw, key):
    with pytest.raises(UsageError, match=f"Config key {key}: "):
        parse(raw)


WAYS = {
    "accelerator": ["v4-16", "v5e-8", "v6e-16", "tpu7x-8", "l4", "local", "v6e-8,tpu7x-16", "t4,l4", "[]"],
    "slices": [1, 2, 256],
    "hosts": [1, 2],
    "api": ["tpu", "compute"],
    "existing": ["lab"],
    "bucket": ["mine"],
    "disk": ["data"],
    "zones": ["us-central1-b", "us-central1-a,us-central1-c", "us-east5-a", "mars-north1-a"],
    "maxHours": [0.01, 500],
    **{flag: [True, False] for flag in ("flexStart", "queued", "spot", "reserved", "watcher")},
}


@given(
    st.sampled_from(WAYS["accelerator"]),
    st.lists(st.sampled_from([(key, value) for key, values in WAYS.items() for value in values]), max_size=4),
)
def test_any_mix_of_ways_is_refused_in_words_or_can_be_priced_in_each_of_its_zones(accelerator, keys):
    with suppress(UsageError):
        for each in parse({"accelerator": accelerator, **dict(keys)}).variants:
            assert each.hosts % each.slices == 0 and not (each.spot and (each.flex_start or each.reserved))
            assert each.zones or each.kind == "local"
            assert all((each.price(zone).for_budget or 0) >= 0 for zone in each.zones)
