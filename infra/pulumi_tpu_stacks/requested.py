"""Machines that Pulumi's Google provider cannot express: races, queued requests, slices, groups and flex-start.

They are got as in a recovery, by sending the stored requests. So whatever a watcher has made is simply the stack's.
"""

import asyncio
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence

import pulumi
from pulumi import Alias, Output, Resource, ResourceOptions, dynamic

from launcher.adapters.resources.requested import RequestedProvider
from launcher.cluster import Cluster, MachineState
from launcher.common.naming import NAME
from launcher.common.progress import log
from launcher.machines import lifecycle
from launcher.machines.cloud import cloud_machines
from launcher.machines.config import UNNAMED_RESERVATION, ComputeConfig
from launcher.machines.found import Found
from launcher.machines.kinds import full_kind
from launcher.machines.requests import Request
from launcher.machines.settings import refuse
from launcher.pulumi.updates import PROGRESS
from pulumi_tpu_stacks import context, metadata
from pulumi_tpu_stacks.groundwork import REQUESTED, Groundwork
from pulumi_tpu_stacks.guest.settings import BOOT
from pulumi_tpu_stacks.records import Meter, defers_machines

OLD_TYPE = f"pulumi-python:dynamic/{NAME}:QueuedResource"  # in states up to release 0.3.0


class RequestedMachines(dynamic.Resource, module=NAME, name=REQUESTED):
    def __init__(self, props: Mapping[str, object], after: Sequence[Resource], opts: ResourceOptions) -> None:
        aliases = [Alias(type_=OLD_TYPE, name="tpu"), Alias(type_=OLD_TYPE, name="tpu", parent=None)]
        more = ResourceOptions(depends_on=list(after), aliases=aliases)
        super().__init__(RequestedProvider(), "machines", dict(props), opts.merge(more))


def create(config: ComputeConfig, settings: Mapping[str, str], opts: ResourceOptions) -> Output[Cluster]:
    ground = Groundwork(config, REQUESTED, opts)
    # A stack that is up only gets the config's warning, since removing the key would replace its machines.
    if config.reserved and not ground.earlier and any(full_kind(each) == "compute tpu" for each in config.variants):
        refuse("reserved", f"{UNNAMED_RESERVATION} Use the Cloud TPU API, or remove the key to pay as you go.")
    places = [ground.cluster_in(each.zone, each.accelerator) for each in ground.candidates]
    found = cloud_machines(places[0]).find([each.zone for each in places]) if ground.earlier else []
    published = lifecycle.published(ground.base.store, ground.owner) if ground.earlier else None
    listed, held = [each.accelerator for each in config.variants], {item.place for item in found}
    if published and published.accelerator in listed and published.place in held - {each.place for each in places}:
        places.append(ground.cluster_in(published.zone, published.accelerator))  # new `zones` move nothing
    for zone in dict.fromkeys(each.zone for each in places):
        ground.warn_of_region(zone)

    requests, shared = _requests(ground, places)
    digests = {each.cluster.place: _digest(each, shared) for each in requests}
    earlier_digests = ground.state.get(REQUESTED, "machines").get("digests") or _old_digests(ground, requests, shared)
    unchanged = [each for each in places if earlier_digests.get(each.place) == digests[each.place]]
    cluster, step = _survey(places, unchanged, found, published)

    paths = [path for each in places for path in cloud_machines(each).paths()]
    props = {"project": cluster.project, "owner": cluster.owner, "paths": paths, "digests": digests, "step": step}
    machines = RequestedMachines(props, ground.declare(cluster, settings, requests, shared), opts)

    async def get(_id: str) -> Cluster:
        if pulumi.runtime.is_dry_run():
            return cluster
        log.setLevel(logging.INFO)
        log.addHandler(_ToPulumi(asyncio.get_running_loop()))
        with context.plain_errors():
            return await asyncio.to_thread(_get, cluster, step)

    return Meter(machines.id.apply(get), [], opts).cluster_with_addresses


def _requests(ground: Groundwork, places: Sequence[Cluster]) -> tuple[list[Request], dict[str, str]]:
    """With the metadata that they share."""
    stored = ground.earlier_requests
    before = stored.metadata if stored else ground.state.get("QueuedResource", "tpu").get("metadata", {})
    requests, shared = [], dict[str, str]()
    for cluster in places:
        config = ground.config.variant(cluster.accelerator)
        entries = metadata.entries(cluster, config, shared or before)
        shared = shared or entries
        own = {key: value for key, value in entries.items() if shared[key] != value}
        requests.append(
            Request(cluster=cluster, body=cloud_machines(cluster).request(config, ground.base), metadata=own)
        )
    return requests, shared


def _digest(request: Request, shared: Mapping[str, str]) -> str:
    """Of all that cannot change in machines that run."""
    cluster, boot = request.cluster, request.metadata.get(BOOT, shared[BOOT])
    fixed = {key: value for key, value in request.body.items() if key not in ("queue_seconds", "disk")}
    text = json.dumps([fixed, boot, cluster.name, cluster.queued, cluster.slices, len(cluster.hosts)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _old_digests(ground: Groundwork, requests: Sequence[Request], shared: Mapping[str, str]) -> dict[str, str]:
    """The queued TPU of an earlier release's state is kept if the config still asks for the same."""
    if not (old := ground.state.get("QueuedResource", "tpu")):
        return {}
    asked = [json.loads(old["node"]), old["tier"], old["labels"], old["boot"]]
    same = [
        each.cluster.accelerator
        for each in requests
        if asked == [*map(each.body.get, ("node", "tier", "labels")), each.metadata.get(BOOT, shared[BOOT])]
    ]
    return {each.cluster.place: _digest(each, shared) for each in requests if each.cluster.accelerator in same}


def _survey(
    places: Sequence[Cluster], unchanged: Sequence[Cluster], found: Sequence[Found], published: Cluster | None
) -> tuple[Cluster, str]:
    """Where the machines are or are best looked for, and what they need: keep, repair or replace."""
    fitting = {(each.place, each.lease.id) for each in unchanged}
    machines = [item for item in found if item.is_machine]
    are_fit = all((item.place, item.lease) in fitting for item in machines)
    held = [item for item in found if not item.is_kept_disk and (are_fit or not item.is_machine)]

    def rank(cluster: Cluster) -> tuple[bool, ...]:
        here = [item for item in held if item.zone == cluster.zone]
        is_published = bool(published and published.place == cluster.place)
        is_running = any(item.is_running and item.place == cluster.place for item in here)
        is_of_lease = bool(published and published.lease.id == cluster.lease.id)
        return is_running, bool(here) and is_published, is_published and is_of_lease, bool(here)

    cluster = max(places, key=rank)
    if not are_fit:
        return cluster, "replace"
    state = cloud_machines(cluster).observe().state if machines else MachineState.MISSING
    is_lost = state in (MachineState.MISSING, MachineState.PREEMPTED) and not defers_machines()
    return cluster, "repair" if is_lost else "keep"


def _get(cluster: Cluster, step: str) -> Cluster:
    if step == "replace":
        lifecycle.end_billing(cluster, "replaced")
    machines = cloud_machines(cluster)
    if defers_machines():
        return cluster
    if machines.observe().state is not MachineState.STOPPED:  # else the meter starts them
        cluster = lifecycle.replace_machines(cluster, locate=lambda given: given)
    if step == "keep" and (request := (stored := machines.stored_requests()).of(cluster)):
        cloud_machines(cluster).apply_metadata(stored, request)
    return cluster


class _ToPulumi(logging.Handler):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.loop = loop

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.loop.call_soon_threadsafe(pulumi.log.warn, record.getMessage())
        elif not hasattr(record, "phase_end"):
            self.loop.call_soon_threadsafe(pulumi.log.info, PROGRESS + record.getMessage())
