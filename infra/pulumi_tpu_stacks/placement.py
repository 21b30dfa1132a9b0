"""What plain TPUs and GPU VMs share: choosing their zone, and the names and options of their resources.

A watcher replaces and moves machines without telling Pulumi, so the cloud is asked what exists. A sound machine that
the state lacks is imported, and no second one is made.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import pulumi
from pulumi import Resource, ResourceOptions

from launcher.cluster import Cluster
from launcher.common import naming
from launcher.machines import lifecycle
from launcher.machines.cloud import Survey, cloud_machines
from launcher.machines.config import ComputeConfig
from launcher.machines.found import Found
from launcher.machines.requests import Request
from pulumi_tpu_stacks import metadata
from pulumi_tpu_stacks.groundwork import Groundwork
from pulumi_tpu_stacks.guest import settings as guest_settings
from pulumi_tpu_stacks.previous_state import path_of
from pulumi_tpu_stacks.records import Meter

LEASE_LABEL = f'labels["{naming.LEASE_LABEL}"]'
MOUNTS = f'metadata["{guest_settings.BOOT}"]'  # read at boot only
SSH_KEYS = 'metadata["ssh-keys"]'  # teammates add theirs
IMPORTED = "-imported-"  # in the Pulumi name of a resource that Pulumi did not create
# An import changes nothing, and fails on a difference, so these wait for the next update. Labels always differ, since
# Google's provider imports them only as effectiveLabels.
UPDATED_LATER = ["labels", "effectiveLabels", "pulumiLabels", "metadata", "desiredStatus", "size", "description"]


class Placement:
    def __init__(
        self, config: ComputeConfig, settings: Mapping[str, str], resource_type: str, opts: ResourceOptions
    ) -> None:
        self.ground = ground = Groundwork(config, resource_type, opts)
        self.config, self.opts, self.state, self.base = config, opts, ground.state, ground.base
        allowed, earlier = [candidate.zone for candidate in ground.candidates], ground.earlier
        self.is_new_lease = earlier is None or earlier.id != ground.lease.id
        previous = next(iter(self.state.of_type(resource_type).values()), {})
        self.found: list[Found] = []
        self._kept: set[str] = set()  # the paths of what exists and stays
        survey = self._survey(allowed) if earlier else Survey("", [], [])
        zone = ground.launchers_zone or survey.zone or self._earlier_zone(previous) or allowed[0]
        ground.warn_of_region(zone)

        self.cluster = ground.cluster_in(zone)
        self.request = cloud_machines(self.cluster).request(config, self.base)
        self.metadata = metadata.entries(self.cluster, config, previous.get("metadata") or {})
        places = map(ground.cluster_in, dict.fromkeys([*allowed, zone]))
        requests = [Request(cluster=each, body=cloud_machines(each).request(config, self.base)) for each in places]
        self.prerequisites = ground.declare(self.cluster, settings, requests, self.metadata)

    def meter_without_machines(self, disks: Sequence[Resource] = ()) -> pulumi.Output[Cluster]:
        opts = self.opts.merge(ResourceOptions(depends_on=[*self.prerequisites, *disks]))
        return Meter(self.cluster, [], opts).cluster_with_addresses

    def _survey(self, allowed: list[str]) -> Survey:
        """Look at what exists, and delete what is outside the state and cannot be imported."""
        in_state, published = self.state.paths(), lifecycle.published(self.base.store, self.ground.owner)
        machines = cloud_machines(self.ground.cluster_in(allowed[0]))

        def survey(found: list[Found]) -> Survey:
            return machines.survey(self.config, found, in_state, published.zone if published else "")

        def unfit_strays(found: list[Found]) -> list[Found]:
            _, kept, doomed = survey(found)
            outdated = [item for item in kept if item.is_machine and not self._is_request_unchanged(item.zone)]
            return [item for item in (*doomed, *outdated) if not item.is_among(in_state)]

        self.found = machines.find(allowed)
        for item in unfit_strays(self.found):
            kind = "queued request" if item.kind == "queued" else item.kind
            pulumi.log.warn(f"This update deletes the {kind} {item.name} in {item.zone}, which is {item.state}.")
        if unfit_strays(self.found) and not pulumi.runtime.is_dry_run():
            cloud_machines(published or machines.cluster).clear(unfit_strays, allowed)
            self.found = machines.find(allowed)
        result = survey(self.found)
        self._kept = {item.path for item in result.kept if item not in unfit_strays(self.found)}
        return result

    def _is_request_unchanged(self, zone: str) -> bool:
        """Whether a machine made from the last update's request for that zone is the one that the config asks for."""
        stored = self.ground.earlier_requests
        before = next((each.body for each in stored.zones if each.cluster.zone == zone), None) if stored else None
        if stored is None or before is None:
            return False
        cluster = self.ground.cluster_in(zone)
        boot = metadata.entries(cluster, self.config, stored.metadata)[guest_settings.BOOT]
        now = cloud_machines(cluster).request(self.config, self.base)
        return boot == stored.metadata[guest_settings.BOOT] and all(
            before.get(part) == now.get(part) for part in ("node", "tier", "instance")
        )

    def _earlier_zone(self, previous: Mapping[str, Any]) -> str | None:
        """The zone in Pulumi's state. Only another accelerator, which replaces the machines anyway, may leave it."""
        same_type = (previous.get("labels") or {}).get(naming.ACCELERATOR_LABEL) == self.config.accelerator
        return zone if (zone := previous.get("zone")) and (zone in self.config.zones or same_type) else None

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
