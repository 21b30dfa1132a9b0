"""A sweep's own decisions, with real queues and watchers, and machines whose jobs end at once as each test says."""

import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from launcher import LauncherError, Stack
from launcher.bucket import open_bucket
from launcher.cloud_watcher.serve import QueueWatcher
from launcher.cluster import Lease, MachineState, Observed
from launcher.common import clock
from launcher.common.errors import Forbidden
from launcher.cost import ledger, metering
from launcher.experiments import sweep
from launcher.history.journal import Journal
from launcher.history.queue import RunQueue
from launcher.history.status import Status
from launcher.pulumi.stack import PulumiStack
from launcher.runs.checkpoints import finding
from tests.support import samples


class Machines(mock.Mock):
    """A driver. `world.job(run, share)` gives the job's dollars, each a second, and what stopped it."""

    def set_up(self, world, stack):
        self.world, self.bucket, self.superseded = world, world.bucket, False
        fields = {"stack": stack.name, "owner": stack.owner, "lease": Lease(id=stack.name, opened=0)}
        self.cluster = samples.cluster("local", 1, 3600, store=world.bucket.url, **fields)
        self.queue, self.latest = RunQueue.of(world.bucket.url, stack.owner), lambda: self.cluster
        ledger.record(self.bucket, self.cluster, world.now, 0, "requested")
        return self

    def observe(self):
        is_up = self.cluster.stack in self.world.up
        return Observed(state=MachineState.READY if is_up else MachineState.MISSING, billing=float(is_up))

    def replace(self, *_):
        if self.world.is_refused(self.cluster.stack):
            raise Forbidden("no quota")
        self.world.up.add(self.cluster.stack)
        metering.note(self.bucket, self.cluster, self.world.now, 1, "started")

    def complete(self, spec, earlier):
        return spec

    def prepare(self, launch):
        return 1

    def poll(self, run, attempt):
        if (run, attempt) not in self.world.ends:
            budget = Journal(self.bucket, run).refresh().spec.budget
            self.world.shares.append(budget and budget.usd)
            seconds, self.world.ends[run, attempt] = self.world.job(run, budget and budget.usd)
            self.world.now += seconds
        if (cause := self.world.ends[run, attempt]) == "destroy":
            metering.announce_release(self.bucket, self.cluster.lease, self.world.now, cause)
        now, cause = self.world.now, "cancelled" if cause == "destroy" else cause
        ending = {"code": 0, "cause": cause, "saved": not self.world.loses_files}
        return {0: Status(state="exited", started=now, beat=now, active_at=now, ended=now, **ending)}

    def save(self, *_):
        return set()

    def release(self, destroy):
        self.world.up.discard(self.cluster.stack)
        metering.close(self.bucket, self.cluster.stack, self.cluster.lease, self.world.now, "destroy")


@pytest.fixture
def world(tmp_path, monkeypatch):
    """The copies' watchers run one after another, the last copy's first."""
    (tmp_path / "stacks").mkdir()
    (tmp_path / "Pulumi.yaml").write_text("name: tpu-stacks\n")
    (tmp_path / "stacks/Pulumi.local.yaml").write_text("config: {accelerator: local, hourlyRate: 3600}")
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")
    made = SimpleNamespace(bucket=open_bucket(str(tmp_path / "bucket")), now=time.time(), shares=[], ends={})
    made.up, made.copies, made.stuck, made.loses_files, made.is_refused = set(), set(), "", False, lambda _: False
    drivers = {}

    def admit(_, due, stack):
        driver = drivers[stack.name] = Machines().set_up(made, stack)
        return SimpleNamespace(cluster=driver.cluster, due=due, queue=driver.queue, add=driver.queue.add)

    def worker(stack, entry, is_copy):
        if driver := drivers.pop(max(drivers, default=""), None):
            QueueWatcher(driver.queue, lambda *_: nullcontext(driver), "here").serve()
        return mock.Mock(done=True)

    def down(stack):
        if made.stuck and stack.name.endswith(made.stuck):
            raise LauncherError("no answer")

    monkeypatch.setattr(clock.shared, "now", lambda: made.now)
    monkeypatch.setattr(clock.Clock, "sleep", lambda _, seconds: setattr(made, "now", made.now + seconds))
    monkeypatch.setattr(sweep.Sweep, "_admit", admit)
    monkeypatch.setattr(sweep, "Worker", worker)
    monkeypatch.setattr(sweep, "take_down", down)
    monkeypatch.setattr(PulumiStack, "bucket_url", lambda _: made.bucket.url)
    monkeypatch.setattr(PulumiStack, "ensure_exists", lambda stack: made.copies.add(stack.name))
    monkeypatch.setattr(PulumiStack, "remove", lambda stack: made.copies.remove(stack.name))
    made.sweep = lambda **more: Stack("local", project=tmp_path).sweep("echo {x}", grid={"x": range(4)}, **more)
    return made


def states(result):
    return [each.state for each in result.runs]


def test_what_a_run_leaves_goes_to_those_that_wait(world):
    world.job = lambda *_: (4, None)
    result = world.sweep(copies=2, max_cost=40)
    assert world.shares == pytest.approx([10, 12, 16, 28], abs=0.01)
    assert (result.ok, result.total_usd, world.up, world.copies) == (True, pytest.approx(16, abs=0.01), set(), set())


def test_the_share_of_a_run_on_another_copy_is_not_given_twice(world):
    def job(run, share):
        if run.endswith("-1"):  # the other copy runs the rest meanwhile
            sweep.Worker(None, "", True)
        return 0 if run.endswith("-1") else share, None

    world.job = job
    assert world.sweep(copies=2, max_cost=40).ok
    assert world.shares == pytest.approx([10, 10, 10, 10], abs=0.01)


def test_a_run_that_used_up_its_share_goes_on_last_if_it_has_a_checkpoint(world, monkeypatch):
    monkeypatch.setattr(finding, "latest", lambda *_: (True, None))
    monkeypatch.setattr(finding, "resume_point", lambda *_: None)
    world.job = lambda run, share: (share, "budget") if not world.ends else (2, None)
    result = world.sweep(max_cost=40)
    assert (world.shares, result.ok) == (pytest.approx([10, 10, 14, 26, 24], abs=0.01), True)


def test_a_run_that_succeeded_and_lost_files_is_no_success_of_the_sweep(world):
    world.job, world.loses_files = lambda *_: (1, None), True
    result = world.sweep()
    assert (result.ok, result.runs[0].state, "not in the bucket" in result.runs[0].detail) == (False, "succeeded", True)


def test_a_summary_that_was_not_written_cancels_no_run(world, monkeypatch):
    write = world.bucket.write

    def lose_the_last(key, data):
        return None if key.startswith("summaries/") and b'"closed"' in data else write(key, data)

    monkeypatch.setattr(world.bucket, "write", lose_the_last)
    world.job = lambda *_: (4, None)
    assert states(world.sweep()) == ["succeeded"] * 4


def test_no_run_starts_once_the_budget_is_used_up(world):
    world.job = lambda _, share: (share + 9, "budget")
    result = world.sweep(max_cost=40)
    assert (states(result), result.ok, world.up) == (["over budget"] * 3 + ["not started"], False, set())
    assert result.runs[-1].detail == "the budget was used up"


def test_a_copy_that_gets_no_machines_leaves_its_run_to_the_others(world):
    world.job, world.is_refused = lambda *_: (1, None), lambda stack: stack.endswith("-2")
    assert (states(world.sweep(copies=2)), world.up) == (["succeeded"] * 4, set())


def test_with_no_machines_at_all_it_says_why(world):
    world.is_refused = lambda _: True
    result = world.sweep(copies=2)
    assert {(each.state, each.detail.endswith("no quota")) for each in result.runs} == {("not started", True)}


def test_machines_that_were_given_up_are_not_brought_back_for_the_next_run(world):
    world.job = lambda *_: (1, "destroy")
    assert states(world.sweep()) == ["cancelled"] + ["not started"] * 3


def test_a_teardown_that_fails_is_an_error_and_spares_no_other_copy(world):
    world.job, world.stuck = lambda *_: (1, None), "-1"
    with pytest.raises(LauncherError, match=r"-1 may still be billing: no answer\n  Run: tpus down -s local-s"):
        world.sweep(copies=3)
    assert [name[-2:] for name in world.copies] == ["-1"]
