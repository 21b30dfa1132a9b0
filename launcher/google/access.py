"""How the project is named, the APIs that a base stack turns on, and the permissions that users need, by role."""

import os

# The order in which Pulumi's provider reads them.
PROJECT_VARIABLES = ("GOOGLE_PROJECT", "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
NAME_A_PROJECT = "Name one with `pulumi config set gcp:project PROJECT`, or with: export GOOGLE_CLOUD_PROJECT=PROJECT"
RESTRICTED_REGIONS = {"us-central2": "projects with TPU v4 quota"}  # and whom each is open to

SERVICES = tuple(
    f"{name}.googleapis.com"
    for name in (
        "cloudbilling",
        "cloudresourcemanager",
        "cloudscheduler",
        "compute",
        "iam",
        "iap",
        "run",
        "secretmanager",
        "storage",
        "tpu",
        "workflowexecutions",
        "workflows",
    )
)
GITHUB_SERVICES = ("iamcredentials.googleapis.com", "sts.googleapis.com")

_LIMITS: dict[str, tuple[str, ...]] = {
    "roles/cloudscheduler.admin": ("cloudscheduler.jobs.create", "cloudscheduler.jobs.delete"),
    "roles/workflows.viewer": ("workflows.executions.list",),
    "roles/iam.serviceAccountUser": ("iam.serviceAccounts.actAs",),
}
PERMISSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "tpu": {
        "roles/tpu.admin": ("tpu.nodes.create", "tpu.nodes.delete", "tpu.nodes.get", "tpu.nodes.update"),
        "roles/compute.viewer": ("compute.instances.list", "compute.disks.list"),
        **_LIMITS,
    },
    "gpu": {
        "roles/compute.instanceAdmin.v1": (
            "compute.instances.create",
            "compute.instances.delete",
            "compute.instances.start",
            "compute.instances.setMetadata",
            "compute.instances.getGuestAttributes",
            "compute.disks.create",
            "compute.zoneOperations.list",
        ),
        "roles/tpu.viewer": ("tpu.nodes.list",),
        **_LIMITS,
    },
    "compute": {
        "roles/compute.instanceAdmin.v1": (
            "compute.instances.create",
            "compute.instances.delete",
            "compute.instances.setMetadata",
            "compute.instances.getGuestAttributes",
            "compute.instanceTemplates.create",
            "compute.instanceGroupManagers.create",
            "compute.instanceGroupManagers.delete",
            "compute.resourcePolicies.create",
        ),
        "roles/tpu.viewer": ("tpu.nodes.list",),
        **_LIMITS,
    },
    "watcher": {"roles/run.developer": ("run.jobs.create", "run.jobs.delete")},
    "iap": {"roles/iap.tunnelResourceAccessor": ("iap.tunnelInstances.accessViaIAP",)},
    "base": {
        "roles/serviceusage.serviceUsageAdmin": ("serviceusage.services.enable",),
        "roles/iam.serviceAccountAdmin": ("iam.serviceAccounts.create",),
        "roles/iam.serviceAccountUser": ("iam.serviceAccounts.actAs",),
        "roles/iam.roleAdmin": ("iam.roles.create",),
        "roles/resourcemanager.projectIamAdmin": ("resourcemanager.projects.setIamPolicy",),
        "roles/storage.admin": ("storage.buckets.create",),
        "roles/secretmanager.admin": ("secretmanager.secrets.create",),
        "roles/compute.networkAdmin": ("compute.networks.create", "compute.routers.create"),
        "roles/compute.securityAdmin": ("compute.firewalls.create",),
        "roles/workflows.editor": ("workflows.workflows.create",),
    },
    "github": {"roles/iam.workloadIdentityPoolAdmin": ("iam.workloadIdentityPools.create",)},
}


def default_project() -> str | None:
    """The project in Google's usual variables."""
    return next((os.environ[name] for name in PROJECT_VARIABLES if os.environ.get(name)), None)
