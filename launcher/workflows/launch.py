"""`train`: from options to a run that has started."""

import os
import shlex
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from launcher.adapters import notify
from launcher.adapters.journal import Journal, holder, holding, open_journal
from launcher.adapters.stack import PulumiStack
from launcher.adapters.store import open_store
from launcher.host.text import pack, unpack
from launcher.values import units
from launcher.values.contract import Cluster
from launcher.values.errors import LauncherError, UsageError
from launcher.values.options import Options, check, with_defaults
from launcher.values.progress import log, phase
from launcher.values.run import Budget, Bundle, Packages, Policy, Spec
from launcher.workflows import bundle, first_contact, meter, setup, sources
from launcher.workflows.current import Session, active_run
from launcher.workflows.greeting import known_lock, running
from launcher.workflows.site import StackSite
from launcher.workflows.sources import Sources

SETTLE_TIMEOUT = 30.0


class Busy(LauncherError):
    """The stack has another run."""

    def __init__(self, stack: str, run: str) -> None:
        super().__init__(
            f"{stack} is busy with run {run}. Follow it with `tpus watch {run}`, or stop it with `tpus kill {run}`."
        )


@dataclass(frozen=True)
class LaunchPlan:
    """Everything that can be checked before a machine is paid for, has been."""

    stack: PulumiStack
    options: Options
    run: str
    command: tuple[str, ...]
    sources: Sources | None  # None where a resumed run keeps its code
    earlier: Spec | None
    cluster: Cluster | None  # None where the machines are yet to come, or may change before the start
    frozen: tuple[Bundle, str] | None = None  # the code, already in the bucket, and its commit
    shared_budget: bool = False

    def packages(self, platform: str) -> Packages:
        origin = self.sources or self.earlier
        assert origin
        return sources.for_platform(origin.packages, platform)

    def steps(self) -> list[str]:
        options, planned = self.options, []
        if options.start_at:
            planned.append(f"wait until {units.instant(options.start_at)}")
        if options.up:
            from launcher.workflows import provision

            planned += provision.plan_up(self.stack)
        if self.sources:
            tree = self.sources.tree
            planned.append(f"sync {len(tree.entries):,} files ({units.size(tree.size)}) from {tree.root}")
            planned.append(f"install {setup.describe(self.sources.packages)} on hosts that lack them")
        else:
            planned.append(f"give the hosts the code and packages that run {self.run} had")
        if options.secrets:
            planned.append(f"have each host fetch {', '.join(options.secrets)}")
        line = self.command[0] if len(self.command) == 1 else shlex.join(self.command)
        planned.append(
            f"{'resume' if self.earlier else 'start'} run {self.run} on every host of {self.stack.name}: {line}"
        )
        policy = _policy(options, self.earlier)
        planned.append(f"recover from up to {policy.preemptions} preemptions and {policy.restarts} crashes")
        if options.max_cost:
            planned.append(f"save and release the machines once they have cost {units.dollars(options.max_cost)}")
        if options.down:
            planned.append(f"destroy {self.stack.name} once logs and outputs are in the bucket")
        return planned + [f"collect {' '.join(options.collect)}"] * bool(options.collect)


def plan(stack: PulumiStack, given: Options) -> LaunchPlan:
    project, earlier = stack.project, None
    check(given)
    cluster = None if given.up else stack.cluster()
    store = open_store(cluster.store if cluster else stack.store_url())
    if given.resume:
        with Session(project, open_journal(store, given.resume)) as session:
            if not session.settle(SETTLE_TIMEOUT).stint.closed:
                raise UsageError(f"Run {given.resume} has not ended. Take it over with: tpus watch {given.resume}")
        earlier = session.history.spec
        options = _inherited(given, earlier)
    else:
        options = check(with_defaults(given, project.root))
        if options.name and (taken := Journal(store, options.name)).refresh().events:
            raise _name_taken(taken)
    if options.up or options.start_at:
        _check_secrets(stack, options)
    new_code = earlier is None or given.words or given.sync or given.pip or given.python
    gathered = sources.gather(project, options) if new_code else None
    run = options.resume or options.name or time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex()
    command = gathered.command if gathered else options.words
    kept = (earlier.bundle, earlier.commit) if earlier and not gathered else None
    return LaunchPlan(stack, options, run, command, gathered, earlier, None if options.start_at else cluster, kept)


def _check_secrets(stack: PulumiStack, options: Options) -> None:
    """Hosts check secrets too, but only once they bill. A user who may not look secrets up has to wait for that."""
    if options.secrets or options.notify:
        from launcher.workflows.secrets import open_vault

        vault = open_vault(stack.project, stack.reference)
        notify.check(vault.address, options.notify)
        for name in options.secrets:
            try:
                found = vault.find(name)
            except LauncherError:
                continue
            if found is None or found.version is None:
                raise UsageError(f"Secret {name} has no value. Set it with: tpus secrets set {name} -s {stack.name}")


def freeze(plan: LaunchPlan) -> LaunchPlan:
    """Put the code in the bucket, unless it is there. Runs made from the plan later all get the same."""
    if plan.frozen or not plan.sources:
        return plan
    with phase(f"Syncing {len(plan.sources.tree.entries):,} files"):
        code = bundle.upload(open_store(plan.stack.store_url()), plan.sources.tree)
    return replace(plan, frozen=(code, _git_commit(plan.sources.tree.root)))


def _name_taken(journal: Journal) -> UsageError:
    run, closed = journal.run, journal.history.stint.closed
    way = f"Continue it with --resume {run}" if closed else f"Take it over with `tpus watch {run}`"
    return UsageError(f"There is already a run {run}. {way}, or choose another name.")


def _inherited(given: Options, earlier: Spec) -> Options:
    """A resumed run keeps whatever is not given anew."""
    return msgspec.structs.replace(
        given,
        command=given.words or tuple(map(unpack, earlier.command)),
        env={name: unpack(value) for name, value in earlier.env.items()} | given.env,
        secrets=tuple(dict.fromkeys([*earlier.secrets, *given.secrets])),
        pip=tuple(dict.fromkeys([*earlier.packages.pip, *given.pip])),
        python=given.python or earlier.packages.python,
        jax=earlier.packages.jax if given.jax is None else given.jax,
        resume_arg=given.resume_arg or earlier.resume_arg,
        max_cost=given.max_cost or (earlier.budget and earlier.budget.usd),
        collect=given.collect or earlier.collect,
        notify=given.notify or earlier.notify,
    )


def _policy(options: Options, earlier: Spec | None) -> Policy:
    given = {
        "preemptions": options.max_preemptions,
        "restarts": options.max_restarts,
        "stalls": options.max_stalls,
        "stall_timeout": options.stall_timeout,
    }
    chosen = {name: value for name, value in given.items() if value is not None}
    return msgspec.structs.replace(earlier.policy if earlier else Policy(), **chosen)


def _budget(usd: float | None, cluster: Cluster) -> Budget | None:
    if usd is None:
        return None
    budget = Budget(usd=usd)
    if cluster.price.source == "catalog":
        from launcher.adapters.google.prices import live_price

        with suppress(UsageError):  # a custom machine type is not in the catalog
            live = live_price(cluster.accelerator, cluster.zone, cluster.spot)
            machines = len(cluster.hosts) if cluster.kind == "gpu" else 1
            budget = Budget(usd=usd, live=(cluster.price, live.hourly * machines) if live and live.hourly else None)
    hourly = budget.rate(cluster.price)
    if hourly is None:
        raise UsageError(f"--max-cost needs a price, and {cluster.accelerator} has none. Set hourlyRate in the stack.")
    lasts = f": about {units.duration(usd / hourly * 3600)}" if hourly else ", so it cannot run out"
    log.info("The budget of %s counts at %s%s.", units.dollars(usd), units.per_hour(hourly), lasts)
    return budget


def _git_commit(root: Path) -> str:
    argv = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(argv, cwd=root, capture_output=True, check=True, timeout=5).stdout.splitlines()
        commit = lines[0].split()[-1].decode()
        return commit[:12] + "-dirty" * any(line[:1] != b"#" for line in lines) if commit.isalnum() else ""
    return ""


def start(plan: LaunchPlan) -> Session:
    """Record the run. Its watcher then starts it. Under --down, a failure on the way tears the stack down."""
    stack, options = plan.stack, plan.options
    if options.start_at and options.start_at > time.time():
        log.info("Waiting until %s. Nothing is created before then.", units.instant(options.start_at))
        while (left := options.start_at - time.time()) > 0:
            time.sleep(min(left, 10))  # a long sleep would not count the time that a laptop is suspended
    since = time.time()
    site = StackSite(stack.project, plan.cluster, current=True) if plan.cluster else None

    def open_on(cluster: Cluster) -> Session:
        greeted = site if site and site.cluster == cluster else None
        return _open(plan, greeted or StackSite(stack.project, cluster, current=True), since)

    try:
        if site:
            site.greet_early(plan.packages(site.cluster.platform).key)
            plan = freeze(plan)
        _close_earlier_run(stack, site)
        if options.up:
            from launcher.workflows import provision

            provision.up(stack)
        preemptions = _policy(options, plan.earlier).preemptions
        return first_contact.persist(stack, site.cluster if site else stack.cluster(), preemptions, open_on)
    except BaseException as error:
        if site:
            site.close()
        if options.down:
            _tear_down_after(stack, error)
        raise


def _tear_down_after(stack: PulumiStack, error: BaseException) -> None:
    """Unless the stack is in someone else's use."""
    from launcher.adapters.engine import Locked
    from launcher.workflows import provision

    if not isinstance(error, Busy | Locked) and active_run(stack) is None:
        log.info("The run did not start, so %s is torn down.", stack.name)
        try:
            provision.down(stack)
        except LauncherError as also:
            raise LauncherError(f"{error}\nThe teardown failed too: {also}") from error


def await_start(session: Session) -> bool:
    """Whether the job has started on every host. If not, the run has ended."""
    session.watcher.watch(done=lambda: bool(session.history.stint.attempts))
    return bool(session.history.stint.attempts)


def _close_earlier_run(stack: PulumiStack, site: StackSite | None) -> None:
    """The stack's last run may have ended unwatched. If it has not ended, the stack is busy."""
    journal = holding(open_store(stack.store_url()), stack.owner)
    if journal is None:
        return
    same = site and site.cluster.lease.id == journal.history.spec.cluster.lease.id
    session = Session(stack.project, journal, site if same else None)
    try:
        if not session.settle(SETTLE_TIMEOUT).stint.closed:
            raise Busy(stack.name, journal.run)
    finally:
        if not same:
            session.site.close()


def _open(plan: LaunchPlan, site: StackSite, since: float) -> Session:
    options, earlier, cluster, store = plan.options, plan.earlier, site.cluster, site.store
    notify.check(cluster.vault, options.notify)
    budget = _budget(options.max_cost, cluster)
    budget = budget and msgspec.structs.replace(budget, shared=plan.shared_budget)
    frozen = freeze(plan).frozen
    assert frozen
    code, commit = frozen
    packages = plan.packages(cluster.platform)
    fleet, answers = site.greet(packages.key)
    try:
        if other := running(answers):
            raise Busy(cluster.stack, other)
        if budget:
            meter.hold_budget(store, cluster, budget, since, time.time())  # set-up is on the bill too
        secrets = {}
        if options.secrets:
            ask = {"vault": cluster.vault, "names": options.secrets}
            secrets = fleet.all("Fetching secrets", lambda link: link.call("secret_versions", 300, **ask), [0])[0]
        known = None if earlier else known_lock(answers)
        spec = Spec(
            run=plan.run,
            id=earlier.id if earlier else os.urandom(8).hex(),
            cluster=cluster,
            since=since,
            command=tuple(map(pack, plan.command)),
            bundle=code,
            packages=packages,
            lock=known or setup.resolve(fleet, cluster, packages, code, earlier),
            env={name: pack(value) for name, value in options.env.items()},
            secrets=secrets,
            resume_arg=options.resume_arg,
            policy=_policy(options, earlier),
            budget=budget,
            down=options.down,
            collect=options.collect,
            notify=options.notify,
            commit=commit,
        )
        journal = open_journal(store, plan.run) if earlier else Journal(store, plan.run)
        session = Session(plan.stack.project, journal, site)
        if (earlier and not journal.history.stint.closed) or not session.watcher.open(spec):
            raise _name_taken(journal)
        return session
    except BaseException as error:
        site.close()
        if budget and not isinstance(error, Busy):
            with suppress(LauncherError):
                if holder(store, cluster.owner) is None:
                    meter.hold_budget(store, cluster, None, since, time.time())
        raise
