"""What every stack of cloud machines declares before them: its lease, limits, watcher, subnets and stored requests."""

import os
from collections.abc import Mapping, Sequence
from zlib import crc32

import pulumi
from pulumi import Resource, ResourceOptions

from launcher.cluster import ZONE_VARIABLE, Cluster
from launcher.common import naming
from launcher.common.errors import UsageError
from launcher.common.records import decode
from launcher.machines import catalog, zones
from launcher.machines.config import ComputeConfig
from launcher.machines.planned import base_of_bucket, planned_cluster
from launcher.machines.requests import Request, Requests
from launcher.machines.settings import refuse
from pulumi_tpu_stacks import context, limits, watcher
from pulumi_tpu_stacks.previous_state import PreviousState, base_of
from pulumi_tpu_stacks.records import LeaseResource, StoredRequests, choose_lease, defers_machines, earlier_lease

REQUESTED = "RequestedMachines"
RESOURCE_TYPES = {"V2Vm": "a plain TPU", "Instance": "plain GPU VMs"}
RESOURCE_TYPES |= dict.fromkeys((REQUESTED, "QueuedResource"), "machines that are queued, raced, sliced or in a group")


class Groundwork:
    def __init__(self, config: ComputeConfig, resource_type: str, opts: ResourceOptions) -> None:
        """`resource_type` is that of the machines in Pulumi's state, and empty for an existing one."""
        self.config, self.opts, self.state, self.owner = config, opts, PreviousState(), context.owner()
        project = pulumi.Config("gcp").get("project")
        self.base = base_of_bucket(config, project) if config.bucket else base_of(config.base)
        self.launchers_zone = os.environ.get(ZONE_VARIABLE)  # `tpus up` names a zone for every update of plain machines
        if not config.bucket:
            self._check_base(project)
        self._check_switch(resource_type)
        self.candidates = zones.candidates(config, self.base)
        self.earlier = earlier_lease(self.state, self.base.store)
        self.lease = choose_lease(config, self.state, self.base.store)

    def cluster_in(self, zone: str, accelerator: str = "") -> Cluster:
        return planned_cluster(self.config, pulumi.get_stack(), self.owner, self.lease, self.base, zone, accelerator)

    @property
    def earlier_requests(self) -> Requests | None:
        text = self.state.get("Requests", "requests").get("requests")
        return decode(text.encode(), Requests, "The stack's requests") if text else None

    def _check_base(self, project: str | None) -> None:
        base, config, name = self.base, self.config, self.config.base
        needs_newest = any(each.api == "compute" or each.flex_start for each in config.variants)
        if not base.has_requests_bucket or (needs_newest and not base.watcher_account):
            raise UsageError(f"The base stack {name} is from an earlier release. Update it with: pulumi up -s {name}")
        if config.watcher and not base.watcher_account:
            pulumi.log.warn(
                f"The base stack {name} is from an earlier release, so this stack gets no cloud watcher. "
                f"Update it with `pulumi up -s {name}`, and then this stack."
            )
        if project and project != base.project:
            refuse("gcp:project", f"base stack {name} is in another project. Did you mean {base.project}?")

    def _check_switch(self, resource_type: str) -> None:
        """Pulumi would make the new machines first, and leave the old ones without their limits if that failed."""
        destroy, wanted = f"first run: pulumi destroy -s {pulumi.get_stack()}", RESOURCE_TYPES.get(resource_type)
        if self.config.existing and self.state.get("Lease", "lease").get("project"):
            refuse("existing", f"the stack is up with machines of its own, so {destroy}")
        held = [words for kind, words in RESOURCE_TYPES.items() if words != wanted and self.state.of_type(kind)]
        if held and not (self.launchers_zone or defers_machines()):  # `tpus up` removes them beforehand
            problem = f"`pulumi up` cannot turn {held[0]} into {wanted}. Use `tpus up`, or {destroy}"
            if not pulumi.runtime.is_dry_run():
                refuse("accelerator", problem)
            pulumi.log.warn(problem)

    def warn_of_region(self, zone: str) -> None:
        if warning := zones.transfer_warning(self.base, zone):
            if not self.config.allow_cross_region:
                refuse("zones", f"{warning}. Set `base` to a base stack there, or set allowCrossRegion to true.")
            if not self.launchers_zone:  # `tpus up` has said so itself
                pulumi.log.warn(f"{warning}.")

    def declare(
        self, cluster: Cluster, settings: Mapping[str, str], requests: Sequence[Request], metadata: dict[str, str]
    ) -> list[Resource]:
        """Returns what the machines must wait for."""
        lease = LeaseResource(cluster, settings, self.opts)
        if self.config.existing and not cluster.watcher:
            return [lease]
        places, after_lease = [each.cluster for each in requests], self.opts.merge(ResourceOptions(depends_on=[lease]))
        watchers = [watcher.create_job(cluster, self.base, after_lease)] if cluster.watcher else []
        jobs = limits.create_jobs(places, self.base, after_lease.merge(ResourceOptions(depends_on=watchers)))
        stored = Requests(
            zones=tuple(requests), metadata=metadata, limit_jobs=tuple(jobs), is_plain=self.config.is_plain
        )
        # Once the requests are stored a watcher may send them, so all that they need comes first.
        before = [lease, *jobs.values(), *([] if self.config.existing else self._subnets(places, after_lease))]
        if any("template" in request.body for request in requests):
            from pulumi_tpu_stacks import templates

            before += templates.create(stored, self.opts.merge(ResourceOptions(depends_on=list(before))))
        return [*before, StoredRequests(stored, self.opts.merge(ResourceOptions(depends_on=before)))]

    def _subnets(self, places: Sequence[Cluster], opts: ResourceOptions) -> list[Resource]:
        """A subnet of the stack's own in each of its regions but the base's."""
        made: list[Resource] = []
        for region in sorted({catalog.region_of(each.zone) for each in places} - {self.base.region}):
            from pulumi_tpu_stacks import network

            addresses = network.GUEST_RANGES[crc32(f"{self.owner}/{region}".encode()) % len(network.GUEST_RANGES)]
            name, nat = naming.machine_name(pulumi.get_stack(), self.owner), not self.config.external_ips
            made += network.subnet(name, self.base.project, self.base.network, region, addresses, nat, opts)[1]
        return made
