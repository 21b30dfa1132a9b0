"""A queued request for a TPU, as Pulumi states up to release 0.3.0 hold it. The next `up` makes it `requested.py`'s."""

from launcher.adapters.resources.base import Props, Provider, plain_errors
from launcher.machines import inventory


class QueuedProvider(Provider):
    def delete(self, _id: str, props: Props) -> None:
        with plain_errors():
            if request := inventory.look_up(props["path"]):
                inventory.delete([request])
