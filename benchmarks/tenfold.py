"""Ten times the runs, queued runs and checkpoints, on the stand-in cloud. `growth` has hosts and files."""

from collections.abc import Callable
from pathlib import Path

from benchmarks import records
from benchmarks.far_cloud import STACK, CloudPod, cloud_pod
from benchmarks.measure import Sample, megabytes, print_table, seconds, verdict
from benchmarks.pod import ROUND_TRIP
from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.common import clock
from launcher.history import events
from launcher.history.journal import Journal
from launcher.history.queue import Entry, RunQueue, entry_name
from launcher.host.layout import RunKeys
from tests.support import samples

USUAL = 100
RUN = "saver"
FILES = ("commit_success.txt", *(f"shard-{number}" for number in range(9)))  # of each checkpoint


def _runs(pod: CloudPod, bucket: Bucket, numbers: range) -> None:
    records.write(bucket, numbers)


def _checkpoints(pod: CloudPod, bucket: Bucket, numbers: range) -> None:
    for key in (f"{RunKeys(RUN).checkpoints}{step}/{file}" for step in numbers for file in FILES):
        bucket.write(key, b"saved")


def _queued(pod: CloudPod, bucket: Bucket, numbers: range) -> None:
    """For tomorrow, so that none begins."""
    cluster, due = pod.rig.cluster(pod.stack), clock.now() + 86400
    for run in (f"queued-{number}" for number in numbers):
        name, spec = entry_name(due), samples.spec(run, cluster, since=due)
        opened = events.Opened(at=clock.now(), by="", spec=spec, entry=name, queued=True, owners=(cluster.owner,))
        Journal(bucket, run).append(opened)
        RunQueue.of(cluster.store, cluster.owner).add(Entry(name=name, at=clock.now(), due=due, runs=(run,)))


CASES: dict[str, tuple[Callable[[CloudPod, Bucket, range], None], list[str]]] = {
    "checkpoints of 10 files": (_checkpoints, [f"checkpoints list {RUN}", f"checkpoints latest {RUN}"]),
    "runs": (_runs, ["runs", "cost", "cost --storage", "status"]),
    "queued runs": (_queued, [f"status -s {STACK}", "runs"]),
}


def _row(what: str, line: str, few: Sample, many: Sample) -> list[str]:
    within = many.seconds <= 10 * few.seconds and many.memory <= 10 * few.memory
    times, memory = (seconds(few.seconds), seconds(many.seconds)), (megabytes(few.memory), megabytes(many.memory))
    return [what, f"`{line}`", ", ".join(times), ", ".join(memory), verdict(within)]


def tenfold(folder: Path, tree: Path) -> None:
    """Each case keeps what those before it stored."""
    rows = []
    with cloud_pod(folder, 1, tree) as pod:
        pod.tpus("train", "--name", RUN, "--no-jax", "--sync", pod.rig.folder / "nothing", "--", "true")
        pod.relay.round_trip = ROUND_TRIP
        for what, (add, lines) in CASES.items():
            taken = []
            for numbers in (range(USUAL), range(USUAL, 10 * USUAL)):
                with pod.rig.active():
                    add(pod, open_bucket(pod.rig.cluster(pod.stack).store), numbers)
                taken.append([pod.tpus(*line.split(), every_stack=True) for line in lines])
            rows += [_row(what, *each) for each in zip(lines, *taken, strict=True)]
    header = [f"{USUAL} and {10 * USUAL:,}", "Command", "Time", "Memory", "At most tenfold"]
    print_table("Ten times as much, on the stand-in cloud with 40 ms", header, rows)
