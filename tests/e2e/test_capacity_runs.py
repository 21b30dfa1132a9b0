"""Jobs on each way of getting machines. After `train --detach`, only the stand-in's cloud watcher looks after them."""

import time

import pytest

from launcher.bucket import open_bucket
from launcher.history import events
from launcher.history.journal import Journal
from launcher.host.limits import SAVE_MARGIN
from launcher.runs.decide import Timeouts
from tests.standins.cloud import Cloud
from tests.support.capacity import BASE, WAYS, A, B, clean_up, new_stack
from tests.support.jobs import TOTAL, Counter
from tests.support.rig import Rig, wait_for
from tests.support.webhook import webhook

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(600)]
WEEK = 7 * 24 * 3600


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capacity-runs")
    with Cloud(folder / "cloud") as cloud, Rig(folder / "rig", cloud.env) as rig:
        rig.up(BASE)
        cloud.keep_firing(1)
        yield cloud, rig
    open_bucket.cache_clear()


@pytest.fixture
def cloud(world):
    yield world[0]
    denied, logs = list(world[0].run.denied), [each.log.read_text() for each in world[0].run.executions]
    print(*logs, sep="\n")
    world[0].run.executions.clear()
    clean_up(world[0])
    assert denied == []


@pytest.fixture
def rig(world, private_homes):
    with world[1].active():
        yield world[1]


def until(rig, run, condition):
    journal = Journal(open_bucket(rig.stack(BASE).bucket_url()), run)
    wait_for(lambda: time.sleep(0.2) or condition(journal.refresh()), 180)
    return journal.history


def leave(rig, name, hosts, *options, **more):
    """Start a job on the stack of that name, and shut the laptop."""
    job = Counter(rig, name)
    rig.tpus(*job.train("--up", "--down", "--detach", *options, stack=name), **more)
    job.waits(1, hosts)
    until(rig, name, lambda history: any(isinstance(each, events.Watching) for each in history.events))
    return job


def ends_well(rig, job):
    job.gate.touch()
    history = until(rig, job.name, lambda history: history.submission.closed)
    assert (history.state, job.outputs()[0]) == ("succeeded", TOTAL)
    return history


def leaves_nothing(rig, cloud, stack):
    wait_for(lambda: cloud.is_empty)
    rig.destroy(stack)
    assert (cloud.is_empty, cloud.meter.running) == (True, [])


def test_a_race_prefers_the_shape_that_the_run_had_and_announces_another(rig, cloud):
    new_stack(rig, "race", **WAYS["race"], queueHours=0.02)
    with webhook() as (url, received):
        job = leave(rig, "race", 1, "--max-cost", "50", "--notify", "HOOK", env={"HOOK": url})
        assert (cloud.machine().shape.accelerator, len(cloud.tpus.requests)) == ("v6e-4", 1)
        cloud.refuse(A, accelerator="v6e-4"), cloud.refuse(B, accelerator="v6e-4")
        cloud.preempt()
        job.waits(2, 1)
        cloud.refusals.clear()
        wait_for(lambda: len(cloud.tpus.requests) == 1)
        cloud.preempt()
        job.waits(3, 1)
        history = ends_well(rig, job)
        leaves_nothing(rig, cloud, "race")
    assert [each.started.accelerator for each in history.attempts] == ["v6e-4", "v5litepod-4", "v5litepod-4"]
    (told,) = [post for post in received if "now has" in post["title"]]
    assert "in place of v6e-4, at $0.98 per hour" in told["message"]
    lasts = [each.started.budget_stop - each.started.at for each in history.attempts]
    assert lasts == pytest.approx([50 / hourly * 3600 for hourly in (2.18, 0.98, 0.98)], rel=0.02)


@pytest.mark.parametrize("way", ["slices", "queued-slices", "pods"])
def test_a_lost_slice_is_replaced_and_the_other_is_kept_where_google_allows(rig, cloud, way):
    new_stack(rig, way, **WAYS[way])
    hosts = 4 if way == "pods" else 2
    job = leave(rig, way, hosts)
    told = rig.tpus("exec", "-s", way, "--", "echo $MEGASCALE_SLICE_ID/$MEGASCALE_NUM_SLICES").stdout
    assert (told.count("0/2"), told.count("1/2")) == (hosts // 2, hosts // 2)
    name = rig.cluster(way).name
    first = cloud.machine(f"{name}-0")
    cloud.tpus.replaces_slices = True
    cloud.preempt(f"{name}-1")
    job.waits(2, hosts)
    assert first in cloud.machines
    if way == "queued-slices":  # Google may end the whole request instead
        cloud.tpus.replaces_slices = False
        cloud.preempt(f"{name}-1")
        job.waits(3, hosts)
    history = ends_well(rig, job)
    assert history.preemptions == len(history.attempts) - 1
    leaves_nothing(rig, cloud, way)


def test_a_pod_heals_from_a_hardware_fault_and_is_made_anew_after_a_preemption(rig, cloud):
    new_stack(rig, "pod", accelerator="v5p-16", api="compute", zones=[A])
    job = leave(rig, "pod", 2)
    (group,) = cloud.groups.groups.values()
    with cloud.lock:
        cloud.groups.break_down(group)
    until(rig, "pod", lambda history: history.attempts[-1].ended)
    assert "REACTIVATING" in rig.tpus("list").stdout
    with cloud.lock:
        cloud.groups.heal(group)
    job.waits(2, 2)
    assert list(cloud.groups.groups.values()) == [group]
    cloud.preempt(host="001")
    job.waits(3, 2)
    assert [each is group for each in cloud.groups.groups.values()] == [False]
    ends_well(rig, job)
    leaves_nothing(rig, cloud, "pod")


@pytest.mark.parametrize("way", ["flex-node", "flex-gpus"])
def test_a_job_saves_before_its_flex_start_time_is_up_and_goes_on_in_a_new_request(rig, cloud, way):
    new_stack(rig, way, **WAYS[way])
    hosts, cloud.age = (
        WAYS[way].get("hosts", 1),
        WEEK - 300 - Timeouts().stale - 45,
    )  # time enough to start a job on them
    job = leave(rig, way, hosts, "--max-preemptions", "0")
    cloud.age, first = 0, cloud.machines
    job.waits(2, hosts)
    assert not set(first) & set(cloud.machines)
    history = ends_well(rig, job)
    assert (history.preemptions, [each["from"] for each in job.outputs()[1]]) == (0, [0, 7])
    leaves_nothing(rig, cloud, way)


@pytest.mark.parametrize("way", ["race", "pods"])
def test_a_budget_stops_the_job_and_leaves_no_request(rig, cloud, way):
    name = f"spent-{way}"
    new_stack(rig, name, **WAYS[way], hourlyRate=3600)  # a dollar a second
    job = Counter(rig, name)
    rig.tpus(*job.train("--up", "--detach", "--max-cost", "40", stack=name))
    history = until(rig, name, lambda history: history.submission.closed)
    assert (history.state, rig.tpus("checkpoints", "latest", name).stdout.strip()) == ("over budget", "7")
    assert (cloud.machines, cloud.tpus.requests, cloud.groups.groups) == ([], {}, {})
    assert rig.json("cost", name)["total_usd"] < 40 + SAVE_MARGIN + 60
    rig.destroy(name)
    wait_for(lambda: cloud.is_empty)


def lab_machine(cloud, accelerator, account):
    return cloud.add_existing(accelerator, "lab-machine", A, account=account)


def test_a_run_waits_for_an_existing_tpu_which_is_never_deleted(rig, cloud):
    account = rig.stack(BASE).base().worker_account
    new_stack(rig, "lab", accelerator="v6e-4", zones=[A], existing="lab-machine")
    lab_machine(cloud, "v6e-4", account)
    job = leave(rig, "lab", 1)
    assert "alice:ssh-ed25519 AAAA alice" in cloud.machine().metadata["ssh-keys"]
    for words in (["stop"], ["scale", "v6e-8"]):
        assert rig.tpus(*words, "-s", "lab", check=False).returncode == 2
    cloud.preempt(state=None)
    until(rig, "lab", lambda history: history.submission.postponed)
    machine = lab_machine(cloud, "v6e-4", account)  # its owner makes it again
    job.waits(2, 1)
    assert ends_well(rig, job).preemptions == 1
    wait_for(lambda: not (cloud.scheduler.jobs or cloud.run.running))
    assert "lab-machine was left running" in rig.tpus("runs", "lab").stdout
    assert rig.json("cost", "lab")["total_usd"] > 0
    rig.destroy("lab")
    assert (cloud.machines, machine.state) == ([machine], "READY")


@pytest.mark.parametrize("accelerator", ["v6e-4", "l4"])
def test_a_bucket_and_an_existing_machine_need_no_base_and_the_limits_stop_only_the_job(rig, cloud, accelerator):
    name, account, bucket = f"own-{accelerator}", "lab@stand-in.iam.gserviceaccount.com", f"lab-{accelerator}"
    cloud.storage.add_bucket(bucket, "us-central1")
    config = {"existing": "lab-machine", "bucket": bucket, "gcp:project": cloud.project, "hourlyRate": 3600}
    rig.configure(name, accelerator=accelerator, zones=[A], **config)
    machine = lab_machine(cloud, accelerator, account)
    refused = rig.tpus("preflight", "-s", name, check=False)
    assert (refused.returncode, f"{account} lacks storage.objects.get" in refused.stdout) == (1, True)
    cloud.iam.grants.append((f"serviceAccount:{account}", "roles/storage.objectUser", f"projects/_/buckets/{bucket}/"))
    rig.tpus("preflight", "-s", name)

    declared, job = len(cloud.resources.history), Counter(rig, name)
    spent = rig.tpus(*job.train("--up", "--max-cost", "20", stack=name), check=False)
    assert "over budget" in spent.stderr
    job.gate.touch()
    rig.tpus("train", "-s", name, "--up", "--down", "--resume", name, "--unset", "max-cost")
    assert "step 20/20" in rig.tpus("logs", name, "-s", name).stdout
    rig.destroy(name)
    assert (cloud.machines, cloud.meter.running, len(cloud.resources.history)) == ([machine], [machine.name], declared)


def test_a_deadline_stops_the_job_on_an_existing_machine_and_leaves_that_running(rig, cloud):
    new_stack(rig, "timed", accelerator="v6e-4", zones=[A], existing="lab-machine", maxHours=90 / 3600)
    machine = lab_machine(cloud, "v6e-4", rig.stack(BASE).base().worker_account)
    leave(rig, "timed", 1)
    history = until(rig, "timed", lambda history: history.submission.closed)
    assert (history.submission.finished.cause, rig.tpus("checkpoints", "latest", "timed").stdout) == ("deadline", "7\n")
    wait_for(lambda: not (cloud.scheduler.jobs or cloud.run.running))
    rig.destroy("timed")
    assert (cloud.machines, machine.state) == ([machine], "READY")
