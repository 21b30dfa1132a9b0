"""Proving that a stack's cloud watcher can start, the way that it would for a run, and can reach the hosts."""

from contextlib import suppress

from launcher.cloud_watcher import code
from launcher.cluster import Cluster
from launcher.common import clock
from launcher.common.errors import LauncherError
from launcher.common.progress import phase
from launcher.common.units import duration
from launcher.google import api
from launcher.history.queue import Entry, RunQueue, entry_name
from launcher.machines import machines_of
from launcher.stacks.checks import Check

TIMEOUT = 15 * 60.0  # seconds; it takes three starts that fail, of a few minutes each, before the check says why


def check_watcher(cluster: Cluster) -> Check:
    queue = RunQueue.of(cluster.store, cluster.owner)
    entry = Entry(name=entry_name(0), at=clock.now(), due=0, runs=(), code=code.upload(cluster))
    queue.add(entry)
    try:
        with phase("Starting the cloud watcher" if entry.code else "Starting the background watcher"):
            with suppress(LauncherError):  # the check also runs by itself, once a minute
                machines_of(cluster).hurry_check()
            for waited in api.rounds(TIMEOUT, longest_pause=5):
                if report := queue.report(entry.name):
                    passed = f"it started and reached every host in {duration(waited)}"
                    return Check(name="watcher", ok=not report.problem, detail=report.problem or passed)
    finally:
        queue.remove(entry.name, may_notify=False)
    advice = f"See what `tpus status -s {cluster.stack}` says of the limits, whose check starts it"
    return Check(name="watcher", ok=False, detail=f"it did not start in {duration(TIMEOUT)}. {advice}")
