"""A TPU pod in the tests' stand-in cloud, whose APIs and bucket are a round trip away from the launcher."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import Sample
from benchmarks.pod import Pod
from tests.standins.cloud import Cloud
from tests.standins.web import Reply, Request
from tests.support.rig import Rig

STACK = "pod"
LONG_TRIP = 0.5  # seconds. So long that requests which wait for nothing overlap, also on a busy computer


class FarCloud(Cloud):
    """Keeps a log of the launcher's requests, and of the hosts', which are not delayed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.round_trip = 0.0
        self.from_launcher: list[tuple[Request, float, float]] = []  # with its start and end
        self.from_hosts: list[Request] = []

    def answer(self, request: Request) -> Reply:
        by_gcsfuse = "go-client" in request.headers.get("user-agent", "")  # the stand-in's has no account
        if request.account or by_gcsfuse or request.path.startswith("/guests/"):
            self.from_hosts.append(request)
            return super().answer(request)
        started = time.perf_counter()
        time.sleep(self.round_trip)
        reply = super().answer(request)
        self.from_launcher.append((request, started, time.perf_counter()))
        return reply


def service(request: Request) -> str:
    return "bucket" if "/storage/v1/" in request.path else "metadata" if request.path.startswith("/guests/") else "api"


def in_series(requests: Sequence[tuple[str, float, float]]) -> int:
    """The longest chain of requests of which each began after the one before had ended."""
    count, free_at = 0, 0.0
    for _, start, end in sorted(requests, key=lambda request: request[2]):
        if start >= free_at:
            count, free_at = count + 1, end
    return count


class CloudPod(Pod):
    def __init__(self, cloud: FarCloud, rig: Rig, tree: Path) -> None:
        self.cloud = cloud
        super().__init__(rig, STACK, [guest.ssh for guest in cloud.machine().guests], tree)

    def run(self, argv: Sequence[object]) -> Sample:
        self.cloud.round_trip, self.cloud.from_launcher = self.relay.round_trip, []
        sample = super().run(argv)
        log, self.cloud.round_trip = self.cloud.from_launcher, 0
        sample.requests = [(service(request), start, end) for request, start, end in log]
        sample.bucket_bytes = sum(len(request.body) for request, _, _ in log)
        return sample

    def stored(self) -> set[tuple[Path, int]]:
        return set()  # the requests tell what was sent

    def drop_bundles(self) -> None:
        with self.cloud.lock:
            for blobs in self.cloud.storage.blobs.values():
                for key in [key for key in blobs if key.startswith("bundles/")]:
                    del blobs[key]


@contextmanager
def cloud_pod(folder: Path, hosts: int, tree: Path) -> Iterator[CloudPod]:
    with FarCloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.configure(STACK, accelerator=f"v4-{8 * hosts}", zones=["us-central2-b"])
        rig.up("base")
        rig.up(STACK)
        pod = CloudPod(cloud, rig, tree)
        try:
            yield pod
        finally:
            pod.relay.close()
