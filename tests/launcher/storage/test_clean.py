"""`clean` and `cost --storage`, on a folder and on the stand-in's Cloud Storage."""

import csv
import io
import json
import os
import time
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from launcher.bucket import open_bucket
from launcher.cli import build
from launcher.cluster import Lease
from launcher.common.errors import InUse, Unavailable, UsageError
from launcher.common.home import local_bucket
from launcher.common.records import encode
from launcher.history import events
from launcher.history.claims import claim, latest_run
from launcher.history.events import Bundle
from launcher.history.journal import Journal
from launcher.host.layout import StackKeys
from launcher.project.root import Project
from launcher.runs import costs
from launcher.storage import clean, plan
from tests.support import samples
from tests.support.books import Story, preempted_twice, store_all

POD = samples.cluster(store="unused")
A, B, C = (letter * 64 for letter in "abc")
DATA, LOCK, LEASE = "data/" + "d" * 32, "e" * 32, "f" * 12


@pytest.fixture(params=["folder", "gcs"])
def bucket(request, tmp_path, monkeypatch):
    (tmp_path / "Pulumi.yaml").write_text("name: tpu-stacks\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")
    if request.param == "gcs":
        request.getfixturevalue("cloud").storage.add_bucket("lab")
    made = open_bucket("gs://lab" if request.param == "gcs" else local_bucket())
    monkeypatch.setattr(costs, "scope", lambda *_: ([made], "", None))
    return made


on_a_folder = pytest.mark.parametrize("bucket", ["folder"], indirect=True)


def tpus(*words):
    return CliRunner().invoke(build(words[0]), words, catch_exceptions=False)


def planned(*runs, **choice):
    return plan.plan(Project.for_runs(), "base", plan.Choice(runs=runs, **{"min_age": 0} | choice))


def put(bucket, *names):
    for name in names:
        bucket.write(name, b"x" * 100)


def keys(bucket, prefix=""):
    return {item.key for item in bucket.items(prefix)}


def ended(bucket, run, start=0, on=POD, **more):
    store_all(bucket, *preempted_twice(replace(on, lease=Lease(id=f"{run}-{start}", opened=start)), run, start, **more))
    put(bucket, f"runs/{run}/attempts/1/logs/host-0/000000.log")


def queued(bucket, run, **more):
    assert Journal(bucket, run).append(events.Opened(at=1, by="", spec=samples.spec(run, POD, **more), queued=True))


def steps(bucket, run, *numbers, marked=True):
    for number in numbers:
        put(bucket, *(f"runs/{run}/checkpoints/{number}/{name}" for name in ["w", "commit_success.txt"][: 1 + marked]))


def test_a_removed_run_keeps_its_cost_and_frees_its_name(bucket):
    ended(bucket, "old", env={"PRIVATE": "value"})
    ended(bucket, "older", 10_000)
    for run in ("older", "old"):
        claim(bucket, POD.owner, run)
    before, ledger = json.loads(tpus("cost", "--json").stdout), keys(bucket, "costs/")
    assert "Removed 14 files" in tpus("clean", "old", "--yes").stdout
    after = json.loads(tpus("cost", "--json").stdout)
    assert [run.pop("removed") for run in (*before["runs"], *after["runs"])] == [False, False, True, False]
    assert (after["runs"], after["stacks"], keys(bucket, "costs/")) == (before["runs"], before["stacks"], ledger)
    assert (bucket.folders("runs/"), latest_run(bucket, POD.owner)) == (["older"], "older")
    assert [run["run"] for run in json.loads(tpus("runs", "--json").stdout)] == ["older"]
    assert "old (removed)" in tpus("cost").stdout
    assert b"PRIVATE" not in bucket.read(*keys(bucket, "removed-runs/"))
    ended(bucket, "old", 20_000)
    rows = csv.DictReader(io.StringIO(tpus("cost", "--csv", "--by", "run").stdout))
    assert [(row["run"], float(row["usd"])) for row in rows] == [(run, 48.3) for run in ("old", "older", "old")]


def test_only_what_nothing_refers_to_goes(bucket):
    ended(bucket, "gone", bundle=Bundle(base=A), data=(f"d={bucket.locate(DATA)}",), lock=LOCK)
    ended(bucket, "kept", 10_000, bundle=Bundle(base=B))
    theirs = [
        "data/cifar/train",
        "data/2024.json",
        "scratch/2024/notes",
        "bundles/mine.zip",
        "cache/jit",
        f"bundles/{B}",
    ]
    ours = [f"bundles/{A}", f"{DATA}/x/y", f"{DATA}.json", f"packages/{LOCK}.json"]
    orphans = [f"bundles/{C}", f"data/{'0' * 32}/unfinished", f"scratch/{LEASE}/checkpoints/1/w"]
    put(bucket, *theirs, *ours, *orphans)
    before = keys(bucket)
    assert clean.clean(planned(min_age=3600)).removed == ()
    clean.clean(planned())
    assert before - keys(bucket) == set(orphans)
    clean.clean(planned("gone"))
    assert keys(bucket) & {*theirs, *ours} == set(theirs)
    assert bucket.folders("data/") == ["cifar"]


def test_what_a_queued_run_or_a_stack_that_is_up_needs_stays(bucket):
    for run in ("pretrained", "pretrained-2"):
        ended(bucket, run)
    ended(bucket, "trial", sweep="grid")
    data = f"d={bucket.locate(DATA)}/x", f"init={bucket.locate('runs/pretrained/checkpoints')}"
    queued(bucket, "next", bundle=Bundle(base=A, patch=B), data=data, sweep="grid")
    bucket.delete("summaries/next.json")  # writing it may fail
    bucket.write(StackKeys("other").cluster, encode(replace(POD, owner="other", lease=Lease(id=LEASE, opened=0))))
    put(bucket, f"bundles/{A}", f"bundles/{B}", f"{DATA}/x", f"packages/{LOCK}.json", f"scratch/{LEASE}/checkpoints/w")
    for run, why in (("next", "not ended"), ("pretrained", "names its files"), ("trial", "its sweep")):
        with pytest.raises(InUse, match=why):
            planned(run)
    with pytest.raises(InUse, match="not ended: next"):
        planned(everything=True)
    assert [target.name for target in planned(older_than=0).targets] == ["pretrained-2"]


def test_what_comes_into_use_while_the_user_is_asked_stays(bucket):
    ended(bucket, "resumed", bundle=Bundle(base=A))
    ended(bucket, "latest", 10_000)
    steps(bucket, "resumed", 1)
    steps(bucket, "uploaded", 1)
    unfinished = f"data/{'0' * 32}"
    put(bucket, *(f"bundles/{each}" for each in (A, B, C)), f"{DATA}/x", f"{DATA}.json", f"{unfinished}/1")
    time.sleep(1.1)
    asked = planned("resumed", "uploaded", min_age=1)
    asked.choice = plan.Choice(min_age=1)
    assert len(asked.targets) == 7
    journal = Journal(bucket, "resumed")
    assert journal.append(journal.refresh().events[0])
    queued(bucket, "uploaded", bundle=Bundle(base=B))
    assert bucket.reuse(f"bundles/{C}") and not bucket.reuse("bundles/absent")
    put(bucket, f"{DATA}.json", f"{unfinished}/2")
    before = keys(bucket)
    result = clean.clean(asked)
    assert (result.removed, len(result.notes), keys(bucket)) == ((), 7, before)


@on_a_folder
def test_the_code_that_a_projects_next_run_builds_on_stays(bucket):
    ended(bucket, "only", bundle=Bundle(base=A))
    put(bucket, f"bundles/{A}")
    clean.clean(planned("only"))
    assert (planned().targets, keys(bucket, "bundles/")) == ([], {f"bundles/{A}"})


@on_a_folder
def test_data_that_is_taken_during_its_removal_is_never_left_marked_as_whole(bucket, monkeypatch, caplog):
    put(bucket, f"{DATA}/x", f"{DATA}.json")
    delete = bucket.delete
    monkeypatch.setattr(
        bucket, "delete", lambda key: delete(key) or (key.endswith("x") and put(bucket, f"{DATA}.json"))
    )
    clean.clean(planned())
    assert keys(bucket) == set()


@on_a_folder
@pytest.mark.parametrize("fails_at", ["/w", "events/000000.json", "events/000003.json", "summaries/run.json"])
def test_a_removal_that_is_cut_short_counts_once_and_can_be_repeated(bucket, monkeypatch, fails_at):
    ended(bucket, "run")
    steps(bucket, "run", 1)
    delete = bucket.delete

    def failing(key):
        if key.endswith(fails_at):
            raise Unavailable("no network")
        delete(key)

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(bucket, "delete", failing)
        clean.clean(planned("run"))
    assert not bucket.exists("runs/run/checkpoints/1/commit_success.txt")
    assert len(json.loads(tpus("cost", "--json").stdout)["runs"]) == 1
    clean.clean(planned("run"))
    assert {key.split("/")[0] for key in keys(bucket)} == {"costs", "removed-runs"}


def test_older_checkpoints_go_and_the_newest_complete_one_stays(bucket):
    ended(bucket, "run")
    steps(bucket, "run", 5, marked=False)
    steps(bucket, "run", 10, 20, 100)
    steps(bucket, "run", 200, marked=False)
    clean.clean(planned(keep_checkpoints=2))
    assert bucket.folders("runs/run/checkpoints/") == ["100", "20", "200"]
    clean.clean(planned("run", keep_checkpoints=1))
    assert bucket.folders("runs/run/checkpoints/") == ["100", "200"]
    assert bucket.exists("summaries/run.json") and not planned(keep_checkpoints=1).targets


@on_a_folder
@pytest.mark.parametrize(
    ("going", "staying"),
    [
        (["model_1.pt", "optimizer_1.pt"], ["optimizer_8.pt", "model_9.pt", "last.pt", "notes.txt"]),
        (["seed1/ckpt_1.pt"], ["seed1/ckpt_8.pt", "seed2/ckpt_9.pt"]),
        (["seed1_step1.pt"], ["seed1_step8.pt", "seed2_step9.pt"]),
        (["epoch=0-step=10.ckpt"], ["best-step=5.ckpt", "best-step=6.ckpt", "epoch=1-step=20.ckpt"]),
        ([], ["ckpt_900.pt", "ckpt_100.pt"]),  # it began again from step 0
    ],
)
def test_a_checkpoint_is_displaced_only_by_a_later_one_of_its_series(bucket, going, staying):
    ended(bucket, "run")
    for at, name in enumerate([*going, *staying], 1):
        put(bucket, key := f"runs/run/checkpoints/{name}")
        os.utime(bucket.locate(key), (at, at))
    clean.clean(planned(keep_checkpoints=1))
    assert keys(bucket, "runs/run/checkpoints/") == {f"runs/run/checkpoints/{name}" for name in staying}


@on_a_folder
def test_links_out_of_the_bucket_are_not_followed(bucket, tmp_path):
    ended(bucket, "run")
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    Path(bucket.locate("runs/run/link")).symlink_to(outside)
    Path(bucket.locate("runs/run/dangling")).symlink_to("nowhere")
    clean.clean(planned("run"))
    assert ((outside / "file").exists(), bucket.folders("runs/")) == (True, [])


@on_a_folder
def test_rules_choose_only_the_users_own_runs(bucket):
    ended(bucket, "mine")
    ended(bucket, "theirs", started_by="ada@laptop")
    ended(bucket, "recent", time.time() - 6000)
    ended(bucket, "rehearsal-0a1b-unbroken", on=replace(POD, stack="local-r0a1b"))
    assert [each.name for each in planned(older_than=86400).targets] == ["mine", "rehearsal-0a1b-unbroken"]
    assert [each.name for each in planned(rehearsals=True).targets] == ["rehearsal-0a1b-unbroken"]
    assert "started by ada@laptop" in planned("theirs").steps()[0]


def test_an_emptied_base_keeps_only_the_ledger_and_what_is_not_ours(bucket):
    ended(bucket, "run", bundle=Bundle(base=A), started_by="ada@laptop")
    store_all(bucket, Story(POD, 0, "never").close(1))
    put(bucket, f"bundles/{A}", "cache/jit/1", f"agents/{LEASE}", f"{DATA}/x", "runs/tensorboard/events.out")
    steps(bucket, "uploaded", 1)
    bucket.write(StackKeys(POD.owner).cluster, encode(POD))
    with pytest.raises(InUse, match="tpus down -s pod"):
        planned(everything=True)
    bucket.delete(StackKeys(POD.owner).cluster)
    tpus("clean", "--all", "-s", "base", "--min-age", "0", "--yes")
    left = {key for key in keys(bucket) if not key.startswith(("costs/", "removed-runs/"))}
    assert (left, json.loads(tpus("cost", "--json").stdout)["total_usd"]) == (
        {"runs/tensorboard/events.out"},
        pytest.approx(48.3),
    )


@on_a_folder
def test_nothing_goes_without_a_yes(bucket):
    ended(bucket, "run")
    before = keys(bucket)
    assert "remove run run (succeeded)" in tpus("clean", "run", "--dry-run", "--yes").stdout
    assert json.loads(tpus("clean", "run", "--dry-run", "--json").stdout)["removed"][0]["files"] == 14
    for words, message in [
        (["run"], "add --yes"),
        (["run", "rum", "-y"], "Did you mean run"),
        (["../costs", "-y"], "cannot name a run"),
        (["", "-y"], "cannot name a run"),
        (["--all", "-y"], "which bucket"),
        (["run", "--all", "-s", "base", "-y"], "every run"),
        (["run", "--older-than", "1d", "-y"], "either by name"),
        (["run", "--keep-checkpoints", "0", "-y"], "at least 1"),
    ]:
        with pytest.raises(UsageError, match=message):
            tpus("clean", *words)
    assert keys(bucket) == before


def test_storage_is_shown_by_run_and_adds_up(bucket):
    ended(bucket, "small")
    ended(bucket, "large", on=replace(POD, stack="=1+1"))
    bucket.write("runs/large/checkpoints/1/w", bytes(1 << 20))
    put(bucket, f"bundles/{A}", f"{DATA}/x")
    found = json.loads(tpus("cost", "--storage", "--json").stdout)
    assert [row["run"] or row["kind"] for row in found["rows"]] == ["large", "small", "code", "data", "other"]
    assert found["bytes"] == sum(item.size for item in bucket.items(""))
    assert found["rows"][0]["checkpoint_bytes"] == 1 << 20
    assert found["usd_per_month"] == pytest.approx(found["bytes"] / 2**30 * 0.02 * bucket.url.startswith("gs://"))
    assert next(csv.DictReader(io.StringIO(tpus("cost", "--storage", "--csv").stdout)))["stack"] == "'=1+1"
    assert "1.0 MB" in tpus("cost", "--storage").stdout
