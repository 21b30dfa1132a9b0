"""A TPU node, which is created at once or not at all, or a request that waits in line for one."""

import asyncio
import json
from collections.abc import Mapping

import pulumi
import pulumi_gcp as gcp
from pulumi import CustomTimeouts, Output, ResourceOptions
from pulumi.dynamic import Resource

from launcher.adapters.resources.queued import QueuedProvider
from launcher.cluster import Cluster
from launcher.common.naming import NAME
from launcher.machines import tpu_api
from launcher.machines.config import ComputeConfig
from launcher.machines.tpu import queue
from pulumi_tpu_stacks import context
from pulumi_tpu_stacks.guest.settings import BOOT
from pulumi_tpu_stacks.placement import Placement
from pulumi_tpu_stacks.records import Meter, defers_machines, record_creation

DISK_DEVICE = "/dev/disk/by-id/google-persistent-disk-1"
REWORDED = ["networkConfig", "networkConfigs", "serviceAccount", "tags", "dataDisks"]


def create(config: ComputeConfig, settings: Mapping[str, str], opts: ResourceOptions) -> Output[Cluster]:
    placement = Placement(config, settings, "QueuedResource" if config.queued else "V2Vm", DISK_DEVICE, opts)
    cluster = placement.cluster
    if defers_machines():
        return placement.meter_without_machines()
    path = tpu_api.path_of(cluster.project, cluster.zone, cluster.name, config.queued)
    made = _queued_node(placement, path) if config.queued else _node(placement, path)
    return Meter(cluster, [made], opts).cluster_with_addresses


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


class QueuedResource(Resource, module=NAME, name="QueuedResource"):
    """It only files the request, so it is in the state from the start and `destroy` always finds it."""

    def __init__(self, placement: Placement, path: str) -> None:
        request = placement.request
        props = {
            "path": path,
            "zone": placement.cluster.zone,
            "node": json.dumps(request["node"], sort_keys=True),
            "tier": request["tier"],
            "labels": request["labels"],
            "boot": placement.metadata[BOOT],
            "metadata": placement.metadata,
            "seconds": request["queue_seconds"],
        }
        opts = placement.opts.merge(ResourceOptions(depends_on=placement.prerequisites))
        super().__init__(QueuedProvider(), "tpu", props, opts)


def _queued_node(placement: Placement, path: str) -> Output[str]:
    """The program does the waiting, since it can show progress and Ctrl-C reaches it."""
    seconds, deadline = placement.request["queue_seconds"], placement.cluster.lease.deadline

    async def wait(request_id: str) -> str:
        loop = asyncio.get_running_loop()
        if not pulumi.runtime.is_dry_run():
            with context.plain_errors():
                await asyncio.to_thread(
                    queue.wait, path, seconds, deadline, lambda text: loop.call_soon_threadsafe(pulumi.log.info, text)
                )
        return request_id

    return QueuedResource(placement, path).id.apply(wait)
