"""The Python API: typed handles over the functions that the command line calls."""

import codecs
import io
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Self, TextIO, Unpack

from launcher.cluster import Cluster, HostChoice
from launcher.common.errors import LauncherError, StackNotUp, Unavailable, UsageError
from launcher.common.units import parse_since
from launcher.cost.types import CostReport, RunCost, RunReport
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
from launcher.options.values import path, seconds, strings, typed
from launcher.project.root import Project
from launcher.pulumi.stack import PulumiStack
from launcher.runs import (
    cancel,
    checkpoint_transfer,
    collect,
    comparison,
    comparison_page,
    costs,
    follow,
    health,
    logs,
    report,
)
from launcher.runs.checkpoint_transfer import CheckpointFolder, Saved
from launcher.runs.follow import Result
from launcher.runs.health import Health
from launcher.runs.ownership import Consent, check_may_end
from launcher.runs.session import Session, find_run
from launcher.runs.status import watcher_log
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

__all__ = ["LauncherError", "Run", "RunFailed", "Stack", "StackNotUp", "Unavailable", "UsageError"]


class Stack:
    """A Pulumi stack of the project. Making the handle creates nothing."""

    def __init__(self, name: str | None = None, *, project: StrPath | None = None) -> None:
        """By default Pulumi's selected stack, else the only one that is up. `project` is a folder in the project."""
        self._project = Project.find(_optional_path("project", project))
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
        up_base_or_compute(self._stack, _consent(force))

    def down(self, *, force: bool = False) -> None:
        """A running job gets time to save. It raises unless the cloud confirms that no machine is left.

        Here and in `stop` and `scale`, `force` ends someone else's run, and gives up files that fail to save.
        """
        take_down(self._stack, _consent(force))

    def stop(self, *, force: bool = False) -> None:
        stop_machines(self._stack, _consent(force))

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
        scale_stack(self._stack, accelerator, hosts, strings("zones", zones), stop, _consent(force))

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
    ) -> "Run":
        """Run a command, by default the built-in trainer, on every host, and see it through preemptions.

        With `check` it raises RunFailed unless the run succeeds. With `detach` it returns once the job has started,
        and with `queue` at once. The cloud watcher then takes over.
        """
        chosen = from_keywords(_words(command), options, TrainOptions)
        planned = launch_plan.plan(self._stack, chosen, typed("detach", detach, bool))
        with lifetime.started(planned) as session:
            if not (planned.detach and session.history.submission.is_under_way):
                with _showing(session, output):
                    session.watcher.watch()
                try:
                    if patterns := session.history.submission.to_collect:
                        collect.collect(session, patterns, chosen.into)
                except LauncherError:
                    if follow.result(session.history).ok:  # else the failure is the news
                        raise
                if check:
                    _checked(session)
        return self._run(session.name)

    def _run(self, name: str) -> "Run":
        return Run(name, stack=self._stack.reference, project=self._project.pulumi_dir)

    def run(self, name: str | None = None) -> "Run":
        """A run that exists: by default the stack's latest."""
        with find_run(self._project, self._stack.reference, name) as session:
            return self._run(session.name)

    def runs(self, since: Time | None = None) -> list[RunCost]:
        return report.runs(self._project, self._stack.reference, _past_time(since))

    def cost(self, since: Time | None = None) -> CostReport:
        return costs.cost(self._project, self._stack.reference, _past_time(since))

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
        chosen = from_keywords(_words(command), options, SweepOptions)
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
        chosen = from_keywords(_words(command), options, SweepOptions)
        patterns = strings("compare", compare), strings("ignore", ignore)
        return rehearse.rehearse(rehearse.plan(self._stack, chosen, hosts, seconds("notice", notice), *patterns))

    # Interactive use

    def exec(
        self, command: Command, *, hosts: HostChoice = None, env: Mapping[str, str] | None = None, check: bool = True
    ) -> commands.ExecResult:
        """Run a command in the job's environment. With `check` it raises unless every host exits 0."""
        result = commands.execute(
            self._stack, _words(command), hosts=hosts, env=typed("env", env, dict[str, str] | None)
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
        return sync.sync(self._stack, _optional_path("root", root), hosts=hosts, delete=delete)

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


class RunFailed(LauncherError):
    """The run ended, and not in success."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result, self.exit_code = result, result.exit_code


class Run:
    """A run in the bucket. The handle holds no connection, and works after the machines are gone."""

    def __init__(self, name: str, *, stack: str | None = None, project: StrPath | None = None) -> None:
        """The name is looked up on first use, so checkpoints can be uploaded for a run that is yet to start."""
        self.name, self._stack = name, stack
        self._project = Project.for_runs(_optional_path("project", project))

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    def _open(self) -> Session:
        return find_run(self._project, self._stack, self.name)

    def result(self) -> Result:
        """How it stands now, without waiting."""
        with self._open() as session:
            return follow.result(session.settle())

    def wait(self, timeout: Duration | None = None, *, check: bool = True, output: TextIO | None = None) -> Result:
        """Watch the run to its end, recovering it after preemptions, and write its log to `output`.

        It raises TimeoutError after `timeout` seconds, and with `check`, RunFailed unless the run succeeded.
        """
        timeout = None if timeout is None else seconds("timeout", timeout)
        with self._open() as session:
            with _showing(session, output):
                closed = session.watcher.watch(timeout=timeout)
            if not closed:
                raise TimeoutError(f"Run {self.name} is still {session.history.state} after {timeout:g} s.")
            return _checked(session) if check else follow.result(session.history)

    def kill(self, grace: Duration = cancel.KILL_GRACE, *, force: bool = False) -> Result:
        """Stop it on every host for good: SIGTERM, then SIGKILL after `grace` seconds.

        Someone else's run is ended only with `force`.
        """
        with self._open() as session:
            if not session.history.submission.finished:
                check_may_end(session.history.spec, self._project, _consent(force))
            cancel.cancel(session, seconds("grace", grace), how="Run.kill")
            return follow.result(session.history)

    def logs(self, *, host: int | None = None, attempt: int | None = None, lines: int | None = None) -> str:
        """One host's log: by default the latest attempt's, on the host that reports progress."""
        text = io.StringIO()
        with self._open() as session:
            session.settle()
            write, number = _writer(text), logs.choose_attempt(session, attempt).number
            for piece in logs.pieces(session, number, host, lines, only=True):
                write(piece)
        return text.getvalue()

    def watcher_log(self) -> str:
        """What the cloud watcher has said of the run."""
        with self._open() as session:
            return watcher_log(session)

    def collect(
        self, *patterns: str, into: StrPath | None = None, host: int | None = None, attempt: int | None = None
    ) -> list[Path]:
        """Fetch the files that match, by default all outputs, into collected/NAME."""
        patterns = strings("patterns", patterns)
        with self._open() as session:
            return collect.collect(session, patterns, _optional_path("into", into), attempt, host)

    def health(self) -> Health:
        with self._open() as session:
            return health.health(session)

    def cost(self) -> CostReport:
        with self._open() as session:
            return costs.cost_of_run(self._project, session.bucket, session.history)

    def report(self, html: StrPath | None = None) -> RunReport:
        """Its attempts, events, loss curves and cost. With `html`, they are also written there as a page."""
        with self._open() as session:
            found = report.report(self._project, session.bucket, session.history)
        if html is not None:
            report.write_page(found, path("html", html))
        return found

    def compare(self, *others: "Run | str", html: StrPath | None = None) -> comparison.Comparison:
        """What differs from the other runs, beside the results. With `html`, also a page with their loss curves."""
        names = strings("others", [each.name if isinstance(each, Run) else each for each in others])
        found = comparison.compare(self._project, self._stack, [self.name, *names])
        if html is not None:
            comparison_page.write(found, path("html", html))
        return found

    def _checkpoint_folder(self, new: bool = False) -> CheckpointFolder:
        return checkpoint_transfer.find(self._project, self._stack, self.name, new)

    def checkpoints(self) -> list[Saved]:
        """The complete ones, oldest first."""
        return checkpoint_transfer.list_checkpoints(self._checkpoint_folder())

    def latest_checkpoint(self) -> Saved | None:
        return checkpoint_transfer.latest(self._checkpoint_folder())

    def download_checkpoint(self, step: int | None = None, *, into: StrPath | None = None) -> Path:
        return checkpoint_transfer.download(
            checkpoint_transfer.plan_download(self._checkpoint_folder(), step, _optional_path("into", into))
        )

    def upload_checkpoint(self, folder: StrPath, step: int | None = None, *, replace: bool = False) -> Saved:
        return checkpoint_transfer.upload(
            checkpoint_transfer.plan_upload(self._checkpoint_folder(new=True), Path(folder), step, replace)
        )


def _writer(output: TextIO) -> Callable[[logs.Piece], None]:
    """Decodes each host's log separately, since a piece of it can end in the middle of a character."""
    decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
        lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    def write(piece: logs.Piece) -> None:
        output.write(decoders[piece.host].decode(piece.data, final=not piece.data))
        output.flush()

    return write


def _showing(session: Session, output: TextIO | None) -> AbstractContextManager[object]:
    if output is None:
        return nullcontext()
    return follow.showing_logs(session, _writer(output), follow.attempt_to_show(session.history))


def _checked(session: Session) -> Result:
    result = follow.result(session.history)
    if not result.ok:
        raise RunFailed(follow.explanation(session), result)
    return result


def _consent(force: bool) -> Consent:
    return Consent(typed("force", force, bool))


def _optional_path(name: str, value: StrPath | None) -> Path | None:
    return None if value is None else path(name, value)


def _past_time(since: Time | None) -> float | None:
    return parse_since(since) if isinstance(since, str) else typed("since", since, float | None)


def _words(command: Command | None) -> tuple[str, ...]:
    """A list of one word is quoted, since a single word is read as a shell line."""
    if command is None:
        return ()
    if isinstance(command, str):
        return (command,)
    if isinstance(command, bytes) or not isinstance(command, Iterable):
        raise UsageError("A command is a list of words, or a string that is a shell line.")
    listed = tuple(os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command)
    return (shlex.quote(listed[0]),) if len(listed) == 1 else listed
