"""Replacing and releasing a stack's machines while the bucket's records keep up. It needs no Pulumi and no project."""

from collections.abc import Callable

from msgspec.structs import replace

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, MachineState, Observed, ReleaseCause
from launcher.common import clock
from launcher.common.errors import LauncherError, Released, Unavailable, bookkeeping
from launcher.common.records import encode
from launcher.cost import ledger, metering
from launcher.host.layout import LeaseKeys, StackKeys
from launcher.machines import machines_of, traits_of
from launcher.machines.interface import Guard, Move


def published(bucket: str, owner: str) -> Cluster | None:
    """The bucket's copy of the stack's output. It is there while the stack is up, and follows machines that move."""
    cluster = open_bucket(bucket).load(StackKeys(owner).cluster, Cluster)
    return _winner(cluster) if cluster and cluster.queued and cluster.candidates else cluster


def _winner(cluster: Cluster) -> Cluster:
    """A race can be won while nobody waits in it, and then only the first host to boot has said where."""
    from launcher.machines import race, requests

    winner = open_bucket(cluster.store).load(LeaseKeys(cluster.lease.id).winner, race.Winner)
    if not winner or winner.place in ("", cluster.place) or not (stored := requests.load(cluster)):
        return cluster
    return next((each.cluster for each in stored.zones if each.cluster.place == winner.place), cluster)


def publish(cluster: Cluster) -> None:
    open_bucket(cluster.store).write(StackKeys(cluster.owner).cluster, encode(cluster))


def unpublish(cluster: Cluster) -> None:
    """Unless a later lease has published its own."""
    if not _is_superseded(cluster):
        open_bucket(cluster.store).delete(StackKeys(cluster.owner).cluster)


def _is_superseded(cluster: Cluster) -> bool:
    latest = published(cluster.store, cluster.owner)
    return latest is not None and latest.lease.opened > cluster.lease.opened


def current(cluster: Cluster) -> Cluster:
    """The machines of that lease as they are now, which may be in another zone than Pulumi's state says."""
    with bookkeeping("find out where the machines are now"):
        if (latest := published(cluster.store, cluster.owner)) and latest.lease.id == cluster.lease.id:
            return latest
    return cluster


def update_ledger(cluster: Cluster, observed: Observed | None = None) -> None:
    """Record what the machines have billed since anyone last looked."""
    with bookkeeping("record what the machines cost"):
        metering.catch_up(open_bucket(cluster.store), cluster, observed or machines_of(cluster).observe(), clock.now())


def end_billing(cluster: Cluster, cause: str) -> None:
    """Record that the machines bill no more, unless the ledger says so already."""
    with bookkeeping("record the end of billing"):
        metering.close(open_bucket(cluster.store), cluster.stack, cluster.lease, clock.now(), cause, if_billing=True)


def _refuse_if_released(cluster: Cluster) -> None:
    if release := ledger.earliest_release(open_bucket(cluster.store), cluster.lease, clock.now()):
        raise Released(
            f"The machines of {cluster.stack} were released ({release.cause}), so they are not brought back."
        )


def replace_machines(
    cluster: Cluster,
    discarding: bool = False,
    move: Move | None = None,
    check_turn: Callable[[], None] | None = None,
    locate: Callable[[Cluster], Cluster] = current,
) -> Cluster:
    """Bring the lease's machines back after a preemption, as the last `up` asked for them. Safe to repeat.

    Discarding or moving machines that keep their disks stops them. Then only the ledger can tell that a stop was the
    user's. `check_turn` raises once another watcher has taken the run over. `locate` tells where they are now.
    """
    _refuse_if_released(cluster)
    cluster = locate(cluster)
    machines = machines_of(cluster)
    observed = machines.observe()
    if observed.state is MachineState.UNKNOWN:
        raise Unavailable(f"The cloud gave no answer about {cluster.name}: {observed.detail}")
    if observed.state is MachineState.STOPPED and not ((discarding or move) and machines.traits.keeps_disk):
        raise Released(f"The machines of {cluster.stack} were stopped on purpose. Start them with: tpus start")
    update_ledger(cluster, observed)

    is_watcher, check_turn = check_turn is not None, check_turn or (lambda: None)

    def check() -> None:
        check_turn()
        _refuse_if_released(cluster)

    if observed.state is not MachineState.READY:
        try:
            # The zone is published first, so that other commands find the machines even if this watcher dies.
            cluster = machines.replace(Guard(check, publish, tries_again=is_watcher), move)
        except LauncherError:
            update_ledger(locate(cluster))
            _undo_if_destroyed(cluster)
            raise
        _undo_if_destroyed(cluster)
        check_turn()
        observed = machines_of(cluster).observe()
    cluster = replace(cluster, hosts=observed.hosts or cluster.hosts)
    update_ledger(cluster, observed)
    if observed.billing:
        with bookkeeping("record what the machines cost"):  # another zone can have another price
            metering.note(open_bucket(cluster.store), cluster, clock.now(), observed.billing, "started")
    publish(cluster)
    return cluster


def _undo_if_destroyed(cluster: Cluster) -> None:
    """A destroy that ran during a replacement may have missed the new machines."""
    release = ledger.earliest_release(open_bucket(cluster.store), cluster.lease, clock.now())
    if release and release.cause == "destroy":
        if not _is_superseded(cluster):
            delete_machines(cluster)
        _refuse_if_released(cluster)


def stop_machines(cluster: Cluster) -> None:
    """Stop the machines, keeping their disks, and tell watchers not to bring them back."""
    bucket = open_bucket(cluster.store)
    update_ledger(cluster)
    with bookkeeping("record the stop in the bucket"):
        metering.announce_release(bucket, cluster.lease, clock.now(), "stop")
    machines_of(cluster).stop()
    with bookkeeping("record what the machines cost"):
        metering.note(bucket, cluster, clock.now(), 0.0, "stop")


def discard_machines(cluster: Cluster) -> None:
    """Give up machines that are broken. Their hosts may have been silent for long, but they billed until now."""
    update_ledger(cluster)
    machines_of(cluster).discard()
    if not traits_of(cluster).keeps_disk:
        end_billing(cluster, "preempted")


def park_machines(cluster: Cluster, cause: ReleaseCause) -> None:
    """Release the machines as the cloud does at a budget or the idle limit, which leaves the lease to a queued run."""
    update_ledger(cluster)
    metering.order_release(open_bucket(cluster.store), cluster.lease, clock.now(), cause)
    machines_of(cluster).discard()
    end_billing(cluster, cause)


def announce_destroy(cluster: Cluster) -> None:
    """Take the last look at what the machines billed, and tell watchers not to bring them back."""
    bucket, observed = open_bucket(cluster.store), machines_of(cluster).observe()
    update_ledger(cluster, observed)  # before the release is written, which would count as the cause of an earlier stop
    with bookkeeping("record the destroy in the bucket"):
        last = metering.last_entry(bucket, cluster.stack, cluster.lease)
        if observed.state is MachineState.UNKNOWN and last and last.share:
            ledger.record(bucket, cluster, clock.now(), last.share, "destroy", exact=False)
        metering.announce_release(bucket, cluster.lease, clock.now(), "destroy")


def _record_destroyed(cluster: Cluster, tries_again: bool) -> None:
    """Close the ledger, and withdraw the bucket's copy of the stack's output."""
    with bookkeeping("record the destroy in the bucket", unless=(Unavailable,) if tries_again else ()):
        metering.close(open_bucket(cluster.store), cluster.stack, cluster.lease, clock.now(), "destroy")
        unpublish(cluster)


def delete_machines(cluster: Cluster, tries_again: bool = False) -> None:
    """End the lease, and raise unless it is confirmed that none of its machines is left.

    For a caller that `tries_again`, it also raises if the bucket was down, and so still says that the machines bill.
    """
    announce_destroy(cluster)
    machines_of(cluster).delete()
    _record_destroyed(cluster, tries_again)


def down_text(stack: str, cluster: Cluster | None) -> str:
    if cluster and not traits_of(cluster).is_ours:
        return f"{stack} is down. {cluster.name} is not its own, so it is left running, and may bill its owner."
    return f"{stack} is down. No machine of it remains."
