"""Real jobs under seeded faults, on `local` and on the stand-in cloud. Linux only.

python -m tests.chaos           every fault at every moment
python -m tests.chaos --cloud   only those on the stand-in cloud
python -m tests.chaos 1 42      seed 42 again
"""

import argparse
import functools
import multiprocessing
import signal
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401 - keeps this run off the cloud
from launcher.cli.output import print_table
from launcher.host.processes import adopt_orphans
from tests.chaos import judge
from tests.chaos.arena import is_alive, send
from tests.chaos.cases import CLOUD_MOMENTS, MOMENTS, PAIRS, case_of
from tests.chaos.cloud_arena import CloudArena
from tests.chaos.local_arena import LocalArena


@functools.cache
def _arena(scratch, in_cloud):
    return (CloudArena if in_cloud else LocalArena)(Path(tempfile.mkdtemp(dir=scratch)))


def _run(scratch, case):
    return judge.run(_arena(scratch, case.in_cloud), case)


def outcomes(cases, parallel):
    """A process holds one arena, so the local cases and the cloud's each get processes of their own."""
    for in_cloud in (False, True):
        if some := [case for case in cases if case.in_cloud == in_cloud]:
            yield from _outcomes(some, parallel)


def _outcomes(cases, parallel):
    """Cases that mostly wait for a time-out go first, so that none is left to run alone at the end."""
    adopt_orphans()
    cases = sorted(cases, key=lambda case: "for good" not in case.fault)
    with tempfile.TemporaryDirectory(prefix="chaos-", ignore_cleanup_errors=True) as scratch:
        workers = min(parallel, len(cases))
        try:
            with multiprocessing.get_context("fork").Pool(workers, signal.signal, (signal.SIGINT, _ignore)) as pool:
                yield from pool.imap_unordered(functools.partial(_run, scratch), cases)
        finally:
            while left := list(filter(is_alive, psutil.Process().children(recursive=True))):
                send(left, psutil.Process.kill)


def _ignore(*_):
    """Unlike SIG_IGN, this is not passed on to the commands under test."""


def show_table(done):
    by_fault = defaultdict(list)
    for outcome in done:
        by_fault[outcome.case.fault].append(outcome)
    rows = []
    for fault in filter(by_fault.__contains__, MOMENTS | CLOUD_MOMENTS):
        group = by_fault[fault]
        counts = [sum(outcome.state == state for outcome in group) for state in ("passed", "failed", "skipped")]
        phases = {outcome.case.moment: outcome.case.phase for outcome in group}
        in_order = (phases[moment] for moment in (MOMENTS | CLOUD_MOMENTS)[fault] if moment in phases)
        listed = " ".join(dict.fromkeys(in_order))
        rows.append([fault, *counts, f"{max(outcome.seconds for outcome in group):.0f} s", listed])
    print_table(["fault", "passed", "failed", "skipped", "longest", "phases"], rows)


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, nargs="?", default=len(PAIRS))
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--cloud", action="store_true", help="leave out the local cases")
    parser.add_argument("--parallel", type=int, default=3, help="cases at once")
    parser.add_argument("--list", action="store_true", help="show the cases without running them")
    given = parser.parse_args()
    if min(given.count, given.parallel) < 1:
        parser.error("COUNT and --parallel must be at least 1")
    cases = list(map(case_of, given.seeds or range(given.first_seed, given.first_seed + given.count)))
    cases = [case for case in cases if case.in_cloud or not given.cloud]
    if given.list:
        return print("\n".join(f"seed {case.seed}: {case}" for case in cases))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    done, started = [], time.monotonic()
    for outcome in outcomes(cases, given.parallel):
        done.append(outcome)
        print(f"seed {outcome.case.seed}: {outcome.state} in {outcome.seconds:.0f} s: {outcome.case}", flush=True)
        if outcome.report:
            print(textwrap.indent(outcome.report, "    "), flush=True)
    print()
    show_table(done)
    passed, failed, skipped = (sum(each.state == state for each in done) for state in ("passed", "failed", "skipped"))
    print(
        f"\nIt took {time.monotonic() - started:.0f} s."
        + " Repeat a seed with: python -m tests.chaos 1 SEED" * bool(failed)
    )
    if skipped:
        print(f"{skipped} cases were skipped, as this user may not mount what they need.")
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
