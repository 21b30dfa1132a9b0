"""`runs` as a list of results, and as a comparison."""

import json

import pytest
from msgspec.structs import replace

from launcher.common.errors import UsageError
from launcher.common.records import encode
from launcher.history.events import Bundle
from launcher.history.status import Curve
from launcher.host.layout import RunKeys, packages_key
from launcher.project import bundle
from launcher.project.root import Project
from launcher.project.tree import Entry, cache_file
from launcher.runs.session import find_run
from launcher.stacks.overview import overview
from tests.launcher.runs.test_reports import POD, Page, bucket, tpus  # noqa: F401
from tests.support.books import Story, preempted_twice, store_all

# ruff: noqa: F811


def archive(bucket, tmp_path, files, header=b""):
    entries = {}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        entries[name] = Entry(token="file 644 x", size=len(text), source=str(tmp_path / name))
    return bundle._send(bucket, entries, header, cache_file("bundles", tmp_path, bucket.url))[0]


def test_the_list_has_the_last_step_loss_and_command(bucket):
    store_all(bucket, *preempted_twice(POD, command=("python", "train.py", "x" * 100, "--lr", "a b")))
    row = tpus("runs").splitlines()[1]
    assert "3000  2     python train.py xx" in row and row.endswith("--lr 'a b'") and "x" * 40 not in row
    (found,) = json.loads(tpus("runs", "--json"))
    assert (found["step"], found["loss"], "x" * 100 in found["command"]) == (3000, "2.0", True)


def test_only_what_differs_is_shown(bucket, tmp_path):
    base = archive(bucket, tmp_path, {"model.py": "1", "same.py": "1", "old.py": "1"})
    patch = archive(bucket, tmp_path, {"model.py": "2"}, b'{"remove": ["model.py", "old.py"]}\n')
    for run, code, lr, jax in (("a", Bundle(base=base), "1", "0.7"), ("b", Bundle(base=base, patch=patch), "2", "0.8")):
        bucket.write(packages_key(run), json.dumps({"pins": {"jax": jax, "numpy": "2"}}).encode())
        settings = {"command": ("train", lr), "env": {"LR": lr, "SAME": "1"}, "bundle": code, "lock": run}
        store_all(bucket, *preempted_twice(POD, run, **settings))
    found = {(d["kind"], d["name"]): d["values"] for d in json.loads(tpus("runs", "a", "b", "--json"))["differences"]}
    assert found == {
        ("command", ""): ["train 1", "train 2"],
        ("variable", "LR"): ["1", "2"],
        ("file", "model.py"): ["6b86b273", "d4735e3a"],
        ("file", "old.py"): ["6b86b273", None],
        ("package", "jax"): ["0.7", "0.8"],
    }
    rows = [line.split() for line in tpus("runs", "a", "b").splitlines()]
    assert all(row in rows for row in (["step", "3000", "3000"], ["package", "jax", "0.7", "0.8"], ["b", "train", "2"]))
    bucket.delete(f"bundles/{patch}")
    assert "The files were not compared, since the bucket lacks those of b." in tpus("runs", "a", "b")
    with pytest.raises(UsageError, match="two different runs"):
        tpus("runs", "a", "a")


def test_the_page_overlays_the_curves_and_keeps_text_as_text(bucket, tmp_path):
    sly = '</td><script src="//x"></script> & <img src=x>'
    store_all(bucket, *preempted_twice(POD, "a", command=(sly,), env={sly: sly}))
    store_all(bucket, *preempted_twice(POD, "b"))
    store_all(bucket, Story(POD, 0, "c").close(1))
    bucket.write(RunKeys("b").progress(1, 0), encode(Curve(points=((0.0, 1, "9"), (1.0, 2, "nan")))))
    tpus("runs", "a", "b", "c", "--html", "new/page.html")
    page = Page(tmp_path / "new/page.html")
    assert not [tag for tag, attrs in page.tags if tag in ("script", "img", "link") or {"src", "href"} & attrs.keys()]
    assert [len(page.of("polyline", f"run-{index}")) for index in range(3)] == [1, 1, 0]
    assert all(text in page.text for text in (f"variable {sly}", "b (not finite at step 2)", "c (no steps)"))


def test_rehearsals_stay_out_of_the_default_listings(bucket):
    store_all(bucket, *preempted_twice(replace(POD, stack="local-r0a1b"), "try-unbroken", start=10_000))
    with pytest.raises(UsageError, match="--rehearsals"):
        find_run(Project.for_runs())
    store_all(bucket, *preempted_twice(POD, "real-preempted"))
    assert [run["run"] for run in json.loads(tpus("runs", "--json"))] == ["real-preempted"]
    assert [row.run for row in overview(Project.for_runs()).runs] == ["real-preempted"]
    assert find_run(Project.for_runs()).name == "real-preempted"
    assert "try-unbroken" in tpus("runs", "--rehearsals") and "Run try-unbroken" in tpus("runs", "try-unbroken")
