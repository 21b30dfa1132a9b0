"""The base stack's part in limits: the workflow that checks each stack once a minute, and its account."""

from pathlib import Path

import pulumi_gcp as gcp
from pulumi import Output

from launcher.machines.limit_jobs import DELETE_GROUP, DELETE_TPU, DELETE_VM, STOP_VM, region_near
from pulumi_tpu_stacks.accounts import Account, Accounts
from pulumi_tpu_stacks.bucket import Bucket

WORKFLOW = Path(__file__).with_name("release.yaml")
RELEASE = [STOP_VM, DELETE_TPU, DELETE_VM, DELETE_GROUP, "compute.instanceGroups.delete"]
# Besides the release itself: to see that it is done, to delete the check then, and to start the cloud watcher.
CHECK = ["compute.instances.get", "compute.instanceGroupManagers.get", "tpu.nodes.get", "cloudscheduler.jobs.delete"]
CHECK += ["run.jobs.run", "run.executions.list"]


def create(
    accounts: Accounts, bucket: Bucket, requests: Bucket, region: str, labels: dict[str, str]
) -> tuple[Account, Output[str]]:
    """The account and the workflow's id."""
    account = accounts.create("limits", "Releases tpu-stacks machines at their limits")
    role = accounts.custom_role("release-machines", "tpusRelease", "Delete TPUs and stop VMs", [*RELEASE, *CHECK])
    accounts.grant(account, role, "releases")
    requests.grant(account, "roles/storage.objectViewer")
    requests.grant(account, "roles/storage.objectUser", ["reports"])
    accounts.grant(account, "roles/workflows.invoker")
    bucket.grant(account, "roles/storage.objectViewer", ["leases"])
    workflow = gcp.workflows.Workflow(
        "release",
        name=f"tpus-release-{accounts.owner}",
        project=accounts.project,
        region=region_near(region),
        description="Releases a stack's machines once its deadline or one of its orders has passed",
        service_account=accounts.path(account),
        source_contents=WORKFLOW.read_text("utf-8-sig"),
        deletion_protection=False,
        labels=labels,
        opts=accounts.opts,
    )
    accounts.made.append(workflow)
    return account, workflow.id
