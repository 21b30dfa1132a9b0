"""A TPU or a VM that someone else made. No resource stands for it, so no Pulumi command can change it."""

from collections.abc import Mapping

from pulumi import Output, ResourceOptions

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
    before = ground.declare(cluster, settings, [Request(cluster=cluster, body={})], {})
    return Meter(cluster, [], opts.merge(ResourceOptions(depends_on=before))).cluster_with_addresses
