"""The Cloud Scheduler jobs that hold a stack to its limits, in every zone that its machines may move to."""

import base64
import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from urllib.parse import quote

import pulumi_gcp as gcp
from pulumi import Resource, ResourceOptions

from launcher.base_output import Base
from launcher.bucket import requests_bucket_name
from launcher.cluster import Cluster
from launcher.history.presence import EXPIRY
from launcher.history.queue import HEAD_START, QueueKeys
from launcher.host.layout import LeaseKeys
from launcher.machines import traits_of
from launcher.machines.cloud import ReleaseCall, cloud_machines
from launcher.machines.limit_jobs import job_name


def cron(deadline: float) -> str:
    """The first whole minute that is not before the deadline. An earlier deletion would look like a preemption."""
    at = datetime.fromtimestamp(math.ceil(deadline / 60) * 60, UTC)
    return f"{at.minute} {at.hour} {at.day} {at.month} *"


def create_jobs(places: Sequence[Cluster], base: Base, opts: ResourceOptions) -> dict[str, Resource]:
    """The jobs, by path. `places` are the machines as they would be with each candidate."""
    cluster, jobs = places[0], dict[str, Resource]()

    def path(purpose: str) -> str:
        name = job_name(cluster, purpose)
        return f"projects/{base.project}/locations/{base.limits_region}/jobs/{name}"

    def add(purpose: str, schedule: str, target: gcp.cloudscheduler.JobHttpTargetArgsDict, retries: int) -> None:
        # Cloud Scheduler can refuse one of two jobs that are made at once as the first in their region.
        after_first = ResourceOptions(delete_before_replace=True, depends_on=list(jobs.values())[:1])
        jobs[path(purpose)] = gcp.cloudscheduler.Job(
            purpose,
            name=path(purpose).rpartition("/")[2],
            project=base.project,
            region=base.limits_region,
            schedule=schedule,
            time_zone="Etc/UTC",
            http_target={**target, "oauth_token": {"service_account_email": base.limits_account}},
            retry_config={"retry_count": retries, "min_backoff_duration": "30s"} if retries else None,
            opts=opts.merge(after_first),
        )

    # A deadline's job sends its one request itself, so it needs neither the bucket nor the workflow.
    timed = [place for place in places if cluster.lease.deadline and not traits_of(place).holds_deadline]
    deadlines: dict[str, gcp.cloudscheduler.JobHttpTargetArgsDict] = {}
    for zone in dict.fromkeys(place.zone for place in timed):
        calls = [cloud_machines(place).release_call() for place in timed if place.zone == zone]
        for number, (url, method) in enumerate({url: call.method for call in calls for url in call.urls}.items()):
            deadlines[f"{zone}{f'-{number}' * bool(number)}-deadline"] = {"http_method": method, "uri": url}
    add("orders", "* * * * *", _start_workflow(places, base, list(map(path, [*deadlines, "orders"]))), retries=0)
    for purpose, request in deadlines.items():
        add(purpose, cron(cluster.lease.deadline or 0), request, retries=5)
    return jobs


def _release_argument(calls: Sequence[ReleaseCall]) -> dict[str, object]:
    """Machines that have the same names in every zone are named just once, since a run's arguments must be small."""
    zones, targets, resources = (
        list(dict.fromkeys(call.zone_url for call in calls)),
        calls[0].targets,
        calls[0].resources,
    )
    if any(call.targets != targets for call in calls):
        zones, targets = [""], list(dict.fromkeys(url for call in calls for url in call.urls))
        resources = list(dict.fromkeys(call.zone_url + each for call in calls for each in call.resources))
    argument = {"method": calls[0].method, "zones": zones, "targets": targets, "resources": resources}
    return {**argument, "permission": calls[0].permission} if targets else {**argument}


def _race_argument(places: Sequence[Cluster]) -> dict[str, object]:
    return {
        "bucket": places[0].store.removeprefix("gs://"),
        "winner": LeaseKeys(places[0].lease.id).winner,
        "entrants": [{"place": each.place, "urls": cloud_machines(each).release_call().urls} for each in places],
    }


def _queue_argument(cluster: Cluster) -> dict[str, object]:
    keys = QueueKeys(cluster.owner)
    return {
        "bucket": requests_bucket_name(cluster.store),
        "entries": keys.entries,
        "beats": keys.BEATS + keys.beat_prefix,
        "reports": keys.reports,
        "watcher": f"https://run.googleapis.com/v2/{cluster.watcher.job}" if cluster.watcher else "",
        "head_start": HEAD_START,
        "expiry": EXPIRY,
    }


def _start_workflow(places: Sequence[Cluster], base: Base, jobs: list[str]) -> gcp.cloudscheduler.JobHttpTargetArgsDict:
    """The check: a run of the base's workflow. The top of release.yaml says what it does with each argument."""
    lease, calls = places[0].lease, [cloud_machines(place).release_call() for place in places]
    objects = f"https://storage.googleapis.com/download/storage/v1/b/{base.store.removeprefix('gs://')}/o"
    argument = {
        "deadline": lease.deadline or 0,
        "orders": [f"{objects}/{quote(LeaseKeys(lease.id).order(cause), safe='')}" for cause in ("budget", "idle")],
        **_release_argument(calls),
        "access_test": f"https://cloudresourcemanager.googleapis.com/v1/projects/{base.project}:testIamPermissions",
        "jobs": [f"https://cloudscheduler.googleapis.com/v1/{job}" for job in jobs],
        "queue": _queue_argument(places[0]),
        **({"race": _race_argument(places)} if places[0].queued else {}),
    }
    return {
        "http_method": "POST",
        "uri": f"https://workflowexecutions.googleapis.com/v1/{base.limits_workflow}/executions",
        "headers": {"Content-Type": "application/json"},
        "body": base64.b64encode(json.dumps({"argument": json.dumps(argument)}).encode()).decode(),
    }
