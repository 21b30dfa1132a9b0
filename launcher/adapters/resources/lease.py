"""The lease: made before a stack's machines and deleted after them. The program chooses its id and its deadline."""

import json

from pulumi.dynamic import CreateResult, DiffResult, ReadResult, UpdateResult

from launcher.adapters.resources.base import Props, Provider, changed, plain_errors
from launcher.bucket import open_bucket
from launcher.cluster import Lease, Price
from launcher.common import clock
from launcher.common.errors import LauncherError, Unavailable, bookkeeping
from launcher.common.records import decode
from launcher.cost import ledger, metering
from launcher.cost.records import LedgerEntry
from launcher.history.queue import RunQueue
from launcher.machines import lifecycle
from launcher.machines.leftovers import delete_leftovers
from launcher.pulumi.stack_file import drop_fresh_salt
from launcher.runs.turns import DESTROYED

_opened: set[str] = set()  # owners whose lease this update opened; one of theirs that it then deletes was replaced


def lease_of(props: Props) -> Lease:
    return decode(props["lease"].encode(), Lease, "The stack's lease")


class LeaseProvider(Provider):
    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        return DiffResult(changes=bool(changed(olds, news, "lease", "store", "owner", "config")))

    def create(self, props: Props) -> CreateResult:
        _open(props)
        return CreateResult(props["owner"], props)

    def read(self, id_: str, props: Props) -> ReadResult:
        drop_fresh_salt(props["stack"])
        return ReadResult(id_, props)

    def update(self, _id: str, olds: Props, news: Props) -> UpdateResult:
        if lease_of(olds).id != lease_of(news).id:
            with bookkeeping("record the end of the previous machines"):
                if cluster := lifecycle.published(olds["store"], olds["owner"]):
                    lifecycle.update_ledger(cluster)
            _close(olds)
            _open(news)
        return UpdateResult(news)

    def delete(self, _id: str, props: Props) -> None:
        drop_fresh_salt(props["stack"])
        if props["owner"] not in _opened:
            with bookkeeping("empty the stack's queue"):
                RunQueue.of(props["store"], props["owner"]).clear(DESTROYED, clock.now())
            with plain_errors():
                _remove_strays(props)
            with bookkeeping("remove the stack from the bucket"):  # as an update that got no machines leaves it there
                cluster = lifecycle.published(props["store"], props["owner"])
                if cluster and cluster.lease.id == lease_of(props).id:
                    lifecycle.unpublish(cluster)
        _close(props)


def _remove_strays(props: Props) -> None:
    """Delete the machines that a watcher or an interrupted update made, so that a bare `pulumi destroy` is complete.

    It fails unless Google confirms that nothing is left. The lease then stays, and the next destroy looks again.
    """
    stack, settings = props["stack"], json.loads(props.get("config") or "{}")
    try:
        delete_leftovers(stack, props["owner"], props.get("project"), settings, (props["store"], lease_of(props)))
    except LauncherError as error:
        raise Unavailable(
            f"{error} No limit holds any machine that is left. Finish with: tpus down -s {stack}"
        ) from error


def _open(props: Props) -> None:
    _opened.add(props["owner"])
    lease = lease_of(props)
    entry = LedgerEntry(
        at=lease.opened,
        stack=props["stack"],
        owner=props["owner"],
        lease=lease,
        accelerator=props["accelerator"],
        price=decode(props["price"].encode(), Price, "The stack's price"),
        share=0.0,
        cause="requested",
    )
    with bookkeeping("record the request for machines"):
        ledger.write(open_bucket(props["store"]), entry)


def _close(props: Props) -> None:
    with bookkeeping("record the end of billing"):
        bucket, lease, now = open_bucket(props["store"]), lease_of(props), clock.now()
        metering.close(bucket, props["stack"], lease, now, "destroy")
        metering.announce_release(bucket, lease, now, "destroy")
