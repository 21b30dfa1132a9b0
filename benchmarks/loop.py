"""The edit-to-running loop on 16 hosts: on `local` beside its rivals, and on the stand-in cloud."""

import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks import far_cloud, long_run, records, rivals
from benchmarks.measure import Sample, megabytes, middle, print_table, seconds, verdict
from benchmarks.pod import ROUND_TRIP, Pod, local_pod

HOSTS = 16
QUERIES = {"`status`": ("status",), "`health`": ("health",), "`exec -- true`": ("exec", "--", "true")}
ABOUT = 1.1  # "about 1.2 s" is met up to a tenth more


def _median(step: Callable[[], Sample], repeats: int) -> Sample:
    return middle(step() for _ in range(repeats))


def _queries(pod: Pod, repeats: int) -> dict[str, Sample]:
    """While a job runs, and the hosts have stopped unpacking, which here would take the launcher's own cores."""
    pod.end_housekeeping()
    return {name: _median(lambda words=words: pod.tpus(*words), repeats) for name, words in QUERIES.items()}


def _unchanged(pod: Pod) -> Sample:
    pod.finish()
    return pod.launch()


def _uploaded(sample: Sample) -> int:
    return sample.ssh_bytes + sample.bucket_bytes


def _times(rival: float | None, ours: Sample, wanted: int) -> tuple[str, str]:
    if rival is None:
        return f"{wanted} times faster than tpuz", "tpuz was not timed"
    ratio = rival / ours.seconds
    return f"{wanted} times faster than tpuz", f"{ratio:.0f} times: {verdict(ratio >= wanted)}"


def _about(sample: Sample) -> tuple[str, str]:
    return "about 1.2 s", verdict(sample.seconds <= 1.2 * ABOUT)


def local(folder: Path, tree: Path, repeats: int, peer: Path | None) -> None:
    if not shutil.which("rsync"):
        raise RuntimeError("This case compares with rsync. Install it: sudo apt install rsync")
    tpuz = rivals.tpuz(peer, tree, HOSTS) if peer else {}
    with local_pod(folder, HOSTS, tree) as pod, rivals.RsyncScript(pod, folder / "ssh") as script:
        first, archive = _median(pod.first_launch, repeats), pod.archive_size()
        near, unchanged = _median(pod.relaunch, repeats), _unchanged(pod)
        at_once = _median(pod.relaunch_at_once, 2 * repeats)
        script_first, script_near = script.first_launch(), _median(script.relaunch, repeats)
        pod.relay.round_trip = ROUND_TRIP
        turns = [(script.reconnect(), script.relaunch(), pod.relaunch()) for _ in range(repeats)]
        script_fresh, script_kept, far = map(middle, zip(*turns, strict=True))
        queries = _queries(pod, repeats)

    def row(name: str, ours: Sample, script: Sample | None, rival: float | None, goal: tuple[str, str]) -> list[str]:
        theirs = [seconds(script and script.seconds), *[seconds(rival)] * bool(peer)]
        return [name, seconds(ours.seconds), seconds(ours.cpu), *theirs, *goal]

    def no_slower(than: Sample) -> tuple[str, str]:
        return "no slower than the script", verdict(far.seconds <= than.seconds)

    soon = "1.3 times the relaunch", verdict(at_once.seconds <= 1.3 * near.seconds)
    print_table(
        f"The loop on `local`, {HOSTS} hosts",
        ["Case", "tpus", "Its own CPU", "rsync script", *["tpuz"] * bool(peer), "Target", "Result"],
        [
            row("First launch", first, script_first, tpuz.get("first"), _times(tpuz.get("first"), first, 5)),
            row("Relaunch after one edit", near, script_near, tpuz.get("again"), _times(tpuz.get("again"), near, 20)),
            row("Relaunch with no pause after the run before", at_once, None, None, soon),
            row("Relaunch, 40 ms", far, None, None, _about(far)),
            row("Relaunch, 40 ms; the script connects anew", far, script_fresh, None, no_slower(script_fresh)),
            row("Relaunch, 40 ms; the script stays connected", far, script_kept, None, no_slower(script_kept)),
            *(row(f"{name}, 40 ms", sample, None, None, _about(sample)) for name, sample in queries.items()),
        ],
    )
    each, archives = _uploaded(unchanged) / HOSTS, _uploaded(first) / archive
    most = max(max(sample.connections.values()) for sample in (first, near, far, *queries.values()))
    print_table(
        "What leaves the laptop",
        ["Case", "tpus", "rsync script", "Target", "Result"],
        [
            [
                "Unchanged tree, per host",
                f"{each:,.0f} B, of which {unchanged.ssh_bytes / HOSTS:,.0f} B over SSH",
                f"{script_near.ssh_bytes / HOSTS:,.0f} B (after one edit)",
                "2 kB",
                verdict(each <= 2000),
            ],
            [
                "First launch",
                f"{megabytes(_uploaded(first))}, {archives:.2f} archives",
                megabytes(script_first.ssh_bytes),
                "2.2 archives",
                verdict(archives <= 2.2),
            ],
            ["SSH connections per host, the background watcher's included", most, "-", 2, verdict(most <= 2)],
        ],
    )


def cloud(folder: Path, tree: Path, repeats: int) -> None:
    with far_cloud.cloud_pod(folder, HOSTS, tree) as pod:
        pod.relay.round_trip = ROUND_TRIP
        samples = {"First launch": pod.first_launch(), "Relaunch after one edit": _median(pod.relaunch, repeats)}
        samples |= {"Unchanged tree": _unchanged(pod), **_queries(pod, repeats)}
        pod.relay.round_trip = far_cloud.LONG_TRIP
        slow = [pod.first_launch(), pod.relaunch(), _unchanged(pod), *_queries(pod, 1).values()]
        pod.relay.round_trip = ROUND_TRIP
        print_table(
            f"The loop on the stand-in cloud, {HOSTS} hosts, with 40 ms to hosts, bucket and API",
            ["Case", "Time", "Its own CPU", "Bucket requests", "API requests", "In series", "Upload", "Connections"],
            (
                [
                    name,
                    seconds(sample.seconds),
                    seconds(sample.cpu),
                    *(sum(kind == wanted for kind, _, _ in sample.requests) for wanted in ("bucket", "api")),
                    f"{far_cloud.in_series(slowly.requests)} ({far_cloud.in_series(sample.requests)} at 40 ms)",
                    f"{_uploaded(sample) / 1e3:,.0f} kB",
                    sample.connections.total(),
                ]
                for (name, sample), slowly in zip(samples.items(), slow, strict=True)
            ),
        )
        long_run.requests(pod)
        pod.finish()
        records.in_cloud(pod, repeats)
