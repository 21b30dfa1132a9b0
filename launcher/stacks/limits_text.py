"""A stack's limits in words."""

import re

from launcher.cluster import Cluster
from launcher.common.units import duration, instant
from launcher.machines import traits_of


def limits(cluster: Cluster, now: float) -> list[str]:
    """The limits that hold with no launcher alive, a sentence each."""
    fate = "stopped" if traits_of(cluster).keeps_disk else "deleted"
    fate = fate if traits_of(cluster).is_ours else "left to their owner"
    deadline, lines = cluster.lease.deadline, []
    if deadline is None:
        lines.append("Deadline: none (set maxHours)")
    else:
        left = deadline - now
        when = f"in {duration(left)}" if left > 0 else f"{duration(-left)} ago"
        lines.append(f"Deadline: {fate} at {instant(deadline)}, {when} (maxHours)")
    if cluster.idle_minutes:
        return [*lines, f"Idle limit: {fate} after {cluster.idle_minutes:g} idle minutes (idleMinutes)"]
    return [*lines, "Idle limit: none (set idleMinutes)"] if traits_of(cluster).is_ours else lines


def spelled_out(limit: str) -> str:
    """One of `limits` for a reader, saying what is deleted and that it is yet to come. JSON has the short form."""
    tense = "were due to be" if limit.endswith(" ago (maxHours)") else "will be"
    return re.sub(r"^(Deadline|Idle limit): (?=stopped|deleted|left)", rf"\1: the machines {tense} ", limit)
