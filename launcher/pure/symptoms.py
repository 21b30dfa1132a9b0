"""What the hosts' reports say about an attempt."""

from launcher.pure.history import Attempt
from launcher.values.status import HostView

TERMINATED, ABORTED = 128 + 15, 128 + 6
DEFAULT_STALL = 1800.0  # seconds, at least
STALL_GAPS = 20  # times the longest gap between steps so far, at least


def succeeded(hosts: tuple[HostView, ...]) -> bool:
    return bool(hosts) and all(h.exited and h.status and h.status.code == 0 and not h.status.cause for h in hosts)


def first_failure(hosts: tuple[HostView, ...]) -> HostView | None:
    """Of the hosts that failed unprompted, the earliest. JAX aborts a dead process's peers, so aborts come last."""
    failed = [
        (host.status.code == ABORTED, host.status.ended or 0, host.index)
        for host in hosts
        if host.status and host.status.code and host.status.cause is None
    ]
    return hosts[min(failed)[2]] if failed else None


def stalled_for(attempt: Attempt, hosts: tuple[HostView, ...], checkpoint_age: float | None) -> float | None:
    """Seconds with no sign of progress on any host, if that is longer than the run allows.

    By default only a job that has been reporting steps, and is not past its last, can stall.
    """
    running = [host for host in hosts if host.status and host.status.state == "running"]
    if not running or any(host.status is None or host.status.state == "saving" for host in hosts):
        return None
    limit = attempt.spec.policy.stall_timeout
    if limit is None:
        steps = [host.status.progress for host in hosts if host.status and host.status.progress]
        if not any(p.step > p.first_step and (p.total is None or p.step < p.total - 1) for p in steps):
            return None
        limit = max(DEFAULT_STALL, *(STALL_GAPS * p.longest_gap for p in steps))
    # A running host may have made progress since it last reported, so its silence does not count.
    ages = [host.age(host.status.active_at) - (0 if host.exited else host.silent) for host in hosts if host.status]
    quiet = min(ages if checkpoint_age is None else [*ages, checkpoint_age])
    return quiet if limit and quiet > limit else None
