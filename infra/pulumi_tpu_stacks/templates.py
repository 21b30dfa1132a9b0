"""The instance templates and workload policies that the stored requests name. They cost nothing."""

import pulumi_gcp as gcp
from pulumi import Resource, ResourceOptions

from launcher.machines import catalog
from launcher.machines.compute import request as bodies
from launcher.machines.requests import Request, Requests
from pulumi_tpu_stacks import network


def create(stored: Requests, opts: ResourceOptions) -> list[Resource]:
    made: list[Resource] = []
    for request in (each for each in stored.zones if "template" in each.body):
        made.append(_template(request, stored.metadata | request.metadata, opts))
        for path in request.body["policies"]:
            name = path.rpartition("/")[2]
            policy = gcp.compute.ResourcePolicy(
                name,
                name=name,
                project=request.cluster.project,
                region=catalog.region_of(request.cluster.zone),
                workload_policy={"type": "HIGH_THROUGHPUT", "accelerator_topology": request.body["topology"]},
                opts=opts,
            )
            made.append(policy)
    return made


def _template(request: Request, metadata: dict[str, str], opts: ResourceOptions) -> Resource:
    """One that a group uses can be neither changed nor deleted, so new metadata goes to the VMs instead."""
    cluster, body, name = request.cluster, request.body["template"], request.body["template_path"].rpartition("/")[2]
    (boot, *data), (card,), (account,) = body["disks"], body["networkInterfaces"], body["serviceAccounts"]
    gpus = [
        gcp.compute.InstanceTemplateGuestAcceleratorArgs(type=gpu["acceleratorType"], count=gpu["acceleratorCount"])
        for gpu in body.get("guestAccelerators", [])
    ]
    boot_disk = boot["initializeParams"] | {"boot": True, "autoDelete": True}
    reservation = body.get("reservationAffinity")
    return gcp.compute.InstanceTemplate(
        name,
        name=name,
        project=cluster.project,
        region=catalog.region_of(cluster.zone),
        machine_type=body["machineType"],
        guest_accelerators=gpus or None,
        scheduling=body["scheduling"],
        reservation_affinity={"type": reservation["consumeReservationType"]} if reservation else None,
        disks=[boot_disk, *data],
        network_interfaces=[network.interface(card)],
        service_account=account,
        tags=body["tags"]["items"],
        labels=request.body["labels"],
        metadata=bodies.metadata(metadata, cluster.kind),
        opts=opts.merge(ResourceOptions(ignore_changes=["metadata"])),
    )
