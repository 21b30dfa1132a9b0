"""The meter: made after a stack's machines and deleted before them. It tells the bucket about them.

It is only ever updated, so replacing a machine does not delete it, and its deletion means a destroy. That is
when a running job is told to save.
"""

import os

from msgspec.structs import replace
from pulumi.dynamic import CreateResult, DiffResult, UpdateResult

from launcher.adapters.resources.base import Props, Provider, changed, plain_errors
from launcher.bucket import open_bucket
from launcher.cluster import Cluster, MachineState
from launcher.common import clock
from launcher.common.errors import LauncherError, bookkeeping
from launcher.common.records import decode
from launcher.cost import metering
from launcher.history.queue import RunQueue
from launcher.machines import lifecycle, machines_of
from launcher.pulumi.updates import TEARDOWN_VARIABLE
from launcher.runs import last_save
from launcher.runs.turns import DESTROYED

_made: set[str] = set()  # owners whose meter this update created; one of theirs that it then deletes was replaced


def _cluster(props: Props) -> Cluster:
    return decode(props["cluster"].encode(), Cluster, "The stack's cluster")


class MeterProvider(Provider):
    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        """Addresses that a recovery changed are no change here, since the watcher has published them."""
        try:
            old, new = _cluster(olds), _cluster(news)
        except (AttributeError, LauncherError):  # in a preview, the machines that it waits for do not exist yet
            return DiffResult(changes=True)
        try:
            is_stopped = metering.is_paused(open_bucket(new.store), new.lease)
            is_published = lifecycle.published(new.store, new.owner) == new
        except (LauncherError, OSError):  # a pull request's identity may not read the bucket
            is_stopped, is_published = False, True
        is_same = replace(old, hosts=new.hosts) == new and not changed(olds, news, "deferred")
        return DiffResult(changes=not is_same or is_stopped or not is_published)

    def create(self, props: Props) -> CreateResult:
        cluster = _cluster(props)
        _made.add(cluster.owner)
        _publish(cluster, 0.0 if props.get("deferred") else 1.0, "created")
        return CreateResult(cluster.owner, props)

    def update(self, _id: str, olds: Props, news: Props) -> UpdateResult:
        old, cluster = _cluster(olds), _cluster(news)
        machines = machines_of(cluster)
        observed = machines.observe()
        if was_stopped := machines.can_be_started(observed) and not news.get("deferred"):
            machines.start()  # `up` after `stop`, or after a limit stopped them
            observed = machines.observe()
        if old.store != cluster.store:
            with bookkeeping("remove the stack from its previous bucket"):
                lifecycle.unpublish(old)
        share = 1.0 if observed.state is MachineState.UNKNOWN else observed.billing
        share = 0.0 if news.get("deferred") else share
        _publish(
            replace(cluster, hosts=observed.hosts or cluster.hosts), share, "started" if was_stopped else "created"
        )
        return UpdateResult(news)

    def delete(self, _id: str, props: Props) -> None:
        """Let a running job save, and record that a destroy has begun. Deleting the lease later ends the billing."""
        unsaved_run = None
        with bookkeeping("record the destroy in the bucket"):
            cluster = lifecycle.current(_cluster(props))
            if cluster.owner in _made:
                return
            if not os.environ.get(TEARDOWN_VARIABLE):
                with bookkeeping("cancel the queued runs"):
                    RunQueue.of(cluster.store, cluster.owner).abandon(DESTROYED, clock.now())
                with bookkeeping("let the job save"):
                    unsaved_run = last_save.before_bare_destroy(open_bucket(cluster.store), cluster)
            if not unsaved_run:
                lifecycle.announce_destroy(cluster)
                lifecycle.unpublish(cluster)
                if props.get("deferred"):  # Pulumi knows no machines, and could not delete disks that they hold
                    lifecycle.delete_machines(cluster)
        if unsaved_run:
            with plain_errors():
                raise LauncherError(
                    f"The machines of {cluster.stack} are kept, and still bill, since files of run {unsaved_run} are "
                    f"not in the bucket. `tpus down -s {cluster.stack}` saves them, or with --force gives them up."
                )


def _publish(cluster: Cluster, share: float, cause: str) -> None:
    with bookkeeping("record the machines in the bucket"):
        bucket = open_bucket(cluster.store)
        metering.unpause(bucket, cluster.lease)
        metering.note(bucket, cluster, clock.now(), share, cause)
        lifecycle.publish(cluster)
