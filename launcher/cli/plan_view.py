"""A plan as text for a terminal, and as Markdown for a pull request."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher.common.phrases import counted
from launcher.common.units import dollars, per_hour

if TYPE_CHECKING:
    from launcher.cluster import Cluster
    from launcher.pulumi.updates import Change
    from launcher.stacks.plan import Plan

# What a compute stack's resources are to their user, by the last part of their Pulumi type.
RESOURCES = {
    "V2Vm": "the TPU",
    "RequestedMachines": "the machines",
    "QueuedResource": "the queued request for the TPU",
    "InstanceTemplate": "a template for the VMs",
    "ResourcePolicy": "the topology of a slice",
    "Instance": "the VM {name}",
    "Disk": "the disk {name}",
    "LocalHosts": "the local hosts",
    "Lease": "the record of the stack's settings and limits",
    "Meter": "the record of what the machines cost",
    "Requests": "the record of how to replace preempted machines",
}


def _danger(plan: "Plan") -> str | None:
    if plan.ends_run:
        return f"This REPLACES the machines that are running {plan.ends_run}. The job loses what it has not saved."
    return "This replaces the machines." if plan.replaces_machines else None


def _cost(plan: "Plan") -> str:
    before, after = plan.hourly_before, plan.hourly_after
    if not plan.price_date:
        return "Cost per hour: no machines. Storage bills by use."
    difference = ""
    if before is not None and after is not None and before != after:
        difference = f" ({'+' if after > before else '-'}{dollars(abs(after - before))})"
    text = f"Cost per hour: {dollars(before)} now, {dollars(after)} after{difference}. Prices of {plan.price_date}."
    if plan.watcher_hourly:
        text += f" The cloud watcher adds {per_hour(plan.watcher_hourly)} while it watches a run."
    return text


def _machines(cluster: "Cluster") -> Iterator[str]:
    hosts = counted(len(cluster.hosts), "host")
    slices = f"{cluster.slices} slices of " if cluster.slices > 1 else ""
    tier = "flex-start" if cluster.flex_start else "spot" if cluster.spot else "on-demand"
    if not cluster.zone:
        yield f"Machines: {slices}{counted(cluster.hosts_per_slice, 'host')} on this computer."
    elif cluster.existing:
        yield f"Machines: the existing {cluster.name}, a {cluster.accelerator} with {hosts}, in {cluster.zone}."
    elif cluster.candidates:
        yield f"Machines: {tier}, {'whichever is granted first' if cluster.queued else 'the first that is free'}:"
        yield from (
            f"  {slices}{it.accelerator} in {it.zone}, at {per_hour(it.price.hourly)}" for it in cluster.candidates
        )
    else:
        hosts += " in all" if slices else ""
        yield f"Machines: {slices}{tier} {cluster.accelerator} with {hosts}, in {cluster.zone}."


def _resource(change: "Change") -> str:
    kind = change.type.rpartition(":")[2]
    if change.type.startswith("gcp:cloudscheduler"):
        zone, is_deadline, _ = re.sub(r"-\d+-deadline", "-deadline", change.name).partition("-deadline")
        purpose = f"enforces maxHours in {zone}" if is_deadline else "checks the limits and the queue"
        return f"the Cloud Scheduler job that {purpose}"
    if change.type.startswith("gcp:cloudrun"):
        return "the Cloud Run job of the cloud watcher"
    return RESOURCES.get(kind, "{kind} {name}").format(kind=kind, name=change.name)


def _rows(plan: "Plan") -> Iterator[tuple[str, str, str]]:
    for change in sorted(plan.changes, key=lambda change: not change.machine):
        yield change.action, _resource(change), ", ".join(change.properties)


def _summary(plan: "Plan") -> str:
    count = len(plan.changes)
    return counted(count, "change") if count else "no changes"


def as_text(plan: "Plan", machines: "Cluster | None" = None) -> Iterator[str]:
    yield f"{plan.stack}: {_summary(plan)}"
    for action, resource, causes in _rows(plan):
        yield f"  {action:8}{resource}{f' (changed: {causes})' if causes else ''}"
    if machines:
        yield from _machines(machines)
    yield _cost(plan)
    yield from (f"Warning: {warning}" for warning in plan.warnings)
    if danger := _danger(plan):
        yield f"\n!!! {danger}"


def _escaped(text: str) -> str:
    """Text that GitHub shows as it is. A zero-width space keeps an @ from mentioning anyone."""
    return re.sub(r"[\\`*_\[\]<>|#~&$]", r"\\\g<0>", " ".join(text.split())).replace("@", "@\u200b")


def as_markdown(plan: "Plan", machines: "Cluster | None" = None) -> Iterator[str]:
    yield f"### {_escaped(plan.stack)}: {_summary(plan)}\n"
    if danger := _danger(plan):
        yield f"> [!{'CAUTION' if plan.ends_run else 'WARNING'}]\n> **{_escaped(danger)}**\n"
    if machines:
        yield from (f"{_escaped(line)}\n" for line in _machines(machines))
    yield f"{_escaped(_cost(plan))}\n"
    if plan.changes:
        yield "| Action | What | Because of |\n|---|---|---|"
        yield from (f"| {' | '.join(map(_escaped, row))} |" for row in _rows(plan))
        yield ""
    yield from (f"- {_escaped(warning)}" for warning in plan.warnings)
