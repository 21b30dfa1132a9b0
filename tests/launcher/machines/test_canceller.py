import pytest

from launcher.machines import canceller, compute_api, inventory
from launcher.machines.canceller import UNSEEN
from launcher.machines.found import Found


@pytest.mark.parametrize(
    ("state", "created", "has_lost", "is_cancelled"),
    [
        ("WAITING_FOR_RESOURCES", 5, False, True),
        ("WAITING_FOR_RESOURCES", 4, False, False),  # a later request of the same name
        ("ACTIVE", 5, False, False),
        ("ACTIVE", 5, True, True),
        ("ACTIVE_DEGRADED", 5, False, False),
        ("WAITING", UNSEEN, False, True),
        ("ACTIVATING", UNSEEN, False, False),
        ("READY", UNSEEN, False, False),
    ],
)
def test_only_a_request_that_was_left_behind_is_cancelled(monkeypatch, state, created, has_lost, is_cancelled):
    request, deleted = Found(kind="group", path="path", state=state, created=5), []
    monkeypatch.setattr(inventory, "look_up", lambda _: request)
    monkeypatch.setattr(inventory, "ask_to_delete", lambda item: deleted.append(item) or True)
    canceller._cancel("path", created, has_lost)
    assert deleted == [request] * is_cancelled


@pytest.mark.parametrize(
    ("topology", "vms", "state"),
    [
        ("ACTIVATING", {"pending": 2, "running": 0}, "WAITING"),
        ("ACTIVATING", {"pending": 1, "staging": 1}, "ACTIVATING"),
        ("FAILED", {"nonExistent": 2}, "FAILED"),
    ],
)
def test_a_pod_counts_as_waiting_until_it_has_a_vm(topology, vms, state):
    status = {"appliedAcceleratorTopologies": [{"state": topology}], "currentInstanceStatuses": vms}
    path = f"projects/p/zones/us-east5-a/{compute_api.GROUPS}/pod"
    assert inventory.COLLECTIONS[compute_api.GROUPS].describe(path, {"targetSize": 2, "status": status}).state == state
