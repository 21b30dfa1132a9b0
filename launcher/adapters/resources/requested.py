"""Machines that are made from the stored requests, since pulumi-gcp can neither race nor wait in line.

The program sends the requests, as it can show progress and Ctrl-C reaches it. It also looks at the cloud, and says in
the property `step` what the machines need: keep, repair or replace.
"""

from pulumi.dynamic import CreateResult, DiffResult, UpdateResult

from launcher.adapters.resources.base import Props, Provider, changed, plain_errors
from launcher.machines import inventory


class RequestedProvider(Provider):
    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        if news["step"] == "replace":
            return DiffResult(changes=True, replaces=["step"], delete_before_replace=True)
        return DiffResult(changes=news["step"] == "repair" or bool(changed(olds, news, "digests", "paths")))

    def create(self, props: Props) -> CreateResult:
        return CreateResult("machines", props)

    def update(self, _id: str, _olds: Props, news: Props) -> UpdateResult:
        return UpdateResult(news)

    def delete(self, _id: str, props: Props) -> None:
        """Boot disks outlast a replacement. In a destroy, they go with the lease."""
        with plain_errors():
            inventory.delete_stack(props["project"], props["owner"], props["paths"], keep_disks=True)
