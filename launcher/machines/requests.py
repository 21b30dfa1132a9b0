"""The requests that make a stack's machines, which `up` stores so that a watcher can make them again without Pulumi.

They have a bucket of their own. Every job can write to the data bucket, and a watcher sends these with more rights
than a job has.
"""

from typing import Any

from launcher.bucket import open_requests_bucket
from launcher.cluster import Cluster
from launcher.common.records import Record, Value, encode


class Request(Value, frozen=True, kw_only=True):
    cluster: Cluster  # the machines as they will be with one accelerator in one zone, less their addresses
    body: dict[str, Any]  # what `CloudMachines.request` returned, and `create` takes
    metadata: dict[str, str] = {}  # where it differs from that of the stack's other requests


class Requests(Record, frozen=True, kw_only=True):
    zones: tuple[Request, ...]  # in the order to try them
    metadata: dict[str, str]  # the same in every zone, and large, since it holds the startup script
    limit_jobs: tuple[str, ...]  # the paths of the Cloud Scheduler jobs that hold the lease's limits; first, the check
    is_plain: bool = True  # the machines are resources of Pulumi's Google provider

    def of(self, cluster: Cluster) -> Request | None:
        """The request for that accelerator in that zone."""
        return next((each for each in self.zones if each.cluster.place == cluster.place), None)

    def preferring(self, cluster: Cluster) -> list[Request]:
        """In order, with those first that have the cluster's accelerator."""
        return sorted(self.zones, key=lambda each: each.cluster.accelerator != cluster.accelerator)


def save(requests: Requests) -> None:
    cluster = requests.zones[0].cluster
    open_requests_bucket(cluster.store).write(_key(cluster.owner), encode(requests))


def latest(bucket_url: str, owner: str) -> Requests | None:
    """Those of the stack's last `up`."""
    return open_requests_bucket(bucket_url).load(_key(owner), Requests)


def load(cluster: Cluster) -> Requests | None:
    """Those of the cluster's lease, if they have been stored."""
    stored = latest(cluster.store, cluster.owner)
    return stored if stored and stored.zones[0].cluster.lease.id == cluster.lease.id else None


def delete(requests: Requests) -> None:
    cluster = requests.zones[0].cluster
    open_requests_bucket(cluster.store).delete(_key(cluster.owner))


def _key(owner: str) -> str:
    return f"{owner}.json"
