"""A plain TPU node, which is created at once or not at all."""

from collections.abc import Mapping

import pulumi_gcp as gcp
from pulumi import CustomTimeouts, Output, ResourceOptions

from launcher.cluster import Cluster
from launcher.machines import tpu_api
from launcher.machines.config import ComputeConfig
from pulumi_tpu_stacks.placement import Placement
from pulumi_tpu_stacks.records import Meter, defers_machines, record_creation

REWORDED = ["networkConfig", "networkConfigs", "serviceAccount", "tags", "dataDisks"]


def create(config: ComputeConfig, settings: Mapping[str, str], opts: ResourceOptions) -> Output[Cluster]:
    placement = Placement(config, settings, "V2Vm", opts)
    cluster = placement.cluster
    if defers_machines():
        return placement.meter_without_machines()
    path = tpu_api.path_of(cluster.project, cluster.zone, cluster.name)
    return Meter(cluster, [_node(placement, path)], opts).cluster_with_addresses


def _node(placement: Placement, path: str) -> Output[str]:
    cluster, request = placement.cluster, placement.request
    account, tier = request["node"]["service_account"], request["tier"]
    args = request["node"] | {
        "service_account": {"email": account["email"], "scopes": account["scope"]},
        "data_disks": request["node"]["data_disks"] or None,
        "scheduling_config": None if tier == "on-demand" else {tier: True},
    }
    timeouts = CustomTimeouts(create=f"{tpu_api.OPERATION_TIMEOUT // 60}m")
    name, opts = placement.declare(
        "V2Vm", "tpu", path, REWORDED, custom_timeouts=timeouts, **placement.machine_options()
    )
    node = gcp.tpu.V2Vm(
        name,
        name=cluster.name,
        project=cluster.project,
        zone=cluster.zone,
        labels=request["labels"],
        metadata=placement.metadata,
        opts=opts,
        **args,
    )
    record_creation(cluster, [node])
    return node.id
