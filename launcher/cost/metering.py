"""Keeps a lease's entries in the cost ledger in step with what its machines are seen to do."""

from collections.abc import Sequence

from msgspec.structs import replace

from launcher.bucket.base import Bucket
from launcher.cluster import Cluster, Lease, MachineState, Observed, ReleaseCause
from launcher.common import clock
from launcher.common.records import encode
from launcher.cost import ledger
from launcher.cost.records import LIMIT_LAG, HostUptime, LedgerEntry, Release, ReleaseOrder
from launcher.host.layout import LeaseKeys

LIMITS = ("deadline", "budget", "idle")
HEARTBEAT = 10.0  # seconds between the uptime records that each of a slice's first two hosts writes
MEAN_SILENCE = HEARTBEAT / 3  # seconds from the last record of either host until the TPU is gone, on average
STEP = 0.001  # seconds between entries that must stay in order although clocks differ


def last_entry(bucket: Bucket, stack: str, lease: Lease) -> LedgerEntry | None:
    entries = ledger.read(bucket, stack, lease.id)
    return entries[-1] if entries else None


def note(bucket: Bucket, cluster: Cluster, now: float, share: float, cause: str) -> None:
    """Record that `share` bills from now on at the cluster's price, unless the ledger already says so."""
    last = last_entry(bucket, cluster.stack, cluster.lease)
    if last and last.cause in LIMITS and not last.share:
        return  # the limit came first, and only a new lease follows it
    if last and last.share == share:
        if (last.price, last.accelerator, last.lease) == (cluster.price, cluster.accelerator, cluster.lease):
            return
        cause = "repriced"
    ledger.record(bucket, cluster, max(now, last.at + STEP) if last else now, share, cause)


def note_partial(bucket: Bucket, stack: str, lease: Lease, share: float) -> None:
    """Record that a lease's first machines are coming up, one by one."""
    last = last_entry(bucket, stack, lease)
    if last and last.cause in ("requested", "created") and last.share < share:
        ledger.write(bucket, replace(last, at=max(clock.now(), last.at + STEP), share=share, cause="created"))


def note_unmetered(bucket: Bucket, stack: str, lease: Lease, created: Sequence[float]) -> None:
    """Record running machines, which were `created` at these times, if the ledger says that nothing bills."""
    if created and (last := last_entry(bucket, stack, lease)) and not last.share:
        at = min(max(min(created), last.at + STEP), clock.now())
        ledger.write(bucket, replace(last, at=at, share=1.0, cause="created", exact=False))


def catch_up(bucket: Bucket, cluster: Cluster, observed: Observed, now: float, about: float | None = None) -> None:
    """Record changes in billing that happened while nobody was looking. `about` is when, if the cloud doesn't say."""
    last = last_entry(bucket, cluster.stack, cluster.lease)
    if last is None or observed.state is MachineState.UNKNOWN:
        return
    if not last.share:  # what starts to bill may have another price than what did before
        last = replace(last, accelerator=cluster.accelerator, price=cluster.price)
    last = _replay(bucket, cluster, last, observed, now)
    billed_throughout = observed.billing == 1 and last.share == 1
    if not observed.has_times and not billed_throughout:
        uptimes = bucket.load_all(bucket.items(LeaseKeys(last.lease.id).uptimes), HostUptime)
        last = _replay_boots(bucket, cluster, last, uptimes, now)
        last, ended = _replay_losses(bucket, cluster, last, uptimes, observed.billing, now)
        if ended and (observed.billing or (about or 0) < ended + LIMIT_LAG):
            about = ended
    if observed.billing == last.share:
        deadline = cluster.lease.deadline
        if last.share and deadline and last.at < deadline + LIMIT_LAG < now:  # the limit has failed, and that bills
            ledger.write(bucket, replace(last, at=now, cause="overdue"))
        return
    rising = observed.billing > last.share
    told = next((at for at in (observed.since, None if rising else about) if at and last.at <= at <= now), None)
    if rising:
        at, cause, exact = told or now, "started", True
    else:
        release = ledger.earliest_release(bucket, cluster.lease, now)
        bound = min(now, release.at + LIMIT_LAG) if release and release.cause in LIMITS else now
        at, exact = told or bound, told is not None
        cause = _cause(release, at)
    at = max(at, last.at + STEP)
    ledger.write(bucket, replace(last, at=at, share=observed.billing, cause=cause, exact=exact))


def _cause(release: Release | None, stopped: float) -> str:
    return release.cause if release and release.at < stopped + LIMIT_LAG else "preempted"


def _replay(bucket: Bucket, cluster: Cluster, last: LedgerEntry, observed: Observed, now: float) -> LedgerEntry:
    """Record the starts and stops that the cloud dates. Returns the latest entry."""
    # Our clock follows the cloud's only to the second, so a change that has just happened can seem to lie ahead.
    changes = sorted((min(at, now), step) for at, step in observed.changes if at > last.at + STEP)
    if not changes or last.cause in ("destroy", "requested"):
        return last
    release = ledger.earliest_release(bucket, cluster.lease, now)
    share = observed.billing - sum(step for _, step in changes)
    for at, step in changes:
        share += step
        cause = "started" if step > 0 else _cause(release, at)
        last = replace(last, at=max(at, last.at + STEP), share=round(min(1, max(0, share)), 9), cause=cause, exact=True)
        last = replace(last, share=observed.billing) if (at, step) == changes[-1] else last
        ledger.write(bucket, last)
    return last


def _replay_boots(
    bucket: Bucket, cluster: Cluster, last: LedgerEntry, uptimes: Sequence[HostUptime], now: float
) -> LedgerEntry:
    """Record the starts that only the hosts' uptime records show, and the ends between them. Returns the last entry."""
    for boot in sorted((each for each in uptimes if last.at < each.since <= now), key=lambda each: each.since):
        silent = max((each.at for each in uptimes if each.since < boot.since), default=0)
        if last.share and last.at <= silent < boot.since - LIMIT_LAG:
            last = replace(last, at=silent + MEAN_SILENCE, share=0.0, cause="preempted", exact=True)
            ledger.write(bucket, last)
        if last.cause in ("requested", "preempted") and last.share < 1:
            last = replace(last, at=boot.since, share=1.0, cause="started", exact=True)
            if got := next((each for each in cluster.candidates if each.place == boot.place), None):
                last = replace(last, accelerator=got.accelerator, price=got.price)
            ledger.write(bucket, last)
    return last


def _replay_losses(
    bucket: Bucket, cluster: Cluster, last: LedgerEntry, uptimes: Sequence[HostUptime], billing: float, now: float
) -> tuple[LedgerEntry, float | None]:
    """Record each lost slice but the last. Returns the last entry, and roughly when that slice went."""
    latest, slices = {each.slice: each.at for each in sorted(uptimes, key=lambda each: each.at)}, cluster.slices
    billed, lost = max(1, round(last.share * slices)), max(1, round((last.share - billing) * slices))
    beats = [at for at in sorted(latest.values())[-billed:] if at + HEARTBEAT > last.at][:lost]
    ends = [min(now, max(last.at, at + MEAN_SILENCE)) for at in beats]
    for end in ends[:-1]:
        share = round(last.share - 1 / slices, 9)
        last = replace(last, at=max(end, last.at + STEP), share=share, cause="preempted", exact=True)
        ledger.write(bucket, last)
    return last, max(ends[-1], last.at) if ends else None


def close(bucket: Bucket, stack: str, lease: Lease, now: float, cause: str, if_billing: bool = False) -> None:
    """Record that nothing bills any more."""
    if (last := last_entry(bucket, stack, lease)) and (last.share or not (if_billing or last.cause == cause)):
        ended = _end_of_destroy(bucket, lease, now) if last.share else now
        ledger.write(bucket, replace(last, at=max(ended, last.at + STEP), share=0.0, cause=cause, exact=True))


def _end_of_destroy(bucket: Bucket, lease: Lease, now: float) -> float:
    """When the machines went, which is long before `now` if the computer that destroyed them slept meanwhile.

    That is known only if the hosts were still writing uptime records when the destroy began.
    """
    keys = LeaseKeys(lease.id)
    release = bucket.load(keys.release, Release)
    if release is None or release.cause != "destroy":
        return now
    latest = max((uptime.at for uptime in bucket.load_all(bucket.items(keys.uptimes), HostUptime)), default=0)
    return latest + MEAN_SILENCE if release.at < latest + HEARTBEAT < now else now


def announce_release(bucket: Bucket, lease: Lease, now: float, cause: ReleaseCause) -> None:
    """Tell watchers that the machines are given up on purpose. A destroy outranks a stop, which can be undone."""
    key = LeaseKeys(lease.id).release
    earlier = bucket.load(key, Release)
    if earlier is None or (earlier.cause == "stop" and cause != "stop"):
        bucket.write(key, encode(Release(at=now, cause=cause)))


def is_paused(bucket: Bucket, lease: Lease) -> bool:
    release = bucket.load(LeaseKeys(lease.id).release, Release)
    return release is not None and release.cause == "stop"


def unpause(bucket: Bucket, lease: Lease) -> None:
    if is_paused(bucket, lease):
        bucket.delete(LeaseKeys(lease.id).release)


def order_release(bucket: Bucket, lease: Lease, now: float, cause: ReleaseCause) -> None:
    """Mark a lease as having no use for machines. A queued run withdraws this; with none left, the lease ends."""
    bucket.write(LeaseKeys(lease.id).order(cause), encode(ReleaseOrder(at=now)))
