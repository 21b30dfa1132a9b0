"""`cost` and `runs` over a bucket that was written by hand, with a cloud that says what each test wants."""

import csv
import io
import json
import time
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from launcher.bucket import open_bucket
from launcher.cli import build, health_view
from launcher.cluster import Lease, MachineState, Observed
from launcher.common.errors import UsageError
from launcher.common.home import local_bucket
from launcher.common.records import encode
from launcher.common.units import parse_since
from launcher.cost import ledger
from launcher.cost.records import LIMIT_LAG, ReleaseOrder
from launcher.history.status import Curve
from launcher.host.layout import LeaseKeys, RunKeys, StackKeys
from launcher.runs import cost_audit
from tests.support import samples
from tests.support.books import Story, preempted_twice, store_all, tick

POD = samples.cluster(store="unused")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (tmp_path / "Pulumi.yaml").write_text("name: tpu-stacks\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{tmp_path}")
    monkeypatch.setattr("launcher.pulumi.stack.listed", lambda *_, **__: {})
    return open_bucket(local_bucket())


def tpus(*words):
    return CliRunner().invoke(build(words[0]), words, catch_exceptions=False).stdout


def pod_up_for_an_hour(bucket, monkeypatch, state, billing=0.0, since=None, deadline=None):
    """`since` and `deadline` are seconds after it came up."""
    opened = time.time() - 3600
    pod = samples.cluster("gpu", opened=opened, deadline=deadline and opened + deadline)
    store_all(bucket, ticks=[tick(pod, opened, 1, "created")])
    bucket.write(StackKeys(pod.owner).cluster, encode(pod))
    seen = Observed(state=state, billing=billing, since=since and opened + since, detail="no network")
    monkeypatch.setattr(cost_audit, "machines_of", lambda _: SimpleNamespace(observe=lambda: seen))
    return pod


@pytest.mark.parametrize(
    ("cloud", "usd", "upper_bound", "note"),
    [
        ({"state": MachineState.READY, "billing": 1.0}, 36, False, None),
        ({"state": MachineState.PREEMPTED, "since": 600}, 6, False, None),
        ({"state": MachineState.MISSING}, 36, True, None),
        ({"state": MachineState.MISSING, "deadline": 600}, 6 + LIMIT_LAG / 100, True, None),
        ({"state": MachineState.UNKNOWN}, 36, True, "no network"),
        ({"state": MachineState.UNKNOWN, "deadline": 600}, 6 + LIMIT_LAG / 100, True, "no network"),
        ({"state": MachineState.READY, "billing": 1.0, "deadline": 600}, 36, False, "past its deadline"),
    ],
)
def test_a_lease_that_looks_open_is_checked_with_the_cloud(bucket, monkeypatch, cloud, usd, upper_bound, note):
    pod_up_for_an_hour(bucket, monkeypatch, **cloud)
    found = json.loads(tpus("cost", "--json"))
    assert (found["total_usd"], found["total"]["upper_bound"]) == (pytest.approx(usd, abs=0.5), upper_bound)
    assert [note in each for each in found["notes"]] == [True] * bool(note)


def test_an_order_that_has_passed_bounds_the_cost_and_a_guess_is_never_stored(bucket, monkeypatch):
    pod = pod_up_for_an_hour(bucket, monkeypatch, MachineState.UNKNOWN)
    bucket.write(LeaseKeys(pod.lease.id).order("budget"), encode(ReleaseOrder(at=pod.lease.opened + 880)))
    assert "Total: at most $10.00" in tpus("cost")
    assert len(ledger.read(bucket)) == 1


def test_a_lease_with_no_closing_record_ends_by_the_next_one(bucket, monkeypatch):
    pod = pod_up_for_an_hour(bucket, monkeypatch, MachineState.READY, 1.0)
    old = replace(pod, lease=Lease(id="old", opened=pod.lease.opened - 100))
    store_all(bucket, ticks=[tick(old, old.lease.opened, 1, "created")])
    first, _ = json.loads(tpus("cost", "--json"))["stacks"][0]["leases"]
    assert (first["usd"], first["upper_bound"], first["billing_now"]) == (pytest.approx(1), True, False)


@pytest.mark.parametrize(("by", "count"), [("stack", 1), ("run", 2), ("attempt", 4)])
def test_csv_rows_add_up_to_the_total_and_text_stays_text(bucket, by, count):
    story, ticks = preempted_twice(pod := replace(POD, stack="-1+2"), start=1000)
    store_all(bucket, story, [tick(pod, 0, 1, "created"), *ticks])
    rows = list(csv.DictReader(io.StringIO(tpus("cost", "--csv", "--by", by))))
    assert (len(rows), {row["stack"] for row in rows}) == (count, {"'-1+2"})
    assert sum(float(row["usd"]) for row in rows) == pytest.approx(58.30)


def test_the_tables_name_the_verdict_commit_saving_and_date_of_prices(bucket):
    listed = replace(POD, price=replace(POD.price, source="catalog"))
    store_all(bucket, *preempted_twice(listed, commit="abc123-dirty"))
    row = tpus("runs").splitlines()[1].split()
    assert row[:3] + row[5:10] == ["run", "pod", "succeeded", "1h", "31m", "3", "$48.30", "abc123-dirty"]
    text = tpus("cost")
    assert "Total: $48.30, which is $61.80 (56%) less than the $110.10 that on-demand would cost" in text
    assert "An estimate for the machines alone, at list prices of 2026-01-01" in text
    assert "from step 2000 (attempt 3)" in tpus("runs", "run")
    assert json.loads(tpus("runs", "--since", "1d", "--json")) == []


def test_closed_runs_cost_one_read_each_and_no_listing(bucket, monkeypatch):
    for number in range(20):
        store_all(bucket, *preempted_twice(replace(POD, lease=Lease(id=f"l{number}", opened=0)), f"run{number}"), False)
    read, keys = bucket.read, []
    monkeypatch.setattr(bucket, "read", lambda key: keys.append(key) or read(key))
    assert json.loads(tpus("cost", "--json"))["total_usd"] == pytest.approx(20 * 48.30)
    assert {key.split("/")[0] for key in keys} == {"summaries", "costs"}
    assert len(keys) == len(set(keys))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def of(self, tag, kind):
        return [attrs for name, attrs in self.tags if (name, attrs.get("class")) == (tag, kind)]


def test_the_page_marks_preemptions_escapes_text_and_fetches_nothing(bucket, tmp_path):
    sly = '</title><script src="//x"></script> & <img src=x>'
    store_all(bucket, *preempted_twice(POD, command=(sly,), commit=sly))
    for attempt, first, last in ((1, 10, 1100), (3, 2010, 3000)):  # the second attempt's curve was never stored
        points = tuple((0.0, step, "nan" if step == 500 else str(1000 / step)) for step in range(first, last, 10))
        bucket.write(RunKeys("run").progress(attempt, 0), encode(Curve(points=points)))
    tpus("runs", "run", "--html", "new/report.html")
    page = Page(tmp_path / "new/report.html")
    assert not [tag for tag, attrs in page.tags if tag in ("script", "img", "link") or {"src", "href"} & attrs.keys()]
    assert all(text in page.text for text in (sly, "$48.30", "redone steps 5m 00s", "not a finite number at step 500"))
    assert (len(page.of("line", "mark")), "Attempt 2: preempted at step 2,200" in page.text) == (2, True)
    assert "nan" not in "".join(line["points"] for line in page.of("polyline", "useful"))


@pytest.mark.parametrize("steps", [None, ((5, 1), (5, 1)), "never started"])
def test_a_run_with_next_to_nothing_still_has_a_page(bucket, tmp_path, steps):
    story = Story(POD, 0) if steps == "never started" else Story(POD, 0).start(0).end(5, "failed", steps)
    store_all(bucket, story.close(5))
    tpus("runs", "run", "--html", "report.html")
    assert story.state.capitalize() in Page(tmp_path / "report.html").text


def test_the_terminals_chart_falls_from_left_to_right_and_fits():
    *rows, axis = health_view.chart([(0, "4.0"), (5, "nan"), (100, "1.0")], 40)
    starts = [len(row) - len(row.partition("│")[2].lstrip()) for row in rows]
    assert (starts == sorted(set(starts)), rows[0][0], rows[-1][0], len(axis)) == (True, "4", "1", 40)


@pytest.mark.parametrize("text", ["7", "yesterday", "01/02/2026", "9999-01-01", "1.2.3d"])
def test_since_refuses_what_is_unclear(text):
    with pytest.raises(UsageError):
        parse_since(text)
