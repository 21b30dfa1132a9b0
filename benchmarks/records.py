"""`runs` and `cost` over a long history."""

import shutil
from pathlib import Path

from benchmarks import measure
from benchmarks.far_cloud import CloudPod
from benchmarks.measure import middle, print_table, seconds, verdict
from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.cluster import Lease
from tests.support import samples
from tests.support.books import preempted_twice, store_all
from tests.support.rig import LAUNCHER, Rig

RUNS = 1000
TARGET = 2.0  # seconds


def write(bucket: Bucket, numbers: range = range(RUNS)) -> None:
    """The worst case: each run had machines of its own, and was preempted twice."""
    for number in numbers:
        cluster = samples.cluster(stack="old", lease=Lease(id=f"lease{number}", opened=number * 6000))
        store_all(bucket, *preempted_twice(cluster, f"run-{number}", number * 6000), journal=False)


def on_local(folder: Path, repeats: int) -> None:
    with Rig(folder) as rig:
        rig.env.pop("PYTHONDONTWRITEBYTECODE", None)
        write(open_bucket(str(rig.bucket)))
        assert len(rig.json("runs")) == RUNS
        rows = []
        for command in ("runs", "cost"):
            taken = middle(measure.run([*LAUNCHER, command], rig.root, rig.env) for _ in range(repeats)).seconds
            rows.append([f"`{command}`", seconds(taken), f"{TARGET:.0f} s", verdict(taken <= TARGET)])
    print_table(f"{RUNS:,} runs on `local`", ["Command", "Time", "Target", "Result"], rows)


def in_cloud(pod: CloudPod, repeats: int) -> None:
    """Each time as on a computer that has read none of the records before."""
    with pod.rig.active():
        write(open_bucket(pod.rig.cluster(pod.stack).store))

    def ask(command: str) -> measure.Sample:
        shutil.rmtree(pod.rig.home / "cache/objects", ignore_errors=True)
        return pod.tpus(command, every_stack=True)

    taken = {command: middle(ask(command) for _ in range(repeats)) for command in ("runs", "cost")}
    print_table(
        f"{RUNS:,} runs on the stand-in cloud, with 40 ms",
        ["Command", "Time", "Its own CPU", "Requests"],
        ([f"`{name}`", seconds(each.seconds), seconds(each.cpu), len(each.requests)] for name, each in taken.items()),
    )
