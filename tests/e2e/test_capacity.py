"""Each way of getting machines, through the real Pulumi engine: made, limited, changed and destroyed. No job runs."""

import json
import signal
import time

import pytest

from launcher.bucket import open_bucket
from launcher.cluster import MachineState
from launcher.common.errors import NoCapacity, UsageError
from launcher.machines import machines_of
from launcher.machines.lifecycle import replace_machines
from launcher.stacks.down import take_down
from launcher.stacks.plan import plan
from launcher.stacks.up import bring_up
from tests.standins.cloud import Cloud
from tests.support.capacity import BASE, WAYS, A, B, clean_up, new_stack
from tests.support.rig import Rig, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.extended]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capacity")
    with Cloud(folder / "cloud", real_hosts=False) as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.up(BASE)
        yield cloud, rig
    open_bucket.cache_clear()


@pytest.fixture
def cloud(world):
    yield world[0]
    clean_up(world[0])


@pytest.fixture
def rig(world, private_homes):
    with world[1].active():
        yield world[1]


QUICK = ("race", "pods", "flex-gpus")


@pytest.mark.parametrize("way", [way if way in QUICK else pytest.param(way, marks=pytest.mark.slow) for way in WAYS])
def test_bare_pulumi_makes_keeps_and_destroys_them_and_the_limits_release_them(rig, cloud, way):
    stack = new_stack(rig, way, maxHours=2, **WAYS[way])
    rig.up(way)
    cluster, machines = stack.cluster(), cloud.machines
    assert sum(len(machine.guests) for machine in machines) == len(cluster.hosts)
    assert {machine.zone for machine in machines} == {cluster.zone}
    assert sum(rate for _, rate, _, end in cloud.meter.spans if end is None) == pytest.approx(
        cluster.price.hourly or len(machines)
    )
    rig.pulumi("preview", "--expect-no-changes", "--refresh", "-s", way)
    assert all(machine["owned"] for machine in rig.json("list"))

    budget = f"leases/{cluster.lease.id}/orders/budget.json"
    open_bucket(cluster.store).write(budget, json.dumps({"at": time.time()}).encode())
    cloud.fire(only="orders")
    assert (cloud.meter.running, cloud.scheduler.runs[-1]["state"]) == ([], "SUCCEEDED")
    open_bucket(cluster.store).delete(budget)  # as a queued run does

    replace_machines(cluster, discarding=True)
    assert cloud.meter.running
    cloud.fire(cluster.lease.deadline + 60, only="deadline")
    assert (cloud.meter.running, cloud.tpus.requests, cloud.groups.groups) == ([], {}, {})

    if not machines_of(cluster).traits.keeps_disk:
        replace_machines(cluster)
    rig.destroy(way)
    assert cloud.is_empty
    assert not [kind for kind, _ in cloud.resources.declared.values() if kind in ("InstanceTemplate", "ResourcePolicy")]


def test_a_race_shows_its_prices_and_with_the_launcher_cut_off_the_cloud_cancels_the_losers(rig, cloud):
    new_stack(rig, "cut", **WAYS["race"], queueHours=0.05)
    shown = rig.tpus("plan", "-s", "cut").stdout
    assert f"v6e-4 in {B}, at $2.18 per hour" in shown and f"v5litepod-4 in {A}, at $0.98 per hour" in shown
    cloud.refuse(A), cloud.refuse(B)
    launcher = rig.popen("tpus", "up", "-s", "cut")
    wait_for(lambda: len(cloud.tpus.requests) == 3, 120)
    rig.freeze(launcher)  # as when a laptop sleeps: nothing on it can cancel anything

    cloud.holding = True
    cloud.allow(A)
    wait_for(lambda: [it["state"]["state"] for it in cloud.tpus.requests.values()].count("PROVISIONING") == 2)
    cloud.holding = False
    wait_for(lambda: len(cloud.machines) == 2)
    wait_for(lambda: cloud.fire() or len(cloud.tpus.requests) == 1)
    assert (len(cloud.machines), cloud.machine().zone) == (1, A)

    winner = cloud.machine()
    rig.kill(launcher)
    cluster = bring_up(rig.stack("cut"))
    assert (cloud.machines, cluster.accelerator) == ([winner], winner.shape.accelerator)
    assert rig.json("cost", "-s", "cut")["stacks"][0]["leases"][-1]["hourly_usd"] == cluster.price.hourly
    take_down(rig.stack("cut"))
    assert cloud.is_empty


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_group_that_waits_is_not_forgotten(rig, cloud, how):
    name = f"waits-{how.value}"
    new_stack(rig, name, accelerator="v6e-16", api="compute", queued=True)
    cloud.refuse(A), cloud.refuse(B)
    launcher = rig.popen("tpus", "up", "-s", name)
    assert any("ZONE_RESOURCE_POOL_EXHAUSTED" in line for line in launcher.stdout)
    assert [(it["kind"], it["state"], it["hourly_usd"]) for it in rig.json("list")] == [("group", "WAITING", 0)] * 2
    launcher.send_signal(how) if how == signal.SIGINT else rig.kill(launcher, spare="launcher.machines.canceller")
    wait_for(lambda: not cloud.groups.groups)
    launcher.wait()
    take_down(rig.stack(name))
    assert cloud.is_empty


def test_giving_up_the_wait_spares_machines_that_run_and_those_of_a_later_lease(rig, cloud):
    stack = new_stack(rig, "spared", **WAYS["race"])
    first = bring_up(stack)
    machines_of(first).stop_waiting()
    assert len(cloud.machines) == 1
    take_down(stack)
    cloud.refuse(A)
    bring_up(stack)
    machines_of(first).stop_waiting()
    cloud.fire()
    assert cloud.machine().zone == B
    take_down(stack)


def test_an_up_that_gets_nothing_leaves_nothing(rig, cloud):
    stack = new_stack(rig, "full", accelerator=["v6e-16", "v5e-16"])
    cloud.refuse(A), cloud.refuse(B)
    with pytest.raises(NoCapacity, match="No zone had v6e-16 or v5litepod-16 free"):
        bring_up(stack)
    assert (cloud.is_empty, stack.published(), stack.state().resources) == (True, None, [])


def test_settings_change_in_place_and_hardware_by_replacement(rig, cloud):
    stack = new_stack(rig, "changed", accelerator="v6e-16", api="compute")
    bring_up(stack)
    first = cloud.machines
    rig.configure("changed", idleMinutes=7, zones=[B], accelerator=["v6e-16", "v6e-8"])
    assert not plan(stack).replaces_machines
    bring_up(stack)
    assert cloud.machines == first
    assert {json.loads(vm.metadata["tpu-stacks-idle"])["minutes"] for vm in first} == {7}

    rig.configure("changed", bootDiskGb=300)
    assert plan(stack).replaces_machines
    rig.up("changed")
    assert (len(cloud.machines), set(cloud.machines) & set(first), len(cloud.groups.groups)) == (4, set(), 1)
    take_down(stack)
    assert cloud.is_empty


def test_a_stack_that_is_up_changes_between_plain_and_queued(rig, cloud):
    stack = new_stack(rig, "switch", accelerator="v6e-4", zones=[A])
    lease = bring_up(stack).lease
    for queued in (True, False):
        rig.configure("switch", queued=queued)
        assert "Use `tpus up`" in rig.up("switch", check=False).stdout
        assert plan(stack).replaces_machines
        cluster = bring_up(stack)
        assert (cluster.lease, len(cloud.tpus.requests), len(cloud.machines)) == (lease, queued, 1)
        assert machines_of(cluster).observe().state is MachineState.READY
    rig.configure("switch", existing="lab", queued=None)
    with pytest.raises(UsageError, match="First run: tpus down"):
        bring_up(stack)
    rig.destroy("switch")
    assert cloud.is_empty
