"""The README's first command on the stand-in cloud, with the built-in trainer, and then no laptop at all."""

import json
import shutil
import time

import pytest

from launcher.bucket import open_bucket
from launcher.history.journal import Journal
from launcher.runs.checkpoints import finding
from tests.standins.cloud import Cloud
from tests.support.rig import CHECKOUT, Rig, wait_for
from tests.support.webhook import webhook

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1500)]

LINE = "train -s v4-32 --up --down --detach --max-cost 3000 --notify SLACK_URL"
TRAINER = "--", "python", "-m", "training", "tiny", "steps=200", "checkpoint.every=20"


def result(rig, run):
    rig.tpus("collect", run, "result.json", "--host", "0")
    return json.loads((rig.root / f"collected/{run}/result.json").read_text())


def test_the_trainer_ends_with_an_unbroken_runs_bits_and_nothing_bills(tmp_path):
    assert f"tpus {LINE} -- " in (CHECKOUT / "README.md").read_text()
    with Cloud(tmp_path / "cloud") as cloud, Rig(tmp_path / "other", cloud.env) as other, other.active():
        with Rig(tmp_path / "laptop", cloud.env) as laptop, webhook() as (url, received):
            laptop.up("base")
            cloud.keep_firing(2)
            laptop.tpus("train", "-s", "v4-32", "--up", "--name", "unbroken", *TRAINER, timeout=600)
            journal = Journal(open_bucket(laptop.cluster("v4-32").store), "shut")

            def until(condition):
                wait_for(lambda: time.sleep(0.2) or condition(journal.refresh()), 600)

            def saved_in(attempt):
                def step():
                    newest = finding.latest(journal.bucket, "shut")[0]
                    return newest.step if newest else -1

                until(lambda history: len(history.attempts) == attempt)
                before = step()
                until(lambda _: step() > before)

            launcher = laptop.popen("tpus", *LINE.split(), "--name", "shut", *TRAINER, env={"SLACK_URL": url})
            until(lambda history: history.events and history.attempts)
            laptop.kill(launcher)
            shutil.rmtree(laptop.folder)  # the project, LAUNCHER_HOME and Pulumi's state

            saved_in(1)
            cloud.preempt(notice=20)
            saved_in(2)
            cloud.refuse("us-central2-b")
            cloud.preempt()
            until(lambda history: history.submission.postponed)
            cloud.allow("us-central2-b")
            saved_in(3)
            cloud.holding = True
            cloud.preempt(host=2)
            wait_for(lambda: [node for node in cloud.machines if node.state == "CREATING"], 300)
            cloud.run.running[0].kill()
            cloud.holding = False
            until(lambda history: history.submission.closed)
            wait_for(lambda: cloud.is_empty)

        titles = [post["title"].split()[-1] for post in received]
        assert (titles.count("preempted"), titles.count("resumed"), titles[-1]) == (3, 3, "succeeded")
        assert (cloud.meter.running, cloud.run.denied, cloud.tpus.most_at_once) == ([], [], 1)
        assert [bool(each.failure) for each in cloud.run.executions] == [True, False]
        assert result(other, "shut") == result(other, "unbroken")
        assert len(result(other, "shut")["params_sha256"]) == 64
        print(other.tpus("status").stdout, other.tpus("logs", "shut", "--watcher").stdout)
        print("Peak memory, MiB:", [each.peak_memory >> 20 for each in cloud.run.executions])
    open_bucket.cache_clear()
