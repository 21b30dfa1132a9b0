"""What Compute Engine is told to make a template, and a managed group from it."""

import json

from launcher.common import naming
from launcher.google.api import Json
from launcher.google.login import SCOPES
from launcher.machines import catalog_tables, hardware
from launcher.machines.config import ComputeConfig
from launcher.machines.gpu.request import DATA_DEVICE

LONGEST_VM_WAIT, SHORTEST_VM_WAIT = 7200, 90  # seconds for which a single flex-start VM can wait in line
ONE_THREAD_PER_CORE = ("ct6e-standard-8t",)  # Google demands that setting for these, which are never in a group


def topology(config: ComputeConfig) -> str | None:
    """Of each slice. None for GPUs, and for a TPU with one host."""
    if config.kind != "tpu" or config.hosts == config.slices:
        return None
    return catalog_tables.ON_COMPUTE[config.shape.family].topologies[config.shape.chips // config.slices]


def template(config: ComputeConfig, subnetwork: str, account: str, disk_mode: str) -> Json:
    """Its properties, less labels and metadata. A template has no zone, so it names types and disks by name alone."""
    shape, machine_type = config.shape, config.shape.machine_type or ""
    image_project, _, family = (config.image_family or "").partition("/")
    boot = {
        "sourceImage": f"projects/{image_project}/global/images/family/{family}",
        "diskType": hardware.boot_disk_type(shape),
        "diskSizeGb": config.boot_disk_gb,
    }
    data = {"source": config.disk, "mode": disk_mode, "deviceName": DATA_DEVICE, "autoDelete": False}
    card: Json = {"subnetwork": subnetwork, "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}] * config.external_ips}
    body: Json = {
        "machineType": machine_type,
        "scheduling": _scheduling(config),
        "disks": [{"boot": True, "autoDelete": True, "initializeParams": boot}, *[data] * bool(config.disk)],
        "networkInterfaces": [card],
        "serviceAccounts": [{"email": account, "scopes": list(SCOPES)}],  # IAM does the restricting
        "tags": {"items": [naming.WORKER_TAG]},
    }
    if hardware.takes_attached_gpus(machine_type):
        body["guestAccelerators"] = [{"acceleratorType": shape.family, "acceleratorCount": shape.chips // shape.hosts}]
    elif not machine_type.startswith(("a2-", "g2-")):
        card["nicType"] = "GVNIC"
    if config.reserved or config.flex_start:
        affinity = "ANY_RESERVATION" if config.reserved else "NO_RESERVATION"
        body["reservationAffinity"] = {"consumeReservationType": affinity}
    return body


def _scheduling(config: ComputeConfig) -> Json:
    is_pod = topology(config) is not None
    scheduling: Json = {
        "onHostMaintenance": "TERMINATE",
        "provisioningModel": "SPOT" if config.spot else "FLEX_START" if config.flex_start else "STANDARD",
        "preemptible": config.spot,
        "automaticRestart": not config.spot and (is_pod or not config.flex_start),  # a pod heals only with it
    }
    if config.spot:
        scheduling["instanceTerminationAction"] = "STOP" if is_pod else "DELETE"
    if config.flex_start:
        scheduling |= {"instanceTerminationAction": "DELETE", "maxRunDuration": {"seconds": config.run_seconds}}
    return scheduling


def metadata(shared: dict[str, str], kind: str) -> dict[str, str]:
    return shared | {"block-project-ssh-keys": "TRUE"} | ({"install-nvidia-driver": "True"} if kind == "gpu" else {})


def group(name: str, request: Json, policy: str | None, size: int) -> Json:
    """A pod's VMs are made in bulk, so all or none. A group of GPU VMs starts empty, and is filled by a request."""
    body = {
        "name": name,
        "description": json.dumps(request["labels"]),
        "baseInstanceName": f"{name}-###[1]",
        "versions": [{"instanceTemplate": request["template_path"]}],
        "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
        "targetSize": size if policy else 0,
    }
    bulk = {"targetSizePolicy": {"mode": "BULK"}, "resourcePolicies": {"workloadPolicy": policy}}
    return body | bulk if policy else body
