"""Putting runs in a stack's queue. It makes no machines: the run's watcher does, when its turn has come."""

import time
from collections.abc import Iterator, Mapping, Sequence

from launcher.bucket import open_bucket
from launcher.cloud_watcher import code
from launcher.cluster import Cluster
from launcher.common import clock, units
from launcher.common.errors import LauncherError, StackNotUp, UsageError
from launcher.common.steps import Step
from launcher.cost import ledger, metering
from launcher.history.claims import holding
from launcher.history.queue import MOST_ENTRIES, Entry, RunQueue
from launcher.host.limits import save_before
from launcher.machines import lifecycle, machines_of
from launcher.machines.config import parse
from launcher.pulumi.stack import PulumiStack
from launcher.runs import turns
from launcher.secrets import notify_urls

TEARDOWN_TIMEOUT = 20.0  # seconds to wait for a run that has just ended to hand the stack over, or to begin a teardown


def new_entry(cluster: Cluster, name: str, due: float, runs: Sequence[str], urls: Mapping[str, str]) -> Entry:
    """Also stores what the stack's cloud watcher needs for it: this launcher, and the notification URLs."""
    kept = notify_urls.keep(cluster.watcher.notify_secret, urls) if cluster.watcher and urls else ""
    return Entry(name=name, at=clock.now(), due=due, runs=tuple(runs), code=code.upload(cluster), notify=kept)


def require_watcher(cluster: Cluster, wish: str) -> None:
    if not cluster.has_base:
        raise UsageError(f"{wish} needs the cloud watcher, which needs a base. Name one in place of `bucket`.")
    if cluster.watcher is None:
        raise UsageError(
            f"{wish} needs the cloud watcher, and {cluster.stack} has none. Take `watcher: false` out of its config, "
            f"or update its base with `pulumi up`. Then run: tpus up -s {cluster.stack}"
        )


class Admission:
    """The lease under which runs are going to wait: the stack's own, or with `up` a new one that has no machines."""

    def __init__(self, stack: PulumiStack, up: bool, due: float) -> None:
        self.stack, self.due, self.update = stack, due, None
        self.queue = RunQueue.of(stack.bucket_url(), stack.owner)
        entries = self.queue.entries()
        if len(entries) >= MOST_ENTRIES:
            raise UsageError(f"The queue of {stack.name} is full, with {MOST_ENTRIES:,} runs. Wait, or use a sweep.")
        if cluster := self._live_lease(entries):
            self.cluster = cluster
            if up:
                self._check_config()
        elif up:
            from launcher.stacks.up import ComputeUpdate

            self.update = ComputeUpdate(stack, deferred_until=min([due, *(each.due for each in entries if each.due)]))
            self.cluster = self.update.cluster
        else:
            raise StackNotUp(f"Stack {stack.name} has no machines. Create them first, with: tpus up -s {stack.name}")
        lease = self.cluster.lease
        if not self.cluster.has_base:
            raise UsageError(
                f"A queue is kept by a base, and {stack.name} has only a bucket. Start each run by itself."
            )
        if lease.deadline and due >= save_before(lease.opened, lease.deadline):
            raise UsageError(
                f"{stack.name} reaches its maxHours at {units.instant(lease.deadline)}, too early for this run. "
                f"Raise maxHours, and run: tpus up -s {stack.name}"
            )

    def _live_lease(self, entries: Sequence[Entry]) -> Cluster | None:
        """While runs use the stack, a budget or the idle limit may have released its machines only for the moment."""
        bucket, owner, now = self.queue.data, self.queue.owner, clock.now()
        journal = holding(bucket, owner)
        if journal and journal.history.submission.awaits_up:
            return journal.history.spec.cluster
        cluster = lifecycle.published(bucket.url, owner)
        if cluster is None or turns.lease_end(bucket, cluster.lease, now):
            return None
        release = ledger.earliest_release(bucket, cluster.lease, now)
        if release and not ledger.earliest_release(bucket, cluster.lease, now, final=True):
            raise UsageError(f"{cluster.stack} is stopped. First start it, with: tpus start -s {cluster.stack}")
        if release and not (journal or any(entry.due <= now for entry in entries)):
            return None
        machines_of(cluster).check_replaceable()
        return cluster

    def _check_config(self) -> None:
        applied = self.stack.state().applied_config
        if applied and parse(applied) != self.stack.config():
            name = self.stack.name
            raise UsageError(
                f"The config of {name} has changed since it came up, and a queued run takes the machines as they are. "
                f"Apply it with `tpus up -s {name}`, or leave --up out."
            )

    def steps(self) -> Iterator[Step]:
        if self.update:
            yield from self.update.preparations()
            yield from self.update.steps()

    def add(self, entry: Entry) -> None:
        """Once its runs are recorded."""
        bucket, cluster = open_bucket(self.cluster.store), self.cluster
        if self.update:  # so that the lease ends by itself if its runs are killed before their turn
            metering.order_release(bucket, cluster.lease, clock.now(), "idle")
        self.queue.add(entry)
        if not self.update and self._is_torn_down():
            self.queue.abandon(turns.DESTROYED, clock.now(), [entry])
            raise LauncherError(f"{cluster.stack} was torn down just now, after its last run. Try again, with --up.")

    def _is_torn_down(self) -> bool:
        """A run that is closing may have looked at the queue just before the entry was there."""
        bucket, give_up = self.queue.data, time.monotonic() + TEARDOWN_TIMEOUT
        while True:
            journal = holding(bucket, self.queue.owner)
            finished = journal and journal.history.submission.finished
            if turns.lease_end(bucket, self.cluster.lease, clock.now()):
                return True
            if not (finished and finished.release) or time.monotonic() > give_up:
                return False
            time.sleep(0.5)
