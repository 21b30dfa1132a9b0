"""Cloud Scheduler, and the Workflows API that its jobs call."""

import base64
import json
import time
import urllib.request
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlsplit

from croniter import croniter

from tests.standins.web import Refusal, Reply, Request, page_of, route
from tests.standins.workflows import Execution, Raised

# The first that a URL's path holds tells which of Google's hosts serves it.
HOSTS = {
    ":testIamPermissions": "cloudresourcemanager",
    "/storage/v1/": "storage",
    "/compute/v1/": "compute",
    "/secrets/": "secretmanager",
    "/workflows/": "workflowexecutions",
    "/jobs/tpus-watcher-": "run",
    "/jobs/": "cloudscheduler",
    "/v2/": "tpu",
}


def _post_to_webhook(url, body):
    assert urlsplit(url).hostname == "127.0.0.1", "the stand-in sends nothing beyond this computer"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return Reply(code=direct.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})).status)
    except OSError:
        return Reply(code=502)


class Scheduler:
    name = "workflowexecutions"

    def __init__(self, cloud):
        self.cloud = cloud
        self.jobs = {}  # id: Pulumi's inputs
        self.workflows = {}
        self.looked = {}  # id: the time up to which its schedule has been served
        self.sent = []  # (account, method, url, status), of jobs and workflows alike
        self.now = 0.0
        self.attempts = {}  # id: the HTTP status of the job's latest attempt
        self.runs = []  # of workflows, oldest first
        self.set_up_seconds = 0  # that a region's first job takes, during which another is refused
        self.setting_up = False

    def send(self, account, method, url, body=b"", anonymous=False):
        if anonymous:
            return _post_to_webhook(url, body)
        parts = urlsplit(url)
        host = next(host for part, host in HOSTS.items() if part in parts.path)
        assert f"https://{parts.netloc}" == f"https://{host}.googleapis.com", url
        reply = self.cloud.answer(Request(method, url, {"authorization": f"Bearer {account}"}, body))
        self.sent.append((account, method, url, reply.code))
        return reply

    def fire(self, now, only=""):
        self.now = now
        for name, job in list(self.jobs.items()):
            assert job["timeZone"] == "Etc/UTC"
            since = datetime.fromtimestamp(self.looked.setdefault(name, time.time()), UTC)
            is_due = job["schedule"] == "* * * * *" or croniter(job["schedule"], since).get_next(float) <= now
            if is_due and name.endswith(only):
                self.looked[name] = now
                self._attempt(name, job)

    def _attempt(self, name, job):
        target = job["httpTarget"]
        account, body = target["oauthToken"]["serviceAccountEmail"], base64.b64decode(target.get("body", ""))
        for _ in range(1 + int(job.get("retryConfig", {}).get("retryCount", 0))):
            self.attempts[name] = self.send(account, target["httpMethod"], target["uri"], body).code
            if self.attempts[name] < 300:
                break

    def admit_job(self):
        if self.setting_up:
            raise Refusal(409, "sync mutate calls cannot be queued")
        if self.set_up_seconds:
            self.setting_up, self.set_up_seconds, done = True, 0, time.monotonic() + self.set_up_seconds
            self.cloud.wait_until(lambda: time.monotonic() > done)
            self.setting_up = False

    @route("POST", "/v1/(projects/[^/]+/locations/[^/]+/jobs/[^/]+):run")
    def run_now(self, request, name):
        self.cloud.iam.require(request, "cloudscheduler.jobs.run", name)
        if name not in self.jobs:
            raise Refusal(404, "Job not found.")
        self.now = time.time()
        self._attempt(name, self.jobs[name])
        return {"name": name}

    @route("GET DELETE", "/v1/(projects/[^/]+/locations/[^/]+/jobs/[^/]+)")
    def job(self, request, name):
        self.cloud.iam.require(request, f"cloudscheduler.jobs.{request.method.lower()}", name)
        if name not in self.jobs:
            raise Refusal(404, "Job not found.")
        if request.method == "DELETE":
            del self.jobs[name]
            return {}
        code = {None: -1, 200: 0, 403: 7, 404: 5}.get(self.attempts.get(name), 14)
        state = "PAUSED" if self.jobs[name].get("paused") else "ENABLED"
        return self.jobs[name] | {"name": name, "state": state, "status": {"code": code} if code else {}}

    @route("GET", "/v1/(projects/[^/]+/locations/[^/]+/workflows/[^/]+)/executions")
    def executions(self, request, name):
        self.cloud.iam.require(request, "workflows.executions.list", name)
        runs = [run for run in reversed(self.runs) if run["name"].startswith(name)]
        if request.query.get("view") != "FULL":
            runs = [{"name": run["name"], "state": run["state"]} for run in runs]
        return page_of(request, runs, "executions", int(request.query.get("pageSize", 100)))

    @route("POST", "/v1/(projects/[^/]+/locations/[^/]+/workflows/[^/]+)/executions")
    def execute(self, request, name):
        self.cloud.iam.require(request, "workflows.executions.create", name)
        if name not in self.workflows:
            raise Refusal(404, f"Resource '{name}' was not found")
        workflow = self.workflows[name]
        account = workflow["serviceAccount"].rpartition("/")[2]
        execution = Execution(partial(self.send, account), self.now)
        run = {"name": f"{name}/executions/{len(self.runs)}", "argument": request.json["argument"]}
        try:
            execution.run(workflow["sourceContents"], json.loads(run["argument"]))
            self.runs.append(run | {"state": "SUCCEEDED"})
        except Raised as raised:
            self.runs.append(run | {"state": "FAILED", "error": {"payload": json.dumps(raised.args[0], default=repr)}})
        return run | {"state": "ACTIVE"}  # a run that fails was still started, which is all that the caller hears
