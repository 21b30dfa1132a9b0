import pytest

from launcher.machines import canceller, inventory
from launcher.machines.canceller import UNSEEN
from launcher.machines.found import Found


@pytest.mark.parametrize(
    ("state", "created", "has_lost", "is_cancelled"),
    [
        ("WAITING_FOR_RESOURCES", 5, False, True),
        ("WAITING_FOR_RESOURCES", 4, False, False),  # a later request of the same name
        ("ACTIVE", 5, False, False),
        ("ACTIVE", 5, True, True),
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
