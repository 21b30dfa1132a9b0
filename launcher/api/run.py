"""A handle on one run."""

import codecs
import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TextIO

from launcher.api.arguments import consent, optional_path
from launcher.common.errors import LauncherError
from launcher.cost.types import CostReport, RunReport
from launcher.options.declared import (
    Duration,
    StrPath,
)
from launcher.options.values import path, seconds, strings
from launcher.project.root import Project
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
from launcher.runs.ownership import check_may_end
from launcher.runs.session import Session, find_run
from launcher.runs.status import watcher_log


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
        self._project = Project.for_runs(optional_path("project", project))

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
            with showing(session, output):
                closed = session.watcher.watch(timeout=timeout)
            if not closed:
                raise TimeoutError(f"Run {self.name} is still {session.history.state} after {timeout:g} s.")
            return checked(session) if check else follow.result(session.history)

    def kill(self, grace: Duration = cancel.KILL_GRACE, *, force: bool = False) -> Result:
        """Stop it on every host for good: SIGTERM, then SIGKILL after `grace` seconds.

        Someone else's run is ended only with `force`.
        """
        with self._open() as session:
            if not session.history.submission.finished:
                check_may_end(session.history.spec, self._project, consent(force))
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
            return collect.collect(session, patterns, optional_path("into", into), attempt, host)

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
            checkpoint_transfer.plan_download(self._checkpoint_folder(), step, optional_path("into", into))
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


def showing(session: Session, output: TextIO | None) -> AbstractContextManager[object]:
    if output is None:
        return nullcontext()
    return follow.showing_logs(session, _writer(output), follow.attempt_to_show(session.history))


def checked(session: Session) -> Result:
    result = follow.result(session.history)
    if not result.ok:
        raise RunFailed(follow.explanation(session), result)
    return result
