import pytest
from google.cloud.tpu_v2 import Node, QueuedResourceState
from msgspec.structs import replace

from launcher.cluster import MachineState as State
from launcher.common.errors import LauncherError, NoCapacity, Unavailable, UsageError
from launcher.machines import guests, machines_of
from launcher.machines.tpu import nodes
from launcher.machines.tpu_api import NODE_STATES, REQUEST_STATES
from tests.standins import web
from tests.standins.fixtures import plant


def test_every_state_of_the_api_has_a_meaning():
    assert set(NODE_STATES) == {state.name for state in Node.State if state}
    assert set(REQUEST_STATES) == {state.name for state in QueuedResourceState.State if state}


def test_node_states(cloud):
    machines = machines_of(plant(cloud, "v4-8", spot=False))
    expected = {
        State.READY: "READY",
        State.PENDING: "CREATING STARTING RESTARTING REIMAGING REPAIRING UNHIDING",
        State.STOPPED: "STOPPING STOPPED",
        State.PREEMPTED: "PREEMPTED TERMINATED DELETING HIDING HIDDEN UNKNOWN",
        State.UNKNOWN: "NEWER_THAN_THIS_RELEASE",
    }
    for state, words in expected.items():
        for word in words.split():
            cloud.set_state(word)
            seen = machines.observe()
            assert (seen.state, seen.billing) == (state, word == "READY"), word


def test_maintenance_is_no_crash_and_still_bills(cloud):
    machines = machines_of(plant(cloud, "v4-8"))
    cloud.machine().body["health"] = "UNHEALTHY_MAINTENANCE"
    assert (machines.observe().state, machines.observe().billing) == (State.PENDING, 1)


def test_a_new_node_of_the_same_name_is_a_new_generation(cloud):
    machines = machines_of(plant(cloud, "v4-32"))
    first = machines.observe()
    assert [host.address for host in first.hosts] == ["127.0.0.1"] * 4
    assert machines.observe() == first
    cloud.preempt(state=None)
    assert machines.observe().state is State.MISSING
    plant(cloud, "v4-32")
    assert machines.observe().generation != first.generation


@pytest.mark.parametrize("accelerator", ["v4-8", "l4"])
def test_no_answer_is_never_a_missing_machine(cloud, monkeypatch, accelerator):
    machines = machines_of(plant(cloud, accelerator))
    for trouble in (cloud.outages, cloud.disabled):
        trouble.update({"tpu", "compute"})
        assert machines.observe().state is State.UNKNOWN
        trouble.clear()
    for code in (404, 200):
        with monkeypatch.context() as portal:
            portal.setattr(web, "as_json", lambda *_, code=code: web.Reply(b"<html>Log in to the Wi-Fi</html>", code))
            assert machines.observe().state is State.UNKNOWN
    monkeypatch.setenv("LAUNCHER_GOOGLE_API", "http://127.0.0.1:9")
    assert machines.observe().state is State.UNKNOWN


def test_queued_states(cloud):
    machines = machines_of(plant(cloud, "v4-8", queued=True))
    assert machines.observe().state is State.READY
    cloud.preempt()
    (request,) = cloud.tpus.requests.values()
    for word in REQUEST_STATES:
        request["state"] = {"state": word}
        lost = word in ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
        assert machines.observe().state is (State.PREEMPTED if lost else State.PENDING)
    cloud.tpus.requests.clear()
    assert machines.observe().state is State.MISSING


def test_workers_with_several_networks_are_counted_once():
    node = Node(name="n", network_configs=[{}, {}], network_endpoints=[{"ip_address": f"10.0.0.{n}"} for n in range(4)])
    assert [
        (host.address, host.port) for host in nodes.hosts(Node.to_dict(node, preserving_proto_field_name=False))
    ] == [
        ("10.0.0.0", 22),
        ("10.0.0.2", 22),
    ]


def test_a_large_pods_keys_take_one_call(cloud):
    keys = machines_of(plant(cloud, "v4-512")).host_keys()
    assert keys == [f"ssh-ed25519 {guest.host_key}" for guest in cloud.machine().guests]
    assert cloud.calls["tpu"] == 1


def test_keys_that_are_absent_or_damaged_are_not_trusted(cloud, monkeypatch):
    machines = machines_of(plant(cloud, "v4-16"))
    cloud.machine().guests[1].made_up_key += "\n* ssh-ed25519 AAAA"
    with pytest.raises(LauncherError, match="Host 1 published a damaged"):
        machines.host_keys()
    cloud.publishes_keys = False
    monkeypatch.setattr(guests, "KEY_TIMEOUT", 0)
    with pytest.raises(Unavailable, match="disableGuestAttributesAccess"):
        machines.host_keys()
    cloud.preempt()
    with pytest.raises(Unavailable, match="PREEMPTED"):
        machines.host_keys()


@pytest.mark.parametrize("accelerator", ["v4-8", "l4"])
def test_a_teammates_key_joins_the_others_once(cloud, accelerator):
    machines = machines_of(plant(cloud, accelerator, metadata={"ssh-keys": "tpus:ssh-ed25519 A tpus", "other": "kept"}))
    for _ in range(2):
        machines.authorize("ssh-ed25519 B")
    assert cloud.machine().metadata == {"ssh-keys": "tpus:ssh-ed25519 A tpus\ntpus:ssh-ed25519 B tpus", "other": "kept"}
    assert cloud.calls["tpu.update_node"] + cloud.calls["compute.set_metadata"] == 1


def test_iap_tunnels_go_to_the_workers_own_vms(cloud):
    cluster = plant(cloud, "v4-16")
    assert machines_of(cluster).proxy_commands(cluster.hosts) is None
    (command,) = machines_of(replace(cluster, external_ips=False)).proxy_commands(cluster.hosts[1:])
    assert command[1:6] == ["compute", "start-iap-tunnel", cloud.machine().guests[1].name, "22", "--listen-on-stdin"]


def test_a_single_on_demand_host_stops_and_starts(cloud):
    machines = machines_of(plant(cloud, "v4-8", spot=False))
    machines.stop()
    assert (machines.observe().state, cloud.meter.running) == (State.STOPPED, [])
    cloud.refuse("us-central2-b", times=1)
    with pytest.raises(NoCapacity):
        machines.start()
    machines.start()
    assert machines.observe().state is State.READY


@pytest.mark.parametrize(
    ("accelerator", "terms", "reason"),
    [("v4-32", {"spot": False}, "pod"), ("v4-8", {}, "spot"), ("v4-8", {"spot": False, "queued": True}, "queued")],
)
def test_other_tpus_explain_why_they_cannot_stop(cloud, accelerator, terms, reason):
    with pytest.raises(UsageError, match=reason):
        machines_of(plant(cloud, accelerator, **terms)).stop()
    assert cloud.machine().state == "READY"
