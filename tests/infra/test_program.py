"""The resources that each config declares, under Pulumi's mocks."""

import asyncio
import contextvars
import json
from datetime import UTC, datetime

import msgspec
import pulumi
import pytest
from croniter import croniter
from google.cloud.tpu_v2 import Node
from hypothesis import given
from hypothesis import strategies as st
from pulumi.runtime.stack import wait_for_rpcs

from launcher.base_output import Base
from launcher.bucket import requests_bucket_name
from launcher.machines.config import KEYS
from pulumi_tpu_stacks import components, network, program
from pulumi_tpu_stacks.limits import cron
from tests.support.rig import CHECKOUT

pytestmark = pytest.mark.filterwarnings("ignore:gcp.* has been deprecated")  # said on import, of types not used here
DEADLINE = datetime(2099, 3, 1, 9, 59, 30, tzinfo=UTC).timestamp()
BASE = Base(
    project="stand-in",
    region="us-central1",
    store="gs://bucket",
    network="projects/stand-in/global/networks/n",
    subnetwork="projects/stand-in/regions/us-central1/subnetworks/n",
    worker_account="worker@stand-in",
    limits_account="limits@stand-in",
    has_requests_bucket=True,
)
WITH_WATCHER = msgspec.structs.replace(BASE, watcher_account="watcher@stand-in")


def urn(kind):
    name = "tpu" if kind == "V2Vm" else kind.lower()
    return f"urn:pulumi:lab::tpu-stacks::tpu-stacks:index:Machines$gcp:x:{kind}::{name}"


class Engine(pulumi.runtime.Mocks):
    def __init__(self, cloud, state, base):
        self.cloud, self.state, self.base, self.declared = cloud, state, base, []

    def new_resource(self, args):
        kind = args.typ.rpartition(":")[2]
        self.declared.append((kind, args.inputs))
        computed = {
            "Account": {"email": f"{args.name}@stand-in"},
            "ServiceIdentity": {"email": f"{args.name}@agents"},
        }
        return f"{args.name}-id", {"name": args.name, **args.inputs, **computed.get(kind, {})}

    def call(self, args):
        kind = args.token.rpartition(":")[2]
        if kind == "readStackOutputs":
            return {"outputs": {"base": json.loads(msgspec.json.encode(self.base))}}
        if kind == "readStackResourceOutputs":
            return {"outputs": {urn(kind): {"type": f"gcp:x:{kind}", "outputs": v} for kind, v in self.state.items()}}
        return self.cloud.resources.invoke(kind, args.args)["outputs"] if self._exists(kind, args.args) else {}

    def _exists(self, kind, args):
        return (
            kind == "getDisk"
            or args.get("name") in self.cloud.storage.buckets
            or args.get("secretId") in self.cloud.secrets.secrets
        )

    def all(self, kind):
        return [inputs for found, inputs in self.declared if found == kind]

    def one(self, kind):
        (inputs,) = self.all(kind)
        return inputs


@pytest.fixture
def declare(cloud, tmp_path, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")

    def run(state=None, preview=True, on=BASE, **config):
        engine = Engine(cloud, state or {}, on)
        monkeypatch.setenv(
            "LAUNCHER_LEASE", json.dumps({"id": "1", "opened": DEADLINE - config.get("maxHours", 0) * 3600})
        )
        monkeypatch.setenv(
            "PULUMI_CONFIG", json.dumps({f"tpu-stacks:{k}": json.dumps(v).strip('"') for k, v in config.items()})
        )

        async def evaluate():
            pulumi.runtime.settings.reset_options()
            pulumi.runtime.set_mocks(engine, project="tpu-stacks", stack="My.Lab", preview=preview)
            try:
                program.main()
            finally:
                await wait_for_rpcs()

        contextvars.copy_context().run(asyncio.run, evaluate())
        return engine

    return run


def test_a_spot_tpu_runs_as_the_worker_with_our_key_and_labels(declare):
    stack = declare(accelerator="V5E-16")
    node = stack.one("V2Vm")
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert (node["schedulingConfig"], node["networkConfig"]["enableExternalIps"]) == ({"spot": True}, True)
    assert node["serviceAccount"]["email"] == BASE.worker_account
    assert node["name"] == f"tpus-my-lab-{node['labels']['tpu-stacks-owner']}"
    assert ":ssh-ed25519 " in node["metadata"]["ssh-keys"]
    assert {kind for kind, _ in stack.declared} == {"Machines", "Lease", "Job", "Requests", "V2Vm", "Meter"}
    assert len(json.loads(stack.one("Meter")["cluster"])["hosts"]) == 4


@pytest.mark.parametrize(("config", "tier"), [({"spot": False}, None), ({"reserved": True}, {"reserved": True})])
def test_other_tiers(declare, config, tier):
    assert declare(accelerator="v6e-8", **config).one("V2Vm").get("schedulingConfig") == tier


def test_a_tpu_that_could_not_use_its_reservation_is_refused(declare):
    with pytest.raises(pulumi.RunError, match=r"Config key reserved: .* cannot name one"):
        declare(on=WITH_WATCHER, accelerator="v6e-8", api="compute", reserved=True)


@pytest.mark.parametrize(("accelerator", "mode"), [("v5e-8", "READ_WRITE"), ("v5e-16", "READ_ONLY")])
def test_a_shared_disk_is_read_only(declare, cloud, accelerator, mode):
    path = cloud.compute.add_disk("us-central1-a", "data", lastAttachTimestamp="2026-01-01T00:00:00Z")
    node = declare(accelerator=accelerator, disk="data", mountBucket=True).one("V2Vm")
    assert node["dataDisks"] == [{"sourceDisk": path, "mode": mode}]
    assert node["metadata"]["tpu-stacks-disk-unused"] == "no"
    assert json.loads(node["metadata"]["tpu-stacks-boot"])["bucket"] == "bucket"


def test_a_queued_node_is_a_valid_message_and_its_deadline_is_forced(declare, cloud):
    cloud.compute.add_disk("us-central1-a", "data")
    stack = declare(accelerator="v5e-8", queued=True, maxHours=2, disk="data")
    stored = json.loads(stack.one("Requests")["requests"])
    assert Node(stored["zones"][0]["body"]["node"]).data_disks[0].mode.name == "READ_WRITE"
    assert stored["metadata"]["tpu-stacks-disk-unused"] == "yes"
    (job,) = [job for job in stack.all("Job") if job["name"].endswith("deadline")]
    assert (job["schedule"], job["httpTarget"]["httpMethod"]) == ("0 10 1 3 *", "DELETE")
    request = stack.one("RequestedMachines")["paths"][0]
    assert job["httpTarget"]["uri"] == f"https://tpu.googleapis.com/v2/{request}?force=true"
    assert job["httpTarget"]["oauthToken"] == {"serviceAccountEmail": BASE.limits_account}


@given(st.floats(1.8e9, 2.2e9), st.floats(1, 120 * 86400))
def test_the_deadlines_schedule_first_fires_within_a_minute_after_it(opened, seconds):
    fires = croniter(cron(opened + seconds), datetime.fromtimestamp(opened, UTC)).get_next(float)
    assert 0 <= fires - (opened + seconds) < 60


def test_gpu_vms(declare):
    stack = declare(accelerator="t4x2", hosts=2, maxHours=1, bootDiskGb=500, imageFamily="mine/cuda", externalIps=False)
    first, second = sorted(stack.all("Instance"), key=lambda vm: vm["name"])
    assert first["guestAccelerators"] == [{"type": "nvidia-tesla-t4", "count": 2}]
    assert first["scheduling"] == {
        "onHostMaintenance": "TERMINATE",
        "provisioningModel": "SPOT",
        "preemptible": True,
        "automaticRestart": False,
        "instanceTerminationAction": "STOP",
        "terminationTime": "2099-03-01T09:59:30Z",
    }
    assert (first["networkInterfaces"][0]["accessConfigs"], second["metadata"]["agent-worker-number"]) == ([], "1")
    disk = stack.all("Disk")[0]
    assert (disk["size"], disk["type"], disk["image"]) == (
        500,
        "pd-balanced",
        "projects/mine/global/images/family/cuda",
    )
    assert "guestAccelerators" not in declare(accelerator="a100").one("Instance")


@pytest.mark.parametrize(
    ("machine", "card", "disk"),
    [
        ("g4-standard-48", "nvidia-rtx-pro-6000", "hyperdisk-balanced"),
        ("a3-ultragpu-8g", "nvidia-h200-141gb", "hyperdisk-balanced"),
        ("a3-highgpu-8g", "nvidia-h100-80gb", "pd-balanced"),
    ],
)
def test_a_vm_boots_from_a_disk_that_its_type_takes(declare, machine, card, disk):
    config = {"machineType": machine, "gpuType": card, "zones": ["us-central1-b"]}
    assert declare(**config).one("Disk")["type"] == disk
    assert declare(on=WITH_WATCHER, flexStart=True, **config).one("InstanceTemplate")["disks"][0]["diskType"] == disk


LAB = {"accelerator": "l4", "zones": ["us-central1-a"], "existing": "lab"}


@pytest.mark.parametrize(("account", "warns"), [("lab@stand-in", True), (BASE.worker_account, False)])
def test_the_grant_that_the_cloud_watcher_needs_on_an_existing_vm_is_named(declare, cloud, caplog, account, warns):
    cloud.add_existing("l4", "lab", "us-central1-a", account)
    declare(on=WITH_WATCHER, **LAB)
    assert (f"{account} --member=serviceAccount:{WITH_WATCHER.watcher_account}" in caplog.text) == warns


def test_an_existing_vm_takes_os_login_from_its_project(declare, cloud):
    vm = cloud.add_existing("l4", "lab", "us-central1-a")
    cloud.compute.project_metadata["enable-oslogin"] = "Yes"
    with pytest.raises(pulumi.RunError, match="OS Login"):
        declare(**LAB)
    cloud.iam.lacking = {"compute.projects.get"}
    assert declare(**LAB).one("Meter")
    cloud.iam.lacking, vm.metadata["enable-oslogin"] = set(), "FALSE"
    assert declare(**LAB).one("Meter")


def test_another_region_is_refused_with_its_price_unless_allowed(declare):
    with pytest.raises(pulumi.RunError, match=r"\$0\.05 per GiB.*allowCrossRegion"):
        declare(accelerator="v6e-8", zones=["europe-west4-a"])
    stack = declare(accelerator="v6e-8", zones=["europe-west4-a"], allowCrossRegion=True, externalIps=False)
    assert stack.one("Subnetwork")["region"] == stack.one("RouterNat")["region"] == "europe-west4"


def test_a_machine_keeps_its_zone_price_and_keys_until_its_accelerator_changes(declare):
    placed = {
        "project": "stand-in",
        "zone": "us-west1-c",
        "labels": {"tpu-stacks-accelerator": "v6e-8"},
        "metadata": {"ssh-keys": "theirs"},
    }
    stack = declare({"V2Vm": placed}, accelerator="v6e-8", zones=["us-east5-a"], allowCrossRegion=True)
    assert (stack.one("V2Vm")["zone"], stack.one("V2Vm")["metadata"]["ssh-keys"]) == ("us-west1-c", "theirs")
    assert json.loads(stack.one("Meter")["cluster"])["price"]["hourly"] == pytest.approx(8 * 0.5442)
    assert declare({"V2Vm": placed}, accelerator="v5p-8").one("V2Vm")["zone"] == "us-central1-a"
    with pytest.raises(pulumi.RunError, match="pulumi destroy"):
        declare({"V2Vm": placed}, preview=False, accelerator="l4")


def test_base_lets_in_only_ssh_and_gives_workers_no_rights_over_machines(declare):
    stack = declare(region="us-central1", secrets=["HF_TOKEN"], sshSourceRanges=["203.0.113.7"])
    rules = {tuple(rule["sourceRanges"]): rule["allows"] for rule in stack.all("Firewall")}
    assert rules.pop(("203.0.113.7/32", "35.235.240.0/20")) == [{"protocol": "tcp", "ports": ["22"]}]
    assert rules.pop((network.WATCHER_RANGE,)) == [{"protocol": "tcp", "ports": ["22"]}]
    assert list(rules) == [("10.64.0.0/10",)]
    on_project = {grant["role"] for grant in stack.all("IAMMember") if "worker@" in grant["member"]}
    assert on_project == {"roles/logging.logWriter", "roles/monitoring.metricWriter"}
    readers = {
        (each["secretId"][:11], each["member"].split(":")[1].split("@")[0]) for each in stack.all("SecretIamMember")
    }
    assert readers == {("HF_TOKEN", "worker"), ("tpus-notify", "watcher"), ("tpus-notify", "limits")}
    assert {
        (b["name"].startswith("tpus-requests"), b["publicAccessPrevention"], b["forceDestroy"])
        for b in stack.all("Bucket")
    } == {(False, "enforced", False), (True, "enforced", True)}
    assert {service["disableOnDestroy"] for service in stack.all("Service")} == {False}


def test_an_existing_bucket_and_secret_are_used_and_never_owned(declare, cloud):
    cloud.storage.add_bucket("lab-data", "US-CENTRAL1")
    cloud.secrets.add("OLD")
    stack = declare(region="us-central1", bucket="gs://lab-data", secrets=["OLD", "NEW"])
    assert [bucket["name"] for bucket in stack.all("Bucket")] == [requests_bucket_name("gs://lab-data")]
    assert {grant["bucket"] for grant in stack.all("BucketIAMMember") if "worker@" in grant["member"]} == {"lab-data"}
    assert [each["secretId"] for each in stack.all("Secret") if each["secretId"].isupper()] == ["NEW"]
    assert sum("worker@" in each["member"] for each in stack.all("SecretIamMember")) == 2
    owned = declare({"Bucket": {"name": "lab-data"}}, region="us-central1", bucket="lab-data").all("Bucket")
    assert "lab-data" in [bucket["name"] for bucket in owned]
    with pytest.raises(pulumi.RunError, match="Did you mean us-central1"):
        declare(region="europe-west4", bucket="lab-data")


def test_the_preview_identity_only_reads_and_only_for_its_repository(declare, monkeypatch):
    monkeypatch.setenv("PULUMI_BACKEND_URL", "gs://team-state/pulumi")
    stack = declare(region="us-central1", githubRepository="example/lab")
    assert stack.one("WorkloadIdentityPoolProvider")["attributeCondition"] == 'assertion.repository == "example/lab"'
    grants = [grant for grant in stack.all("IAMMember") + stack.all("BucketIAMMember") if "preview@" in grant["member"]]
    assert all(grant["role"].lower().endswith(("viewer", "reviewer", "reader")) for grant in grants)
    unlimited = [g["bucket"] for g in grants if g["role"].endswith("objectViewer") and "condition" not in g]
    assert unlimited == ["team-state"]


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("base", components.BaseArgs),
        ("tpu", components.TpuArgs),
        ("gpu", components.GpuArgs),
        ("local", components.LocalArgs),
    ],
)
def test_a_component_takes_every_key_of_its_stack(kind, args):
    names = {name.replace("_", "") for name in args.__annotations__} | ({"accelerator"} if kind == "local" else set())
    assert names == {key.lower() for key in KEYS[kind]}
