"""The `base` output: what a base stack offers to compute stacks and to the launcher."""

from launcher.common.records import Record


class Base(Record, frozen=True, kw_only=True):
    project: str
    region: str
    store: str  # gs://BUCKET
    secrets: tuple[str, ...] = ()  # those that its config lists
    network: str = ""  # projects/P/global/networks/N
    subnetwork: str = ""  # projects/P/regions/R/subnetworks/S
    worker_account: str = ""  # the hosts' identity
    limits_account: str = ""  # the identity that deletes or stops machines at a limit
    limits_region: str = ""  # where Cloud Scheduler and Workflows run
    limits_workflow: str = ""  # the path of the Cloud Workflow that releases machines when a limit is reached
    has_requests_bucket: bool = False  # where stacks store the requests that recovery sends
    watcher_account: str = ""  # the cloud watcher's identity; it runs in `limits_region`
    watcher_subnetwork: str = ""  # from which it reaches the hosts
    notify_secret: str = ""  # the path of the secret that holds open runs' notification URLs
    preview_account: str = ""  # the read-only identity of pull requests
    preview_provider: str = ""  # the Workload Identity provider that they log in through

    @property
    def vault(self) -> str:
        return f"projects/{self.project}"
