"""A TPU or a VM that someone else made. No resource stands for it, so no Pulumi command can change it."""

from collections.abc import Mapping

import pulumi
from pulumi import Output, ResourceOptions

from launcher.base_output import Base
from launcher.bucket import open_bucket
from launcher.cluster import Cluster
from launcher.common.errors import StackNotUp, Unavailable
from launcher.machines import lifecycle
from launcher.machines.config import ComputeConfig
from launcher.machines.existing import ExistingMachine
from launcher.machines.requests import Request
from launcher.machines.settings import refuse
from pulumi_tpu_stacks.groundwork import Groundwork
from pulumi_tpu_stacks.records import Meter, defers_machines


def create(config: ComputeConfig, settings: Mapping[str, str], opts: ResourceOptions) -> Output[Cluster]:
    ground = Groundwork(config, "", opts)
    cluster = ground.cluster_in(config.zones[0])
    used = lifecycle.published(cluster.store, cluster.owner) if ground.earlier else None
    if used and (used.name, used.zone) != (cluster.name, cluster.zone):
        refuse("existing", f"the stack is up on {used.name}, so first run: pulumi destroy -s {cluster.stack}")
    try:
        if config.bucket:
            open_bucket(cluster.store).items("stacks/")
    except Unavailable as error:
        refuse("bucket", f"it must exist, and you must be able to use it. {error}")
    try:
        ExistingMachine(cluster).check(config)
    except StackNotUp:
        can_be_awaited = defers_machines() or (ground.earlier and ground.earlier.id == ground.lease.id)
        if not can_be_awaited:
            raise
    if cluster.watcher and not ground.earlier:
        _warn_of_foreign_account(ExistingMachine(cluster), ground.base)
    before = ground.declare(cluster, settings, [Request(cluster=cluster, body={})], {})
    return Meter(cluster, [], opts.merge(ResourceOptions(depends_on=before))).cluster_with_addresses


def _warn_of_foreign_account(machine: ExistingMachine, base: Base) -> None:
    """Setting a VM's metadata takes the right to act as its account, which only that account's owner should grant."""
    account, _ = machine.account(machine.described() or {})
    if not machine.is_node and account not in ("", base.worker_account):
        pulumi.log.warn(
            f"The cloud watcher can add its SSH key to {machine.cluster.name} only if it may act as {account}. "
            f"Unless that is granted, set watcher to false, or have its owner run: gcloud iam service-accounts "
            f"add-iam-policy-binding {account} --member=serviceAccount:{base.watcher_account} "
            "--role=roles/iam.serviceAccountUser"
        )
