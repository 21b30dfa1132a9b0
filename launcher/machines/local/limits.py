"""Does for a local stack what the cloud's check does: it deletes the hosts at a limit, and starts a run's watcher."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, MachineState, ReleaseCause
from launcher.common import clock
from launcher.common.errors import LauncherError, bookkeeping
from launcher.common.records import encode
from launcher.cost import metering
from launcher.cost.records import Release, ReleaseOrder
from launcher.history.queue import RunQueue
from launcher.host.layout import HostPaths, LeaseKeys
from launcher.machines.local import processes
from launcher.machines.local.background import BackgroundWatcher
from launcher.machines.local.pod import Pod

INTERVAL = 0.5  # seconds
ENTRY_DELAY = 3.0  # seconds for which a pod with no hosts is kept after its release, since a queued run's entry follows
ORDERS: tuple[ReleaseCause, ...] = ("budget", "idle")


class LimitEnforcer:
    def __init__(self, pod: Pod, now: float) -> None:
        self.pod = pod
        self.last_busy = now
        self.watcher = BackgroundWatcher(pod.folder / "watcher.log")
        self.seen: set[Path] = set()  # the hosts' folders, in case the pod's own is deleted by hand

    def check(self, now: float) -> bool:
        """One pass. False once there is nothing left to hold to a limit."""
        cluster = self.pod.cluster()
        if cluster is None:
            processes.end(*self.seen)
            return False
        self.seen.update(host.folder for host in self.pod.hosts())
        with bookkeeping("check whether the hosts are idle"):
            self._order_if_idle(cluster, now)
        is_needed = False
        with bookkeeping("look at the stack's queue"):
            is_needed = bool(RunQueue.of(cluster.store, cluster.owner).entries())
            if is_needed and cluster.watcher:
                self.watcher.start_if_needed(cluster, now)
        limit, has_hosts = self._limit(cluster, now), bool(self.pod.hosts())
        if limit is None or (not has_hosts and (is_needed or now < limit.at + ENTRY_DELAY)):
            return True
        with self.pod.changing():
            cluster = self.pod.cluster()  # an update may have moved the deadline meanwhile
            limit = self._limit(cluster, now) if cluster else None
            if cluster is None or limit is None:
                return True
            observed, bucket = self.pod.observe(), open_bucket(cluster.store)
            with bookkeeping("record the end of billing"):
                metering.catch_up(bucket, cluster, observed, now)
                metering.close(bucket, cluster.stack, cluster.lease, now, limit.cause)
            self.pod.remove_hosts() if is_needed else self.pod.erase()
        return is_needed

    def _limit(self, cluster: Cluster, now: float) -> Release | None:
        """The deadline needs no bucket, as in the cloud."""
        if cluster.lease.deadline is not None and cluster.lease.deadline <= now:
            return Release(at=cluster.lease.deadline, cause="deadline")
        for cause in ORDERS:
            with suppress(OSError, LauncherError):
                order = open_bucket(cluster.store).load(LeaseKeys(cluster.lease.id).order(cause), ReleaseOrder)
                if order and order.at <= now:
                    return Release(at=order.at, cause=cause)
        return None

    def _order_if_idle(self, cluster: Cluster, now: float) -> None:
        if not cluster.idle_minutes or self.pod.observe().state is not MachineState.READY or self._is_busy():
            self.last_busy = now
            return
        logins = [host.used.stat().st_mtime for host in self.pod.hosts() if host.used.exists()]
        if now - max([self.last_busy, *logins]) >= cluster.idle_minutes * 60:
            open_bucket(cluster.store).write(LeaseKeys(cluster.lease.id).order("idle"), encode(ReleaseOrder(at=now)))

    def _is_busy(self) -> bool:
        hosts = self.pod.hosts()
        if any(any(HostPaths(host.home).unsaved.glob("*")) for host in hosts):
            return True
        try:
            return any(not p.name().startswith("sshd") for p in processes.find(*(host.folder for host in hosts)))
        except psutil.NoSuchProcess:
            return True


if __name__ == "__main__":
    enforcer = LimitEnforcer(Pod(Path(sys.argv[1])), clock.now())
    while enforcer.check(clock.now()):
        time.sleep(INTERVAL)
