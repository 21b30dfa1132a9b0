"""A read-only identity that one repository's GitHub Actions log in as, with no stored key."""

import pulumi_gcp as gcp
from pulumi import Input, Output

from pulumi_tpu_stacks import context
from pulumi_tpu_stacks.accounts import Accounts
from pulumi_tpu_stacks.bucket import Bucket

VIEWER_ROLES = (
    "roles/cloudscheduler.viewer",
    "roles/compute.viewer",
    "roles/iam.securityReviewer",
    "roles/iam.workloadIdentityPoolViewer",
    "roles/run.viewer",
    "roles/secretmanager.viewer",  # names, never values
    "roles/serviceusage.serviceUsageViewer",
    "roles/tpu.viewer",
    "roles/workflows.viewer",
)
RECORDS = ("costs", "leases", "runs/{run}/events", "stacks", "summaries")  # not code, logs or checkpoints


def previewer(accounts: Accounts, bucket: Bucket, repository: str | None) -> tuple[Input[str], Input[str]]:
    """The account's address and the provider's name, which the workflow needs. Both are empty without a repository."""
    if not repository:
        return "", ""
    account = accounts.create("preview", f"Read-only previews from {repository}"[:100])
    for role in VIEWER_ROLES:
        accounts.grant(account, role)
    bucket.grant(account, "roles/storage.legacyBucketReader")
    bucket.grant(account, "roles/storage.objectViewer", RECORDS)

    pool = gcp.iam.WorkloadIdentityPool(
        "github", project=accounts.project, workload_identity_pool_id=f"tpus-{accounts.owner}", opts=accounts.opts
    )
    provider = gcp.iam.WorkloadIdentityPoolProvider(
        "github",
        project=accounts.project,
        workload_identity_pool_id=pool.workload_identity_pool_id,
        workload_identity_pool_provider_id="github",
        oidc={"issuer_uri": "https://token.actions.githubusercontent.com"},
        attribute_mapping={"google.subject": "assertion.sub", "attribute.repository": "assertion.repository"},
        attribute_condition=f'assertion.repository == "{repository}"',
        opts=accounts.opts,
    )
    login = gcp.serviceaccount.IAMMember(
        "github-logs-in",
        service_account_id=accounts.path(account),
        role="roles/iam.workloadIdentityUser",
        member=Output.format("principalSet://iam.googleapis.com/{}/attribute.repository/{}", pool.name, repository),
        opts=accounts.opts,
    )
    accounts.made += [pool, provider, login]

    state = context.backend().id
    if state.startswith("gs://"):
        reads_state = gcp.storage.BucketIAMMember(
            "preview-reads-state",
            bucket=state.split("/")[2],
            role="roles/storage.objectViewer",
            member=account.member,
            opts=accounts.opts,
        )
        accounts.made.append(reads_state)
    return account.email, provider.name
