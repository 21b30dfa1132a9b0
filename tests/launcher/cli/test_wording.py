"""Messages that a new user could misread."""

import logging
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from launcher.bucket import open_bucket
from launcher.cli import COMMANDS, SECTIONS, cost_view, experiments, output, runs_view, status
from launcher.common.home import local_bucket
from launcher.common.progress import log, phase
from launcher.common.records import encode
from launcher.cost import wording
from launcher.experiments.results import Finding, Rehearsal
from launcher.history.events import Beat
from launcher.host.layout import RunKeys
from launcher.machines import connect
from launcher.runs import announce, costs
from launcher.runs.cost_audit import RunLedger
from launcher.runs.driver import StackDriver
from launcher.runs.session import Session
from launcher.runs.status import RunStatus
from launcher.ssh.connection import KeyRefused
from launcher.stacks import plan
from launcher.stacks.limits_text import limits, spelled_out
from launcher.stacks.status import QueuedRun, StackStatus
from tests.support import samples
from tests.support.books import Story, store_all, tick

POD = StackStatus(stack="pod", state="ready", accelerator="v4-32", zone="us-central2-b", hourly_usd=14.74)
UNSEEN = dict.fromkeys(("step", "total_steps", "loss", "progress_age", "last_watched", "watched_from"))
PREEMPTED = RunStatus(name="run", state="recovering", finished=False, attempt=1, detail="", **UNSEEN)


def help_of(*words):
    argv = [sys.executable, "-m", "launcher", *words, "--help"]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()


def test_help_groups_the_commands_and_cuts_nothing_off():
    lines = help_of()
    assert [title for title in SECTIONS if f"{title}:" not in lines] == []
    rows = [line.split(maxsplit=1) for line in lines]
    assert [name for name, (_, summary) in COMMANDS.items() if [name, summary] not in rows] == []
    for group in ("secrets", "checkpoints"):
        assert [line for line in help_of(group)[1:] if line.endswith("...")] == []


def test_status_gives_a_price_only_for_machines_that_bill():
    assert status._headline(POD) == "pod: ready, v4-32 in us-central2-b, $14.74 per hour"
    preempted = replace(POD, state="preempted", detail="PREEMPTED")
    assert status._headline(preempted) == "pod: preempted, v4-32 in us-central2-b"
    queued = replace(POD, state="missing", detail="not found", queue=(QueuedRun(name="later", due=0),))
    assert status._headline(queued) == "pod: no machines until its queued run starts, v4-32 in us-central2-b"
    local = StackStatus(stack="local", state="ready", accelerator="local", hourly_usd=0)
    assert status._headline(local) == "local: ready, on this computer"


@pytest.mark.parametrize(
    ("more", "state"),
    [
        ({}, "interrupted"),
        ({"last_watched": 1.0}, "interrupted"),
        ({"watcher": "the cloud watcher", "watcher_problem": "No image."}, "interrupted"),
        ({"watcher": "the cloud watcher"}, "recovering"),
        ({"last_watched": 1e12}, "recovering"),
    ],
)
def test_a_run_is_recovering_only_if_a_watcher_is_or_will_be_at_work(more, state):
    assert status._run_lines(replace(PREEMPTED, **more))[0] == f"Run run: {state}"


@pytest.mark.parametrize(("is_watched", "state"), [(False, "interrupted"), (True, "recovering")])
def test_runs_and_cost_say_recovering_only_if_a_watcher_is_at_work(is_watched, state, monkeypatch, capsys):
    bucket = open_bucket(local_bucket())
    story = Story(samples.cluster(store=bucket.url), 0).start(10).end(20, "preempted")
    store_all(bucket, story)
    if is_watched:
        bucket.write(RunKeys("run").watched, encode(Beat(at=time.time(), computer="laptop")))
    monkeypatch.setattr(Session, "settle", lambda self: self.history)
    for report in (costs.cost_and_runs(None, [bucket])[0], costs.cost_of_run(None, bucket, story)):
        runs_view.print_runs(report.runs)
        cost_view.print_report(report, "run")
        assert (capsys.readouterr().out.count(state), report.runs[0].state) == (2, "recovering")


def test_a_limit_says_what_it_will_delete():
    cluster = samples.cluster(deadline=3600, idle_minutes=30)
    deadline, idle = map(spelled_out, limits(cluster, 0))
    assert deadline.startswith("Deadline: the machines will be deleted at ")
    assert idle == "Idle limit: the machines will be deleted after 30 idle minutes (idleMinutes)"
    assert "were due to be deleted" in spelled_out(limits(cluster, 4000)[0])


@pytest.mark.parametrize(("hosts", "said"), [(1, "the job exited with code 1"), (2, "host 0 failed first")])
def test_a_lone_host_does_not_fail_first(hosts, said):
    story = Story(samples.cluster(), 0).start(10).end(20, "failed", detail="host 0 failed first, with exit code 1")
    story.attempts[-1].started = replace(story.attempts[-1].started, hosts=hosts)
    assert said in announce.ending(story.close(20))


@pytest.mark.parametrize(("verdict", "has_goodput"), [("failed", False), ("succeeded", True)])
def test_a_run_that_failed_without_a_step_has_no_goodput(verdict, has_goodput):
    cluster, bucket = samples.cluster(), open_bucket(local_bucket())
    story = Story(cluster, 0).start(10).end(20, verdict).close(20)
    store_all(bucket, story, [tick(cluster, 0, 1, "created"), tick(cluster, 30, 0, "destroy")])
    report = RunLedger.read(bucket, story).cost()
    (run,) = report.runs
    assert wording.goodput(run) == (run.time.goodput if has_goodput else None)
    assert ("50%" in wording.attempt_row(run.attempts[0])) == has_goodput
    assert "adds less than $0.01" in wording.caveats(replace(report, watcher_hours=0.01, watcher_usd=0.0007))[1]


def test_plan_adds_no_key_to_hosts_that_refuse_this_computers(monkeypatch):
    bucket, added = open_bucket(local_bucket()), []
    store_all(bucket, Story(samples.cluster(store=bucket.url), 0).start(10))
    monkeypatch.setattr(StackDriver, "_each", lambda *_, **__: {0: KeyRefused("refused")})
    monkeypatch.setattr(Session, "settle", lambda self: self.driver.poll("run", 1) or self.history)
    monkeypatch.setattr(connect, "let_in", added.append)
    assert (plan._has_finished(SimpleNamespace(project=None), bucket, "run"), added) == (False, [])


@pytest.fixture
def progress(monkeypatch):
    monkeypatch.setattr(output, "SPINNER_DELAY", 0)
    monkeypatch.setattr(log, "handlers", [handler := output._Progress()])
    level = log.level
    log.setLevel(logging.INFO)
    yield handler
    log.setLevel(level)


def test_a_phase_has_one_line_when_piped(progress, capsys):
    with phase("Working"):
        while not progress.printed:
            time.sleep(0.01)
        time.sleep(output.SHORTEST_REPORTED)
    assert capsys.readouterr().err == "Working...\n"


def test_only_warnings_come_before_a_rehearsals_verdict(progress, capsys):
    output.show_only_warnings()
    with phase("Working"):
        log.info("Preempting it.")
        log.warning("The disk is full.")
        time.sleep(output.SHORTEST_REPORTED)
    yes, unsure = Finding(answer=True, detail=""), Finding(answer=None, detail="")
    names = {"unbroken_run": "a", "preempted_run": "b", "compared": (), "skipped": (), "differences": ()}
    experiments._print_rehearsal(Rehearsal(ok=False, resumed=yes, outputs_match=unsure, **names))
    out, err = capsys.readouterr()
    assert (err, out.startswith("CANNOT TELL")) == ("Warning: The disk is full.\n", True)
