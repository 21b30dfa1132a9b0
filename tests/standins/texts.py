"""Google's error texts, as its users have reported them. A code under 100 is an operation's, not an HTTP status.

The `unknown` kinds stand for the texts that nobody has seen. The codes of `reservation`, of the TPU's `addresses` and
of the VM's `preempted` are guesses, as the reports leave them out.
"""

TPU = {
    "capacity": (
        8,
        'There is no more capacity in the zone "{zone}"; you can try in another zone where Cloud TPU Nodes are '
        "offered (see https://cloud.google.com/tpu/docs/regions) [EID: 0x1f3a]",
    ),
    "reserved capacity": (9, "Insufficient reserved capacity. Contact customer support to increase your reservation."),
    "internal": (13, "an internal error has occurred"),
    "insufficient": (8, "Insufficient capacity"),
    "preempted": (3, "Cloud TPU received a bad request. update is not supported while in state PREEMPTED"),
    "quota": (
        429,
        "Quota limit 'TPUV6EPreemptiblePerProjectPerRegionForTPUAPI' has been exceeded. Limit: 0 in region {region}.",
    ),
    "zone quota": (8, "Quota 'TPUV2sPreemptiblePodPerProjectPerZoneForTPUAPI' exhausted. Limit 32 in zone {zone}"),
    "permission": (
        403,
        'User does not have permission to submit requests for accelerator type "{type}" in location "{zone}".',
    ),
    "not offered": (400, "Cloud TPU received a bad request. the accelerator {type} was not found in zone {zone}"),
    "zone": (403, "Location {zone} is not found or access is unauthorized."),
    "tenant project": (10, "Failed to perform tenant project creation"),
    "reservation": (5, "Reservation not found"),
    "addresses": (8, "You have reached IN_USE_ADDRESSES limit. [EID: 0x1f3a]"),
    "aborted": (10, "The operation was aborted."),
    "internal error": (13, "Internal error encountered."),
    "not ready": (400, "The resource 'projects/p/regions/{region}/subnetworks/tpu-stacks' is not ready"),
    "unknown": (2, "An error that nobody has reported yet."),
    "unknown request": (400, "An error that nobody has reported yet."),
    "unavailable": (503, "The service is currently unavailable."),
}
COMPUTE = {
    "capacity": (
        "ZONE_RESOURCE_POOL_EXHAUSTED",
        "The zone 'projects/{project}/zones/{zone}' does not have enough resources available to fulfill the request.",
    ),
    "quota": ("QUOTA_EXCEEDED", "Quota 'GPUS_ALL_REGIONS' exceeded.  Limit: 0.0 globally."),
    "permission": (403, "Required 'compute.instances.create' permission for 'projects/{project}/zones/{zone}'"),
    "not offered": (400, "Invalid value for field 'resource.machineType': '{type}' does not exist in zone '{zone}'."),
    "preempted": ("PREEMPTED", "Instance failed to start due to preemption."),
    "rate limit": (403, "Rate Limit Exceeded"),
    "addresses": ("QUOTA_EXCEEDED", "Quota 'IN_USE_ADDRESSES' exceeded.  Limit: 8.0 in region {region}."),
    "internal error": ("INTERNAL_ERROR", "Internal error. Please try again or contact Google Support."),
    "not ready": (400, "The resource 'projects/{project}/regions/{region}/subnetworks/tpu-stacks' is not ready"),
    "unknown": ("UNHEARD_OF", "An error that nobody has reported yet."),
    "unknown request": (400, "An error that nobody has reported yet."),
    "unavailable": (503, "The service is currently unavailable."),
}
DISABLED = "{api} has not been used in project 123456789 before or it is disabled. Enable it, then retry."
