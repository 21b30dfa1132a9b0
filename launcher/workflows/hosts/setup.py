"""Giving hosts the project's Python and packages."""

from dataclasses import dataclass

import msgspec

from launcher.adapters.journal import open_journal
from launcher.adapters.remote.fleet import Fleet
from launcher.adapters.stack import PulumiStack
from launcher.adapters.store import open_store
from launcher.host.layout import packages_key
from launcher.values.contract import Cluster
from launcher.values.options import Options, check, with_defaults
from launcher.values.progress import phase
from launcher.values.records import Record, Value
from launcher.values.run import Bundle, Packages, Spec
from launcher.workflows.hosts import bundle, sources
from launcher.workflows.hosts.connect import connect
from launcher.workflows.hosts.greeting import Answer, greet, known_lock
from launcher.workflows.hosts.sources import Sources

SETUP_TIMEOUT = 3600.0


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
    sources: Sources | None = None
    run: Spec | None = None  # the run whose packages are restored

    def steps(self) -> list[str]:
        origin = f"the packages of run {self.run.run}" if self.run else describe(self.packages)
        return [f"install {origin} on those of the {len(self.cluster.hosts)} hosts that lack them"]


def describe(packages: Packages) -> str:
    parts = [f"Python {packages.python}", *filter(None, [packages.source]), *packages.pip]
    return ", ".join(parts + ["JAX"] * packages.jax)


def plan(stack: PulumiStack, options: Options | None = None, from_run: str | None = None) -> SetupPlan:
    cluster = stack.cluster()
    if from_run:
        spec = open_journal(open_store(cluster.store), from_run).history.spec
        return SetupPlan(cluster, sources.for_platform(spec.packages, cluster.platform), run=spec)
    gathered = sources.gather(stack.project, check(with_defaults(options or Options(), stack.project.root)), True)
    return SetupPlan(cluster, sources.for_platform(gathered.packages, cluster.platform), sources=gathered)


def resolve(fleet: Fleet, cluster: Cluster, packages: Packages, code: Bundle, earlier: Spec | None = None) -> str:
    """The digest of a lock for `packages`. An earlier run's lock is kept, as far as the hardware allows."""
    if earlier and earlier.packages == packages:
        return earlier.lock
    request = {"store": cluster.store, "request": packages, "bundle": code, "prefer": earlier and earlier.lock}
    with phase("Resolving packages"):
        return fleet.all("Resolving packages", lambda link: link.call("resolve", SETUP_TIMEOUT, **request), [0])[0]


def apply(plan: SetupPlan, fleet: Fleet, answers: list[Answer]) -> SetupResult:
    cluster, store = plan.cluster, open_store(plan.cluster.store)
    if plan.run:
        lock = resolve(fleet, cluster, plan.packages, plan.run.bundle, plan.run)
    else:
        assert plan.sources
        lock = known_lock(answers) or resolve(fleet, cluster, plan.packages, bundle.upload(store, plan.sources.tree))
    request = {"store": store.url, "lock": lock, "key": plan.packages.key, "platform": cluster.platform}
    with phase("Setting up hosts"):
        built = fleet.call("Setup", "install", SETUP_TIMEOUT, **request)
    listed = store.load(packages_key(lock), Lock) or Lock(python=plan.packages.python, pins={})
    changed = tuple(index for index, did in enumerate(built) if did)
    return SetupResult(lock=lock, python=listed.python, packages=listed.pins, changed=changed)


def setup(stack: PulumiStack, options: Options | None = None, from_run: str | None = None) -> SetupResult:
    chosen = plan(stack, options, from_run)
    fleet, answers = connect(chosen.cluster, greet(chosen.packages.key))
    with fleet:
        return apply(chosen, fleet, answers)


def with_jax(options: Options) -> Options:
    return msgspec.structs.replace(options, pip=(*options.pip, "jax"))
