import pytest

from launcher.common.errors import LauncherError
from launcher.machines import inventory
from tests.standins.fixtures import OWNER, plant


def test_every_page_and_zone_is_listed_and_strangers_are_not(cloud):
    for index, accelerator in enumerate(["v4-32", "v6e-8", "v2-8"]):
        plant(cloud, accelerator, stack=f"s{index}")
    plant(cloud, "a100", hosts=4, owner="teammate")
    plant(cloud, "v4-8", stack="stranger")
    cloud.machine("stranger").body["labels"] = {}
    cloud.compute.add_disk("us-central1-a", "dataset")
    cloud.preempt("s2")
    cloud.preempt("teammate", host=0)

    assert sorted(item.kind for item in inventory.find(cloud.project)) == ["node"] * 3 + ["vm"] * 4
    mine = [(item.stack, item.hourly, item.bills) for item in inventory.find(cloud.project, OWNER)]
    assert sorted(mine) == [("s0", 14.744, True), ("s1", 4.3536, True), ("s2", 1.35, False)]
    assert [item.hourly for item in inventory.find(cloud.project, "teammate")] == [0.02, 1.804, 1.804, 1.804]


@pytest.mark.parametrize("api", ["tpus", "compute"])
def test_a_silent_zone_or_api_is_not_an_empty_one(cloud, api):
    plant(cloud, "v4-8")
    getattr(cloud, api).unreachable = ["us-east5-a"]
    with pytest.raises(inventory.Incomplete, match="us-east5-a") as caught:
        inventory.find(cloud.project)
    assert len(caught.value.found) == 1
    cloud.outages.add(getattr(cloud, api).name)
    with pytest.raises(inventory.Incomplete, match="503"):
        inventory.find(cloud.project)


def test_an_outage_far_away_does_not_hide_a_stacks_machines(cloud):
    zone = plant(cloud, "l4").zone
    cloud.compute.unreachable = ["asia-east1-c"]
    assert [item.kind for item in inventory.find_near(cloud.project, OWNER, [zone])] == ["vm"]


@pytest.mark.parametrize("state", ["READY", "PREEMPTED", "TERMINATED", "REPAIRING", "HIDDEN", "UNKNOWN"])
def test_a_node_is_deleted_in_any_state_and_again_when_gone(cloud, state):
    plant(cloud, "v4-8")
    cloud.set_state(state)
    (found,) = inventory.find(cloud.project)
    inventory.delete([found])
    assert cloud.is_empty
    inventory.delete([found])


def test_a_queued_node_goes_with_its_request_once_google_allows(cloud):
    plant(cloud, "v4-8", queued=True)
    node = next(item for item in inventory.find(cloud.project) if item.kind == "node")
    cloud.undeletable = True
    cloud.later(0.05, lambda: setattr(cloud, "undeletable", False))
    inventory.delete([node])
    assert cloud.is_empty


def test_a_vms_disk_is_found_after_it(cloud):
    plant(cloud, "l4")
    for kind in ("vm", "disk"):
        (found,) = inventory.find(cloud.project)
        assert found.kind == kind
        inventory.delete([found])
    assert cloud.is_empty


def test_a_vm_whose_disk_alone_is_in_the_state_is_a_stray(cloud):
    plant(cloud, "l4")
    (vm,), (disk,) = inventory.find(cloud.project), cloud.compute.disks
    known = [vm.is_among({path}) for path in (disk, vm.path)]
    assert known == [False, True]


def test_a_refused_delete_names_what_is_left(cloud, monkeypatch):
    plant(cloud, "v4-8")
    (found,) = inventory.find(cloud.project)
    cloud.iam.lacking = {"tpu.nodes.delete"}
    with pytest.raises(LauncherError, match=f"{found.path} is left .*tpu.nodes.delete"):
        inventory.delete([found])
    monkeypatch.setenv("LAUNCHER_DELETE_TIMEOUT", "0")
    cloud.outages.add("tpu")
    with pytest.raises(LauncherError, match=f"{found.path} is still there"):
        inventory.delete([found])
