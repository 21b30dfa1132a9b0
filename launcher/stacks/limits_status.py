"""Whether a stack's limits are being carried out. The cloud does that with nobody watching, so it fails in silence."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.cluster import Cluster, MachineState, Observed
from launcher.common import clock
from launcher.common.errors import LauncherError
from launcher.common.meanwhile import meanwhile
from launcher.common.phrases import named_hosts
from launcher.common.records import Value
from launcher.common.units import duration
from launcher.cost.records import LIMIT_LAG, ReleaseOrder
from launcher.host.bucket import Item
from launcher.host.layout import LeaseKeys
from launcher.machines import machines_of

SILENT_GUARD = 600.0  # seconds; a guard reports at least once a minute, and a host may be restarting


class LimitsStatus(Value, frozen=True, kw_only=True):
    """Each item is a message for the user."""

    failures: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()


class GuardReport(Value, frozen=True, kw_only=True):
    """What a host's idle guard last said. One with no address is from a guard that does not repeat itself."""

    state: str
    address: str | None = None


def check_limits(cluster: Cluster) -> Callable[[Observed], LimitsStatus]:
    """Start asking in the background. The result waits for the answers, which matter only while machines bill."""
    machines = machines_of(cluster)
    answers = [
        meanwhile(partial(_from_bucket, open_bucket(cluster.store), cluster)),
        meanwhile(lambda: [_not_carried_out(reason)] if (reason := machines.limits_failure()) else []),
    ]

    def verdict(observed: Observed) -> LimitsStatus:
        if not observed.billing or observed.state is MachineState.PENDING:
            return LimitsStatus()
        failures, unchecked = [], []
        for answer in answers:
            try:
                failures += answer.result()
            except LauncherError as error:
                unchecked.append(f"The limits could not be checked. {error}")
        return LimitsStatus(failures=tuple(failures), unchecked=tuple(unchecked))

    return verdict


def _not_carried_out(reason: str) -> str:
    return f"The limits are not being carried out: {reason}"


def _from_bucket(bucket: Bucket, cluster: Cluster) -> list[str]:
    items = {item.key: item for item in bucket.items(LeaseKeys(cluster.lease.id).root)}
    return [*_overdue(bucket, cluster, items), *_silent_guards(bucket, cluster, items)]


def _overdue(bucket: Bucket, cluster: Cluster, items: Mapping[str, Item]) -> Iterator[str]:
    due = [(cluster.lease.deadline, "deadline")] if cluster.lease.deadline else []
    for cause, limit in (("budget", "budget"), ("idle", "idle limit")):
        if item := items.get(LeaseKeys(cluster.lease.id).order(cause)):
            due += [(order.at, limit) for order in bucket.load_all([item], ReleaseOrder)]
    if due and (late := clock.now() - min(due)[0]) > LIMIT_LAG:
        yield _not_carried_out(
            f"the {min(due)[1]} was reached {duration(late)} ago, and the machines still bill. "
            f"Release them with: tpus down -s {cluster.stack}"
        )


def _silent_guards(bucket: Bucket, cluster: Cluster, items: Mapping[str, Item]) -> Iterator[str]:
    silent = []
    for host in cluster.hosts if cluster.idle_minutes else ():
        item = items.get(f"{LeaseKeys(cluster.lease.id).root}idle/host-{host.index}.json")
        if item and clock.now() - item.modified > SILENT_GUARD:
            silent += [
                host.index for said in bucket.load_all([item], GuardReport) if said.address and said.state != "down"
            ]
    if silent:
        yield (
            f"The idle limit is not being carried out: the guard on {named_hosts(silent)} has fallen silent. "
            f"See why with: tpus exec -s {cluster.stack} -- sudo journalctl -u tpu-stacks-idle"
        )
