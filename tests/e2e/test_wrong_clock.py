"""Runs that are started and watched from a computer whose clock is wrong, or is set in mid-run."""

import os
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler

import pytest

from tests.standins.cloud import Cloud
from tests.support.rig import Rig

pytestmark = [pytest.mark.e2e, pytest.mark.extended]

WRONG_CLOCK = """
import os, time
true_time = time.time
time.time = lambda: true_time() + {off} + (3600 if os.path.exists({jumped!r}) else 0)
"""


def wrong_clock(folder, off):
    """The environment in which every Python's clock is `off`, and an hour more once the file `jumped` exists."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(WRONG_CLOCK.format(off=off, jumped=str(folder / "jumped")))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def test_a_local_run_keeps_its_budget_and_its_cost(tmp_path):
    env = wrong_clock(tmp_path / "clock", 600)
    with Rig(tmp_path) as rig:
        rig.configure("local", hourlyRate=3600)  # a dollar a second
        rig.up("local")
        began = time.time()
        job = f"touch {tmp_path}/clock/jumped; sleep 3"
        rig.tpus("train", "-s", "local", "--no-jax", "--max-cost", "500", "--name", "timed", "--", job, env=env)
        lasted = time.time() - began
        for reader in (env, {}):
            assert 3 < rig.json("cost", "timed", env=reader)["total_usd"] < lasted


def test_a_bare_pulumi_up_dates_the_lease_and_the_bill_by_the_clouds_clock(tmp_path, monkeypatch):
    """The stand-in's dates run ahead, so that every clock of this computer is ten minutes slow."""
    monkeypatch.setattr(
        BaseHTTPRequestHandler, "date_time_string", lambda _: formatdate(time.time() + 600, usegmt=True)
    )
    with Cloud(tmp_path / "cloud", real_hosts=False) as cloud, Rig(tmp_path, cloud.env) as rig:
        rig.up("base")
        rig.configure("v4-8", maxHours=0.1, hourlyRate=3600)
        began = time.time()
        rig.up("v4-8")
        assert began - 2 < rig.exported("v4-8").lease.deadline - 360 - 600 < time.time() + 2
        rig.destroy("v4-8")
        assert 0 < rig.json("cost", "-s", "v4-8")["total_usd"] < time.time() - began


def test_start_at_goes_by_the_clock_that_the_user_sees(tmp_path):
    env = wrong_clock(tmp_path / "clock", 600)
    with Rig(tmp_path) as rig:
        rig.up("local")
        at = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() + 600 + 2))
        rig.tpus("train", "-s", "local", "--no-jax", "--start-at", at, "--", "true", env=env)
