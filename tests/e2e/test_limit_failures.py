"""What the cloud needs to carry limits out, and what `status` says when it does not."""

import json
import time

import pytest

from launcher.host.layout import LeaseKeys
from tests.standins.cloud import Cloud
from tests.standins.web import timestamp
from tests.support.rig import Rig, wait_for

pytestmark = pytest.mark.e2e
FAILING = "The limits are not being carried out: "


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limit-failures")
    with Cloud(folder / "cloud", real_hosts=False) as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.configure("base", region="us-central1")
        rig.up("base")
        cloud.scheduler.set_up_seconds = 1  # a second job is refused meanwhile, which would fail this `up`
        rig.configure("pod", accelerator="v5e-16", maxHours=5)
        rig.up("pod")
        yield cloud, rig


def trouble(rig):
    """What `status` says beyond the deadline and the idle limit."""
    status = rig.json("status", "-s", "pod")
    said = " ".join(status["limits"][2:])
    assert status["limits_failing"] == ("not being carried out" in said)
    return said


def put(cloud, rig, name, record, age=0):
    cluster = rig.cluster("pod")
    bucket, key = cluster.store.removeprefix("gs://"), LeaseKeys(cluster.lease.id).root + name
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.standins.storage.timestamp", lambda at: timestamp(at - age))
        cloud.storage.put(bucket, key, json.dumps({"format": 1, **record}).encode())
    return lambda: cloud.storage.blobs[bucket].pop(key)


def test_the_service_agents_that_a_base_asks_for_get_their_roles_before_they_are_used(world):
    made = [name for verb, _, name in world[0].resources.history if verb == "create"]
    workflow = next(index for index, name in enumerate(made) if "/workflows/tpus-release" in name)
    for agent, role in [("@cloud-tpu.", "tpu"), ("@gcp-sa-workflows.", "workflows")]:
        assert any(agent in name and f"'roles/{role}.serviceAgent'" in name for name in made[:workflow])


def test_both_of_a_regions_first_jobs_are_made_and_a_sound_check_is_not_mentioned(world):
    cloud, rig = world
    assert len(cloud.scheduler.jobs) == 2
    assert trouble(rig) == ""
    cloud.fire()
    assert [run["state"] for run in cloud.scheduler.runs] == ["SUCCEEDED"]
    assert trouble(rig) == ""


@pytest.mark.parametrize(
    ("role", "reason"),
    [
        ("tpusRelease", "the release workflow failed: its account lacks the permission tpu.nodes.delete."),
        ("objectViewer", "the release workflow failed: Permission 'storage.objects.list' denied"),
        ("invoker", "Cloud Scheduler could not start the release workflow"),
    ],
)
def test_a_missing_role_shows_before_any_limit_is_reached(world, monkeypatch, role, reason):
    cloud, rig = world
    with monkeypatch.context() as patch:
        patch.setattr(cloud.iam, "grants", [grant for grant in cloud.iam.grants if role not in grant[1]])
        cloud.fire()
    assert FAILING + reason in rig.tpus("status", "-s", "pod").stdout
    cloud.fire()


def test_the_advised_commands_bring_back_a_role_and_a_job_without_touching_the_machines(world):
    cloud, rig = world
    machine = cloud.machine()
    cloud.iam.grants = [grant for grant in cloud.iam.grants if "tpusRelease" not in grant[1]]
    del cloud.scheduler.jobs[next(name for name in cloud.scheduler.jobs if name.endswith("orders"))]
    assert "is gone. Repair the stack with: pulumi up --refresh -s pod" in trouble(rig)
    for stack in ("base", "pod"):
        rig.pulumi("up", "-yf", "--refresh", "-s", stack)
    cloud.fire()
    assert (trouble(rig), cloud.machine()) == ("", machine)


def test_machines_that_outlive_a_limit_show_even_to_someone_who_may_not_see_the_workflow(world, monkeypatch):
    cloud, rig = world
    monkeypatch.setattr(cloud.iam, "lacking", {"workflows.executions.list"})
    remove = put(cloud, rig, "orders/budget.json", {"at": time.time() - 3600})
    said = trouble(rig)
    remove()
    assert FAILING + "the budget was reached 1h 00m ago, and the machines still bill" in said
    assert "The limits could not be checked" in said


def test_a_guard_that_has_fallen_silent_is_named(world):
    cloud, rig = world
    report = {"at": 0, "state": "busy", "address": "10.64.0.2"}
    removals = [
        put(cloud, rig, "idle/host-0.json", report),
        put(cloud, rig, "idle/host-1.json", report, age=900),
        put(cloud, rig, "idle/host-2.json", {"at": 0, "state": "busy"}, age=900),
    ]
    said = trouble(rig)
    for remove in removals:
        remove()
    assert "the guard on host 1 has fallen silent" in said


def test_up_asks_again_for_a_job_that_cloud_scheduler_was_too_busy_to_make(world):
    cloud, rig = world
    rig.configure("second", accelerator="v5e-8", zones=["us-central1-a"])
    cloud.scheduler.setting_up, asked = True, len(cloud.resources.history)
    up = rig.popen("tpus", "up", "-s", "second")
    wait_for(lambda: cloud.resources.history[asked:])
    with cloud.lock:
        cloud.scheduler.setting_up = False
    assert (up.communicate()[0].count("second is up"), len(cloud.machines)) == (1, 2)
    rig.destroy("second")
