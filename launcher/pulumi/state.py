"""What a stack's Pulumi state says, from `pulumi stack export`."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.base_output import Base
from launcher.cluster import Cluster, Lease
from launcher.common.naming import NAME
from launcher.common.records import decode

STACK = "pulumi:pulumi:Stack"
LEASE = f"pulumi-python:dynamic/{NAME}:Lease"
METER = f"pulumi-python:dynamic/{NAME}:Meter"


def is_machine(type_: str) -> bool:
    """Whether resources of this Pulumi type are machines, or a request for some."""
    return type_.rpartition(":")[2] in ("V2Vm", "Instance", "LocalHosts") or is_requested(type_)


def is_requested(type_: str) -> bool:
    """Whether it stands for machines that are made from the stored requests, and not by Pulumi's Google provider."""
    return type_ in (f"pulumi-python:dynamic/{NAME}:{name}" for name in ("RequestedMachines", "QueuedResource"))


@dataclass(frozen=True)
class Damage:
    """A state file that Pulumi cannot read."""

    file: str  # a path or a URL
    backup: Path | None  # the newest one that is whole, for a state on this computer

    def __str__(self) -> str:
        if self.backup:
            restore = shlex.join(["cp", str(self.backup), self.file])
            return f"Pulumi's state file {self.file} is damaged. Its backup is whole. Restore it with `{restore}`."
        if "://" in self.file:
            return f"Pulumi's state file {self.file} is damaged. Copy its backup, {self.file}.bak, over it."
        return (
            f"Pulumi's state file {self.file} is damaged, and neither {self.file}.bak nor an older backup is whole. "
            "Remove the file, and the stack starts afresh."
        )


@dataclass(frozen=True)
class State:
    export: dict[str, Any]
    damage: Damage | None = None  # if set, `export` comes from the backup, or is empty if there is none

    @property
    def deployment(self) -> dict[str, Any]:
        return self.export.get("deployment") or {}

    @property
    def resources(self) -> list[dict[str, Any]]:
        return self.deployment.get("resources") or []

    @property
    def is_empty(self) -> bool:
        return not self.resources and not self.interrupted

    @property
    def machines(self) -> list[dict[str, Any]]:
        return [resource for resource in self.resources if resource.get("custom") and is_machine(resource["type"])]

    @property
    def paths(self) -> set[str]:
        """Google's paths of the machines, queued requests and disks in it."""
        held = [each for each in self.resources if is_machine(each["type"]) or each["type"].endswith(":Disk")]
        return {(each.get("outputs") or {}).get("path") or each.get("id", "") for each in held}

    @property
    def interrupted(self) -> list[str]:
        """The operations that an update began and never finished."""
        operations = self.deployment.get("pending_operations") or []
        return [f"{each['type']} {each['resource']['urn'].rpartition('::')[2]}" for each in operations]

    def _outputs(self, type_: str) -> dict[str, Any]:
        return next((each.get("outputs") or {} for each in self.resources if each["type"] == type_), {})

    @property
    def lease(self) -> Lease | None:
        text = self._outputs(LEASE).get("lease")
        return decode(text.encode(), Lease, "The stack's lease") if text else None

    @property
    def store(self) -> str | None:
        return self._outputs(LEASE).get("store") or (base.store if (base := self.base) else None)

    @property
    def project(self) -> str | None:
        """The GCP project of the lease's machines."""
        return self._outputs(LEASE).get("project") or None

    @property
    def applied_config(self) -> dict[str, str]:
        """The project's own config keys, as they were at the last `up`."""
        return json.loads(self._outputs(LEASE).get("config") or "{}")

    @property
    def cluster(self) -> Cluster | None:
        """The stack's machines. A failed update leaves the output stale or empty, so the Meter's copy comes first."""
        output = self._outputs(STACK).get("cluster")
        text = self._outputs(METER).get("cluster") or (isinstance(output, dict) and json.dumps(output))
        return decode(text.encode(), Cluster, "The stack's cluster output") if text else None

    @property
    def base(self) -> Base | None:
        output = self._outputs(STACK).get("base")
        return decode(json.dumps(output).encode(), Base, "The stack's base output") if output else None

    @property
    def salt(self) -> str | None:
        secrets = self.deployment.get("secrets_providers") or {}
        return secrets["state"]["salt"] if secrets.get("type") == "passphrase" else None
