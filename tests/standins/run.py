"""Cloud Run jobs. An execution runs the job's declared command, with only its declared variables and account.

The image is a bare Python with pip. What the process writes counts as memory, and passing the job's limit kills it.
"""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from tests.standins import web
from tests.standins.web import Refusal, page_of, route, timestamp

JOB = "/v2/(projects/[^/]+/locations/[^/]+/jobs/[^/:]+)"
NOT_OFFERED = {"us-central2"}
HOURLY = 0.0684
INTERNET = (
    "PIP_",
    "SSL_CERT_",
    "REQUESTS_CA_",
    "https_proxy",
    "HTTPS_PROXY",
)  # how this computer reaches a package index


class Execution:
    def __init__(self, cloud, job, task):
        self.cloud, self.job, self.task = cloud, job, task
        self.name = f"{job.rpartition('/')[2]}-{os.urandom(3).hex()[:5]}"
        self.folder, self.log = cloud.folder / self.name, cloud.folder / f"{self.name}.log"
        self.created, self.ended, self.failure = time.time(), None, ""
        self.process, self.peak_memory = None, 0

    def resource(self):
        found = {"name": f"{self.job}/executions/{self.name}", "createTime": timestamp(self.created)}
        if self.ended is None:
            return found | {"runningCount": 1}
        state = (
            {"state": "CONDITION_FAILED", "message": self.failure} if self.failure else {"state": "CONDITION_SUCCEEDED"}
        )
        found |= {"completionTime": timestamp(self.ended), "conditions": [{"type": "Completed", **state}]}
        return found | {"failedCount" if self.failure else "succeededCount": 1}

    def _answer(self, request):
        """Google's APIs as the job's account sees them, and its metadata server."""
        if request.path == "/computeMetadata/v1/instance/service-accounts/default/token":
            return web.as_json({"access_token": self.task["serviceAccount"], "expires_in": 3600})
        request.headers["authorization"], request.origin = f"Bearer {self.task['serviceAccount']}", self
        reply = self.cloud.answer(request)
        if reply.code == 403:
            self.cloud.run.denied.append(f"{request.method} {request.path}")
        return reply

    def run(self):
        (container,), server = self.task["containers"], web.serve(self._answer)
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        place = f"127.0.0.1:{server.server_port}"
        self.folder.mkdir()
        env = {name: value for name, value in os.environ.items() if name.startswith(INTERNET)}
        env |= dict.fromkeys(("LAUNCHER_GOOGLE_API", "STORAGE_EMULATOR_HOST"), f"http://{place}")
        env |= {"GCE_METADATA_HOST": place, "no_proxy": "127.0.0.1", "CLOUD_RUN_EXECUTION": self.name}
        env |= {"PATH": str(self.cloud.run.image(container["image"])), "HOME": self.folder, "TMPDIR": self.folder}
        env |= {each["name"]: each["value"] for each in container.get("envs", [])} | self.cloud.run.more_env
        try:
            with self.cloud.lock, self.log.open("wb") as log:
                if self.cloud.closed or self.job not in self.cloud.run.jobs:
                    return
                argv, quiet = [*container["commands"], *container["args"]], subprocess.DEVNULL
                self.process = subprocess.Popen(
                    argv, env=env, cwd=self.folder, stdin=quiet, stdout=log, stderr=log, start_new_session=True
                )
            self._await_exit(int(container["resources"]["limits"]["memory"].removesuffix("Mi")) << 20)
        finally:
            server.shutdown()
            server.server_close()
            shutil.rmtree(self.folder, ignore_errors=True)
            self.end(self.failure)

    def _await_exit(self, limit):
        while True:
            with suppress(subprocess.TimeoutExpired):
                if code := self.process.wait(1):
                    exited = f"failed with exit code: {code} and message: The container exited with an error."
                    self.failure = self.failure or f"Task {self.name}-task0 {exited}"
                return
            with suppress(OSError, psutil.Error):
                files = sum(path.lstat().st_size for path in self.folder.rglob("*"))
                self.peak_memory = max(self.peak_memory, files + sum(each.memory_info().rss for each in self._family()))
            if self.peak_memory > limit:
                self.kill("The configured memory limit was reached.")

    def _family(self):
        return [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]

    def end(self, failure):
        with self.cloud.lock:
            self.failure, self.ended = failure, time.time()
            self.cloud.meter.set(self.name, None)
            self.cloud.lock.notify_all()

    def kill(self, why="The container was killed."):
        """The whole container, at once."""
        self.failure = self.failure or why
        if self.process and self.process.returncode is None:
            with suppress(psutil.Error):
                for member in self._family():
                    with suppress(psutil.Error):
                        member.kill()

    def time_out(self):
        """As at the job's time limit: SIGTERM, and ten seconds."""
        self.failure = "The configured timeout was reached."
        self.process.send_signal(signal.SIGTERM)
        self.cloud.later(10, self.kill)

    def may_reach_hosts(self):
        """Whether the job is on the hosts' network, and its firewall lets SSH in from the job's subnet."""
        declared = self.cloud.resources.declared
        for card in self.task.get("vpcAccess", {}).get("networkInterfaces", []):
            subnet = ipaddress.ip_network(declared[card["subnetwork"]][1]["ipCidrRange"])
            rules = [it for kind, it in declared.values() if kind == "Firewall" and it["network"] == card["network"]]
            ranges = [ipaddress.ip_network(each) for rule in rules for each in rule["sourceRanges"]]
            if any(subnet.subnet_of(each) for each in ranges):
                return True
        return False


class Run:
    name = "run"

    def __init__(self, cloud):
        self.cloud = cloud
        self.jobs = {}  # path: Pulumi's inputs
        self.executions = []  # oldest first
        self.failure = ""  # what executions end with before their container starts
        self.more_env = {}
        self.denied = []  # the requests of executions that their account was not allowed
        self._pulling = threading.Lock()

    @property
    def running(self):
        return [execution for execution in self.executions if execution.ended is None]

    def image(self, name):
        """The folder of its programs."""
        assert name == "python:3.12-slim", name
        with self._pulling:
            if not (folder := self.cloud.folder / "image").exists():
                subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        return folder / "bin"

    def check(self, inputs):
        if (region := inputs["location"]) in NOT_OFFERED:
            raise Refusal(403, f"Permission denied on 'locations/{region}' (or it may not exist).")
        for card in inputs["template"]["template"].get("vpcAccess", {}).get("networkInterfaces", []):
            self.cloud.check_attachments(card["subnetwork"], f"{region}-a")

    def remove(self, path):
        """Deleting a job ends its executions."""
        self.jobs.pop(path, None)
        for execution in self.running:
            if execution.job == path:
                execution.kill()

    def _job(self, request, path, permission):
        self.cloud.iam.require(request, permission, path)
        if path not in self.jobs:
            raise Refusal(404, f"Resource '{path.rpartition('/')[2]}' of kind 'JOB' does not exist.")
        return self.jobs[path]

    @route("POST", JOB + ":run")
    def start(self, request, path):
        execution = Execution(self.cloud, path, self._job(request, path, "run.jobs.run")["template"]["template"])
        self.executions.append(execution)
        if self.failure:
            execution.end(self.failure)
        else:
            self.cloud.meter.set(execution.name, HOURLY)
            threading.Thread(target=execution.run, daemon=True).start()
        return {"name": f"{path.rsplit('/', 2)[0]}/operations/{execution.name}"}

    @route("GET", JOB + "/executions")
    def list_executions(self, request, path):
        self._job(request, path, "run.executions.list")
        found = [each.resource() for each in reversed(self.executions) if each.job == path]
        return page_of(request, found, "executions", int(request.query.get("pageSize", 100))) if found else {}
