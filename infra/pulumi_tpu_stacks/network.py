"""The machines' private network. From outside, only SSH is let in."""

from __future__ import annotations  # so that a TPU stack does not spend a second on loading gcp.compute

import ipaddress
from typing import Any

import pulumi_gcp as gcp
from pulumi import Input, Resource, ResourceOptions

from launcher.common.naming import WORKER_TAG

ADDRESSES = ipaddress.IPv4Network("10.64.0.0/10")
HOME_RANGE, *GUEST_RANGES = map(str, ADDRESSES.subnets(new_prefix=20))  # 4,092 hosts each
WATCHER_RANGE = "10.63.240.0/20"  # Cloud Run takes an address from here for each cloud watcher
IAP_RANGE = "35.235.240.0/20"


def interface(card: dict[str, Any]) -> Any:
    """A network interface of a stored request, in the words of Pulumi's provider, for a VM or a template."""
    external: list[dict[str, str]] = [{}] * len(card["accessConfigs"])
    return {"subnetwork": card["subnetwork"], "nic_type": card.get("nicType"), "access_configs": external}


def firewall(
    name: str, project: str, network: Input[str], ssh_ranges: tuple[str, ...], opts: ResourceOptions
) -> list[Resource]:
    ssh = gcp.compute.Firewall(
        "ssh",
        name=f"{name}-ssh",
        project=project,
        network=network,
        source_ranges=sorted({*ssh_ranges, IAP_RANGE}),
        target_tags=[WORKER_TAG],
        allows=[{"protocol": "tcp", "ports": ["22"]}],
        opts=opts,
    )
    inside = gcp.compute.Firewall(
        "between-hosts",
        name=f"{name}-hosts",
        project=project,
        network=network,
        source_ranges=[str(ADDRESSES)],
        source_tags=[WORKER_TAG],
        target_tags=[WORKER_TAG],
        allows=[{"protocol": protocol} for protocol in ("tcp", "udp", "icmp")],
        opts=opts,
    )
    return [ssh, inside]


def subnet(
    name: str, project: str, network: Input[str], region: str, addresses: str, nat: bool, opts: ResourceOptions
) -> tuple[gcp.compute.Subnetwork, list[Resource]]:
    """A subnet, and all that was made for it. With `nat`, hosts that have no external address can reach out."""
    replace = opts.merge(ResourceOptions(delete_before_replace=True))
    made = gcp.compute.Subnetwork(
        f"subnet-{region}",
        name=name,
        project=project,
        region=region,
        network=network,
        ip_cidr_range=addresses,
        private_ip_google_access=True,
        opts=replace,
    )
    if not nat:
        return made, [made]
    router = gcp.compute.Router(
        f"router-{region}", name=name, project=project, region=region, network=network, opts=replace
    )
    gateway = gcp.compute.RouterNat(
        f"nat-{region}",
        name=name,
        project=project,
        region=region,
        router=router.name,
        nat_ip_allocate_option="AUTO_ONLY",
        source_subnetwork_ip_ranges_to_nat="LIST_OF_SUBNETWORKS",
        subnetworks=[{"name": made.id, "source_ip_ranges_to_nats": ["ALL_IP_RANGES"]}],
        enable_dynamic_port_allocation=True,  # package installs open more connections than the fixed 64 ports allow
        enable_endpoint_independent_mapping=False,
        opts=replace,
    )
    return made, [made, router, gateway]
