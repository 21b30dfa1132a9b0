"""`--data`, snapshots, `collect` and `checkpoints download` beside Google's transfer_manager, at its default settings.

All use one stand-in bucket, which answers after 40 ms and keeps its objects in memory.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.bucket_steps import BUCKET, PREFIX, RUN
from benchmarks.far_cloud import STACK
from benchmarks.measure import Sample, megabytes, seconds
from benchmarks.pod import ROUND_TRIP
from benchmarks.transfers import write_small_files
from launcher.common.records import encode
from launcher.history.events import Started
from launcher.host.layout import RunKeys
from launcher.pulumi import pointers
from launcher.runs.checkpoints.layouts import MARKER
from tests.standins.cloud import Cloud
from tests.standins.storage import Blob
from tests.standins.web import Reply, Request, as_json
from tests.support import samples
from tests.support.books import Story
from tests.support.rig import CHECKOUT, LAUNCHER, Rig

SHARD = 100_000_000  # bytes
STEPS = (sys.executable, "-m", "benchmarks.bucket_steps")


class FarBucket(Cloud):
    """Unlike `FarCloud`, it delays a host's requests too, and keeps no log, which would hold every byte sent."""

    def answer(self, request: Request) -> Reply:
        if request.path.endswith("/service-accounts/default/token"):
            return as_json({"access_token": "owner", "expires_in": 3600})
        time.sleep(ROUND_TRIP)
        return super().answer(request)


class Timed(NamedTuple):
    sample: Sample
    requests: int


def compare(folder: Path, files: int, size: int) -> None:
    """`size` bytes are moved as shards and as one file, and take as much of this process's memory."""
    source, inputs = folder / "source", {}
    measure.TIME_LIMIT = max(measure.TIME_LIMIT, files / 40)  # transfer_manager moves under 200 small files a second
    if files:
        inputs[f"{files:,} files of 4 kB"] = partial(write_small_files, source, files)
    if (shards := size // SHARD) > 1:
        inputs[f"{shards} files of {megabytes(SHARD)}"] = partial(write_large_files, source, shards, SHARD)
    if size:
        inputs[f"One file of {megabytes(size)}"] = partial(write_large_files, source, 1, size)
    for name, write in inputs.items():
        write()
        with FarBucket(folder / "cloud", real_hosts=False) as cloud, Rig(folder / "rig", cloud.env) as rig:
            header = ["Transfer", "Time", "Against transfer_manager", "CPU", "Memory", "Requests"]
            measure.print_table(f"{name}, on the stand-in cloud with 40 ms", header, Transfers(cloud, rig).rows(source))
        shutil.rmtree(folder)


def write_large_files(folder: Path, count: int, size: int) -> None:
    folder.mkdir(parents=True)
    block = os.urandom(1 << 20)
    for number in range(count):
        with (folder / f"{number}.bin").open("wb") as file:
            for start in range(0, size, len(block)):
                file.write((os.urandom(8) + block)[: min(size - start, len(block))])  # no two pieces are alike


def total_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Transfers:
    """The bucket has one ended run, and one copy of the files at a time."""

    def __init__(self, cloud: Cloud, rig: Rig) -> None:
        self.cloud, self.rig, self.keys = cloud, rig, RunKeys(RUN)
        self.env = rig.env | {"PYTHONPATH": str(CHECKOUT)}
        self.env["GCE_METADATA_HOST"] = cloud.url.removeprefix("http://")
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        cloud.storage.add_bucket(BUCKET)
        rig.configure(STACK, accelerator="v4-8")
        with rig.active():  # as `up` leaves it, so that no command starts Pulumi
            backend = rig.stack(STACK).backend.id
            pointers.remember(pointers.Pointer(backend=backend, stack=STACK, owner="owner", store=f"gs://{BUCKET}"))
        story = Story(samples.cluster(hosts=1, store=f"gs://{BUCKET}"), 0, RUN)
        story.then(
            Started, 1, attempt=1, hosts=1, accelerator="v4-8", zone="", nonce="", resume_step=None, budget_stop=None
        )
        for number, event in enumerate(story.end(2, "succeeded").close(3, release=True).events):
            cloud.storage.put(BUCKET, self.keys.event(number), encode(event))

    def rows(self, source: Path) -> Iterator[list[object]]:
        target, size = self.rig.folder / "target", total_size(source)

        def download(*argv: object) -> Timed:
            """The last word of the command is the folder to fill."""
            timed = self._run(*argv, target)
            assert total_size(target) == size, f"{argv} did not fetch all the files"
            target.rename(done := target.with_name(f"done-{time.monotonic_ns()}"))
            for large in done.rglob("*.bin"):  # small files stay, since deleting many slows the next ones down
                large.unlink()
            return timed

        up = self._run(*STEPS, "google_upload", source)
        yield self._row("transfer_manager's upload", up)
        yield self._row("transfer_manager's download", down := download(*STEPS, "google_download"))
        self._make_checkpoint()
        yield self._row(
            "`checkpoints download`", download(*LAUNCHER, "checkpoints", "download", RUN, "-s", STACK, "--into"), down
        )
        self._remove(self.keys.checkpoints)
        yield self._row("`--data`", self._run(*STEPS, "data", source), up)
        self._remove("data/")
        yield self._row("Saving a snapshot", self._run(*STEPS, "save", source), up)
        yield self._row("Restoring it", download(*STEPS, "restore"), down)
        yield self._row("`collect`", download(*LAUNCHER, "collect", RUN, "-s", STACK, "--into"), down)
        self._remove("")

    def _run(self, *argv: object) -> Timed:
        os.sync()
        self.cloud.calls.clear()
        new_home = self.rig.folder / f"home-{time.monotonic_ns()}"
        sample = measure.run(argv, self.rig.root, self.env | {"HOME": str(new_home)})
        return Timed(sample, self.cloud.calls["storage"])

    @staticmethod
    def _row(name: str, timed: Timed, rival: Timed | None = None) -> list[object]:
        """transfer_manager's memory is left out, since it is spread over nine processes."""
        sample = timed.sample
        ratio, memory = (f"{sample.seconds / rival.sample.seconds:.2f}", megabytes(sample.memory)) if rival else "--"
        return [name, seconds(sample.seconds), ratio, seconds(sample.cpu), memory, f"{timed.requests:,}"]

    def _remove(self, prefix: str) -> dict[str, Blob]:
        blobs = self.cloud.storage.blobs[BUCKET]
        return {key.removeprefix(prefix): blobs.pop(key) for key in list(blobs) if key.startswith(prefix)}

    def _make_checkpoint(self) -> None:
        """Out of what transfer_manager has uploaded."""
        step = f"{self.keys.checkpoints}1/"
        for name, blob in self._remove(PREFIX).items():
            self.cloud.storage.put(BUCKET, step + name, blob.data)
        self.cloud.storage.put(BUCKET, step + MARKER, b"")
