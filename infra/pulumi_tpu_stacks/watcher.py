"""The cloud watcher: its account, secret and subnet in the base, and a Cloud Run job in each stack of machines."""

from __future__ import annotations  # so that a TPU stack does not spend a second on loading gcp.compute

from pathlib import Path

import pulumi_gcp as gcp
from pulumi import Input, Output, Resource, ResourceOptions

import launcher.cloud_watcher
from launcher.base_output import Base
from launcher.bucket import requests_bucket_name
from launcher.cluster import INSIDE_VARIABLE, Cluster
from launcher.common import naming
from launcher.cost.watcher_time import MEMORY_MIB, VCPUS
from pulumi_tpu_stacks.accounts import Account, Accounts
from pulumi_tpu_stacks.bucket import Bucket
from pulumi_tpu_stacks.network import WATCHER_RANGE

IMAGE = "python:3.12-slim"  # the Python that launcher/cloud_watcher/requirements.lock is for
BOOTSTRAP = Path(launcher.cloud_watcher.__file__).with_name("bootstrap.py")
LONGEST_EXECUTION = 168 * 3600  # seconds; Cloud Run's limit, after which the check starts another

# Google cannot narrow these to one stack's machines. Changing a machine is how a watcher adds its SSH key.
_VERBS = {
    "tpu.nodes": "create delete get list update",
    "tpu.operations": "get",
    "compute.instances": "create delete get list start stop resume getGuestAttributes "
    "setLabels setMetadata setServiceAccount setTags",
    "compute.disks": "create delete get list setLabels use useReadOnly",
    "compute.instanceGroupManagers": "create delete get list update",
    "compute.instanceGroups": "create delete",
    "compute.instanceTemplates": "useReadOnly",
    "compute.resourcePolicies": "use",
    "compute.images": "useReadOnly",
    "compute.subnetworks": "use useExternalIp",
    "compute.zoneOperations": "get list",
    "cloudscheduler.jobs": "delete get",
}
PERMISSIONS = [f"{kind}.{verb}" for kind, verbs in _VERBS.items() for verb in verbs.split()]


def create_account(accounts: Accounts, worker: Account, bucket: Bucket, requests: Bucket) -> Account:
    """It can change neither its own code nor the requests for machines, and can give machines no account but theirs."""
    account = accounts.create("watcher", "Recovers and tears down tpu-stacks runs")
    role = accounts.custom_role("watch-runs", "tpusWatch", "Replace and release machines", PERMISSIONS)
    accounts.grant(account, role, "watches")
    attaches = gcp.serviceaccount.IAMMember(
        "watcher-attaches-worker",
        service_account_id=accounts.path(worker),
        role="roles/iam.serviceAccountUser",
        member=account.member,
        opts=accounts.opts,
    )
    accounts.made.append(attaches)
    bucket.grant(account, "roles/storage.objectUser")
    requests.grant(account, "roles/storage.objectViewer")
    requests.grant(account, "roles/storage.objectUser", ["queues", "reports"])
    return account


def create_notify_secret(accounts: Accounts, watcher: Account, limits: Account, labels: dict[str, str]) -> Output[str]:
    """`train --notify` adds a version for its run. The check reads it to say that the watcher cannot start."""
    secret = gcp.secretmanager.Secret(
        "notify",
        project=accounts.project,
        secret_id=f"tpus-notify-{accounts.owner}",
        replication={"auto": {}},
        labels=labels,
        opts=accounts.opts,
    )
    accounts.made.append(secret)
    for account, role in ((watcher, "secretAccessor"), (watcher, "secretVersionManager"), (limits, "secretAccessor")):
        access = gcp.secretmanager.SecretIamMember(
            f"notify-{account.purpose}-{role}",
            project=accounts.project,
            secret_id=secret.secret_id,
            role=f"roles/secretmanager.{role}",
            member=account.member,
            opts=accounts.opts,
        )
        accounts.made.append(access)
    return Output.format("projects/{}/secrets/{}", accounts.project, secret.secret_id)


def create_subnet(
    name: str, project: str, network: Input[str], region: str, opts: ResourceOptions
) -> tuple[gcp.compute.Subnetwork, Resource]:
    """In a region that has Cloud Run, with the rule that lets SSH in from it, whatever `sshSourceRanges` says."""
    subnet = gcp.compute.Subnetwork(
        "subnet-watcher",
        name=f"{name}-watcher",
        project=project,
        region=region,
        network=network,
        ip_cidr_range=WATCHER_RANGE,
        opts=opts.merge(ResourceOptions(delete_before_replace=True)),
    )
    rule = gcp.compute.Firewall(
        "ssh-from-watcher",
        name=f"{name}-watcher",
        project=project,
        network=network,
        source_ranges=[WATCHER_RANGE],
        target_tags=[naming.WORKER_TAG],
        allows=[{"protocol": "tcp", "ports": ["22"]}],
        opts=opts,
    )
    return subnet, rule


def create_job(cluster: Cluster, base: Base, opts: ResourceOptions) -> Resource:
    """It bills only while it runs. Only traffic to the hosts goes through the network, so it needs no NAT."""
    assert cluster.watcher
    container: gcp.cloudrunv2.JobTemplateTemplateContainerArgsDict = {
        "image": IMAGE,
        "commands": ["python", "-c", BOOTSTRAP.read_text()],
        "args": [requests_bucket_name(cluster.store), cluster.store, cluster.owner],
        "envs": [{"name": INSIDE_VARIABLE, "value": "1"}],
        "resources": {"limits": {"cpu": str(VCPUS), "memory": f"{MEMORY_MIB}Mi"}},
    }
    return gcp.cloudrunv2.Job(
        "watcher",
        name=cluster.watcher.job.rpartition("/")[2],
        project=base.project,
        location=base.limits_region,
        deletion_protection=False,
        labels=naming.labels(cluster.stack, cluster.owner),
        template={
            "template": {
                "service_account": base.watcher_account,
                "timeout": f"{LONGEST_EXECUTION}s",
                "max_retries": 0,
                "containers": [container],
                "vpc_access": {
                    "egress": "PRIVATE_RANGES_ONLY",
                    "network_interfaces": [{"network": base.network, "subnetwork": base.watcher_subnetwork}],
                },
            }
        },
        opts=opts,
    )
