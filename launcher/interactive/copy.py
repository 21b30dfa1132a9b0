"""`copy`: files and folders to the hosts or from them, with rsync, and to or from gs://."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from launcher.bucket import open_bucket
from launcher.cluster import HostChoice
from launcher.common.errors import LauncherError, UsageError
from launcher.common.phrases import files_of_size, named_hosts, shortened
from launcher.common.progress import OnProgress, phase
from launcher.common.records import Value
from launcher.host import bucket_copy, transfer
from launcher.host.errors import HostError
from launcher.interactive.workdir import (
    LISTING_TIMEOUT,
    Folder,
    byte_counter,
    check_folder,
    connect_and_ask,
    grouped,
    readable,
)
from launcher.machines.connect import connect, hosts_of
from launcher.pulumi.stack import PulumiStack
from launcher.ssh import openssh, rsync
from launcher.ssh.link import Link
from launcher.ssh.stream import ask

BUCKET_TIMEOUT = 24 * 3600.0  # seconds


class Copied(Value, frozen=True, kw_only=True):
    host: int | None  # None for this computer, in a copy to or from gs://
    sources: tuple[str, ...]
    targets: tuple[str, ...]  # where each source now is
    files: int
    bytes: int


class CopyResult(Value, frozen=True, kw_only=True):
    upload: bool
    hosts: tuple[Copied, ...]
    missing: tuple[str, ...] = ()  # what some hosts lack; the rest was copied all the same

    def steps(self) -> list[str]:
        """Hosts that do alike share a line."""
        lines = {}
        for each in self.hosts:
            amount = files_of_size(each.files, each.bytes)
            if each.host is None:
                return [f"{amount} to {shortened(each.targets, 3)}"]
            lines[each.host] = amount, shortened(each.sources, 3), shortened(each.targets, 3)
        if self.upload:
            return [f"{a} to {named_hosts(hosts)}: {targets}" for (a, _, targets), hosts in grouped(lines).items()]
        return [f"{a} from {sources} on host {host} to {targets}" for host, (a, sources, targets) in lines.items()]


def _joined(root: str, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(readable(str(Path(root, name))) for name in names)


def _batches(
    sources: list[transfer.Source], root: str, names: list[str], is_new: bool
) -> Iterator[tuple[list[str], str, list[str]]]:
    """The paths, target and options of one rsync for the files and one for the folders."""
    # To compare checksums, rsync reads every source before it sends any, even if the other side has none of them.
    comparing = ["--no-checksum", "--ignore-times"] if is_new else []
    if files := [source.path for source in sources if not source.is_folder]:
        new_name = names[0] if names[0] != sources[0].name else ""
        yield files, f"{root}/{new_name}", ["--no-relative", "--copy-links", *comparing]
    folders = []
    for source, name in zip(sources, names, strict=True):
        # rsync recreates what follows the /./ in a path, and a last slash makes it follow a link to a folder.
        if source.is_folder and name:
            folders.append(f"{source.path.removesuffix(name)}./{name}/")
        else:  # listed one by one, since rsync would otherwise give the target folder the source's permissions
            folders += [f"{source.path}/./{child}" for child in source.children]
    if len(files) < len(sources):
        yield folders, f"{root}/", ["--recursive", *comparing]


def _root_mode(sources: list[transfer.Source], names: list[str]) -> int:
    """For a target folder that has to be made. A folder that is copied under a new name keeps its permissions."""
    return sources[0].mode & 0o777 | 0o700 if names == [""] else 0o755


def _amounts(sources: list[transfer.Source]) -> dict[str, Any]:
    return {"files": sum(source.files for source in sources), "bytes": sum(source.bytes for source in sources)}


def with_bucket(sources: Sequence[str], target: str, dry_run: bool = False) -> CopyResult:
    """Between this computer and gs://, with the user's own login."""
    is_upload = is_url(target)
    try:
        done = (bucket_copy.store if is_upload else bucket_copy.fetch)(list(sources), target, dry_run, open_bucket)
    except HostError as error:
        raise UsageError(f"Nothing was copied: {error}") from error
    return CopyResult(upload=is_upload, hosts=(msgspec.convert({"host": None, **done}, Copied),))


def is_url(path: str) -> bool:
    return path.startswith("gs://")


def _by_hosts(stack: PulumiStack, hosts: HostChoice, function: str, url: str = "", **request: object) -> CopyResult:
    """Each host talks to the bucket itself. Several that send to a `url` each get a folder there."""
    cluster = stack.cluster()
    if not is_url(cluster.store):
        raise UsageError("Local hosts cannot reach gs://. Copy through a folder on this computer.")
    chosen = hosts_of(cluster, hosts)

    def copy(link: Link) -> Copied:
        own = {"url": f"{url.rstrip('/')}/host-{link.index}/" if len(chosen) > 1 else url} if url else {}
        done = ask(link, f"bucket_copy.{function}", BUCKET_TIMEOUT, **request, **own)
        return msgspec.convert({"host": link.index, **done}, Copied)

    fleet, _ = connect(cluster, lambda link: link.call("inspect"), hosts=chosen)
    with fleet, phase("Copying"):
        return CopyResult(upload=not url, hosts=tuple(fleet.all("Copying", copy, chosen)))


def upload(
    stack: PulumiStack,
    sources: Sequence[str | os.PathLike[str]],
    target: str = "",
    *,
    hosts: HostChoice = None,
    folder: Folder | None = None,
    on_progress: OnProgress | None = None,
    dry_run: bool = False,
) -> CopyResult:
    """A relative `target` starts at the folder in which `exec` runs. Nothing is ignored: the sources were named."""
    check_folder(folder)
    paths = [os.fspath(source) for source in sources]
    if paths and all(map(is_url, paths)):
        return _by_hosts(stack, hosts, "to_host", choice=folder, urls=paths, target=target, dry_run=dry_run)
    if absent := next((path for path in paths if not os.path.exists(path)), None):  # noqa: PTH110 - Path("") is "."
        raise UsageError(f"{absent} does not exist on this computer. A path on the hosts starts with a colon.")
    if not paths or not all(paths):
        raise UsageError("A source is empty. Name a file or a folder.")
    try:
        described = [transfer.describe(path) for path in paths]
        transfer.check_names(described)
    except HostError as error:
        raise UsageError(f"Nothing was copied: {error}") from error
    program, cluster, amounts = rsync.program(), stack.cluster(), _amounts(described)
    chosen = hosts_of(cluster, hosts)
    fleet, destinations = connect_and_ask(
        cluster, chosen, "Copying", "transfer.plan_upload", choice=folder, sources=described, target=target
    )
    count = byte_counter(amounts["bytes"] * len(chosen), on_progress)

    def send(link: Link) -> None:
        root, names, _, is_new = destinations[link.index]
        make_root = f"--rsync-path=mkdir -p -m {_root_mode(described, names):o} {shlex.quote(root)} && rsync"
        for batch, to, options in _batches(described, root, names, is_new):
            runner.upload(openssh.alias(cluster, link.index), batch, to, [*options, make_root])

    with fleet, rsync.Rsync(program, openssh.write_config(cluster, fleet), count) as runner:
        if not dry_run:
            fleet.all("Copying", send, chosen)
    copied = (
        Copied(host=host, sources=tuple(map(readable, paths)), targets=_joined(shown, names), **amounts)
        for host, (_, names, shown, _) in destinations.items()
    )
    return CopyResult(upload=True, hosts=tuple(copied))


def download(
    stack: PulumiStack,
    sources: Sequence[str],
    target: str | os.PathLike[str] = ".",
    *,
    hosts: HostChoice = None,
    folder: Folder | None = None,
    on_progress: OnProgress | None = None,
    dry_run: bool = False,
) -> CopyResult:
    """Sources may be patterns. With several hosts, `target` is a folder that gets host-N/ for each."""
    check_folder(folder)
    if is_url(url := os.fspath(target)):
        return _by_hosts(stack, hosts, "from_host", url, choice=folder, patterns=list(sources), dry_run=dry_run)
    program, cluster, target = rsync.program(), stack.cluster(), os.fspath(target)
    chosen = hosts_of(cluster, hosts)
    if not target or (len(chosen) > 1 and Path(target).is_file()):
        raise UsageError(f"Several hosts need a folder to copy into, and {target!r} is none. Or choose with --host N.")
    fleet, listings = connect_and_ask(
        cluster, chosen, "Listing", "transfer.plan_download", LISTING_TIMEOUT, choice=folder, patterns=list(sources)
    )
    fleet.close()
    absent = grouped({host: tuple(listing["missing"]) for host, listing in listings.items() if listing["missing"]})
    missing = tuple(readable(f"{named_hosts(hosts)}: no {shortened(paths, 3)}") for paths, hosts in absent.items())
    found = {host: [transfer.Source(*row) for row in listing["sources"]] for host, listing in listings.items()}
    found = {host: matches for host, matches in found.items() if matches}
    if not found:
        hint = "A relative path starts at the folder in which exec runs, and :~/ at the home folder."
        raise LauncherError("\n  ".join(["There is nothing to copy.", *missing]) + f"\n{hint}")
    destinations = {}
    for host, matches in found.items():
        try:
            transfer.check_names(matches)
            destinations[host] = transfer.destination(matches, f"{target}/host-{host}/" if len(chosen) > 1 else target)
        except HostError as error:
            raise UsageError(f"Nothing was copied: {error}") from error
        if len(chosen) > 1 and Path(destinations[host][0]).is_symlink():
            raise UsageError(f"{destinations[host][0]} is a link, which leads out of {target}. Choose another target.")
    count = byte_counter(sum(match.bytes for matches in found.values() for match in matches), on_progress)

    def fetch(link: Link) -> None:
        root, names = destinations[link.index]
        is_new = transfer.is_new(root, names)
        Path(root).mkdir(_root_mode(found[link.index], names), parents=True, exist_ok=True)
        for batch, to, options in _batches(found[link.index], root, names, is_new):
            runner.download(openssh.alias(cluster, link.index), batch, to, options)

    if not dry_run:
        with rsync.Rsync(program, openssh.write_config(cluster, fleet), count) as runner:
            fleet.all("Copying", fetch, found)
    copied = (
        Copied(
            host=host,
            sources=tuple(map(readable, listings[host]["shown"])),
            targets=_joined(*destinations[host]),
            **_amounts(matches),
        )
        for host, matches in found.items()
    )
    return CopyResult(upload=False, hosts=tuple(copied), missing=missing)
