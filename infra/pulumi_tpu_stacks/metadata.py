"""What a cloud host finds in its metadata: keys, the startup script, and the settings that `guest/` reads."""

import json
from collections.abc import Mapping

import pulumi_gcp as gcp

from launcher.cluster import Cluster
from launcher.machines import endpoints
from launcher.machines.cloud import cloud_machines
from launcher.machines.config import ComputeConfig
from launcher.machines.gpu.request import DATA_DEVICE
from launcher.machines.kinds import full_kind
from launcher.machines.settings import refuse
from launcher.ssh import identity
from pulumi_tpu_stacks import startup
from pulumi_tpu_stacks.guest import settings


def entries(cluster: Cluster, config: ComputeConfig, before: Mapping[str, str]) -> dict[str, str]:
    """`before` is the metadata in Pulumi's state."""
    disk_path, disk_mode = cloud_machines(cluster).data_disk(config)
    boot: settings.Boot = {
        "user": cluster.user,
        "family": config.shape.family,
        "disk": config.disk,
        "device": f"/dev/disk/by-id/google-{'persistent-disk-1' if full_kind(config) == 'tpu' else DATA_DEVICE}",
        "writable": bool(config.disk) and disk_mode == "READ_WRITE",
        "bucket": cluster.store.removeprefix("gs://") if config.mount_bucket else None,
    }
    idle: settings.Idle = {
        "user": cluster.user,
        "store": cluster.store,
        "lease": cluster.lease.id,
        "minutes": config.idle_minutes,
        "hosts": config.hosts,
    }
    if config.slices > 1:
        idle["slices"] = config.slices
    if full_kind(config) != config.kind:
        idle["by_name"] = True
    if cluster.candidates:
        idle["place"] = cluster.place
    values = {
        "ssh-keys": before.get("ssh-keys") or endpoints.with_key("", cluster.user, identity.public_key()),
        "enable-oslogin": "FALSE",
        "enable-guest-attributes": "TRUE",
        "startup-script": startup.script(),
        settings.BOOT: json.dumps(boot),
        settings.IDLE: json.dumps(idle),
    }
    if config.queued:
        race: settings.Race = {"store": cluster.store, "lease": cluster.lease.id, "place": cluster.place}
        values[settings.RACE] = json.dumps(race)
    if config.disk and json.loads(before.get(settings.BOOT, "{}")).get("disk") == config.disk:
        values[settings.UNUSED_DISK] = before.get(settings.UNUSED_DISK, "no")
    elif config.disk:
        values[settings.UNUSED_DISK] = _is_disk_unused(cluster, config.disk, disk_path)
    return values


def _is_disk_unused(cluster: Cluster, name: str, path: str) -> str:
    """A disk that was made empty and never attached cannot hold data."""
    try:
        disk = gcp.compute.get_disk(name=name, project=cluster.project, zone=cluster.zone)
    except Exception as error:  # the SDK raises nothing narrower
        refuse("disk", f"{path} cannot be read: {' '.join(str(error).split())} Check its name and zone.")
    past = (disk.last_attach_timestamp, disk.image, disk.snapshot, disk.source_disk, disk.source_storage_object)
    return "no" if any((*past, disk.source_instant_snapshot)) else "yes"
