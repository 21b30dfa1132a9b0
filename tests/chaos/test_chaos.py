"""A few of `make chaos`'s cases. They run in a process of their own, which adopts orphans and mounts disks."""

import subprocess
import sys

import pytest

from tests.chaos.cases import CLOUD_MOMENTS, CLOUD_PHASES, MOMENTS, PAIRS, PHASES, case_of
from tests.chaos.cloud_arena import STACKS
from tests.standins import mounts
from tests.support.rig import CHECKOUT

QUICK = [
    ("supervisor killed", "step"),
    ("launcher killed", "go"),
    ("bucket full", "prepared"),
    ("preempted without notice", "resolve"),
]


def test_a_default_run_covers_every_fault_and_phase():
    cases = [case_of(seed) for seed in range(len(PAIRS))]
    assert len(cases) >= 200
    assert {case.fault for case in cases} == {*MOMENTS, *CLOUD_MOMENTS}
    assert {case.moment for case in cases if case.fault == "launcher killed"} == set(PHASES)
    assert {case.moment for case in cases if case.in_cloud} == set(CLOUD_PHASES)
    assert {case.stack for case in cases} == {"local", *STACKS}


def run_cases(*pairs):
    seeds = [str(PAIRS.index(pair)) for pair in pairs]
    argv = [sys.executable, "-m", "tests.chaos", "--parallel", "1", "--seeds", *seeds]
    with subprocess.Popen(argv, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as chaos:
        try:
            return chaos.communicate()[0]
        finally:
            chaos.terminate()  # after a time-out, which lets it end its hosts


@pytest.mark.e2e
@pytest.mark.skipif(sys.platform != "linux", reason="the rig reads /proc")
def test_runs_end_well_under_a_few_faults():
    output = run_cases(*QUICK)
    assert output.splitlines()[-1] in ("4 passed, 0 failed", "3 passed, 0 failed"), output
    assert ("3 passed" in output) == ("may not mount" in output)


@pytest.mark.e2e
@pytest.mark.extended
@pytest.mark.timeout(600)
@pytest.mark.skipif(not mounts.can_mount(), reason="needs gcsfuse and /dev/fuse")
def test_a_run_in_the_cloud_outlives_its_checkpoint_mount():
    output = run_cases(("gcsfuse killed", "checkpoint"))
    assert output.splitlines()[-1] == "1 passed, 0 failed", output
