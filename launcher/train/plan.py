"""What `train` is going to do, from its options and the project's files."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from launcher.bucket import open_bucket
from launcher.cluster import Cluster
from launcher.common.errors import LauncherError, StackNotUp, UsageError
from launcher.common.phrases import counted
from launcher.common.progress import phase
from launcher.common.user import printable, user_at_computer
from launcher.cost.budget import budget_of
from launcher.history.claims import holding
from launcher.history.events import Budget, Bundle, Packages, Policy, Spec
from launcher.history.journal import Journal, open_journal
from launcher.host.text import pack
from launcher.machines import traits_of
from launcher.options.command import check_command
from launcher.options.merge import Options, check, inherited, with_defaults
from launcher.project import bundle, data, sources
from launcher.project.sources import Sources
from launcher.pulumi.stack import PulumiStack
from launcher.runs import notify
from launcher.runs.session import Session, start_finding_latest_run

SETTLE_TIMEOUT = 30.0  # seconds to wait for the verdict of a job that has just ended


class Uploaded(NamedTuple):
    """What is already in the bucket."""

    code: Bundle
    commit: str
    data: tuple[str, ...]  # as in a Spec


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
    uploaded: Uploaded | None = None
    detach: bool = False  # the command is not going to stay with the run
    latest_run: str | None = None  # the stack's, when the plan was made
    has_history: bool = False  # the run is resumed, or takes the name of one that never started

    @property
    def is_queued(self) -> bool:
        return _is_queued(self.options)

    @property
    def datasets(self) -> list[data.Dataset]:
        return data.named(self.options.data, (self.options.sync or self.stack.project.root).resolve())

    @property
    def policy(self) -> Policy:
        return Policy(**self.options.stored_in("policy"))

    def packages(self, platform: str) -> Packages:
        origin = self.sources or self.earlier
        assert origin
        return sources.for_platform(origin.packages, platform)


def _is_queued(options: Options) -> bool:
    return bool(options.queue or options.start_at)


def plan(stack: PulumiStack, given: Options, detach: bool = False) -> LaunchPlan:
    project, earlier, has_history = stack.project, None, bool(given.resume)
    check(given)
    cluster = latest_run = None
    if not (given.up or _is_queued(given)):
        find_latest_run, cluster = start_finding_latest_run(stack), _machines_that_are_up(stack)
        latest_run = find_latest_run(open_bucket(cluster.store), cluster.owner)
    bucket = open_bucket(cluster.store if cluster else stack.bucket_url())
    if given.resume:
        with Session(project, open_journal(bucket, given.resume)) as session:
            if not session.settle(SETTLE_TIMEOUT).submission.closed:
                raise UsageError(f"Run {given.resume} has not ended. Take it over with: tpus watch {given.resume}")
        earlier = session.history.spec
        options = inherited(given, earlier, project.root)
    else:
        options = check(with_defaults(given, project.root))
        if options.name:
            if not (taken := Journal(bucket, options.name)).refresh().is_name_free:
                raise name_taken(taken)
            has_history = bool(taken.history.events)
    if options.up:
        project.check_program()
    if cluster is None:
        _check_secrets(stack, options)
    new_code = earlier is None or given.syncs_on_resume()
    gathered = sources.gather(project, options) if new_code else None
    run = options.resume or options.name or time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex()
    command = gathered.command if gathered else options.words
    check_command(command, options.resume_arg)
    kept = Uploaded(earlier.bundle, earlier.commit, earlier.data) if earlier and not gathered else None
    planned = LaunchPlan(
        stack, options, run, command, gathered, earlier, cluster, kept, detach or options.queue, latest_run, has_history
    )
    if options.data:
        can_mount = cluster.mount_bucket if cluster else getattr(stack.config(), "mount_bucket", None) is not False
        data.check(planned.datasets, bucket.url, can_mount or not bucket.url.startswith("gs://"))
    return planned


def advice_on(other_run: str) -> str:
    return (
        f"Add --queue to run after it, follow it with `tpus watch {other_run}`, "
        f"or stop it with `tpus kill {other_run}`."
    )


def _machines_that_are_up(stack: PulumiStack) -> Cluster:
    try:
        return stack.cluster()
    except StackNotUp as error:
        journal = holding(open_bucket(stack.bucket_url()), stack.owner)
        if journal and journal.history.submission.awaits_up:
            raise UsageError(
                f"Run {journal.run} is waiting for the machines of {stack.name}. " + advice_on(journal.run)
            ) from error
        raise


def _check_secrets(stack: PulumiStack, options: Options) -> None:
    """Hosts check secrets too, but only once they bill. A user who may not look secrets up has to wait for that."""
    if options.secrets or options.notify:
        from launcher.stacks.secrets import open_secret_store

        secret_store = open_secret_store(stack.project, stack.reference)
        notify.checked_urls(secret_store.address, options.notify)
        for name in options.secrets:
            try:
                found = secret_store.find(name)
            except LauncherError:
                continue
            if found is None or found.version is None:
                raise UsageError(f"Secret {name} has no value. Set it with: tpus secrets set {name} -s {stack.name}")


def spec_of(plan: LaunchPlan, cluster: Cluster, since: float, budget: Budget | None) -> Spec:
    """Once the code is uploaded."""
    options, earlier = plan.options, plan.earlier
    assert plan.uploaded
    (code, commit, datasets), wanted = plan.uploaded, plan.packages(traits_of(cluster).platform)
    return Spec(
        run=plan.run,
        id=earlier.id if earlier else os.urandom(8).hex(),
        cluster=cluster,
        since=since,
        command=tuple(map(pack, plan.command)),
        bundle=code,
        packages=wanted,
        lock=earlier.lock if earlier and earlier.packages == wanted else "",
        env={name: pack(value) for name, value in options.env.items()},
        secrets=dict.fromkeys(options.secrets, ""),
        data=datasets,
        setup=options.setup,
        resume_arg=options.resume_arg,
        policy=plan.policy,
        budget=budget,
        up=options.up and not plan.is_queued,
        down=options.down,
        collect=options.collect,
        notify=options.notify,
        commit=commit,
        started_by=user_at_computer(),
        project=printable(str(plan.stack.project.root)),
    )


def budget_for(usd: float | None, cluster: Cluster) -> Budget | None:
    if not usd:
        return None
    from launcher.machines.live_prices import live_hourly

    return budget_of(usd, cluster, live_hourly(cluster))


def upload_code(plan: LaunchPlan) -> LaunchPlan:
    """Put the code and data in the bucket, unless they are there. Runs made from the plan later all get the same."""
    if plan.uploaded or not plan.sources:
        return plan
    bucket, tree = open_bucket(plan.stack.bucket_url()), plan.sources.tree
    with phase(f"Syncing {counted(len(tree.entries), 'file')}"):
        code = bundle.upload(bucket, tree)
    datasets = tuple(data.upload(bucket, each) for each in plan.datasets)
    return replace(plan, uploaded=Uploaded(code, _git_commit(tree.root), datasets))


def name_taken(journal: Journal) -> UsageError:
    run, closed = journal.run, journal.history.submission.closed
    way = f"Continue it with --resume {run}" if closed else f"Take it over with `tpus watch {run}`"
    return UsageError(f"There is already a run {run}. {way}, or choose another name.")


def _git_commit(root: Path) -> str:
    argv = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(argv, cwd=root, capture_output=True, check=True, timeout=5).stdout.splitlines()
        commit, is_dirty = lines[0].split()[-1].decode(), any(line[:1] != b"#" for line in lines)
        if commit.isalnum():  # before the first commit, it is "(initial)"
            return f"{commit[:12]}-dirty" if is_dirty else commit[:12]
    return ""
