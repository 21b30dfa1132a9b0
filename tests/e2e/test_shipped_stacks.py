"""Every shipped stack under the real engine, with only bare `pulumi` commands."""

import json
import re

import pytest

from launcher.machines.catalog import shape
from tests.standins.cloud import Cloud
from tests.support.rig import CHECKOUT, Rig

pytestmark = [pytest.mark.e2e, pytest.mark.extended]
BASES = ["base", "base-us-central1"]
SHIPPED = sorted(path.stem.removeprefix("Pulumi.") for path in CHECKOUT.glob("stacks/Pulumi.*.yaml"))


def said(done):
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("cloud"), real_hosts=False) as made:
        yield made


@pytest.fixture(scope="module")
def rig(tmp_path_factory, cloud):
    with Rig(tmp_path_factory.mktemp("shipped"), cloud.env) as made:
        made.without_base = made.up("v4-8", check=False)
        cloud.iam.unseen = [404, 403, 404]
        cloud.disabled = {"tpu", "compute", "secretmanager"}
        made.configure("base", secrets=["HF_TOKEN"], githubRepository="example/lab")
        cloud.resources.failing = {"Workflow"}  # the first update fails half way, and is repeated with a preview
        assert "create a Workflow" in said(made.pulumi("up", "--yes", "-s", "base", check=False))
        cloud.resources.failing = set()
        made.pulumi("up", "--yes", "-s", "base")
        made.up("base-us-central1")
        yield made


def test_the_promised_stacks_ship():
    assert set(SHIPPED) >= {"base", "local", "v4-8", "v4-32", "v5e-16", "v6e-8", "l4", "a100", "race", "trc"}


def test_a_missing_base_says_what_to_run(rig):
    assert rig.without_base.returncode
    assert "The base stack base is not up. Create it first, with: pulumi up -s base" in said(rig.without_base)
    assert "Traceback" not in said(rig.without_base)


@pytest.mark.parametrize("stack", [name for name in SHIPPED if name not in BASES])
def test_up_then_no_changes_on_another_computer_then_destroy(cloud, rig, stack, tmp_path):
    rig.pulumi("up", "--yes", "-s", stack, *([] if stack in ("v4-32", "l4") else ["--skip-preview"]))
    try:
        cluster = rig.exported(stack)
        if stack != "local":
            wanted = shape({"race": "v6e-16", "trc": "v4-32"}.get(stack, stack))
            assert (len(cluster.hosts), cluster.devices) == (wanted.hosts, wanted.devices)
            assert cluster.price.hourly == 0 if stack == "trc" else 0 < cluster.price.hourly < cluster.price.on_demand
            assert cloud.meter.running
            cloud.storage.put(cluster.store.removeprefix("gs://"), f"runs/{stack}/checkpoints/1", b"weights")
        elsewhere = {} if stack == "local" else {"LAUNCHER_HOME": str(tmp_path), "TZ": "Asia/Tokyo"}
        rig.pulumi("preview", "--expect-no-changes", "--refresh", "-s", stack, env=elsewhere)
    finally:
        rig.destroy(stack)
    assert cloud.is_empty
    assert not cloud.meter.running
    if stack != "local":
        assert f"runs/{stack}/checkpoints/1" in cloud.storage.blobs[cluster.store.removeprefix("gs://")]


def test_bad_config_fails_in_preview_without_a_traceback(rig):
    rig.configure("typo", accelerator="v4-8", maxhours=1.5)
    failed = rig.pulumi("preview", "-s", "typo", check=False)
    assert failed.returncode
    assert "Config key maxhours: it is not known. Did you mean maxHours?" in said(failed)
    assert "Traceback" not in said(failed)


def test_base_waited_for_its_new_accounts_and_previews_unchanged(cloud, rig):
    assert not cloud.iam.unseen
    rig.pulumi("preview", "--expect-no-changes", "--refresh", "-s", "base")
    output = rig.outputs("base")["base"]
    assert re.fullmatch(
        r"projects/\d+/locations/global/workloadIdentityPools/.+/providers/github", output["preview_provider"]
    )


def test_destroying_base_by_accident_deletes_nothing(cloud, rig):
    before = json.dumps(cloud.resources.history)
    assert "protected" in said(rig.destroy("base", check=False))
    assert json.dumps(cloud.resources.history) == before


def test_destroying_base_on_purpose_keeps_apis_secrets_and_a_full_bucket(cloud, rig):
    bucket = rig.outputs("base")["base"]["store"].removeprefix("gs://")
    cloud.storage.put(bucket, "runs/kept", b"weights")
    rig.pulumi("state", "unprotect", "--all", "--yes", "-s", "base")
    assert "containing objects" in said(rig.destroy("base", check=False))
    cloud.storage.blobs[bucket].clear()
    rig.destroy("base")
    assert bucket not in cloud.storage.buckets
    assert not cloud.disabled
    assert "HF_TOKEN" in cloud.secrets.secrets
