import pytest

from launcher.common.errors import LauncherError
from launcher.google import accounts
from launcher.google.login import default_login
from launcher.machines.config import parse
from launcher.pulumi.state_bucket import create_state_bucket
from launcher.stacks import project_checks
from tests.standins.fixtures import plant

POD = parse({"accelerator": "v5e-16", "zones": "us-central1-a,us-west4-a"})


def problems(project, config, up=None):
    return {
        check.name: f"{check.detail} {check.fix}"
        for check in project_checks.run_all(project, config, up)
        if not check.ok
    }


@pytest.mark.parametrize("config", [POD, parse({"accelerator": "t4"}), parse({"region": "us-central1"}), None])
def test_a_good_project_passes(cloud, config):
    assert problems(cloud.project, config) == {}


def test_each_problem_comes_with_its_fix(cloud):
    cloud.disabled = {"workflows"}
    cloud.iam.lacking = {"tpu.nodes.create"}
    cloud.refuse("us-central1-a", "zone")
    cloud.refuse("us-west4-a", "not offered")
    found = problems(cloud.project, POD)
    assert "workflows.googleapis.com" in found["APIs"]
    assert "--role=roles/tpu.admin" in found["permissions"]
    assert "unauthorized" in found["zone us-central1-a"]
    assert "tpus catalog --live v5litepod-16" in found["zone us-west4-a"]


def test_a_base_in_a_region_that_is_closed_to_the_project_is_pointed_to_an_open_one(cloud):
    v4_base = parse({"region": "us-central2"})
    assert problems(cloud.project, v4_base) == {}
    cloud.iam.closed_regions = {"us-central2"}
    found = problems(cloud.project, v4_base)["region us-central2"]
    assert "TPU v4 quota" in found and "base-us-central1" in found


def test_in_a_new_project_only_a_restricted_region_has_to_wait_for_the_api_that_can_tell(cloud):
    cloud.disabled = {"compute"}
    assert problems(cloud.project, parse({"region": "us-central1"})) == {}
    assert "enable compute.googleapis.com" in problems(cloud.project, parse({"region": "us-central2"})).popitem()[1]


def test_every_host_needs_an_address_unless_it_has_one_already_or_takes_none(cloud):
    cloud.iam.address_quota = 6
    pod = {"accelerator": "v5e-16", "zones": "us-central1-a"}
    assert problems(cloud.project, parse(pod)) == {}
    up = plant(cloud, "v5e-16", zone="us-central1-a")
    found = problems(cloud.project, parse(pod))["addresses in us-central1"]
    assert "4 needed" in found and "leaves 2" in found and "externalIps" in found
    assert problems(cloud.project, parse(pod), up) == {}
    assert problems(cloud.project, parse(pod | {"externalIps": "false"})) == {}


def test_later_probes_wait_for_a_login_and_a_project(cloud, monkeypatch):
    assert "gcp:project" in problems(None, POD)["project"]
    assert list(problems("elsewhere", POD)) == ["project"]
    monkeypatch.delenv("LAUNCHER_GOOGLE_API")
    default_login.cache_clear()
    assert "gcloud auth application-default login" in project_checks.credentials().fix


def test_the_state_bucket_is_private_versioned_and_made_once(cloud):
    assert [create_state_bucket(cloud.project, "state", "us-central1") for _ in range(2)] == [True, False]
    bucket = cloud.storage.buckets["state"]
    assert (bucket["versioning"], bucket["iamConfiguration"]["publicAccessPrevention"]) == (
        {"enabled": True},
        "enforced",
    )


def test_a_lasting_denial_of_a_new_account_names_the_role(cloud, monkeypatch):
    cloud.iam.unseen = [403] * 99
    monkeypatch.setattr(accounts, "TIMEOUT", 0.05)
    with pytest.raises(LauncherError, match=r"roles/iam\.serviceAccountAdmin"):
        accounts.await_account(cloud.project, "new@stand-in.iam.gserviceaccount.com")
