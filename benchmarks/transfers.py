"""`copy` and `collect` of many small files, and `copy` of one large file, beside rsync, with one `local` host."""

import os
import shlex
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import measure
from launcher.machines.local.pod import Pod
from launcher.ssh import openssh, rsync
from tests.support.rig import LAUNCHER, Rig

SMALL_FILES, LARGE_FILE = 10_000, 500_000_000
TARGET = 1.5  # times rsync's time, for the small files


def copies(folder: Path, repeats: int) -> None:
    with Rig(folder) as rig:
        rig.env.pop("PYTHONDONTWRITEBYTECODE", None)
        rig.configure("local", hosts=1)
        rig.up()
        write_small_files(rig.folder / "small", SMALL_FILES)
        job = f'cp -r {shlex.quote(str(rig.folder / "small"))} "$LAUNCHER_OUTPUT_DIR"'
        rig.tpus("train", "--no-jax", "--name", "run", "--", job)
        rig.tpus("copy", rig.root / "Pulumi.yaml", ":~/copies/")  # writes the SSH configuration
        small = [dict(small_files(rig, number)) for number in range(repeats)]
        large = [dict(large_file(rig)) for _ in range(repeats)]
    rows = []
    for case in small[0]:
        ours, theirs = map(statistics.median, zip(*(each[case] for each in small), strict=True))
        ratio = ours / theirs
        rows.append([case, *map(measure.seconds, (ours, theirs)), f"{ratio:.2f}", measure.verdict(ratio <= TARGET)])
    header = ["Case", "tpus", "`rsync -a`", "Ratio", f"Within {TARGET}"]
    measure.print_table(f"{SMALL_FILES:,} files of 4 kB, with one `local` host", header, rows)
    rows = [[case, measure.seconds(statistics.median(each[case] for each in large))] for case in large[0]]
    measure.print_table("`copy` of one file of 500 MB to that host", ["Case", "Time"], rows)


def write_small_files(folder: Path, count: int) -> None:
    for number in range(count):
        path = folder / f"{number // 100}/{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(4000))


def timed(rig: Rig, *argv: object) -> float:
    os.sync()  # so that no command pays for what the one before it wrote
    return measure.run(argv, rig.root, rig.env).seconds


def small_files(rig: Rig, number: int) -> Iterator[tuple[str, tuple[float, float]]]:
    """Our time and rsync's, which has the same SSH settings. Nothing is deleted, as that slows the next files down."""
    (config,) = rig.home.rglob("local-*.conf")
    shell = " ".join(f"'{word}'" for word in openssh.command(config))
    there, here = f"copies/{number}", rig.folder / f"fetched-{number}"
    host = openssh.alias(rig.cluster(), 0)

    def both(words: list[object], source: object, target: object) -> tuple[float, float]:
        return timed(rig, *LAUNCHER, *words), timed(rig, rsync.program(), "-a", "-e", shell, source, target)

    here.mkdir()
    source, sent = rig.folder / "small", f"{host}:{there}-rsync/"
    yield "`copy` to the host", both(["copy", source, f":~/{there}/"], source, sent)
    yield "`copy` from the host", both(["copy", f":~/{there}/small", here / "copy"], sent, here / "rsync")
    yield "`collect`", both(["collect", "run", "--into", here / "collect"], sent, here / "rsync-again")


def large_file(rig: Rig) -> Iterator[tuple[str, float]]:
    path = rig.folder / "large"
    copy = [*LAUNCHER, "copy", path, ":~/large/"]
    path.write_bytes(os.urandom(LARGE_FILE))
    yield "New", timed(rig, *copy)
    yield "Unchanged", timed(rig, *copy)
    with path.open("r+b") as file:
        file.write(os.urandom(1 << 20))
    yield "With 1 MB changed", timed(rig, *copy)
    path.write_bytes(os.urandom(LARGE_FILE))
    yield "All changed", timed(rig, *copy)
    shutil.rmtree(Pod(Path(rig.cluster().name)).hosts()[0].home / "large")
