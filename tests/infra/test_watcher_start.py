"""The part of the per-minute workflow that starts the cloud watcher, and that ends the check."""

import re
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import launcher.cloud_watcher
from launcher.history.presence import EXPIRY
from launcher.history.queue import HEAD_START, entry_name
from pulumi_tpu_stacks.releaser import WORKFLOW
from tests.standins.web import Reply, as_json, timestamp
from tests.standins.workflows import Execution, Raised
from tests.support.rig import CHECKOUT

NOW = 1_800_000_000
QUEUE = {"bucket": "b", "entries": "queues/o/", "beats": "queues/beats/o-", "reports": "reports/o/"}
QUEUE |= {"watcher": "https://run/job", "head_start": HEAD_START, "expiry": EXPIRY}
ARGUMENT = {"orders": [], "method": "DELETE", "zones": ["zone/"], "targets": ["node"], "resources": ["node"]}


class Google:
    def __init__(self, *dues, beat_age=None, starts=(), machine=None, run_status=200):
        names = [entry_name(due) for due in dues]
        self.objects = {f"queues/o/{name}": {"name": name, "at": NOW - 900, "notify": ""} for name in names}
        if beat_age is not None:
            self.objects[f"queues/beats/o-{names[0]}"] = {"at": NOW - beat_age}
        self.starts, self.machine, self.run_status, self.done = list(starts), machine, run_status, []

    def send(self, method, url, body=None):
        path, query = urlsplit(url).path, {name: value for name, (value,) in parse_qs(urlsplit(url).query).items()}
        if path.startswith("/storage/"):
            keys = [key for key in sorted(self.objects) if key.startswith(query["prefix"])]
            keys = [key for key in keys if key < query.get("endOffset", "~")][: int(query["maxResults"])]
            return as_json({"items": [{"name": key} for key in keys]} if keys else {})
        if path.startswith("/download/"):
            found = self.objects.get(unquote(path.rpartition("/o/")[2]))
            return as_json(found) if found else Reply(code=404)
        if path.endswith("/executions"):
            return as_json({"executions": self.starts})
        if path == "zone/node":
            return as_json(self.machine) if self.machine else Reply(code=404)
        self.done.append({"/job:run": "start", "check": "end"}.get(path, "report"))
        return Reply(code=self.run_status if path == "/job:run" else 200)

    def check(self, deadline=0, **queue):
        argument = ARGUMENT | {"deadline": deadline, "queue": QUEUE | queue, "jobs": ["check"]}
        try:
            Execution(self.send, NOW).run(WORKFLOW.read_text(), argument)
        except Raised:
            self.done.append("fail")
        return self.done


def start(ago, lasted=None):
    times = {"createTime": NOW - ago} | ({} if lasted is None else {"completionTime": NOW - ago + lasted})
    in_nanoseconds = {field: timestamp(at).replace("Z", "000001Z") for field, at in times.items()}
    return {"name": "projects/p/locations/l/jobs/j/executions/e", **in_nanoseconds}


@pytest.mark.parametrize(
    ("google", "done"),
    [
        (Google(), []),
        (Google(0), ["start"]),
        (Google(0, beat_age=EXPIRY - 1), []),
        (Google(0, beat_age=EXPIRY + 1), ["start"]),
        (Google(0, NOW - 5, beat_age=0), ["start"]),  # a command attends only to its own run
        (Google(0, NOW + 3600, beat_age=0), []),
        (Google(NOW + HEAD_START + 1), []),
        (Google(NOW + HEAD_START - 1), ["start"]),
        (Google(0, starts=[start(5000)]), []),
        (Google(0, starts=[start(100, 10), start(200, 10)]), ["start"]),
        (Google(0, starts=[start(100, 10), start(200, 10), start(300, 10)]), ["report"]),
        (Google(0, starts=[start(400, 10), start(500, 10), start(600, 10)]), ["start", "report"]),
        (Google(0, starts=[start(100, 10), start(200, 10), start(1000, 10)]), ["start"]),  # one predates the entry
        (Google(0, run_status=503), ["start", "fail"]),
        (Google(0, starts=[start(100, 10) | {"createTime": "soon"}]), ["fail"]),
        (Google(0, run_status=403), ["start", "report"]),
    ],
)
def test_one_watcher_is_started_for_what_is_due_and_unattended(google, done):
    assert google.check() == done


@pytest.mark.parametrize(
    ("google", "released_ago", "ends"),
    [
        (Google(), 301, True),
        (Google(), 299, False),
        (Google(machine={"status": "TERMINATED"}), 301, True),
        (Google(machine={"status": "STOPPING"}), 301, False),
        (Google(machine={"state": "DELETING"}), 301, False),
        (Google(NOW + 3600), 301, False),
    ],
)
def test_the_check_ends_only_once_nothing_bills_and_no_run_is_open(google, released_ago, ends):
    assert ("end" in google.check(NOW - released_ago)) == ends


def test_with_no_watcher_an_open_run_keeps_the_check_only_until_the_deadline():
    assert "end" in Google(0).check(NOW - 301, watcher="")


def test_the_watcher_gets_the_packages_that_the_tests_ran_with():
    def pins(path):
        return set(re.findall(r"^[\w.-]+==\S+", path.read_text(), re.MULTILINE))

    own = pins(Path(launcher.cloud_watcher.__file__).with_name("requirements.lock"))
    assert own and own <= pins(CHECKOUT / "requirements.lock")
    assert not [pin for pin in own if pin.startswith("pulumi")]
