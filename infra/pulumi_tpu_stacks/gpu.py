"""GPU VMs on Compute Engine: the requests that recovery would send, in the words of Pulumi's provider."""

from collections.abc import Mapping

import pulumi_gcp as gcp
from pulumi import Output, ResourceOptions

from launcher.cluster import Cluster, Host
from launcher.machines.config import ComputeConfig
from launcher.machines.gpu import request as bodies
from launcher.machines.gpu.machines import GpuMachines
from pulumi_tpu_stacks import network
from pulumi_tpu_stacks.placement import Placement
from pulumi_tpu_stacks.records import Meter, defers_machines, record_creation

# Google would stop the VM to apply these. Replacing it costs the same, and a preview shows it for what it is.
DISRUPTIVE = ["machineType", "scheduling", "serviceAccount"]
REWORDED = [
    *("tags", "bootDisk", "attachedDisks", "networkInterfaces", "guestAccelerators"),
    *("scheduling", "serviceAccount", "reservationAffinity"),
]


def create(config: ComputeConfig, settings: Mapping[str, str], opts: ResourceOptions) -> Output[Cluster]:
    placement = Placement(config, settings, "Instance", opts)
    if defers_machines():  # disks that a release left keep their files, and get new VMs
        path = GpuMachines(placement.cluster).path
        hosts = [host for host in placement.cluster.hosts if placement.exists(path(host.name, "disks"))]
        return placement.meter_without_machines([_boot_disk(placement, host) for host in hosts])
    vms = [_vm(placement, host, _boot_disk(placement, host)) for host in placement.cluster.hosts]
    record_creation(placement.cluster, vms)
    return Meter(placement.cluster, [vm.id for vm in vms], opts).cluster_with_addresses


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]


def _boot_disk(placement: Placement, host: Host) -> gcp.compute.Disk:
    """A resource of its own, because a new deadline replaces the VM, and that must not erase its disk."""
    cluster, body = placement.cluster, placement.request["disk"]
    path = GpuMachines(cluster).path(host.name, "disks")
    name, opts = placement.declare("Disk", f"host-{host.index}", path, ["image"], depends_on=placement.prerequisites)
    # An image family reads back as whichever image was its newest, so only the description shows a change of family.
    if placement.state.get("Disk", name).get("description") == body["description"]:
        opts = opts.merge(ResourceOptions(ignore_changes=["image"]))
    return gcp.compute.Disk(
        name,
        name=host.name,
        project=cluster.project,
        zone=cluster.zone,
        image=body["sourceImage"],
        description=body["description"],
        type=_last_part(body["type"]),
        size=body["sizeGb"],
        labels=body["labels"],
        opts=opts,
    )


def _vm(placement: Placement, host: Host, disk: gcp.compute.Disk) -> gcp.compute.Instance:
    cluster, body = placement.cluster, placement.request["instance"]
    (card,), (account,) = body["networkInterfaces"], body["serviceAccounts"]
    gpus = [
        gcp.compute.InstanceGuestAcceleratorArgs(type=_last_part(gpu["acceleratorType"]), count=gpu["acceleratorCount"])
        for gpu in body.get("guestAccelerators", [])
    ]
    reservation = body.get("reservationAffinity")
    options = placement.machine_options(DISRUPTIVE, ignore=["scratchDisks"])
    name, opts = placement.declare(
        "Instance", f"host-{host.index}", GpuMachines(cluster).path(host.name), REWORDED, **options
    )
    return gcp.compute.Instance(
        name,
        name=host.name,
        project=cluster.project,
        zone=cluster.zone,
        machine_type=_last_part(body["machineType"]),
        guest_accelerators=gpus or None,
        scheduling=body["scheduling"],
        reservation_affinity={"type": reservation["consumeReservationType"]} if reservation else None,
        desired_status="RUNNING",
        boot_disk={"source": disk.id, "auto_delete": False},
        attached_disks=body["disks"] or None,
        network_interfaces=[network.interface(card)],
        service_account=account,
        tags=body["tags"]["items"],
        labels=body["labels"],
        metadata=bodies.metadata(placement.metadata, host.index),
        opts=opts,
    )
