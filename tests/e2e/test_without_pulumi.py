"""A watcher replaces, moves and releases machines through Google's API, and Pulumi is right about them afterwards."""

import json
import shutil
import time

import pytest

from launcher.bucket import open_bucket, requests_bucket_name
from launcher.cluster import MachineState
from launcher.common.errors import Released, Unavailable
from launcher.machines import machines_of, requests
from launcher.machines.interface import Move
from launcher.machines.lifecycle import delete_machines, replace_machines
from launcher.runs.recorder import Overtaken
from launcher.stacks.down import take_down
from launcher.stacks.plan import plan
from launcher.stacks.up import bring_up
from tests.standins.cloud import Cloud
from tests.standins.fixtures import plant
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import CHECKOUT, Rig, wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.extended]
A, B = "us-central1-a", "us-central1-b"
KINDS = {
    "plain": {"accelerator": "v6e-4"},
    "queued": {"accelerator": "v6e-4", "queued": True},
    "gpu": {"accelerator": "t4", "hosts": 2},
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without-pulumi")
    with Cloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.configure("base-us-central1", region="us-central1")
        rig.up("base-us-central1")
        yield cloud, rig
    open_bucket.cache_clear()


@pytest.fixture
def cloud(world):
    cloud = world[0]
    yield cloud
    cloud.refusals.clear()
    cloud.holding = False
    with cloud.lock:  # whatever a failed test left
        for machine in cloud.machines:
            cloud.guests.halt(machine.guests, keep_disks=False)
        for table in (
            cloud.tpus.nodes,
            cloud.tpus.requests,
            cloud.compute.vms,
            cloud.compute.disks,
            cloud.scheduler.jobs,
        ):
            table.clear()


@pytest.fixture
def rig(world, private_homes):
    with world[1].active():
        yield world[1]


def new_stack(rig, name, **config):
    rig.configure(name, **{"accelerator": "v6e-4", "zones": [A, B], "base": "base-us-central1", **config})
    return rig.stack(name)


def described(cloud):
    """What Google was told, for each machine, less the zone."""
    told = [getattr(machine, "inputs", None) or machine.body for machine in cloud.machines]
    told = [{key: value for key, value in each.items() if key != "desiredStatus"} for each in told]
    texts = sorted(json.dumps(each, sort_keys=True).replace(B, A) for each in told)
    return [json.loads(text, object_hook=lambda it: {k: v for k, v in it.items() if v is not None}) for text in texts]


def move_to_b(cloud, cluster):
    cloud.refuse(A, "quota" if cluster.queued else "capacity")  # a full zone would keep a queued request in line
    cloud.preempt(host=0)
    moved = replace_machines(cluster, move=Move())
    assert {machine.zone for machine in cloud.machines} == {moved.zone} == {B}
    cloud.allow(A)
    return moved


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_move_bare_pulumi_adopts_the_machines_and_makes_no_others(rig, cloud, kind):
    stack = new_stack(rig, kind, maxHours=2, **KINDS[kind])
    first = bring_up(stack)
    original = described(cloud)
    moved = move_to_b(cloud, first)
    assert described(cloud) == original
    machines, preview = list(cloud.machines), plan(stack)
    assert not preview.replaces_machines
    assert not [change for change in preview.changes if change.machine and change.action in ("create", "replace")]

    for _ in range(2):  # the second one sees the imported resources as the provider gave them back
        rig.up(kind)
        assert cloud.machines == machines
    assert rig.exported(kind) == stack.cluster() == moved
    rig.pulumi("preview", "--expect-no-changes", "-s", kind)
    rig.destroy(kind)
    assert cloud.is_empty


@pytest.mark.parametrize("kind", ["plain", "gpu"])
def test_the_limits_and_a_bare_destroy_reach_machines_that_moved(rig, cloud, kind):
    stack = new_stack(rig, f"limits-{kind}", maxHours=2, **KINDS[kind])
    moved = move_to_b(cloud, bring_up(stack))
    open_bucket(moved.store).write(f"leases/{moved.lease.id}/orders/budget.json", b'{"at": 1}')
    cloud.fire(only="orders")
    assert not machines_of(moved).observe().billing
    rig.destroy(stack.name)
    assert cloud.is_empty


def test_a_new_config_replaces_a_machine_that_moved_and_never_doubles_it(rig, cloud):
    stack = new_stack(rig, "changed")
    move_to_b(cloud, bring_up(stack))
    cloud.tpus.most_at_once = 0
    new_stack(rig, "changed", externalIps=False)
    assert plan(stack).replaces_machines
    rig.up("changed")
    assert (cloud.machine().body["networkConfig"].get("enableExternalIps"), cloud.tpus.most_at_once) == (None, 1)
    assert stack.cluster().zone == cloud.machine().zone
    take_down(stack)


def test_a_bare_up_restarts_vms_that_moved_and_were_then_released_on_their_own_disks(rig, cloud):
    stack = new_stack(rig, "idle", accelerator="t4")
    moved = move_to_b(cloud, bring_up(stack))
    disks = dict(cloud.compute.disks)
    open_bucket(moved.store).write(f"leases/{moved.lease.id}/orders/idle.json", b'{"at": 1}')
    cloud.fire(only="orders")
    rig.up("idle")
    assert [(vm.zone, vm.state) for vm in cloud.machines] == [(B, "RUNNING")]
    assert {path: disk["id"] for path, disk in cloud.compute.disks.items()} == {p: d["id"] for p, d in disks.items()}
    assert (
        stack.cluster().lease.id in cloud.machine().metadata["tpu-stacks-idle"] and stack.cluster().lease != moved.lease
    )
    take_down(stack)
    assert cloud.is_empty


@pytest.mark.parametrize("kind", ["plain", "gpu"])
def test_a_release_leaves_nothing_and_the_next_bare_up_starts_afresh(rig, cloud, kind):
    stack = new_stack(rig, f"released-{kind}", maxHours=2, **KINDS[kind])
    cluster = bring_up(stack)
    cloud.preempt(host=0)
    replace_machines(cluster)
    rig.pulumi("preview", "--expect-no-changes", "-s", stack.name)
    delete_machines(cluster)
    assert cloud.is_empty
    rig.up(stack.name)
    assert machines_of(stack.cluster()).observe().state is MachineState.READY
    assert (stack.cluster().lease != cluster.lease, len(cloud.scheduler.jobs) > 0) == (True, True)
    take_down(stack)


def test_a_replacement_gives_way_to_an_update_and_to_a_destroy(rig, cloud, monkeypatch):
    stack = new_stack(rig, "raced")
    cluster, create = bring_up(stack), cloud.tpus.create

    def meanwhile(act):
        def create_once(path, body):
            monkeypatch.setattr(cloud.tpus, "create", create)
            act()
            return create(path, body)

        monkeypatch.setattr(cloud.tpus, "create", create_once)

    cloud.preempt()
    meanwhile(lambda: plant(cloud, "v6e-4", stack="raced", owner=cluster.owner, zone=B))
    with pytest.raises(Unavailable, match="another zone"):
        replace_machines(cluster)
    assert cloud.machine().zone == B

    cloud.preempt()
    release = b'{"at": 1, "cause": "destroy"}'
    bucket = cluster.store.removeprefix("gs://")
    meanwhile(lambda: cloud.storage.put(bucket, f"leases/{cluster.lease.id}/release.json", release))
    with pytest.raises(Released):
        replace_machines(cluster)
    assert (cloud.machines, stack.published()) == ([], None)
    take_down(stack)


def test_a_watcher_that_lost_its_turn_while_it_waited_deletes_nothing(rig, cloud):
    stack = new_stack(rig, "asleep")
    cluster, checks = bring_up(stack), []
    cloud.preempt()
    cloud.refuse(A)

    def check_turn():
        checks.append(None)
        if len(checks) == 3:  # the first zone has refused. Meanwhile another watcher has replaced the node
            cloud.allow(A)
            replace_machines(cluster)
            raise Overtaken

    with pytest.raises(Overtaken):
        replace_machines(cluster, check_turn=check_turn)
    assert (cloud.machine().state, stack.cluster().zone) == ("READY", A)

    take_down(stack)
    later = bring_up(stack)
    delete_machines(cluster)  # the same for a release that is finished late
    assert (cloud.machine().state, stack.published(), len(cloud.scheduler.jobs)) == ("READY", later, 1)
    take_down(stack)


def test_a_run_recovers_and_tears_down_while_its_project_is_broken(rig, cloud):
    new_stack(rig, "broken")
    job = Counter(rig, "branch")
    train = rig.popen("tpus", *job.train("--up", "--down", stack="broken"))
    job.waits(1, hosts=1)
    aside = rig.folder / "aside"
    aside.mkdir()
    for name in ("Pulumi.yaml", "infra", "stacks"):
        (rig.root / name).rename(aside / name)
    try:
        cloud.refuse(A)
        cloud.preempt()
        job.waits(2, hosts=1)
        job.gate.touch()
        code, output = finish(train)
    finally:
        for path in list(aside.iterdir()):
            path.rename(rig.root / path.name)
    assert (code, cloud.is_empty, job.outputs()[0]) == (0, True, TOTAL), output
    assert rig.stack("broken").state().is_empty, output


def kill_train_during_the_first_request(rig, cloud, name, *options):
    new_stack(rig, name, spot=False, idleMinutes=0)
    cloud.holding = True
    train = rig.popen("tpus", "train", "-s", name, "--name", name, "--no-jax", "--up", "--down", *options, "--", "true")
    wait_for(lambda: cloud.machines, 120)
    rig.kill(train)
    cloud.holding = False
    wait_for(lambda: cloud.machine().state == "READY")


def test_the_cap_holds_from_before_the_first_request(rig, cloud):
    kill_train_during_the_first_request(rig, cloud, "capped", "--max-cost", "1")
    assert rig.json("runs", "capped")["state"] == "starting"
    cloud.fire(time.time() + 60)
    assert len(cloud.machines) == 1
    cloud.fire(time.time() + 3600)  # the node costs $10.80 an hour
    assert cloud.machines == []
    rig.tpus("down", "-s", "capped")
    assert (cloud.scheduler.jobs, rig.json("runs", "capped")["state"]) == ({}, "cancelled")
    wait_for(lambda: cloud.is_empty)  # a cloud watcher that the check started takes a moment to end


def test_another_watcher_finishes_a_run_whose_train_was_killed_during_the_first_request(rig, cloud):
    kill_train_during_the_first_request(rig, cloud, "orphan")
    creates = cloud.calls["tpu.create_node"]
    assert "tpus watch orphan" in rig.tpus("train", "-s", "orphan", "--no-jax", "--", "true", check=False).stderr
    assert "succeeded" in rig.tpus("watch", "orphan").stderr
    assert (cloud.is_empty, cloud.calls["tpu.create_node"]) == (True, creates)


def test_a_first_request_that_is_refused_fails_the_run_and_frees_its_name(rig, cloud):
    new_stack(rig, "full")
    for zone in (A, B):
        cloud.refuse(zone)
    words = ["train", "-s", "full", "--name", "again", "--no-jax", "--up", "--down", "--", "true"]
    refused = rig.tpus(*words, check=False)
    assert (refused.returncode, "No zone had v6e-4 free" in refused.stderr, cloud.is_empty) == (1, True, True)
    cloud.allow(B)
    rig.tpus(*words)
    assert (rig.json("runs", "again")["state"], cloud.is_empty) == ("succeeded", True)


def test_a_run_that_could_not_be_recovered_is_refused_before_it_starts(rig, cloud):
    stack = new_stack(rig, "unstored")
    requests.delete(requests.load(bring_up(stack)))
    words = ["train", "-s", "unstored", "--name", "unstored", "--no-jax"]
    refused = rig.tpus(*words, "--", "true", check=False)
    assert (refused.returncode, "Store those with: tpus up -s unstored" in refused.stderr) == (1, True), refused.stderr
    rig.tpus(*words, "--max-preemptions", "0", "--", "true")
    rig.tpus("up", "-s", "unstored")
    rig.tpus("train", "-s", "unstored", "--no-jax", "--down", "--", "true")
    assert cloud.is_empty


def test_hosts_have_no_role_on_the_stored_requests(rig, cloud):
    base = rig.stack("base-us-central1").base()
    name = requests_bucket_name(base.store)
    scopes = [scope for member, _, at in cloud.iam.grants if base.worker_account in member for scope in at]
    assert name in cloud.storage.buckets
    assert [scope for scope in scopes if "/buckets/" in scope] == [f"projects/_/buckets/{base.store[5:]}/"] * 2


def test_the_components_work_in_a_program_of_ones_own(rig, cloud):
    folder = shutil.copytree(CHECKOUT / "examples/own_program", rig.folder / "own program")
    rig.run("pulumi", "stack", "init", "dev", cwd=folder)
    rig.run("pulumi", "config", "set", "accelerator", "v5e-4", cwd=folder)
    rig.run("pulumi", "up", "-yf", cwd=folder)
    assert "its answer" in rig.tpus("train", "-s", "dev", "--no-jax", "--", "echo", "its answer", cwd=folder).stdout
    assert rig.tpus("up", "-s", "dev", cwd=folder, check=False).stderr.count("of your own") == 1
    for release in (["train", "--no-jax", "--down", "--", "true"], ["down"]):
        rig.run("pulumi", "up", "-yf", cwd=folder)
        assert len(cloud.machines) == 1
        rig.tpus(*release, cwd=folder)
        assert cloud.is_empty
    assert any(name.endswith("-scratch") for name in cloud.storage.buckets)  # the user's own resource stays
    rig.run("pulumi", "destroy", "-yf", cwd=folder)
    assert not any(name.endswith("-scratch") for name in cloud.storage.buckets)
