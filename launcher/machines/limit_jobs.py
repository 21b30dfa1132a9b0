"""Where the Cloud Scheduler jobs that hold a stack's limits run, and what they are called."""

from launcher.cluster import Cluster
from launcher.common.naming import machine_name

# Many regions with accelerators lack Cloud Scheduler or Workflows. These three have both.
REGIONS = ("us-central1", "europe-west1", "asia-southeast1")


def region_near(place: str) -> str:
    """`place` is a region or a zone."""
    continent = place.partition("-")[0]
    return next((region for region in REGIONS if region.startswith(f"{continent}-")), REGIONS[0])


def job_name(cluster: Cluster, purpose: str) -> str:
    """The lease is in the name, so that an old lease's retries end before a new one's machine takes the same name."""
    return f"{machine_name(cluster.stack, cluster.owner)}-{cluster.lease.id}-{purpose}"


STOP_VM = "compute.instances.stop"
DELETE_VM = "compute.instances.delete"
DELETE_GROUP = "compute.instanceGroupManagers.delete"

DELETE_TPU = "tpu.nodes.delete"  # it also covers queued requests
