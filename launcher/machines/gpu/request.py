"""What Compute Engine is told to make a GPU VM and its boot disk, less the host's name and metadata."""

import math
from datetime import UTC, datetime

from launcher.common import naming
from launcher.google.api import Json
from launcher.google.login import SCOPES
from launcher.machines import hardware
from launcher.machines.catalog_tables import WITH_LOCAL_SSD
from launcher.machines.config import ComputeConfig

DATA_DEVICE = "persist"  # the name under which a host sees the config's `disk`


def disk(config: ComputeConfig, zone_path: str) -> Json:
    image_project, _, family = (config.image_family or "").partition("/")
    return {
        "sourceImage": f"projects/{image_project}/global/images/family/{family}",
        "description": f"From {config.image_family}",
        "type": f"{zone_path}/diskTypes/{hardware.boot_disk_type(config.shape)}",
        "sizeGb": config.boot_disk_gb,
    }


def instance(
    config: ComputeConfig,
    zone_path: str,
    subnetwork: str,
    account: str,
    data_disk: tuple[str, str],
    deadline: float | None,
) -> Json:
    shape, machine_type = config.shape, config.shape.machine_type or ""
    card: Json = {"subnetwork": subnetwork, "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}] * config.external_ips}
    body: Json = {
        "machineType": f"{zone_path}/machineTypes/{machine_type}",
        "scheduling": _scheduling(config, deadline),
        "disks": [{"source": data_disk[0], "mode": data_disk[1], "deviceName": DATA_DEVICE}] if config.disk else [],
        "networkInterfaces": [card],
        "serviceAccounts": [{"email": account, "scopes": list(SCOPES)}],  # IAM does the restricting
        "tags": {"items": [naming.WORKER_TAG]},
    }
    if hardware.takes_attached_gpus(machine_type):
        gpu_type, count = f"{zone_path}/acceleratorTypes/{shape.family}", shape.chips // shape.hosts
        body["guestAccelerators"] = [{"acceleratorType": gpu_type, "acceleratorCount": count}]
    elif not machine_type.startswith(("a2-", "g2-")):
        card["nicType"] = "GVNIC"  # the newer machine types take no other
    if config.reserved:
        body["reservationAffinity"] = {"consumeReservationType": "ANY_RESERVATION"}
    return body


def _scheduling(config: ComputeConfig, deadline: float | None) -> Json:
    scheduling: Json = {
        "onHostMaintenance": "TERMINATE",
        "provisioningModel": "SPOT" if config.spot else "STANDARD",
        "preemptible": config.spot,
        "automaticRestart": not config.spot,
    }
    if config.spot or deadline:
        scheduling["instanceTerminationAction"] = "STOP"
    if deadline:  # an instant, unlike a run duration, does not start again with the VM
        scheduling["terminationTime"] = datetime.fromtimestamp(math.ceil(deadline), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if (config.shape.machine_type or "").startswith(WITH_LOCAL_SSD):
            scheduling["onInstanceStopAction"] = {"discardLocalSsd": True}
    return scheduling


def metadata(shared: dict[str, str], index: int) -> dict[str, str]:
    """Google sets the host's number on a TPU's workers, and hosts read it under the same name on a VM."""
    return shared | {
        "agent-worker-number": str(index),
        "install-nvidia-driver": "True",
        "block-project-ssh-keys": "TRUE",
    }
