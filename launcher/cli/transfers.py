"""Commands that move files between this computer and the hosts."""

from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.cli.options import DryRun, Hosts, In, Json, MaxSync, StackName, open_stack
from launcher.cli.output import note, print_json, print_plan, printable
from launcher.cli.progress_bar import progress_bar
from launcher.common.errors import LauncherError, UsageError
from launcher.common.phrases import files_of_size, named_hosts, shortened


def copy(
    paths: Annotated[
        list[str], typer.Argument(metavar="SOURCE... TARGET", help="A path on the hosts starts with a colon.")
    ],
    stack: StackName = None,
    host: Hosts = None,
    folder: In = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Copy files and folders between this computer, the hosts and gs://. Several hosts' files go into TARGET/host-N.

    A relative path on the hosts starts at the folder in which `exec` runs.

    \b
    Examples:
      tpus copy vocab.json data :~/inputs/
      tpus copy gs://my-bucket/weights :~/inputs/
      tpus copy --host 0 ':~/outputs/*.png' plots/
    """
    from launcher.interactive import copy as workflow

    *sources, target = paths
    upward = target.startswith(":")
    places = [(path.startswith(":"), workflow.is_url(path)) for path in paths]
    if len(set(places[:-1])) != 1 or places[0] == places[-1]:
        raise UsageError(
            "Start either the target or all sources with a colon, which marks a path on the hosts, or with gs://:"
            " `tpus copy FILE :PATH`, or `tpus copy :PATH FOLDER`. Choose hosts with --host."
        )
    with progress_bar("Copying") as progress:
        options: dict[str, Any] = {"hosts": host, "folder": folder, "on_progress": progress, "dry_run": dry_run}
        if upward:
            result = workflow.upload(open_stack(stack), sources, target[1:], **options)
        elif sources[0].startswith(":"):
            result = workflow.download(open_stack(stack), [source[1:] for source in sources], target, **options)
        else:
            result = workflow.with_bucket(sources, target, dry_run)
    if as_json:
        print_json(result)
    elif dry_run:
        print_plan(f"copy {step}" for step in result.steps())
    else:
        print(printable("\n".join(f"Copied {step}" for step in result.steps())))
    if result.missing:
        raise LauncherError("\n  ".join(["Not everything is there. Choose hosts with --host.", *result.missing]))


def sync(
    source: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Default: the project.")] = None,
    stack: StackName = None,
    host: Hosts = None,
    delete: Annotated[bool, typer.Option("--delete", help="Also remove files that were made on the hosts.")] = False,
    max_sync_mb: MaxSync = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Send the project to ~/synced on the hosts, where `exec`, `repl` and `debug` then run. No run is touched.

    It sends what `train` would, and only what has changed. --delete spares what the ignore rules cover.

    \b
    Example:
      tpus sync && tpus exec -- python -m pytest
    """
    from launcher.interactive import sync as workflow
    from launcher.interactive.workdir import grouped

    if source and not source.is_dir():
        raise UsageError(f"{source} is not a folder. To send single files, use: tpus copy {source} :")
    chosen = open_stack(stack)
    with progress_bar("Syncing") as progress:
        result = workflow.sync(
            chosen, source, hosts=host, delete=delete, max_sync_mb=max_sync_mb, on_progress=progress, dry_run=dry_run
        )
    if as_json:
        return print_json(result)
    if dry_run:
        return print_plan(result.steps())
    for (sent, count, removed), hosts in grouped({h.host: (h.sent, h.bytes, h.removed) for h in result.hosts}).items():
        done = f"sent {files_of_size(sent, count)}, removed {len(removed):,}"
        print(f"{result.folder} on {named_hosts(hosts)}: {done if sent or removed else 'already up to date'}")
    for each in result.hosts:
        if each.set_aside:
            names = shortened(each.set_aside, 5)
            note(f"Warning: Host {each.host} had its own version of {names}. That is now in {each.aside_folder}.")
