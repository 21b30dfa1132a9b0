"""What the cloud does for a stack with no launcher alive, and how queued requests end."""

import json
import signal
import time

import pytest

from launcher.host.layout import LeaseKeys
from tests.standins.cloud import Cloud
from tests.support.rig import Rig, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.extended]
ZONE = "us-central1-a"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    with Cloud(folder / "cloud", real_hosts=False) as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.configure("base", region="us-central1")
        rig.up("base")
        yield cloud, rig


@pytest.fixture
def cloud(world):
    return world[0]


@pytest.fixture
def rig(world):
    cloud, rig = world
    yield rig
    cloud.refusals.clear()
    cloud.outages.clear()
    cloud.holding = False
    for stack in rig.created - {"base"}:
        rig.destroy(stack)
    rig.created &= {"base"}
    assert cloud.is_empty


def start_up(rig, stack):
    rig.create(stack)
    return rig.popen("pulumi", "up", "-yf", "--non-interactive", "-s", stack)


def order(cloud, cluster, cause, at):
    data = json.dumps({"format": 1, "at": at}).encode()
    cloud.storage.put(cluster.store.removeprefix("gs://"), LeaseKeys(cluster.lease.id).order(cause), data)


def test_a_tpu_keeps_its_zone_and_deadline_through_recovery_and_is_deleted_on_time(cloud, rig):
    rig.configure("pod", accelerator="v6e-16", maxHours=1.5)
    rig.up("pod", env={"LAUNCHER_ZONE": "us-central1-c"})
    first = rig.exported("pod")
    assert first.lease.deadline == pytest.approx(first.lease.opened + 5400, abs=0.01)
    rig.pulumi("preview", "--expect-no-changes", "-s", "pod")

    cloud.preempt(state=None)
    rig.pulumi("up", "-yf", "--refresh", "-s", "pod", env={"LAUNCHER_ZONE": ZONE})
    assert (rig.exported("pod").lease, cloud.machine().zone) == (first.lease, ZONE)

    cloud.outages.add("storage")
    cloud.fire(first.lease.deadline - 1)
    assert cloud.machine().state == "READY"
    cloud.fire(first.lease.deadline + 60, only="deadline")
    assert not cloud.machines


def test_a_bare_up_after_an_idle_release_makes_a_new_tpu_that_the_old_order_spares(cloud, rig):
    rig.configure("one", accelerator="v5e-4")
    rig.up("one")
    order(cloud, rig.exported("one"), "idle", time.time())
    cloud.fire()
    assert not cloud.machines
    rig.up("one")
    cloud.fire()
    assert cloud.machine().state == "READY"


def test_gpu_vms_stop_at_the_deadline_and_a_longer_one_keeps_their_disks(cloud, rig):
    rig.configure("gpus", accelerator="h100x8", hosts=2, maxHours=2)
    rig.up("gpus")
    cluster, disks = rig.exported("gpus"), {disk["id"] for disk in cloud.compute.disks.values()}
    cloud.fire(cluster.lease.deadline + 1, only="no job")
    assert [vm.state for vm in cloud.machines] == ["TERMINATED"] * 2

    rig.configure("gpus", maxHours=3)
    rig.up("gpus")
    assert [vm.state for vm in cloud.machines] == ["RUNNING"] * 2
    assert {disk["id"] for disk in cloud.compute.disks.values()} == disks

    order(cloud, cluster, "budget", time.time() + 600)
    cloud.fire()
    assert len(cloud.meter.running) == 2
    cloud.fire(time.time() + 601)
    assert [vm.state for vm in cloud.machines] == ["TERMINATED"] * 2


def test_a_queued_tpu_waits_visibly_requeues_after_preemption_and_is_force_deleted(cloud, rig):
    rig.configure("line", accelerator="v5e-16", queued=True, maxHours=1)
    cloud.refuse(ZONE)
    with start_up(rig, "line") as up:
        assert any("WAITING_FOR_RESOURCES" in line for line in up.stdout)
        cloud.allow(ZONE)
        output = up.stdout.read()
    assert up.returncode == 0, output
    cluster = rig.exported("line")
    assert (len(cluster.hosts), cloud.machine().spot) == (4, True)
    rig.pulumi("preview", "--expect-no-changes", "--refresh", "-s", "line")

    cloud.preempt()
    rig.up("line")
    assert (cloud.machine().state, rig.exported("line").lease) == ("READY", cluster.lease)
    cloud.fire(cluster.lease.deadline + 60, only="deadline")
    assert not cloud.machines
    assert not cloud.tpus.requests


def test_a_wait_that_times_out_or_is_interrupted_cancels_the_request(cloud, rig):
    cloud.refuse(ZONE)
    rig.configure("wait", accelerator="v5e-8", queued=True, queueHours=0.0002)
    failed = rig.up("wait", check=False)
    assert failed.returncode
    assert "no capacity came free in us-central1-a" in failed.stdout + failed.stderr
    assert "Traceback" not in failed.stdout + failed.stderr
    assert not cloud.tpus.requests

    rig.configure("wait", queueHours=1)
    with start_up(rig, "wait") as up:
        assert any("WAITING_FOR_RESOURCES" in line for line in up.stdout)
        up.send_signal(signal.SIGINT)
        up.communicate(timeout=60)
    wait_for(lambda: not cloud.tpus.requests)


def test_destroy_names_a_request_that_google_will_not_delete(cloud, rig):
    rig.configure("stuck", accelerator="v5e-8", queued=True)
    rig.up("stuck")
    (request,) = cloud.tpus.requests.values()
    request["state"] = {"state": "PROVISIONING"}
    failed = rig.destroy("stuck", check=False, env={"LAUNCHER_DELETE_TIMEOUT": "0.3"})
    assert failed.returncode
    assert f"{request['name']} is still there" in failed.stdout + failed.stderr
    assert "Traceback" not in failed.stdout + failed.stderr
    assert cloud.scheduler.jobs  # the limits outlast the failed destroy
    request["state"] = {"state": "ACTIVE"}
