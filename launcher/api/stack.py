"""A handle on one stack."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TextIO, Unpack

from launcher.api.arguments import consent, optional_path, past_time, words
from launcher.api.run import Run, checked, showing
from launcher.cluster import Cluster, HostChoice
from launcher.common.errors import LauncherError
from launcher.cost.types import CostReport, RunCost
from launcher.experiments import parameters, rehearse, sweep_plan
from launcher.experiments.results import Rehearsal, SweepResult
from launcher.experiments.sweep import Sweep
from launcher.interactive import access, commands, copy, repl, reset, sync
from launcher.options.declared import (
    Command,
    Duration,
    PackageOptions,
    Strings,
    StrPath,
    SweepOptions,
    Time,
    TrainOptions,
)
from launcher.options.merge import check_from_run, from_keywords
from launcher.options.values import seconds, strings, typed
from launcher.project.root import Project
from launcher.pulumi.stack import PulumiStack
from launcher.runs import (
    collect,
    costs,
    follow,
    report,
)
from launcher.runs.session import find_run
from launcher.ssh.forward import Forward
from launcher.stacks import plan, preflight, secrets, setup, verify
from launcher.stacks.change import preempt_hosts, scale_stack, start_machines, stop_machines
from launcher.stacks.down import take_down
from launcher.stacks.status import StackStatus, status
from launcher.stacks.up import up_base_or_compute
from launcher.storage import clean, usage
from launcher.storage import plan as clean_plan
from launcher.train import lifetime
from launcher.train import plan as launch_plan


class Stack:
    """A Pulumi stack of the project. Making the handle creates nothing."""

    def __init__(self, name: str | None = None, *, project: StrPath | None = None) -> None:
        """By default Pulumi's selected stack, else the only one that is up. `project` is a folder in the project."""
        self._project = Project.find(optional_path("project", project))
        self._stack = PulumiStack.select(self._project, name, fresh=True)
        self.name = self._stack.name

    def __repr__(self) -> str:
        return f"Stack({self.name!r})"

    # Machines

    @contextmanager
    def provisioned(self) -> Iterator[Self]:
        """`up` now, and `down` on any exit: an error, also in `up` itself, Ctrl-C, SIGTERM or SIGHUP."""
        with lifetime.provisioned(self._stack):
            yield self

    def up(self, *, force: bool = False) -> None:
        """`force` replaces machines even where their files fail to save."""
        up_base_or_compute(self._stack, consent(force))

    def down(self, *, force: bool = False) -> None:
        """A running job gets time to save. It raises unless the cloud confirms that no machine is left.

        Here and in `stop` and `scale`, `force` ends someone else's run, and gives up files that fail to save.
        """
        take_down(self._stack, consent(force))

    def stop(self, *, force: bool = False) -> None:
        stop_machines(self._stack, consent(force))

    def start(self) -> None:
        start_machines(self._stack)

    def scale(
        self,
        accelerator: str,
        *,
        hosts: int | None = None,
        zones: Strings = (),
        stop: bool = False,
        force: bool = False,
    ) -> None:
        scale_stack(self._stack, accelerator, hosts, strings("zones", zones), stop, consent(force))

    def preempt(self, hosts: HostChoice = None, *, notice: Duration = 0, slice: int | None = None) -> None:
        """For a local stack."""
        preempt_hosts(self._stack, hosts, seconds("notice", notice), slice)

    def cluster(self) -> Cluster:
        """What the last `up` made: hosts, bucket and price."""
        return self._stack.cluster()

    def status(self) -> StackStatus:
        return status(self._stack)

    def plan(self) -> plan.Plan:
        """What `up` would change and cost."""
        return plan.plan(self._stack)

    def preflight(self) -> list[preflight.Check]:
        return preflight.preflight(self._project, self._stack)

    def setup(self, *, from_run: str | None = None, **options: Unpack[PackageOptions]) -> setup.SetupResult:
        chosen = from_keywords((), options, PackageOptions)
        check_from_run(from_run, chosen)
        return setup.setup(self._stack, chosen, from_run)

    def verify(self, **options: Unpack[PackageOptions]) -> list[verify.Check]:
        """It raises if a check fails."""
        checks = verify.verify(self._stack, from_keywords((), options, PackageOptions))
        if failed := [f"{each.name}: {each.detail}" for each in checks if not each.ok]:
            raise LauncherError(f"{self.name} failed its checks. {'; '.join(failed)}.")
        return checks

    def set_secret(self, name: str, value: str | bytes) -> None:
        secret_store = secrets.open_secret_store(self._project, self._stack.reference)
        secrets.set_secret(secret_store, name, value.encode() if isinstance(value, str) else value)

    def delete_secret(self, name: str) -> None:
        secrets.delete_secret(secrets.open_secret_store(self._project, self._stack.reference), name)

    # Runs

    def train(
        self,
        command: Command | None = None,
        *,
        detach: bool = False,
        check: bool = True,
        output: TextIO | None = None,
        **options: Unpack[TrainOptions],
    ) -> Run:
        """Run a command, by default the built-in trainer, on every host, and see it through preemptions.

        With `check` it raises RunFailed unless the run succeeds. With `detach` it returns once the job has started,
        and with `queue` at once. The cloud watcher then takes over.
        """
        chosen = from_keywords(words(command), options, TrainOptions)
        planned = launch_plan.plan(self._stack, chosen, typed("detach", detach, bool))
        with lifetime.started(planned) as session:
            if not (planned.detach and session.history.submission.is_under_way):
                with showing(session, output):
                    session.watcher.watch()
                try:
                    if patterns := session.history.submission.to_collect:
                        collect.collect(session, patterns, chosen.into)
                except LauncherError:
                    if follow.result(session.history).ok:  # else the failure is the news
                        raise
                if check:
                    checked(session)
        return self._run(session.name)

    def _run(self, name: str) -> Run:
        return Run(name, stack=self._stack.reference, project=self._project.pulumi_dir)

    def run(self, name: str | None = None) -> Run:
        """A run that exists: by default the stack's latest."""
        with find_run(self._project, self._stack.reference, name) as session:
            return self._run(session.name)

    def runs(self, since: Time | None = None) -> list[RunCost]:
        return report.runs(self._project, self._stack.reference, past_time(since))

    def cost(self, since: Time | None = None) -> CostReport:
        return costs.cost(self._project, self._stack.reference, past_time(since))

    def storage(self) -> usage.StorageReport:
        """What the stack's bucket holds and costs, by run. It lists every object."""
        return usage.storage(self._project, self._stack.reference)

    def clean(
        self,
        *runs: str,
        older_than: Duration | None = None,
        rehearsals: bool = False,
        keep_checkpoints: int | None = None,
        everything: bool = False,
        min_age: Duration = clean_plan.MIN_AGE,
        dry_run: bool = False,
    ) -> clean.CleanResult:
        """Remove the chosen runs or their older checkpoints, and what nothing refers to. It does not ask.

        `everything` is the command's --all. With `dry_run` it only returns what would go.
        """
        choice = clean_plan.Choice(
            runs=strings("runs", runs),
            older_than=None if older_than is None else seconds("older_than", older_than),
            rehearsals=typed("rehearsals", rehearsals, bool),
            keep_checkpoints=typed("keep_checkpoints", keep_checkpoints, int | None),
            everything=typed("everything", everything, bool),
            min_age=seconds("min_age", min_age),
        )
        planned = clean_plan.plan(self._project, self._stack.reference, choice)
        return clean.preview(planned) if typed("dry_run", dry_run, bool) else clean.clean(planned)

    def sweep(
        self,
        command: Command | None = None,
        *,
        grid: Mapping[str, Sequence[object]] | None = None,
        sets: Sequence[Mapping[str, object]] = (),
        copies: int = 1,
        in_place: bool = False,
        detach: bool = False,
        **options: Unpack[SweepOptions],
    ) -> SweepResult:
        """A run for each of `sets` with each combination in `grid`, on temporary copies. See the result's `ok`.

        `in_place` uses this stack, which is up. With `detach` it returns once the runs are queued.
        """
        axes = typed("grid", grid or {}, dict[str, object])
        combined = parameters.combine(typed("sets", sets, list[dict[str, object]]), list(axes.items()))
        chosen = from_keywords(words(command), options, SweepOptions)
        switches = typed("in_place", in_place, bool), typed("detach", detach, bool)
        return Sweep(sweep_plan.plan(self._stack, combined, typed("copies", copies, int), chosen, *switches)).run()

    def rehearse(
        self,
        command: Command | None = None,
        *,
        hosts: int | None = None,
        notice: Duration = 0,
        compare: Strings = (),
        ignore: Strings = (),
        **options: Unpack[SweepOptions],
    ) -> Rehearsal:
        """Run it unbroken and preempted, on a temporary copy of this local stack. See the result's `ok`.

        So that one set of options can serve `train` too, it accepts and ignores those that only a real run needs:
        `max_preemptions`, `max_cost`, `collect`, `into` and `notify`.
        """
        chosen = from_keywords(words(command), options, SweepOptions)
        patterns = strings("compare", compare), strings("ignore", ignore)
        return rehearse.rehearse(rehearse.plan(self._stack, chosen, hosts, seconds("notice", notice), *patterns))

    # Interactive use

    def exec(
        self, command: Command, *, hosts: HostChoice = None, env: Mapping[str, str] | None = None, check: bool = True
    ) -> commands.ExecResult:
        """Run a command in the job's environment. With `check` it raises unless every host exits 0."""
        result = commands.execute(
            self._stack, words(command), hosts=hosts, env=typed("env", env, dict[str, str] | None)
        )
        if check and result.exit_code:
            said = next(host.stderr for host in result.hosts if host.code != 0)[-2000:].strip()
            raise LauncherError(f"The command failed on {'; '.join(result.failures())}.\n{said}".strip())
        return result

    def upload(self, source: StrPath, target: str = "", *, hosts: HostChoice = None) -> copy.CopyResult:
        return copy.upload(self._stack, [source], os.fspath(target), hosts=hosts)

    def download(self, source: str, target: StrPath = ".", *, hosts: HostChoice = None) -> copy.CopyResult:
        result = copy.download(self._stack, [os.fspath(source)], target, hosts=hosts)
        if result.missing:
            raise LauncherError(" ".join(result.missing))
        return result

    def sync(self, root: StrPath | None = None, *, hosts: HostChoice = None, delete: bool = False) -> sync.SyncResult:
        return sync.sync(self._stack, optional_path("root", root), hosts=hosts, delete=delete)

    def tunnel(self, remote: int, local: int | None = None, *, host: int | None = None) -> Forward:
        """A context manager, whose `port` on this computer leads to `remote` on the host."""
        return access.tunnel(self._stack, remote, local, host=host)

    def ssh_config(self) -> Path:
        """A file for `ssh -F`, with an entry for every host."""
        return access.ssh_config(self._stack)

    def repl(self, *, hosts: HostChoice = None) -> repl.Repl:
        """A context manager, whose `run(source)` runs Python statements on every host."""
        return repl.Repl(self._stack, hosts=hosts)

    def reset(self, *, hosts: HostChoice = None, confirm: Callable[[str], bool] = lambda _: False) -> reset.ResetResult:
        """Free the accelerators. A live run, or a process that is not ours, ends only if `confirm` says yes."""
        return reset.reset(self._stack, hosts, confirm=confirm)
