"""The machines as the cloud watcher sees them.

A job can write anything in the data bucket, and the cloud watcher has more rights than a job. So which machines there
are, and where notifications go, is taken from the requests bucket alone. A run's record only picks a candidate.
"""

from launcher.cluster import Cluster
from launcher.history.state import Submission
from launcher.machines import lifecycle, requests
from launcher.runs import notify
from launcher.runs.driver import StackDriver


def requested_cluster(bucket_url: str, owner: str, place: str = "") -> Cluster | None:
    """The machines that the stack's last `up` asked for. `place` is where they were last seen."""
    published = lifecycle.published(bucket_url, owner)
    if not bucket_url.startswith("gs://"):  # a local job has the user's own rights anyway
        return published
    if (stored := requests.latest(bucket_url, owner)) is None:
        return None
    by_place = {request.cluster.place: request.cluster for request in stored.zones}
    return by_place.get(published.place if published else place) or stored.zones[0].cluster


class CloudWatcherDriver(StackDriver):
    def __init__(self, cluster: Cluster, urls: dict[str, str]) -> None:
        super().__init__(cluster, current=True)
        self.urls = urls

    def latest(self) -> Cluster | None:
        return requested_cluster(self.bucket.url, self.cluster.owner, self.cluster.place)

    def follow(self, cluster: Cluster) -> None:
        if cluster.lease.id != self.cluster.lease.id:
            super().follow(self.latest() or self.cluster)
            self.superseded = cluster.lease.id != self.cluster.lease.id

    def notify(self, submission: Submission, title: str, body: str) -> None:
        notify.send(self.urls, self.urls.get, title, body)
