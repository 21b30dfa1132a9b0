"""Commands that act on one run."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import (
    Attempt,
    DryRun,
    Hosts,
    Json,
    RunName,
    StackName,
    consent,
    duration_option,
    open_project,
    open_run,
)
from launcher.cli.output import note, print_json, print_plan, printable
from launcher.common.errors import UsageError

Lines = Annotated[int | None, typer.Option("--lines", "-n", metavar="N", min=0, help="Start this far from the end.")]


def logs(
    name: RunName = None,
    stack: StackName = None,
    host: Hosts = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep showing it, also through a recovery.")] = False,
    lines: Lines = None,
    attempt: Attempt = None,
    watcher: Annotated[bool, typer.Option("--watcher", help="Show the cloud watcher's log of the run.")] = False,
) -> None:
    """Show a run's log: by default its latest attempt, on the host that reports progress.

    \b
    Example:
      tpus logs my-run --host all --follow --lines 20
    """
    from launcher.cli.following import printer_for
    from launcher.machines.connect import choose_hosts
    from launcher.runs.follow import showing_logs
    from launcher.runs.logs import choose_attempt, pieces

    if watcher:
        if follow or host or attempt:
            raise UsageError("--watcher shows one log as it is now. Leave --follow, --host and --attempt out.")
        return _print_watcher_log(stack, name, lines)
    with open_run(stack, name) as session:
        waiting = follow and not attempt and not session.settle().attempts and not session.history.submission.finished
        first = 1 if waiting else choose_attempt(session, attempt).number
        choose_hosts(
            host, len(session.driver.cluster.hosts) if waiting else session.history.attempts[first - 1].started.hosts
        )
        show = printer_for(host)
        if follow:
            with showing_logs(session, show, first, host, lines, only=attempt is not None) as shown:
                session.watcher.watch(
                    done=lambda: not shown.is_alive() or session.history.submission.finished is not None, passive=True
                )
        else:
            session.settle()
            for piece in pieces(session, first, host, lines, only=True):
                show(piece)


def _print_watcher_log(stack: str | None, name: str | None, lines: int | None) -> None:
    from launcher.runs.status import watcher_log

    with open_run(stack, name) as session:
        found = printable(watcher_log(session)).splitlines()
    if not found:
        return note(f"The cloud watcher has not watched run {session.name}.")
    print(*found[max(0, len(found) - lines) if lines is not None else 0 :], sep="\n")


def wait(
    name: RunName = None,
    stack: StackName = None,
    timeout: Annotated[
        float | None, duration_option("Give up after 90 or 2h, with status 124. Default: never.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Wait for a run to end, and exit with its status. It recovers the run if nobody else is watching.

    \b
    Example:
      tpus wait my-run --timeout 2h && tpus collect my-run
    """
    from launcher.cli import following

    with open_run(stack, name) as session, following.terminate_as_interrupt():
        following.see_through(session, timeout=timeout)
        following.conclude(session, as_json, collecting=False)


def watch(
    name: RunName = None,
    stack: StackName = None,
    once: Annotated[bool, typer.Option("--once", help="Do what is due and return, as from cron.")] = False,
    host: Hosts = None,
    lines: Lines = 20,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Take a run over: follow it, recover it, and tear down after it if it asked for that.

    Any number of watchers can run, on any computers. Only one of them acts at a time.

    \b
    Examples:
      tpus watch my-run
      tpus watch my-run --once
    """
    from launcher.cli import following
    from launcher.machines.connect import choose_hosts
    from launcher.runs import follow
    from launcher.runs.announce import intention

    with open_run(stack, name) as session, following.terminate_as_interrupt():
        choose_hosts(host, len(session.driver.cluster.hosts))
        if dry_run:
            return print_plan([intention(session.history, session.watcher.next_action())])
        was_closed = session.history.submission.closed is not None
        if not once:
            following.see_through(session, None if as_json else following.logs_of(session, host, lines))
        elif not session.watcher.catch_up():
            return print_json(follow.result(session.history)) if as_json else note(follow.explanation(session))
        following.conclude(session, as_json, collecting=not (once and was_closed))


def kill(
    name: RunName = None,
    stack: StackName = None,
    grace: Annotated[float, duration_option("Time to save, between SIGTERM and SIGKILL.")] = 30,
    force: Annotated[bool, typer.Option("--force", help="End someone else's run without asking.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Stop a run on every host for good, or take it out of the queue. The machines stay, unless it has --down.

    \b
    Example:
      tpus kill my-run --grace 5m
    """
    from launcher.runs import cancel
    from launcher.runs.ownership import check_may_end

    with open_run(stack, name) as session:
        if dry_run:
            return print_plan(cancel.steps(session, grace))
        ended = session.history.submission.finished
        if not ended:
            check_may_end(session.history.spec, session.project, consent(force))
        finished = cancel.cancel(session, grace)
        return note(f"Run {session.name} {'had already ended' if ended else 'has ended'}: {finished.verdict.value}.")


def collect(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME] [PATTERN]...", help="A run, then patterns such as '*.json'. Default: all outputs."
        ),
    ] = None,
    stack: StackName = None,
    into: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: collected/NAME.")] = None,
    host: Hosts = None,
    attempt: Attempt = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Fetch files from a run's output folder, and new files from its working folder.

    A file that differs between hosts goes under host-N/. It works after the hosts are gone.

    \b
    Example:
      tpus collect my-run '*.jsonl' plots --into results
    """
    from launcher.runs import collect

    session, patterns = collect.run_and_patterns(open_project(for_runs=True), stack, words or [])
    with session:
        if dry_run:
            return print_plan(collect.plan(session, patterns, into, attempt, host).steps())
        written = collect.collect(session, patterns, into, attempt, host)
    return print_json(written) if as_json else print(*written, sep="\n")
