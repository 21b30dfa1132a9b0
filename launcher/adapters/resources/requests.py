"""The stored requests for a stack's machines. `machines/requests.py` says what they are."""

from pulumi.dynamic import CreateResult, DiffResult, UpdateResult

from launcher.adapters.resources.base import Props, Provider, changed, plain_errors
from launcher.common.errors import LauncherError, bookkeeping
from launcher.common.records import decode
from launcher.machines import inventory, requests, traits_of
from launcher.machines.cloud import cloud_machines


def _requests(props: Props) -> requests.Requests:
    return decode(props["requests"].encode(), requests.Requests, "The stack's requests")


class RequestsProvider(Provider):
    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        if changed(olds, news, "requests"):
            return DiffResult(changes=True)
        try:
            return DiffResult(changes=requests.load(_requests(olds).zones[0].cluster) is None)  # deleted by hand
        except (LauncherError, OSError):  # a pull request's identity may not read the bucket
            return DiffResult(changes=False)

    def create(self, props: Props) -> CreateResult:
        with plain_errors():
            requests.save(_requests(props))
        return CreateResult("requests", props)

    def update(self, _id: str, _olds: Props, news: Props) -> UpdateResult:
        return UpdateResult(self.create(news).outs)

    def delete(self, _id: str, props: Props) -> None:
        """A watcher may have sent them after an update was cut short, and a group keeps its template from going."""
        stored = _requests(props)
        with bookkeeping("delete the stack's stored requests"):
            requests.delete(stored)
        if not stored.is_plain and traits_of(cluster := stored.zones[0].cluster).is_ours:
            paths = [path for request in stored.zones for path in cloud_machines(request.cluster).paths()]
            with plain_errors():
                inventory.delete_stack(cluster.project, cluster.owner, paths, keep_disks=True)
