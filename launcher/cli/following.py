"""What `train`, `watch` and `wait` share: following a run to its end, and Ctrl-C."""

import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NoReturn

import typer

from launcher.cli.output import INTERRUPTED, note, print_json
from launcher.cli.printer import Printer
from launcher.common.errors import LauncherError
from launcher.common.units import per_hour
from launcher.host.limits import SAVE_MARGIN
from launcher.runs import cancel, follow
from launcher.runs.logs import Piece
from launcher.runs.session import Session
from launcher.runs.status import watcher_of

_shown_to_end: set[tuple[int, int]] = set()  # the attempt and host of each log that this command has followed


def printer_for(hosts: str | None) -> Callable[[Piece], None]:
    printer = Printer(prefixed=hosts is not None and not hosts.strip().isdecimal())
    last: list[Piece] = []

    def show(piece: Piece) -> None:
        if last and hosts is None and piece.attempt == last[0].attempt and piece.host != last[0].host:
            note(f"Host {piece.host} reports the progress, so its log follows.")
        last[:] = [piece._replace(data=b"")]
        printer.write(piece.host, piece.data)

    return show


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """A cancelled CI job sends SIGTERM, and means what Ctrl-C means."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def outlive_terminal() -> None:
    """Go on in silence if the terminal is closed. That is often a lost connection, and no wish to end the run."""
    shown = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def fall_silent(*_: object) -> None:
        with Path(os.devnull).open("wb") as nowhere:
            for descriptor in shown:
                os.dup2(nowhere.fileno(), descriptor)

    signal.signal(signal.SIGHUP, fall_silent)


def leaving(session: Session) -> None:
    cluster, submission, run = session.driver.cluster, session.history.submission, session.name
    price, watcher = per_hour(cluster.price.hourly), watcher_of(submission)
    if submission.queued:
        lines = [f"Run {run} is queued on {cluster.stack}, whose machines cost {price}."]
    else:
        lines = [f"Run {run} goes on, and {cluster.stack} costs {price}."]
    if watcher:
        lines[0] += f" {watcher.capitalize()} sees it through{', and then tears down' * submission.spec.down}."
        lines.append(f"  Come back:  tpus status, or tpus watch {run}")
    else:
        lines.append(f"  Come back:  tpus watch {run}   (a preempted run is recovered only while it is watched)")
    if submission.spec.collect:
        lines.append(f"  Its files:  {shlex.join(['tpus', 'collect', run, *submission.spec.collect])}")
    note("\n".join([*lines, f"  Stop it:    tpus kill {run}", f"  Tear down:  tpus down -s {cluster.stack}"]))


def logs_of(session: Session, hosts: str | None, lines: int | None) -> AbstractContextManager[object]:
    history = session.history
    first, print_piece = follow.attempt_to_show(history), printer_for(hosts)
    lines = lines if first <= len(history.attempts) else None
    _shown_to_end.clear()

    def show(piece: Piece) -> None:
        print_piece(piece)
        if hosts is None:  # one host at a time, so an earlier one's log was broken off
            _shown_to_end.clear()
        if not piece.data and (lines is None or lines >= follow.TAIL_LINES):
            _shown_to_end.add((piece.attempt, piece.host))

    return follow.showing_logs(session, show, first, hosts, lines)


def _logs_just_seen() -> set[tuple[int, int]]:
    """Empty where logs and messages go to different places, as in `tpus train > log`."""
    with suppress(OSError, ValueError):
        if os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            return _shown_to_end
    return set()


def see_through(
    session: Session,
    logs: AbstractContextManager[object] | None = None,
    timeout: float | None = None,
    teardown_on_interrupt: bool = False,
) -> None:
    with logs or nullcontext():
        try:
            session.watcher.watch(timeout=timeout)
        except KeyboardInterrupt:
            if not teardown_on_interrupt:
                note("")
                leaving(session)
                raise typer.Exit(INTERRUPTED) from None
            tear_down(session)


def tear_down(session: Session) -> None:
    """Ctrl-C under --down. The first waits for the save, the second doesn't, the third gives up."""
    for grace, message in (
        (SAVE_MARGIN, "Saving, then tearing down. Ctrl-C again skips the save."),
        (0, "Tearing down."),
    ):
        note(f"\n{message}")
        try:
            cancel.request(session, grace)
            session.watcher.watch()
        except KeyboardInterrupt:
            continue
        return
    stack = session.driver.cluster.stack
    note(f"\nThe teardown is unfinished, so {stack} may still be billing. Finish it with: tpus down -s {stack}")
    raise typer.Exit(INTERRUPTED)


def conclude(session: Session, as_json: bool = False, into: Path | None = None, collecting: bool = True) -> NoReturn:
    """Fetch what the run asked for, say how it came out, and exit with its status."""
    result, submission = follow.result(session.history), session.history.submission
    code, explanation = result.exit_code, follow.explanation(session, _logs_just_seen())
    if collecting and submission.to_collect:
        from launcher.runs.collect import collect

        try:
            collect(session, submission.to_collect, into)
        except LauncherError as error:
            note(f"Error: {error}")
            code = code or 1
    note(explanation)
    cluster = session.driver.cluster
    if (
        submission.closed
        and not submission.closed.released
        and cluster.price.hourly != 0
        and session.driver.observe().billing
    ):
        advice = (
            "Other runs are queued" if session.driver.queue.entries() else f"To end it: tpus down -s {cluster.stack}"
        )
        note(f"{cluster.stack} is still up, at {per_hour(cluster.price.hourly)}. {advice}")
    if as_json:
        print_json(result)
    raise typer.Exit(code)
