"""The cloud watcher on the stand-in cloud, which runs the job's declared command with only the declared roles."""

import json
import shutil
import time

import msgspec
import pytest

from launcher.bucket import open_bucket, requests_bucket_name
from launcher.common.records import encode
from launcher.history import events
from launcher.history.journal import Journal
from launcher.host.layout import StackKeys
from launcher.stacks.watcher_check import check_watcher
from tests.standins.cloud import Cloud
from tests.standins.fixtures import plant
from tests.standins.web import Request
from tests.support.jobs import TOTAL, Counter, finish
from tests.support.rig import Rig, wait_for
from tests.support.webhook import webhook

pytestmark = pytest.mark.e2e
A, B = "us-central1-a", "us-central1-b"
BASE = "base-us-central1"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloud-watcher")
    with Cloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.configure(BASE, region="us-central1", sshSourceRanges=["203.0.113.0/24"], secrets=["TOKEN"])
        rig.up(BASE)
        cloud.keep_firing(1)
        yield cloud, rig
    open_bucket.cache_clear()


@pytest.fixture
def cloud(world):
    cloud = world[0]
    cloud.run.executions.clear()
    cloud.run.denied.clear()
    yield cloud
    cloud.refusals.clear()
    cloud.holding, cloud.run.failure, cloud.run.more_env = False, "", {}
    with cloud.lock:  # whatever a failed test left
        cloud.scheduler.jobs.clear()
        for execution in cloud.run.running:
            execution.kill()
        for machine in cloud.machines:
            cloud.guests.halt(machine.guests, keep_disks=False)
            cloud.meter.set(machine.path, None)
        for table in (cloud.tpus.nodes, cloud.tpus.requests, cloud.compute.vms, cloud.compute.disks):
            table.clear()


@pytest.fixture
def rig(world, private_homes):
    with world[1].active():
        yield world[1]


def new_stack(rig, name, **config):
    rig.configure(name, **{"accelerator": "v6e-4", "zones": [A, B], "base": BASE, **config})


def journal(rig, run):
    found = Journal(open_bucket(rig.stack(BASE).bucket_url()), run)
    found.refresh()
    return found


def until(rig, run, condition):
    found = journal(rig, run)
    wait_for(lambda: time.sleep(0.2) or condition(found.refresh()), 180)
    return found.history


def taken_over(rig, run, times=1):
    until(rig, run, lambda history: sum(isinstance(each, events.Watching) for each in history.events) >= times)


def titles(received):
    return [each["title"].removeprefix("tpu-stacks: ") for each in received]


def stored_anywhere(cloud, rig, text):
    blobs = [blob.data for bucket in cloud.storage.blobs.values() for blob in bucket.values()]
    secrets = [value for versions in cloud.secrets.values.values() for value, _ in versions if value]
    files = [path.read_bytes() for path in [*rig.state.rglob("*.json"), *cloud.folder.glob("*.log")]]
    return any(text.encode() in data for data in (*blobs, *secrets, *files))


def test_a_run_is_recovered_and_torn_down_with_no_laptop_and_read_from_another(rig, cloud, tmp_path):
    new_stack(rig, "pod", externalIps=False, maxHours=2)
    job = Counter(rig, "alone")
    assert "The cloud watcher adds $0.07" in rig.tpus("plan", "-s", "pod").stdout
    with webhook() as (url, received):
        options = "--up", "--down", "--detach", "--max-cost", "3000", "--notify", "SLACK_URL"
        rig.tpus(*job.train(*options, stack="pod"), env={"SLACK_URL": url})
        job.waits(1, hosts=1)
        taken_over(rig, "alone")
        cloud.refuse(A)
        cloud.holding = True
        cloud.preempt()
        wait_for(lambda: [node for node in cloud.machines if node.zone == B])
        cloud.run.running[0].time_out()  # in the middle of the replacement
        taken_over(rig, "alone", times=2)
        cloud.holding = False
        job.waits(2, hosts=1)
        (row,) = [each for each in rig.json("status")["runs"] if each["run"] == "alone"]
        assert (row["state"], row["preemptions"], row["watch"]["by"]) == ("running", 1, "the cloud watcher")
        back = rig.popen("tpus", "watch", "alone")
        job.gate.touch()
        assert finish(back)[0] == 0
        wait_for(lambda: cloud.is_empty)
    history = journal(rig, "alone").history
    assert len({event.by for event in history.events}) == 3, "the laptop came back, and only followed"
    assert titles(received) == ["alone preempted", "alone resumed", "alone succeeded"]
    assert (cloud.meter.running, cloud.run.denied, cloud.tpus.most_at_once) == ([], [], 1)
    assert not stored_anywhere(cloud, rig, url)
    assert [bool(each.failure) for each in cloud.run.executions] == [True, False]

    with Rig(tmp_path, cloud.env) as other:  # it has no Pulumi state, and at last no project
        assert "step 20/20" in other.tpus("logs", "alone", "-s", "v6e-8").stdout
        shutil.rmtree(other.root)
        other.root.mkdir()
        other.tpus("collect", "alone", "total.txt")
        assert (other.root / "collected/alone/total.txt").read_text() == TOTAL
        assert f"{A} has no v6e-4 free" in other.tpus("logs", "alone", "--watcher").stdout
        assert other.json("cost")["watcher_usd"] > 0
        assert "No machines bill now" in other.tpus("status").stdout


@pytest.mark.parametrize("kind", [{"queued": True}, {"accelerator": "t4"}], ids=["queued-tpu", "gpu"])
@pytest.mark.extended
def test_a_queue_waits_for_capacity_and_a_bare_up_adopts_its_machines(rig, cloud, kind):
    name = f"line-{len(kind.get('accelerator', ''))}"
    new_stack(rig, name, zones=[A], **kind)
    cloud.refuse(A)
    job = Counter(rig, f"{name}-a")
    rig.tpus(*job.train("--queue", "--up", "--down", stack=name))
    rig.tpus("train", "-s", name, "--no-jax", "--queue", "--name", f"{name}-b", "--", "true")
    until(rig, job.name, lambda history: history.submission.postponed or cloud.tpus.requests)
    assert cloud.machines == []
    cloud.allow(A)
    job.waits(1, hosts=1)
    machines = cloud.machines
    rig.configure(name, spot=False)
    assert "would replace the machines" in rig.tpus("up", "-s", name, check=False).stderr
    rig.configure(name, spot=None, idleMinutes=45)
    assert "would replace" not in rig.tpus("up", "-s", name, "--dry-run").stderr
    rig.up(name)
    assert cloud.machines == machines
    job.gate.touch()
    last = until(rig, f"{name}-b", lambda history: history.submission.closed)
    wait_for(lambda: cloud.is_empty)
    assert (last.state, journal(rig, job.name).history.preemptions, cloud.run.denied) == ("succeeded", 0, [])
    assert len(cloud.run.executions) == 1
    rig.destroy(name)


@pytest.mark.extended
def test_a_job_that_forges_the_bucket_gains_nothing_from_the_watcher(rig, cloud, tmp_path):
    new_stack(rig, "forged")
    job, base = Counter(rig, "forger"), rig.stack(BASE).base()
    with webhook() as (url, received), webhook() as (stolen_url, stolen):
        rig.tpus("secrets", "set", "TOKEN", "-s", BASE, input=stolen_url)
        rig.tpus(*job.train("--up", "--detach", "--notify", "HOOK", stack="forged"), env={"HOOK": url})
        job.waits(1, hosts=1)
        taken_over(rig, "forger")
        ours, theirs = rig.cluster("forged"), plant(cloud, "v6e-4", stack="theirs", zone=A)
        victim = cloud.machine("theirs")

        def may(account, method, path):
            return cloud.answer(Request(method, path, {"authorization": f"Bearer {account}"}, b"{}")).code != 403

        def write(key):
            return "POST", f"/upload/storage/v1/b/{requests_bucket_name(base.store)}/o?name={key}"

        for key in ("code/x.zip", f"{ours.owner}.json", f"queues/{ours.owner}/0"):
            assert not may(base.worker_account, *write(key))
        for account in (base.watcher_account, base.limits_account):
            assert not any(may(account, *write(key)) for key in ("code/x.zip", f"{ours.owner}.json"))
            assert not may(account, "GET", f"/v1/{base.vault}/secrets/TOKEN/versions/latest:access")
        assert not may(base.worker_account, "GET", f"/v1/{base.notify_secret}/versions/latest:access")
        assert not may(base.worker_account, "POST", f"/v2/{ours.watcher.job}:run")

        # Local hosts would run the job inside the watcher. The other machine would get its key, or be deleted.
        forgeries = [{"kind": "local", "name": str(tmp_path / "pod")}, {"name": theirs.name, "owner": theirs.owner}]
        for attempt, forgery in enumerate(forgeries, 2):
            record, forged = journal(rig, "forger"), msgspec.structs.replace(ours, **forgery)
            record.bucket.write(StackKeys(ours.owner).cluster, encode(forged))
            spec = msgspec.structs.replace(record.history.spec, notify=("TOKEN",), cluster=forged)
            if attempt == 2:
                record.bucket.write(
                    record.keys.event(0), encode(msgspec.structs.replace(record.history.events[0], spec=spec))
                )
                cloud.run.running[0].time_out()  # so that the next one reads the forged record
                taken_over(rig, "forger", times=2)
            cloud.preempt("forged")
            job.waits(attempt, hosts=1)
        job.gate.touch()
        until(rig, "forger", lambda history: history.submission.closed)
        wait_for(lambda: not cloud.run.running)
    assert (stolen, titles(received)[-1]) == ([], "forger succeeded")
    assert (cloud.machine("theirs"), victim.metadata, (tmp_path / "pod").exists()) == (victim, {}, False)
    assert (cloud.machine("forged").body["acceleratorType"], len(cloud.machines)) == ("v6e-4", 2)


@pytest.mark.extended
def test_verify_tells_what_kept_the_watcher_from_installing_its_packages(rig, cloud):
    new_stack(rig, "offline")
    rig.up("offline")
    cloud.run.more_env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    with rig.active():
        found = check_watcher(rig.cluster("offline"))
    assert (found.ok, "pip could not install its packages" in found.detail) == (False, True)
    rig.destroy("offline")


@pytest.mark.extended
def test_a_sweep_on_copies_finishes_and_releases_them_with_no_command_running(rig, cloud):
    new_stack(rig, "grid")
    options = "--copies", "2", "--max-cost", "30", "--detach", "--yes", "-p", "x=0,1,0"
    rig.tpus("sweep", "-s", "grid", "--no-jax", "--name", "grid", *options, "--", "exit {x}")
    ends = [until(rig, f"grid-{number}", lambda history: history.submission.closed).state for number in (1, 2, 3)]
    wait_for(lambda: cloud.is_empty)
    assert (ends, cloud.run.denied) == (["succeeded", "failed", "succeeded"], [])


@pytest.mark.extended
def test_a_watcher_that_cannot_start_says_why_and_the_limits_hold(rig, cloud):
    new_stack(rig, "broken")
    cloud.run.failure = "Image 'python:3.12-slim' not found."
    with webhook() as (url, received):
        options = "--up", "--detach", "--max-cost", "1", "--notify", "HOOK"
        rig.tpus(*Counter(rig, "orphan").train(*options, stack="broken"), env={"HOOK": url})
        wait_for(lambda: received)
        for words in (["status"], ["status", "-s", "broken"], ["logs", "orphan", "--watcher"]):
            assert "The cloud watcher cannot start: Image 'python:3.12-slim' not found." in rig.tpus(*words).stdout
        assert not rig.json("status", "-s", "broken")["limits_failing"]
        assert (len(received), "not found" in received[0]["text"], len(cloud.run.executions)) == (1, True, 3)
    cloud.fire(time.time() + 3600)  # the node costs over $1 an hour
    assert (cloud.machines, len(cloud.scheduler.jobs)) == ([], 1)
    cloud.fire(time.time() + 25 * 3600)
    assert cloud.is_empty
    assert "hunter2" not in json.dumps(cloud.scheduler.runs)
    rig.destroy("broken")
    assert not stored_anywhere(cloud, rig, url)


@pytest.mark.parametrize("kind", [{"maxHours": 9}, {"accelerator": "t4"}], ids=["tpu", "gpu"])
@pytest.mark.extended
def test_the_check_ends_itself_once_the_machines_are_released_and_the_next_up_restores_it(rig, cloud, kind):
    name = f"idle-{next(iter(kind)).lower()}"
    new_stack(rig, name, **kind)
    rig.up(name)
    cluster = rig.cluster(name)
    open_bucket(cluster.store).write(f"leases/{cluster.lease.id}/orders/idle.json", encode({"at": time.time()}))
    cloud.fire()
    assert (cloud.meter.running, bool(cloud.scheduler.jobs)) == ([], True)
    cloud.fire(time.time() + 360)
    assert cloud.scheduler.jobs == {}
    disks = {path: disk["id"] for path, disk in cloud.compute.disks.items()}
    rig.tpus("train", "-s", name, "--no-jax", "--queue", "--up", "--name", name, "--", "true")
    assert until(rig, name, lambda history: history.submission.closed).state == "succeeded"
    assert ({path: disk["id"] for path, disk in cloud.compute.disks.items()}, cloud.run.denied) == (disks, [])
    assert cloud.scheduler.jobs and rig.cluster(name).lease.id in cloud.machine().metadata["tpu-stacks-idle"]
    rig.destroy(name)
    wait_for(lambda: cloud.is_empty)
