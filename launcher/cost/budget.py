"""Keeping the ledger in step with the cloud, and a budget in step with the ledger."""

from collections.abc import Sequence

from launcher.bucket.base import Bucket
from launcher.cluster import GONE, Cluster, Observed, Price
from launcher.common import units
from launcher.common.errors import UsageError
from launcher.common.progress import log
from launcher.common.records import encode
from launcher.cost import ledger
from launcher.cost import spans as billing
from launcher.cost.metering import catch_up
from launcher.cost.records import ReleaseOrder
from launcher.history.events import Budget
from launcher.history.status import HostView
from launcher.host.layout import LeaseKeys

RECENT = 120.0  # seconds; having seen the machines bill this lately, we know well enough when they stopped
HALF_BEAT = 5.0  # a host dies, on average, this long after its last heartbeat
NOTICE = 30.0


def last_alive(hosts: Sequence[HostView], now: float) -> float | None:
    """About when the machines went, if a job's heartbeats tell: it was running then, or had just had its notice."""
    gone = [host for host in hosts if host.status and not host.reachable]
    if dying := [now - host.silent + HALF_BEAT for host in gone if not host.exited]:
        return max(dying)
    noticed = [now - host.silent + NOTICE / 2 for host in gone if host.status and host.status.cause == "notice"]
    return max(noticed, default=None)


def reconcile(
    bucket: Bucket,
    cluster: Cluster,
    observed: Observed,
    now: float,
    hosts: Sequence[HostView] = (),
    seen_billing: float | None = None,
) -> None:
    """Record a change in billing that no Pulumi command made, such as a preemption.

    `seen_billing` is when the caller last saw the machines bill.
    """
    about = last_alive(hosts, now)
    if seen_billing and (about or 0) < seen_billing - RECENT:  # the API can be that late with a preemption
        about = seen_billing if now - seen_billing < RECENT else None
    catch_up(bucket, cluster, observed, now, about and min(about, now) if observed.billing < 1 else None)
    if about and observed.state in GONE:  # a destroy may have found the machines gone, and not known since when
        entries = ledger.read(bucket, cluster.stack, cluster.lease.id)
        vague = next((entry for entry in entries if entry.at > about - HALF_BEAT), None)
        if vague and vague.at > about and not (vague.exact or vague.share):
            ledger.record(bucket, cluster, about, 0, "preempted")


def budget_of(usd: float, cluster: Cluster, live_hourly: float | None) -> Budget:
    """A cap of `usd`, which counts at the live price where Google gives one."""
    budget = Budget(usd=usd, live=(cluster.price, live_hourly) if live_hourly else None)
    hourly = budget.rate(cluster.price)
    unpriced = [f"{it.accelerator} in {it.zone}" for it in cluster.candidates if it.price.for_budget is None]
    if hourly is None or unpriced:
        name = unpriced[0] if unpriced else cluster.accelerator
        raise UsageError(f"--max-cost needs a price, and {name} has none. Set hourlyRate in the stack.")
    lasts = f": about {units.duration(usd / hourly * 3600)}" if hourly else ", so it cannot run out"
    rate = f"{units.per_hour(hourly)} ({_origin(budget, cluster.price)})"
    others = " If another candidate wins, it counts at that one's price." if cluster.candidates else ""
    log.info("The budget of %s counts at %s%s.%s", units.dollars(usd), rate, lasts, others)
    return budget


def _origin(budget: Budget, price: Price) -> str:
    """Where the rate that a budget counts at comes from."""
    if budget.live:
        return "Google's price today"
    if price.source == "hourlyRate":
        return "the stack's hourlyRate"
    return f"the catalog's {'on-demand price' if price.hourly is None else 'price'} of {price.date}"


def spent(bucket: Bucket, cluster: Cluster, budget: Budget, since: float, now: float) -> float:
    """Dollars since `since`, as the budget counts them. Time with no known price uses the budget up."""
    spans = billing.spans(ledger.read(bucket, cluster.stack, cluster.lease.id), now)
    dollars = billing.total(spans, budget.rate, since)
    return budget.usd if dollars is None else dollars


def schedule_budget_release(
    bucket: Bucket, cluster: Cluster, budget: Budget | None, since: float, now: float
) -> float | None:
    """Have the cloud release the machines when the budget is spent. Returns when the job must start to save."""
    key = LeaseKeys(cluster.lease.id).order("budget")
    stop = None
    if budget:
        stop = billing.budget_stop(budget, spent(bucket, cluster, budget, since, now), cluster.price, now)
    if stop is None:
        bucket.delete(key)
    else:
        bucket.write(key, encode(ReleaseOrder(at=billing.release_at(stop))))
    return stop
