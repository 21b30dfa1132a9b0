"""Time the launcher, and print Markdown tables. Every host is an sshd on this computer, and no cloud is reached."""

import argparse
import os
import platform
import resource
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401 - keeps Google's libraries and Pulumi off the network
from benchmarks import (
    bucket_transfers,
    commands,
    goodput,
    growth,
    long_run,
    loop,
    measure,
    races,
    records,
    recovery,
    snapshots,
    source_tree,
    tenfold,
    transfers,
)
from launcher.cli import COMMANDS
from tests.support.rig import CHECKOUT, LAUNCHER

HELP_TARGET = 0.3  # seconds


def help_pages() -> None:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    times = {}
    for words in ([], *([name] for names in COMMANDS.values() for name in names)):
        argv = [*LAUNCHER, *words, "--help"]
        times[" ".join(["tpus", *words])] = measure.middle(measure.run(argv, CHECKOUT, env) for _ in range(3)).seconds
    ordered = sorted(times, key=times.__getitem__)
    chosen = {"Median": ordered[len(ordered) // 2], "Slowest": ordered[-1]}
    measure.print_table(
        f"`--help`, over {len(times)} pages",
        ["", "Command", "Time", f"Within {HELP_TARGET} s"],
        (
            [rank, f"`{name}`", measure.seconds(times[name]), measure.verdict(times[name] <= HELP_TARGET)]
            for rank, name in chosen.items()
        ),
    )


CASES: dict[str, Callable[[Path, Path, argparse.Namespace], None]] = {
    "loop": lambda folder, tree, given: loop.local(folder, tree, given.repeats, given.peer),
    "commands": lambda folder, tree, _: commands.commands(folder, tree),
    "recovery": lambda folder, tree, given: recovery.recovery(folder, tree, given.repeats),
    "snapshots": lambda folder, *_: snapshots.snapshots(folder),
    "copy": lambda folder, _, given: transfers.copies(folder, given.repeats),
    "bucket": lambda folder, _, given: bucket_transfers.compare(folder, given.files, round(given.gigabytes * 1e9)),
    "help": lambda *_: help_pages(),
    "records": lambda folder, _, given: records.on_local(folder, given.repeats),
    "logs": lambda folder, *_: long_run.logs(folder),
    "disk": lambda folder, *_: long_run.disk(folder),
    "cloud": lambda folder, tree, given: loop.cloud(folder, tree, given.repeats),
    "growth": lambda folder, tree, given: growth.growth(folder, tree, given.hosts),
    "tenfold": lambda folder, tree, _: tenfold.tenfold(folder, tree),
    "goodput": lambda *_: goodput.main([]),
    "races": lambda *_: races.main(),
}


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Any of {', '.join(CASES)}. Default: all.")
    parser.add_argument("--peer", type=Path, help="A folder whose run.sh times tpuz. Without it, tpuz is left out.")
    parser.add_argument("--repeats", type=int, default=3, help="Times are medians of this many. Default: 3.")
    parser.add_argument("--hosts", type=int, nargs="+", default=[4, 16, 64, 256], help="The pod sizes for growth.")
    parser.add_argument("--files", type=int, default=5000, help="Small files for bucket, or 0. Default: 5000.")
    parser.add_argument("--gigabytes", type=float, default=0.5, help="In large files for bucket, or 0. Default: 0.5.")
    given = parser.parse_args()
    if unknown := [name for name in given.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}. Choose from {', '.join(CASES)}.")
    if given.peer and not (given.peer / "run.sh").is_file():
        parser.error(f"{given.peer} has no run.sh. Give the peer baseline's folder, or leave it out.")
    if min(given.repeats, *given.hosts) < 1:
        parser.error("--repeats and --hosts count from 1.")
    return given


def main() -> None:
    given, hard = options(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096 if hard < 0 else min(hard, 4096), hard))  # for the relay
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts are ended
    memory = psutil.virtual_memory().total / 2**30
    print(f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.platform()}, Python {platform.python_version()}")
    scratch, failed = Path(tempfile.mkdtemp(prefix="bench")).resolve(), []
    try:
        tree = source_tree.write(scratch / "tree")
        for name in given.cases or CASES:
            started, load = time.monotonic(), os.getloadavg()[0]
            try:
                CASES[name](scratch / name, tree, given)
            except Exception:  # the other cases' figures are still worth having
                traceback.print_exc()
                failed.append(name)
            taken = time.monotonic() - started
            print(f"\n<!-- {name} took {taken:.0f} s; load average {load:.1f} before it -->", flush=True)
    finally:
        subprocess.run(["rm", "-rf", scratch])
    if failed:
        raise SystemExit(f"These cases did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
