"""Giving hosts the project's Python and packages."""

from dataclasses import dataclass

import msgspec

from launcher.bucket import open_bucket
from launcher.cluster import Cluster
from launcher.common.progress import phase
from launcher.common.records import Record, Value
from launcher.history.events import Packages, Spec
from launcher.history.journal import open_journal
from launcher.host.layout import packages_key
from launcher.machines import traits_of
from launcher.machines.connect import connect
from launcher.options.merge import Options, check, with_defaults
from launcher.project import bundle, sources
from launcher.project.packages import SETUP_TIMEOUT, describe, resolve
from launcher.project.sources import Sources
from launcher.pulumi.stack import PulumiStack
from launcher.ssh.fleet import Fleet
from launcher.ssh.inspection import Answer, inspect, known_lock


class Lock(Record, frozen=True, kw_only=True):
    """The part of a stored package list that is for people."""

    python: str
    pins: dict[str, str]


class SetupResult(Value, frozen=True, kw_only=True):
    lock: str
    python: str
    packages: dict[str, str]
    changed: tuple[int, ...]  # the hosts that had to install anything


@dataclass(frozen=True)
class SetupPlan:
    cluster: Cluster
    packages: Packages
    secrets: tuple[str, ...]
    sources: Sources | None = None
    run: Spec | None = None  # the run whose packages are restored

    def steps(self) -> list[str]:
        origin = f"the packages of run {self.run.run}" if self.run else describe(self.packages)
        return [f"install {origin} on those of the {len(self.cluster.hosts)} hosts that lack them"]


def plan(stack: PulumiStack, options: Options | None = None, from_run: str | None = None) -> SetupPlan:
    cluster = stack.cluster()
    if from_run:
        spec = open_journal(open_bucket(cluster.store), from_run).history.spec
        return SetupPlan(
            cluster, sources.for_platform(spec.packages, traits_of(cluster).platform), tuple(spec.secrets), run=spec
        )
    options = check(with_defaults(options or Options(), stack.project.root))
    gathered = sources.gather(stack.project, options, prefer_own_list=True)
    packages = sources.for_platform(gathered.packages, traits_of(cluster).platform)
    return SetupPlan(cluster, packages, options.secrets, sources=gathered)


def apply(plan: SetupPlan, fleet: Fleet, answers: list[Answer]) -> SetupResult:
    cluster, bucket = plan.cluster, open_bucket(plan.cluster.store)
    if plan.run:
        lock = resolve(fleet, cluster, plan.packages, plan.run.bundle, plan.secrets, plan.run)
    else:
        assert plan.sources
        lock = known_lock(answers) or resolve(
            fleet, cluster, plan.packages, bundle.upload(bucket, plan.sources.tree), plan.secrets
        )
    request = {"store": bucket.url, "lock": lock, "request": plan.packages, "vault": cluster.vault}
    with phase("Setting up hosts"):
        built = fleet.call("Setup", "install", SETUP_TIMEOUT, secrets=plan.secrets, **request)
    listed = bucket.load(packages_key(lock), Lock) or Lock(python=plan.packages.python, pins={})
    changed = tuple(index for index, did in enumerate(built) if did)
    return SetupResult(lock=lock, python=listed.python, packages=listed.pins, changed=changed)


def setup(stack: PulumiStack, options: Options | None = None, from_run: str | None = None) -> SetupResult:
    chosen = plan(stack, options, from_run)
    fleet, answers = connect(chosen.cluster, inspect(chosen.packages.key))
    with fleet:
        return apply(chosen, fleet, answers)


def with_jax(options: Options) -> Options:
    return msgspec.structs.replace(options, pip=(*options.pip, "jax"))
