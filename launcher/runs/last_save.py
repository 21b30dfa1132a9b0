"""The wait for a job that has been told to stop, so that its files reach the bucket before its machines go."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from launcher.bucket.base import Bucket
from launcher.cluster import Cluster
from launcher.common.errors import Unavailable, bookkeeping
from launcher.common.phrases import named_hosts
from launcher.common.progress import log
from launcher.common.records import encode
from launcher.common.user import user_at_computer
from launcher.history.claims import latest_run
from launcher.history.events import Cancel
from launcher.history.journal import Journal
from launcher.history.state import Attempt
from launcher.history.status import Status, Stop
from launcher.host.limits import SAVE_MARGIN
from launcher.machines import machines_of
from launcher.runs.decide import timeouts_for
from launcher.runs.observer import view_hosts

EXIT_TIMEOUT = SAVE_MARGIN + 60  # seconds for a job to end, by SIGKILL if need be
DESTROY_TIMEOUT = 20 * 60.0  # seconds that a bare `pulumi destroy` waits in all, since nobody can tell it to go on

type Statuses = Mapping[int, Status | None]  # by host; None where a host has said nothing


def wait_for_hosts(
    cluster: Cluster, attempt: Attempt, look: Callable[[], Statuses], limit: float = math.inf
) -> Statuses:
    """The hosts' last statuses, once each has exited or gone silent. One that is saving is awaited up to `limit`."""
    timeouts = timeouts_for(cluster)
    started = time.monotonic()
    statuses: dict[int, Status | None] = dict.fromkeys(range(attempt.started.hosts))
    heard = dict.fromkeys(statuses, started)  # a status carries the time, so a live host's keeps changing

    def is_awaited(host: int, now: float) -> bool:
        state = status.state if (status := statuses[host]) else "running"
        allowed = {"running": EXIT_TIMEOUT, "saving": math.inf}.get(state, 0)
        return now - started < min(allowed, limit) and now - heard[host] < timeouts.stale

    while True:
        with suppress(Unavailable, OSError):  # an outage that lasts counts as silence
            for host, status in look().items():
                if status and status != statuses[host]:
                    statuses[host], heard[host] = status, time.monotonic()
        if not any(is_awaited(host, time.monotonic()) for host in statuses):
            return statuses
        time.sleep(timeouts.poll)


def unsaved_attempt(journal: Journal, cluster: Cluster) -> Attempt | None:
    """The run's latest attempt, if it ended with files that only these machines have."""
    attempts = journal.history.attempts
    if not attempts or attempts[-1].spec.cluster.lease.id != cluster.lease.id:
        return None
    if (attempt := attempts[-1]).ended is None or attempt.ended.saved:
        return None
    closed = next(submission.closed for submission in reversed(journal.history.submissions) if submission.attempts)
    if closed and not closed.problem:  # the watcher had the hosts save again, and they did
        return None
    with bookkeeping("check whether the run's files were saved later"):
        if journal.bucket.exists(journal.keys.saved(attempt.number)):
            return None
    return attempt


def before_bare_destroy(bucket: Bucket, cluster: Cluster) -> str | None:
    """Stop the stack's job and let it save, through the bucket alone. Returns the run if the hosts still hold files."""
    journal = latest_journal(bucket, cluster.owner)
    if journal is None:
        return None
    submission = journal.history.submission
    if not submission.finished:
        cancel = Cancel(opened=submission.number, grace=SAVE_MARGIN, by=user_at_computer(), how="pulumi destroy")
        bucket.write(journal.keys.cancel, encode(cancel))
    if not (submission.live or unsaved_attempt(journal, cluster)):
        return None
    machines = machines_of(cluster)
    if machines.are_off(observed := machines.observe()):
        return journal.run if not submission.live and machines.can_be_started(observed) else None
    if (attempt := submission.live) is None:
        return journal.run
    bucket.create(journal.keys.stop(attempt.number), encode(Stop(cause="cancelled", grace=SAVE_MARGIN)))
    statuses = wait_for_hosts(
        cluster,
        attempt,
        lambda: {host.index: host.status for host in view_hosts(bucket, attempt, {}, now=0)},
        DESTROY_TIMEOUT,
    )
    unsaved = {host: status for host, status in statuses.items() if not (status and status.saved)}
    if any(status and status.state in ("saving", "exited") for status in unsaved.values()):
        return journal.run
    if unsaved:
        hosts = named_hosts(list(unsaved))
        log.warning("The latest files of run %s on %s may not be in the bucket.", journal.run, hosts)
    return None


def latest_journal(bucket: Bucket, owner: str) -> Journal | None:
    """That of the last run to have had the stack, unless it has since been resumed on another."""
    journal = Journal(bucket, run) if (run := latest_run(bucket, owner)) else None
    return journal if journal and journal.refresh().events and journal.history.spec.cluster.owner == owner else None
