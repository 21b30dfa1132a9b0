"""When a run's files count as unsaved, and which updates of stopped machines they hold up."""

from contextlib import nullcontext
from unittest import mock

import pytest

from launcher.cluster import MachineState, Observed
from launcher.common.errors import LauncherError
from launcher.common.steps import perform
from launcher.history import events
from launcher.history.journal import Journal
from launcher.machines.gpu.machines import GpuMachines
from launcher.pulumi.updates import Change
from launcher.runs import last_save
from launcher.runs.ownership import UNASKED
from launcher.stacks import latest_run, up
from tests.support import samples
from tests.support.memory import MemoryBucket

VM = Change(action="replace", type="gcp:compute/instance:Instance", name="vm", machine=True)
DISK = Change(action="replace", type="gcp:compute/disk:Disk", name="disk")


def ended_unsaved(problem):
    journal = Journal(MemoryBucket(lambda: 0), "run")
    place = {"hosts": 1, "accelerator": "l4", "zone": "z", "resume_step": None, "budget_stop": None}
    journal.append(events.Opened(at=1, by="a", spec=samples.spec()))
    journal.append(events.Started(at=2, by="a", attempt=1, nonce="n", **place))
    journal.append(events.Ended(at=3, by="a", verdict=events.Verdict.SUCCEEDED, saved=False))
    journal.append(events.Finished(at=3, by="a", verdict=events.Verdict.SUCCEEDED, release=False))
    journal.append(events.Closed(at=4, by="a", released=False, problem=problem))
    return journal


@pytest.mark.parametrize(("problem", "unsaved"), [("the machines were kept", True), ("", False)])
def test_files_that_the_watcher_had_the_hosts_save_again_are_saved(problem, unsaved):
    journal = ended_unsaved(problem)
    assert bool(last_save.unsaved_attempt(journal, journal.history.spec.cluster)) == unsaved


@pytest.mark.parametrize(
    ("kind", "changes", "refused"),
    [("gpu", [], False), ("gpu", [VM], False), ("gpu", [VM, DISK], True), ("tpu", None, True)],
    ids=["no change", "a new VM on the same disk", "a new disk", "a TPU, which Pulumi cannot preview"],
)
def test_up_refuses_only_to_delete_the_stopped_disks_that_hold_them(monkeypatch, kind, changes, refused):
    journal = ended_unsaved("the machines were kept")
    cluster = samples.cluster("gpu", lease=journal.history.spec.cluster.lease)
    monkeypatch.setattr(latest_run.LatestRun, "on", lambda stack, _: latest_run.LatestRun(stack, cluster, journal))
    monkeypatch.setattr(GpuMachines, "observe", lambda _: Observed(state=MachineState.STOPPED))
    monkeypatch.setattr(up.lifecycle, "current", lambda cluster: cluster)
    monkeypatch.setattr(up, "Updates", lambda *_: mock.Mock(preview=lambda: changes))
    stack = mock.Mock(state=lambda: mock.Mock(cluster=cluster, interrupted=[], applied_config={"accelerator": "l4"}))
    stack.name = "lab"
    update = up.ComputeUpdate(stack, {"config": {"accelerator": {"gpu": "l4", "tpu": "v4-8"}[kind]}})
    with pytest.raises(LauncherError, match="--force on tpus up") if refused else nullcontext():
        perform(update.preparations(UNASKED))
