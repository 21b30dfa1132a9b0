"""up, down, list and recovery's replace, under the real engine against the stand-in cloud."""

import signal
import time

import pytest

from launcher.bucket import open_bucket
from launcher.cluster import MachineState
from launcher.common.errors import LauncherError, NoCapacity, Released, Unavailable, UsageError
from launcher.cost import ledger
from launcher.host.layout import StackKeys
from launcher.machines import machines_of
from launcher.machines.lifecycle import replace_machines
from launcher.pulumi.engine import Locked
from launcher.stacks.change import stop_machines
from launcher.stacks.down import take_down
from launcher.stacks.listing import list_machines
from launcher.stacks.plan import plan
from launcher.stacks.preflight import preflight
from launcher.stacks.up import bring_up, plan_up
from tests.standins.cloud import Cloud
from tests.standins.fixtures import plant
from tests.standins.web import Refusal
from tests.support.rig import Rig, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.extended]

A, B, FAR = "us-central1-a", "us-central1-b", "europe-west4-a"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("provision")
    with Cloud(folder / "cloud", real_hosts=False) as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.configure("base", region="us-central1")
        rig.tpus("up", "-s", "base")
        yield cloud, rig
    open_bucket.cache_clear()


@pytest.fixture
def cloud(world):
    cloud = world[0]
    cloud.refusals.clear()
    cloud.outages.clear()
    cloud.holding, cloud.undeletable, cloud.tpus.quota, cloud.tpus.most_at_once = False, False, None, 0
    with cloud.lock:  # whatever a failed test left
        for table in (cloud.tpus.nodes, cloud.tpus.requests, cloud.compute.vms, cloud.compute.disks):
            table.clear()
        cloud.scheduler.jobs.clear()
    return cloud


@pytest.fixture
def rig(world, cloud, private_homes):
    with world[1].active():
        yield world[1]


def new_stack(rig, name, **config):
    rig.configure(name, **{"accelerator": "v6e-4", "zones": [A, B], **config})
    return rig.stack(name)


def history(stack):
    return [(tick.cause, tick.share) for tick in ledger.read(open_bucket(stack.bucket_url()), stack.name)]


def test_a_dead_tpu_is_replaced_once_in_the_zone_that_has_one(rig, cloud):
    stack = new_stack(rig, "pod", maxHours=2)
    cloud.tpus.quota = 1
    cloud.refuse(A)
    first = bring_up(stack)
    assert (first.zone, plan(stack).changes) == (B, ())

    cloud.preempt()
    cloud.refuse(B, "preempted", times=1)
    with pytest.raises(NoCapacity, match=f"(?s){A}.*{B}"):
        replace_machines(first)
    assert (cloud.machines, stack.state().lease) == ([], first.lease)
    cloud.allow(A)
    second = replace_machines(first)
    assert (second.zone, second.lease, stack.cluster()) == (A, first.lease, second)
    assert [share for _, share in history(stack)] == [0, 1, 0, 1]

    node = cloud.machine()
    assert replace_machines(first) == second
    assert cloud.machine() is node
    cloud.set_state("REPAIRING")
    machines_of(second).discard()  # as a watcher does once it has waited long enough
    replace_machines(second)
    assert (cloud.machine().state, cloud.machine() is node, cloud.tpus.most_at_once) == ("READY", False, 1)

    cloud.fire(first.lease.deadline + 60, only="deadline")  # the deadline followed the node, with no launcher
    assert cloud.machines == []
    take_down(stack)
    with pytest.raises(Released):
        replace_machines(second)
    assert cloud.is_empty


def test_quota_fails_a_first_up_and_another_region_needs_permission(rig, cloud):
    stack = new_stack(rig, "picky", zones=[FAR])
    with pytest.raises(UsageError, match=r"\$0\.\d\d per GiB.*allowCrossRegion"):
        bring_up(stack)
    new_stack(rig, "picky", zones=[A, B, FAR])
    cloud.refuse(A, "quota")
    cloud.refuse(B, "quota")
    with pytest.raises(LauncherError, match="Quota limit") as refusal:
        bring_up(stack)
    assert not isinstance(refusal.value, NoCapacity)
    assert (cloud.is_empty, stack.state().is_empty) == (True, True)

    new_stack(rig, "picky", zones=[A, FAR])
    cloud.refuse(A)
    with pytest.raises(NoCapacity, match=f"Not tried: {FAR}"):
        bring_up(stack)
    new_stack(rig, "picky", zones=[A, FAR], allowCrossRegion=True)
    assert "per GiB" in rig.tpus("up", "-s", "picky").stderr
    assert cloud.machine().zone == FAR

    cloud.undeletable = True
    refused = rig.tpus("down", "-s", "picky", check=False, env={"LAUNCHER_DELETE_TIMEOUT": "0.2"})
    assert (refused.returncode, cloud.machine().name in refused.stderr) == (1, True)
    assert "No machine" not in refused.stderr
    cloud.undeletable = False
    take_down(stack)
    assert cloud.is_empty


def test_a_quota_refusal_that_the_provider_keeps_retrying_is_named(rig, cloud, monkeypatch):
    over = []

    def retry_for_ever(*_):
        cloud.wait_until(lambda: over)
        raise Refusal(429, "context deadline exceeded")

    monkeypatch.setattr(cloud.tpus, "create", retry_for_ever)
    monkeypatch.setattr("launcher.stacks.placement.QUOTA_TIMEOUT", 0.1)
    monkeypatch.setattr("launcher.pulumi.engine.CANCEL_GRACE", 0.5)
    stack = new_stack(rig, "starved", zones=[A])
    with pytest.raises(LauncherError, match=f"{A}: .*quota is used up"):
        bring_up(stack)
    over.append(True)
    assert cloud.is_empty


def kill_up_after_the_request(rig, cloud, name):
    rig.create(name)
    cloud.holding = True
    update = rig.popen("pulumi", "up", "-yf", "-s", name)
    wait_for(lambda: cloud.machines, 120)
    with pytest.raises(Locked, match=f"process {update.pid}"):
        bring_up(rig.stack(name))
    rig.kill(update)
    cloud.holding = False
    wait_for(lambda: cloud.machine(name).state == "READY")
    return cloud.machine(name)


def test_a_node_that_a_killed_up_left_is_listed_and_adopted(rig, cloud):
    stack = new_stack(rig, "killed")
    node = kill_up_after_the_request(rig, cloud, "killed")
    plant(cloud, "v6e-4", stack="killed", owner="7eamma7e")
    listed = list_machines(stack.project).machines
    assert sorted((each.mine, each.owned) for each in listed) == [(False, False), (True, False)]
    assert any(step.startswith("adopt") for step in plan_up(stack))

    bring_up(stack)
    assert (cloud.machine(stack.owner) is node, stack.state().interrupted) == (True, [])
    assert [each.owned for each in list_machines(stack.project).machines if each.mine] == [True]
    take_down(stack)
    assert cloud.machine().name.endswith("7eamma7e")


def test_a_bare_destroy_removes_and_counts_a_node_outside_the_state(rig, cloud):
    stack = new_stack(rig, "stray")
    kill_up_after_the_request(rig, cloud, "stray")
    rig.pulumi("cancel", "-y", "-s", "stray")
    rig.destroy("stray")
    assert cloud.is_empty
    assert history(stack) == [("requested", 0), ("created", 1), ("destroy", 0)]


@pytest.mark.parametrize("published", [True, False])
def test_down_finds_a_node_whose_state_and_config_are_gone(rig, cloud, published):
    stack = new_stack(rig, f"lost-{published}".lower())
    cluster = bring_up(stack)
    rig.pulumi("stack", "rm", "--force", "--yes", stack.name)
    if not published:
        open_bucket(cluster.store).delete(StackKeys(cluster.owner).cluster)
        stack.config_file.write_text("config: {acelerator: v6e-4}")
    take_down(stack)
    assert cloud.machines == []


def test_vms_that_a_discard_left_stopped_are_started_unless_the_user_stopped_them(rig, cloud):
    stack = new_stack(rig, "frozen", accelerator="l4", hosts=2)
    cluster = bring_up(stack)
    machines_of(cluster).discard()
    with pytest.raises(Released, match="on purpose"):
        replace_machines(cluster)
    replace_machines(cluster, discarding=True)
    assert [vm.state for vm in cloud.machines] == ["RUNNING"] * 2

    stop_machines(stack)
    with pytest.raises(Released, match="stop"):
        replace_machines(cluster, discarding=True)
    assert [vm.state for vm in cloud.machines] == ["TERMINATED"] * 2
    take_down(stack)


def test_ctrl_c_while_queued_cancels_the_request(rig, cloud):
    stack = new_stack(rig, "queue", queued=True)
    cloud.refuse(A), cloud.refuse(B)
    waiting = rig.popen("tpus", "up", "-s", "queue")
    assert any("WAITING_FOR_RESOURCES" in line for line in waiting.stdout)
    waiting.send_signal(signal.SIGINT)
    assert (waiting.wait(), cloud.tpus.requests) == (130, {})
    cloud.allow(A)

    cluster = bring_up(stack)
    cloud.preempt()
    assert machines_of(replace_machines(cluster)).observe().state is MachineState.READY
    cloud.preempt()
    take_down(stack)
    assert cloud.is_empty


def test_one_preempted_vm_of_four_is_started_and_the_rest_are_left_alone(rig, cloud):
    stack = new_stack(rig, "gpus", accelerator="l4", hosts=4)
    cloud.refuse(A, times=1)  # three VMs come up there, and must not stay
    cluster = bring_up(stack)
    assert {vm.zone for vm in cloud.machines} == {path.split("/")[3] for path in cloud.compute.disks} == {B}
    before = {vm.name: vm.id for vm in cloud.machines}

    cloud.preempt(host=2)
    cloud.refuse(B, times=1)
    with pytest.raises(NoCapacity):
        replace_machines(cluster)
    starts = cloud.calls["compute.start"]
    replace_machines(cluster)
    assert cloud.calls["compute.start"] == starts + 1
    assert [share for _, share in history(stack)][-3:] == [1, 0.75, 1]

    stop_machines(stack)
    assert {vm.state for vm in cloud.machines} == {"TERMINATED"}
    bring_up(stack)
    assert {vm.name: vm.id for vm in cloud.machines if vm.state == "RUNNING"} == before
    assert ledger.earliest_release(open_bucket(cluster.store), cluster.lease, time.time()) is None
    take_down(stack)
    assert cloud.is_empty


def test_no_answer_changes_nothing_and_a_pod_explains_why_it_cannot_stop(rig, cloud, monkeypatch):
    from launcher.google import api

    stack = new_stack(rig, "quiet", accelerator="v6e-16")
    assert [check.name for check in preflight(stack.project, stack) if not check.ok] == []
    assert [change.action for change in plan(stack).changes if change.machine] == ["create"]  # it has no checkpoint
    cluster = bring_up(stack)
    with pytest.raises(UsageError, match="it is a pod"):
        stop_machines(stack)
    node = cloud.machine()
    with monkeypatch.context() as patch:
        patch.setattr(api, "RETRY", lambda call: call)
        cloud.outages.add("tpu")
        with pytest.raises(Unavailable):
            replace_machines(cluster)
        cloud.outages.clear()
    assert (
        cloud.machine() is node,
        ledger.earliest_release(open_bucket(cluster.store), cluster.lease, time.time()),
    ) == (
        True,
        None,
    )

    new_stack(rig, "quiet", accelerator="v6e-32")
    preview = plan(stack)
    assert (preview.replaces_machines, preview.hourly_after) == (True, pytest.approx(2 * preview.hourly_before))
    new_stack(rig, "quiet", accelerator="l4")
    assert (bring_up(stack).kind, len(cloud.machines)) == ("gpu", 1)
    take_down(stack)
    assert cloud.is_empty
