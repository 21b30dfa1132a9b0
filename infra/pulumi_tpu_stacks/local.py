"""Hosts on this computer, with folders as their bucket and their secret store."""

from collections.abc import Mapping

import pulumi
from pulumi import Output, ResourceOptions
from pulumi.dynamic import Resource

from launcher.adapters.resources.hosts import HostsProvider
from launcher.cluster import Cluster
from launcher.common.home import local_bucket
from launcher.common.naming import NAME
from launcher.common.records import encode
from launcher.machines.config import ComputeConfig
from launcher.machines.planned import planned_cluster
from pulumi_tpu_stacks import context
from pulumi_tpu_stacks.previous_state import PreviousState
from pulumi_tpu_stacks.records import LeaseResource, Meter, choose_lease, deferred_property


class Hosts(Resource, module=NAME, name="LocalHosts"):
    def __init__(self, cluster: Cluster, opts: ResourceOptions) -> None:
        terms = encode(cluster).decode()
        props = {"folder": cluster.name, "count": len(cluster.hosts), "lease": cluster.lease.id, "terms": terms}
        super().__init__(HostsProvider(), "hosts", props | deferred_property(), opts)


def create(config: ComputeConfig, settings: Mapping[str, str], opts: ResourceOptions) -> Output[Cluster]:
    lease = choose_lease(config, PreviousState(), local_bucket())
    cluster = planned_cluster(config, pulumi.get_stack(), context.owner(), lease)
    hosts = Hosts(cluster, opts.merge(ResourceOptions(depends_on=[LeaseResource(cluster, settings, opts)])))
    return Meter(cluster, [hosts.id], opts).cluster_with_addresses
