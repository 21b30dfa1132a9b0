"""What TPUs and GPU VMs share: choosing the lease and the zone, and declaring all that must exist before the machines.

A watcher replaces and moves machines without telling Pulumi, so the cloud is asked what exists. A sound machine that
the state lacks is imported, and no second one is made.
"""

import os
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any
from zlib import crc32

import pulumi
from pulumi import Resource, ResourceOptions

from launcher.cluster import ZONE_VARIABLE, Cluster
from launcher.common import naming
from launcher.common.errors import UsageError
from launcher.common.records import decode
from launcher.machines import catalog, lifecycle, zones
from launcher.machines.cloud import Survey, cloud_machines
from launcher.machines.config import ComputeConfig
from launcher.machines.found import Found
from launcher.machines.planned import planned_cluster
from launcher.machines.requests import Request, Requests
from launcher.machines.settings import refuse
from pulumi_tpu_stacks import context, limits, metadata, watcher
from pulumi_tpu_stacks.guest import settings as guest_settings
from pulumi_tpu_stacks.previous_state import PreviousState, base_of, path_of
from pulumi_tpu_stacks.records import LeaseResource, Meter, StoredRequests, choose_lease, earlier_lease

RESOURCE_TYPES = {"V2Vm": "a plain TPU", "QueuedResource": "a queued TPU", "Instance": "GPU VMs"}
LEASE_LABEL = f'labels["{naming.LEASE_LABEL}"]'
MOUNTS = f'metadata["{guest_settings.BOOT}"]'  # read at boot only
SSH_KEYS = 'metadata["ssh-keys"]'  # teammates add theirs
IMPORTED = "-imported-"  # in the Pulumi name of a resource that Pulumi did not create
# An import changes nothing, and fails on a difference, so these wait for the next update. Labels always differ, since
# Google's provider imports them only as effectiveLabels.
UPDATED_LATER = ["labels", "effectiveLabels", "pulumiLabels", "metadata", "desiredStatus", "size", "description"]


class Placement:
    def __init__(
        self,
        config: ComputeConfig,
        settings: Mapping[str, str],
        resource_type: str,
        disk_device: str,
        opts: ResourceOptions,
    ) -> None:
        """`disk_device` is where a host finds the config's `disk`."""
        self.config, self.opts, self.state, self._disk_device = config, opts, PreviousState(), disk_device
        self.base = base = base_of(config.base)
        self._launchers_zone = os.environ.get(ZONE_VARIABLE)  # `tpus up` names a zone for every update
        self._check(resource_type)
        allowed, self.owner = zones.allowed_zones(config, base), context.owner()
        earlier, self.lease = earlier_lease(self.state, base.store), choose_lease(config, self.state, base.store)
        self.is_new_lease = earlier is None or earlier.id != self.lease.id
        previous = next(iter(self.state.of_type(resource_type).values()), {})
        self.found: list[Found] = []
        self._kept: set[str] = set()  # the paths of what exists and stays
        survey = self._survey(allowed) if earlier else Survey("", [], [])
        zone = self._launchers_zone or survey.zone or self._earlier_zone(previous) or allowed[0]
        self._warn_of_region(zone)
        self.cluster = self._cluster_in(zone)
        self.machines = cloud_machines(self.cluster)
        self.request = self.machines.request(config, base)
        self.metadata = metadata.entries(self.cluster, config, previous.get("metadata") or {}, disk_device)

        lease = LeaseResource(self.cluster, settings, opts)
        after_lease = opts.merge(ResourceOptions(depends_on=[lease]))
        places = [self._cluster_in(each) for each in dict.fromkeys([*allowed, zone])]
        watchers = [watcher.create_job(self.cluster, base, after_lease)] if self.cluster.watcher else []
        jobs = limits.create_jobs(places, base, after_lease.merge(ResourceOptions(depends_on=watchers)))
        requests = Requests(
            zones=tuple(Request(cluster=each, body=cloud_machines(each).request(config, base)) for each in places),
            metadata=self.metadata,
            limit_jobs=tuple(jobs),
        )
        # Once the requests are stored a watcher may send them, so the limits and the networks come first.
        before = [lease, *jobs.values(), *self._subnets(places, after_lease)]
        self.prerequisites = [*before, StoredRequests(requests, opts.merge(ResourceOptions(depends_on=before)))]

    def meter_without_machines(self, disks: Sequence[Resource] = ()) -> pulumi.Output[Cluster]:
        opts = self.opts.merge(ResourceOptions(depends_on=[*self.prerequisites, *disks]))
        return Meter(self.cluster, [], opts).cluster_with_addresses

    def _cluster_in(self, zone: str) -> Cluster:
        return planned_cluster(self.config, pulumi.get_stack(), self.owner, self.lease, self.base, zone)

    def _check(self, resource_type: str) -> None:
        base, name = self.base, self.config.base
        if not base.has_requests_bucket:
            raise UsageError(f"The base stack {name} is from an earlier release. Update it with: pulumi up -s {name}")
        if self.config.watcher and not base.watcher_account:
            pulumi.log.warn(
                f"The base stack {name} is from an earlier release, so this stack gets no cloud watcher. "
                f"Update it with `pulumi up -s {name}`, and then this stack."
            )
        if (project := pulumi.Config("gcp").get("project")) and project != base.project:
            refuse("gcp:project", f"base stack {name} is in another project. Did you mean {base.project}?")
        others = [kind for kind in RESOURCE_TYPES if kind != resource_type and self.state.of_type(kind)]
        if others and not self._launchers_zone:  # `tpus up` removes them beforehand
            # Pulumi would make the new ones first, and leave the old ones without their limits if that failed.
            problem = (
                f"`pulumi up` cannot turn {RESOURCE_TYPES[others[0]]} into {RESOURCE_TYPES[resource_type]}. "
                f"Use `tpus up`, or first run: pulumi destroy -s {pulumi.get_stack()}"
            )
            if not pulumi.runtime.is_dry_run():
                refuse("accelerator" if "Instance" in (others[0], resource_type) else "queued", problem)
            pulumi.log.warn(problem)

    def _survey(self, allowed: list[str]) -> Survey:
        """Look at what exists, and delete what is outside the state and cannot be imported."""
        in_state, published = self.state.paths(), lifecycle.published(self.base.store, self.owner)
        machines = cloud_machines(self._cluster_in(allowed[0]))

        def survey(found: list[Found]) -> Survey:
            return machines.survey(self.config, found, in_state, published.zone if published else "")

        def unfit_strays(found: list[Found]) -> list[Found]:
            _, kept, doomed = survey(found)
            outdated = [item for item in kept if item.is_machine and not self._is_request_unchanged(item.zone)]
            return [item for item in (*doomed, *outdated) if not item.is_among(in_state)]

        self.found = machines.find(allowed)
        for item in unfit_strays(self.found):
            pulumi.log.warn(f"This update deletes the {item.kind} {item.name} in {item.zone}, which is {item.state}.")
        if unfit_strays(self.found) and not pulumi.runtime.is_dry_run():
            cloud_machines(published or machines.cluster).clear(unfit_strays, allowed)
            self.found = machines.find(allowed)
        result = survey(self.found)
        self._kept = {item.path for item in result.kept if item not in unfit_strays(self.found)}
        return result

    def _is_request_unchanged(self, zone: str) -> bool:
        """Whether a machine made from the last update's request for that zone is the one that the config asks for."""
        text = self.state.get("Requests", "requests").get("requests")
        stored = decode(text.encode(), Requests, "The stack's requests") if text else None
        before = next((each.body for each in stored.zones if each.cluster.zone == zone), None) if stored else None
        if stored is None or before is None:
            return False
        cluster = self._cluster_in(zone)
        boot = metadata.entries(cluster, self.config, stored.metadata, self._disk_device)[guest_settings.BOOT]
        now = cloud_machines(cluster).request(self.config, self.base)
        return boot == stored.metadata[guest_settings.BOOT] and all(
            before.get(part) == now.get(part) for part in ("node", "tier", "instance")
        )

    def _earlier_zone(self, previous: Mapping[str, Any]) -> str | None:
        """The zone in Pulumi's state. Only another accelerator, which replaces the machines anyway, may leave it."""
        same_type = (previous.get("labels") or {}).get(naming.ACCELERATOR_LABEL) == self.config.accelerator
        return zone if (zone := previous.get("zone")) and (zone in self.config.zones or same_type) else None

    def _warn_of_region(self, zone: str) -> None:
        if warning := zones.transfer_warning(self.base, zone):
            if not self.config.allow_cross_region:
                refuse("zones", f"{warning}. Set `base` to a base stack there, or set allowCrossRegion to true.")
            if not self._launchers_zone:  # `tpus up` has said so itself
                pulumi.log.warn(f"{warning}.")

    def _subnets(self, places: Sequence[Cluster], opts: ResourceOptions) -> list[Resource]:
        """A subnet of the stack's own in each of its regions but the base's."""
        made: list[Resource] = []
        for region in sorted({catalog.region_of(each.zone) for each in places} - {self.base.region}):
            from pulumi_tpu_stacks import network

            addresses = network.GUEST_RANGES[crc32(f"{self.owner}/{region}".encode()) % len(network.GUEST_RANGES)]
            name, nat = self.cluster.name, not self.config.external_ips
            made += network.subnet(name, self.base.project, self.base.network, region, addresses, nat, opts)[1]
        return made

    def declare(self, kind: str, stem: str, path: str, reworded: list[str], **more: Any) -> tuple[str, ResourceOptions]:
        """The Pulumi name and options for the resource at `path`, which is imported if it exists outside the state.

        An import takes a new name, and Pulumi then forgets any resource that a move left behind. `reworded` are the
        properties that Google may give back in other words than it was told. They would fail the import, or replace
        the machine in the next update, so they are ignored until the request really changes.
        """
        held = {
            name: path_of(kind, outputs)
            for name, outputs in self.state.of_type(kind).items()
            if name.partition(IMPORTED)[0] == stem
        }
        name = next((name for name, at in held.items() if at == path), None)
        # Names are fixed and quota is scarce, so the old resource goes first.
        opts = self.opts.merge(ResourceOptions(delete_before_replace=True)).merge(ResourceOptions(**more))
        if name is None and self.exists(path):
            unused = (f"{stem}{IMPORTED}{number}" for number in count(1))
            importing = ResourceOptions(import_=path, ignore_changes=[*reworded, *UPDATED_LATER])
            return next(name for name in unused if name not in held), opts.merge(importing)
        if name and IMPORTED in name and self._is_request_unchanged(self.cluster.zone):
            opts = opts.merge(ResourceOptions(ignore_changes=reworded))
        if self.is_new_lease and not self.exists(path):  # a release has deleted it, and Pulumi has not seen that
            opts = opts.merge(ResourceOptions(replace_on_changes=[LEASE_LABEL]))
        return name or next(iter(held), stem), opts

    def exists(self, path: str) -> bool:
        """Whether it is there and stays. A disk that a VM holds is not listed, and goes by the VM of the same name."""
        vm = path.replace("/disks/", "/instances/")
        return path in self._kept or (vm != path and any(item.path == vm for item in self.found))

    def machine_options(self, replace_on: Sequence[str] = (), ignore: Sequence[str] = ()) -> dict[str, Any]:
        return {
            "depends_on": self.prerequisites,
            "replace_on_changes": [MOUNTS, *replace_on],
            "ignore_changes": [SSH_KEYS, *ignore],
        }
