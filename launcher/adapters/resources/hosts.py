"""The hosts of a `local` stack."""

from pathlib import Path

from pulumi.dynamic import CreateResult, DiffResult, UpdateResult

from launcher.adapters.resources.base import Props, Provider, changed
from launcher.bucket import open_bucket
from launcher.cluster import Cluster, MachineState
from launcher.common import clock
from launcher.common.errors import bookkeeping
from launcher.common.records import decode
from launcher.cost import metering
from launcher.machines.local import processes
from launcher.machines.local.pod import Pod
from launcher.ssh import identity


def _terms(props: Props) -> Cluster:
    return decode(props["terms"].encode(), Cluster, "The stack's cluster")


class HostsProvider(Provider):
    def diff(self, folder: str, olds: Props, news: Props) -> DiffResult:
        replaces = changed(olds, news, "count", "lease", "folder")
        if Pod(Path(folder)).observe().state in (MachineState.PREEMPTED, MachineState.MISSING):
            replaces = replaces or ["lease"]
        changes = bool(replaces or changed(olds, news, "terms"))
        return DiffResult(changes=changes, replaces=replaces, delete_before_replace=True)

    def create(self, props: Props) -> CreateResult:
        pod, terms = Pod(Path(props["folder"])), _terms(props)
        if props.get("deferred"):
            pod.reserve(terms)
            return CreateResult(props["folder"], props)
        pod.create(terms, int(props["count"]), identity.public_key())
        with bookkeeping("record the hosts in the bucket"):
            metering.note(open_bucket(terms.store), terms, clock.now(), 1.0, "created")
        return CreateResult(props["folder"], props)

    def update(self, folder: str, olds: Props, news: Props) -> UpdateResult:
        pod = Pod(Path(folder))
        with pod.changing():
            if _terms(news).watcher and not _terms(olds).watcher:
                processes.end(pod.folder)  # the process that holds the limits may be of a release with no watcher
            pod.hold(_terms(news))
        return UpdateResult(news)

    def delete(self, folder: str, props: Props) -> None:
        pod = Pod(Path(folder))
        with bookkeeping("check when the hosts last billed"):
            terms = _terms(props)
            metering.catch_up(open_bucket(terms.store), terms, pod.observe(), clock.now())
        pod.remove()
