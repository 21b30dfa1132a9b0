"""How the check that Google makes of a stack's limits every minute has fared."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from launcher.cluster import Cluster
from launcher.google import api
from launcher.machines.limit_jobs import REGIONS, job_name, region_near

RECENT_RUNS = 100  # of all the base's stacks; the most that one page holds


def failure(cluster: Cluster) -> str | None:
    """Why the latest check did not do its work, and the remedy. None if it did, or if none has run yet."""
    repair_stack = f"Repair the stack with: pulumi up --refresh -s {cluster.stack}"
    repair_base = "Restore the base's roles and workflow with: pulumi up --refresh -s BASE"
    job = _job(cluster)
    if job is None:
        return f"the Cloud Scheduler job that checks them is gone. {repair_stack}"
    if (state := job.get("state", "ENABLED")) != "ENABLED":
        return f"the Cloud Scheduler job {job['name']} is {state.lower()}. Resume it in the Cloud console."
    if (code := job.get("status", {}).get("code", 0)) > 0:  # it is -1 until the first attempt
        return f"Cloud Scheduler could not start the release workflow (status code {code}). {repair_base}"
    with api.calling("list the runs of the release workflow"):
        path = urlsplit(job["httpTarget"]["uri"]).path.removeprefix("/v1/")
        runs = api.get("workflowexecutions", path, view="FULL", pageSize=RECENT_RUNS).get("executions", [])
    ours = (run for run in runs if cluster.lease.id in run.get("argument", ""))
    latest = next((run for run in ours if run.get("state") in ("SUCCEEDED", "FAILED")), None)
    if latest and latest["state"] == "FAILED":
        return f"the release workflow failed: {_words(latest.get('error', {}).get('payload', ''))}. {repair_base}"
    return None


def _job(cluster: Cluster) -> dict[str, Any] | None:
    """The job is in the region of the stack's base, which is nearly always the one near its machines."""
    name = job_name(cluster, "orders")
    for region in dict.fromkeys([region_near(cluster.zone), *REGIONS]):
        with api.calling("read the stack's Cloud Scheduler job"), api.unless_missing():
            return api.get("cloudscheduler", f"projects/{cluster.project}/locations/{region}/jobs/{name}")
    return None


def _words(payload: str) -> str:
    """The message in what a workflow raised: a text, or a failed call with Google's answer as its body."""
    message: object = payload
    with suppress(ValueError, KeyError, TypeError):
        message = raised = json.loads(payload)
        message = raised.get("message", raised) if isinstance(raised, dict) else raised
        message = raised["body"]["error"]["message"]
    return " ".join(str(message).split())[:300].rstrip(".")
