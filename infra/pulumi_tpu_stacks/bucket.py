"""The base's bucket, and who may use which part of it."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass

import pulumi
import pulumi_gcp as gcp
from pulumi import Output, Resource, ResourceOptions

from launcher.bucket import requests_bucket_name
from launcher.common.naming import OWNER_LABEL
from launcher.machines.config import BaseConfig
from launcher.machines.settings import refuse
from pulumi_tpu_stacks.accounts import Account
from pulumi_tpu_stacks.existing import find, is_from_failed_first_update
from pulumi_tpu_stacks.previous_state import PreviousState

KEEP = ResourceOptions(protect=True)


@dataclass(frozen=True)
class BucketPlan:
    name: str
    region: str
    is_ours: bool = True
    takes_conditions: bool = True  # only a bucket with uniform access can limit a grant to some objects


def plan_bucket(project: str, owner: str, config: BaseConfig, state: PreviousState) -> BucketPlan:
    ours = state.get("Bucket", "bucket").get("name")
    digest = hashlib.sha256(f"{project}/{owner}".encode()).hexdigest()[:12]  # names are shared by all of Google Cloud
    name = config.bucket or ours or f"tpus-{config.region}-{digest}"
    found = None if name == ours else find("bucket", name, lambda: gcp.storage.get_bucket(name, project))
    if not found or not found.location or is_from_failed_first_update(found.labels, owner, state):
        return BucketPlan(name, config.region)
    location = found.location.lower()
    if re.search(r"-.*\d", location) and location != config.region:
        refuse(
            "region",
            f"bucket {name} is in {location}, so every checkpoint would cross regions. Did you mean {location}?",
        )
    if location != config.region:
        pulumi.log.warn(f"Bucket {name} is in {found.location}, not in {config.region}, so Google may bill transfers.")
    return BucketPlan(name, config.region, is_ours=False, takes_conditions=bool(found.uniform_bucket_level_access))


class Bucket:
    def __init__(
        self, plan: BucketPlan, project: str, labels: dict[str, str], opts: ResourceOptions, grants: str = ""
    ) -> None:
        """`grants` begins the Pulumi names of its grants."""
        self.plan, self.opts, self.grants = plan, opts, grants
        self.made: list[Resource] = []
        self.name = Output.from_input(plan.name)
        if plan.is_ours:
            bucket = gcp.storage.Bucket(
                "bucket",
                name=plan.name,
                project=project,
                location=plan.region.upper(),
                uniform_bucket_level_access=True,
                public_access_prevention="enforced",
                force_destroy=False,
                # By default Google bills every deleted object for another week, and checkpoints rotate all day.
                soft_delete_policy={"retention_duration_seconds": 0},
                # The slices of an upload that was killed are billed until it is aborted, and show in no listing.
                lifecycle_rules=[{"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 7}}],
                labels=labels,
                # An update would replace all of the bucket's rules, also those that its users have added.
                opts=opts.merge(KEEP).merge(ResourceOptions(ignore_changes=["lifecycleRules"])),
            )
            self.made.append(bucket)
            self.name = bucket.name

    def grant(self, account: Account, role: str, folders: Collection[str] = ()) -> None:
        """The grant covers only the objects in `folders`, if any, where the bucket allows that. {x} is any name."""
        objects = f"projects/_/buckets/{self.plan.name}/objects"
        expression = " || ".join(
            f'resource.name.extract("/objects/{folder}/") != ""'
            if "{" in folder
            else f'resource.name.startsWith("{objects}/{folder}/")'
            for folder in folders
        )
        condition = gcp.storage.BucketIAMMemberConditionArgs(title="tpu-stacks records", expression=expression)
        member = gcp.storage.BucketIAMMember(
            f"{self.grants}{account.purpose}-{role.removeprefix('roles/')}",
            bucket=self.name,
            role=role,
            member=account.member,
            condition=condition if folders and self.plan.takes_conditions else None,
            opts=self.opts,
        )
        self.made.append(member)


def requests_bucket(
    plan: BucketPlan, project: str, labels: dict[str, str], state: PreviousState, opts: ResourceOptions
) -> Bucket:
    """Holds all that a watcher trusts: the requests for machines, the queues and its own code. Hosts get no role on it.

    Bases that share a data bucket share this one too, and the first of them owns it.
    """
    name = requests_bucket_name(f"gs://{plan.name}")
    bucket = Bucket(BucketPlan(name, plan.region, is_ours=False), project, labels, opts, grants="requests-")
    if state.get("Bucket", "requests").get("name") != name:
        found = find("bucket", name, lambda: gcp.storage.get_bucket(name, project))
        if found and found.location and not is_from_failed_first_update(found.labels, labels[OWNER_LABEL], state):
            return bucket
    made = gcp.storage.Bucket(
        "requests",
        name=name,
        project=project,
        location=plan.region.upper(),
        uniform_bucket_level_access=True,
        public_access_prevention="enforced",
        force_destroy=True,  # every `up` writes its requests anew
        soft_delete_policy={"retention_duration_seconds": 0},  # beats are rewritten all day
        labels=labels,
        opts=opts,
    )
    bucket.name, bucket.made = made.name, [made]
    return bucket
