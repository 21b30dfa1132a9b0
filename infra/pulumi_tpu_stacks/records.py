"""The resources that keep the bucket's records of a stack's machines: a lease before them, and a meter after them."""

import json
import os
from collections.abc import Mapping, Sequence

import pulumi
from msgspec.structs import replace
from pulumi import Output, ResourceOptions
from pulumi.dynamic import Resource

from launcher.adapters.resources.lease import LeaseProvider, lease_of
from launcher.adapters.resources.meter import MeterProvider
from launcher.adapters.resources.requests import RequestsProvider
from launcher.bucket import open_bucket
from launcher.cluster import DEFER_VARIABLE, LEASE_VARIABLE, Cluster, Lease
from launcher.common.errors import bookkeeping
from launcher.common.naming import NAME
from launcher.common.records import decode, encode
from launcher.cost import metering
from launcher.machines import machines_of
from launcher.machines.config import ComputeConfig
from launcher.machines.planned import next_lease
from launcher.machines.requests import Requests
from pulumi_tpu_stacks import context
from pulumi_tpu_stacks.previous_state import PreviousState


def defers_machines() -> bool:
    """Whether the launcher wants all but the machines, which the watcher of a queued run makes."""
    return bool(os.environ.get(DEFER_VARIABLE))


def deferred_property() -> dict[str, bool]:
    return {"deferred": True} if defers_machines() else {}


def earlier_lease(state: PreviousState, bucket: str) -> Lease | None:
    """The lease in Pulumi's state, unless the stack has changed buckets."""
    outputs = state.get("Lease", "lease")
    return lease_of(outputs) if outputs.get("store") == bucket else None


def choose_lease(config: ComputeConfig, state: PreviousState, bucket: str) -> Lease:
    """If the launcher has passed a lease, it must be that one, since a run and a budget may be recorded under it."""
    text = os.environ.get(LEASE_VARIABLE)
    expected = decode(text.encode(), Lease, LEASE_VARIABLE) if text else None
    return next_lease(earlier_lease(state, bucket), bucket, config.max_hours, expected)


class LeaseResource(Resource, module=NAME, name="Lease"):
    """The stack's time from `up` to `destroy`, with its deadline. Machines must depend on it."""

    def __init__(self, cluster: Cluster, settings: Mapping[str, str], opts: ResourceOptions) -> None:
        props = {
            "stack": cluster.stack,
            "owner": cluster.owner,
            "store": cluster.store,
            "project": "" if cluster.existing else cluster.project,  # where a destroy looks for machines to delete
            "accelerator": cluster.accelerator,
            "price": encode(cluster.price).decode(),
            "config": json.dumps(settings),  # a teardown goes by these, whatever has happened to the stack's file
            "lease": encode(cluster.lease).decode(),
        }
        super().__init__(LeaseProvider(), "lease", props, opts)
        context.remember(cluster.store)


class StoredRequests(Resource, module=NAME, name="Requests"):
    """Stores the requests from which a watcher makes the machines again after a preemption."""

    def __init__(self, requests: Requests, opts: ResourceOptions) -> None:
        super().__init__(RequestsProvider(), "requests", {"requests": encode(requests).decode()}, opts)


class Meter(Resource, module=NAME, name="Meter"):
    """Records in the bucket that the machines exist, and what they cost."""

    cluster_with_addresses: Output[Cluster]

    def __init__(self, planned: Cluster | Output[Cluster], made: Sequence[Output[str]], opts: ResourceOptions) -> None:
        """`made` resolve once the machines exist. Addresses are asked for, since recovery changes them unseen."""
        known = planned if isinstance(planned, Output) else Output.all(*made).apply(lambda _: planned)
        cluster = known.apply(lambda it: replace(it, hosts=machines_of(it).observe().hosts or it.hosts))
        props = {"cluster": cluster.apply(lambda it: encode(it).decode()), **deferred_property()}
        super().__init__(MeterProvider(), "meter", props, opts)
        self.cluster_with_addresses = cluster


def record_creation(cluster: Cluster, machines: Sequence[pulumi.CustomResource]) -> None:
    """Bill each machine as soon as it exists: if a later one fails, Pulumi never creates the Meter resource."""
    made: list[str] = []

    def note(machine_id: str) -> None:
        made.append(machine_id)
        with bookkeeping("record a new machine"):
            metering.note_partial(open_bucket(cluster.store), cluster.stack, cluster.lease, len(made) / len(machines))

    if not pulumi.runtime.is_dry_run():
        for machine in machines:
            machine.id.apply(note)
