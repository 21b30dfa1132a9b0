"""What outlives every compute stack: the APIs, the bucket, secrets, identities and the network."""

import os

import pulumi
import pulumi_gcp as gcp
from pulumi import ComponentResource, Output, Resource, ResourceOptions

from launcher.base_output import Base
from launcher.common import naming
from launcher.common.errors import UsageError
from launcher.google import access
from launcher.machines.config import BaseConfig
from launcher.machines.limit_jobs import region_near
from pulumi_tpu_stacks import context, github, network, releaser, secrets, watcher
from pulumi_tpu_stacks.accounts import Accounts
from pulumi_tpu_stacks.bucket import Bucket, plan_bucket, requests_bucket
from pulumi_tpu_stacks.previous_state import PreviousState

# The role of each service's primary agent, which is the one that a request returns.
AGENT_ROLES = {
    "run.googleapis.com": "roles/run.serviceAgent",
    "tpu.googleapis.com": "roles/tpu.serviceAgent",
    "workflows.googleapis.com": "roles/workflows.serviceAgent",
}


def _project(state: PreviousState) -> str:
    """The configured project. Without one, a base that is up stays where it is."""
    variables = (os.environ.get(name) for name in access.PROJECT_VARIABLES)
    project = (
        pulumi.Config("gcp").get("project")
        or state.get("Network", "network").get("project")
        or next(filter(None, variables), None)
    )
    if not project:
        raise UsageError(f"No Google Cloud project is set. {access.NAME_A_PROJECT}")
    return project


def _services(project: str, config: BaseConfig, opts: ResourceOptions) -> list[Resource]:
    """The APIs stay on whatever happens to this stack, since other work in the project may use them."""
    names = access.SERVICES + (access.GITHUB_SERVICES if config.github_repository else ())
    services = {
        name: gcp.projects.Service(name, project=project, service=name, disable_on_destroy=False, opts=opts)
        for name in names
    }
    made: list[Resource] = [*services.values()]
    for name, role in AGENT_ROLES.items():
        made += _agent(project, name, services, role, opts)
    return made


def _agent(
    project: str, name: str, services: dict[str, gcp.projects.Service], role: str, opts: ResourceOptions
) -> list[Resource]:
    """Google makes a service's own account lazily, so a first use can fail. One made on request gets no role."""
    agent = gcp.projects.ServiceIdentity(f"agent-{name}", project=project, service=services[name].service, opts=opts)
    grant = gcp.projects.IAMMember(
        f"agent-{name}",
        project=project,
        role=role,
        member=agent.email.apply("serviceAccount:{}".format),
        # The whole project relies on this role, so it stays when the base goes.
        opts=opts.merge(
            ResourceOptions(depends_on=[services["cloudresourcemanager.googleapis.com"]], retain_on_delete=True)
        ),
    )
    return [agent, grant]


def create(config: BaseConfig, opts: ResourceOptions) -> Output[Base]:
    state = PreviousState()
    project = _project(state)
    # A renamed stack has a new owner id. Its resources keep their names.
    owner = state.get("Network", "network").get("name", "").removeprefix("tpus-") or context.owner()
    labels = naming.labels(pulumi.get_stack(), owner)
    bucket_plan = plan_bucket(project, owner, config, state)
    own_secrets = secrets.plan_secrets(project, owner, config, state)

    services = _services(project, config, opts)
    after_apis = opts.merge(ResourceOptions(depends_on=services))
    bucket = Bucket(bucket_plan, project, labels, after_apis)
    requests = requests_bucket(bucket_plan, project, labels, state, after_apis)
    accounts = Accounts(project, owner, state, after_apis)

    worker = accounts.create("worker", "The identity of tpu-stacks hosts")
    for role in ("roles/logging.logWriter", "roles/monitoring.metricWriter"):
        accounts.grant(worker, role)
    for role in ("roles/storage.objectUser", "roles/storage.legacyBucketReader"):
        bucket.grant(worker, role)
    secret_resources = secrets.create(project, config.secrets, own_secrets, worker, labels, after_apis)

    limits, workflow = releaser.create(accounts, bucket, requests, config.region, labels)
    watcher_account = watcher.create_account(accounts, worker, bucket, requests)
    notify_secret = watcher.create_notify_secret(accounts, watcher_account, limits, labels)
    previewer, provider = github.previewer(accounts, bucket, config.github_repository)

    name = f"tpus-{owner}"
    vpc = gcp.compute.Network("network", name=name, project=project, auto_create_subnetworks=False, opts=after_apis)
    subnet, routing = network.subnet(name, project, vpc.id, config.region, network.HOME_RANGE, nat=True, opts=opts)
    rules = network.firewall(name, project, vpc.id, config.ssh_source_ranges, opts)
    watcher_subnet, way_in = watcher.create_subnet(name, project, vpc.id, region_near(config.region), opts)

    # Pulumi deletes dependents first, so even `destroy --skip-preview` meets this before it deletes anything.
    everything = [*services, *bucket.made, *accounts.made, *requests.made, *secret_resources]
    everything += [vpc, *routing, *rules, watcher_subnet, way_in]
    ComponentResource(
        "tpu-stacks:index:Keep", "base", opts=opts.merge(ResourceOptions(protect=True, depends_on=everything))
    )

    context.remember(f"gs://{bucket_plan.name}")
    return Output.all(
        store=bucket.name.apply("gs://{}".format),
        secrets=config.secrets,
        has_requests_bucket=True,
        network=vpc.id,
        subnetwork=subnet.id,
        worker_account=worker.email,
        limits_account=limits.email,
        limits_workflow=workflow,
        watcher_account=watcher_account.email,
        watcher_subnetwork=watcher_subnet.id,
        notify_secret=notify_secret,
        preview_account=previewer,
        preview_provider=provider,
    ).apply(
        lambda known: Base(project=project, region=config.region, limits_region=region_near(config.region), **known)
    )
