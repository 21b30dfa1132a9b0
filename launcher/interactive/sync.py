"""`sync`: the project as it is now, in a folder on the hosts that belongs to no run.

The changed files travel as an archive on the connection that listed them. rsync would need a second login for every
edit, and cannot tell a file that was edited on a host from one that an earlier sync put there.
"""

import hashlib
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from launcher.cluster import HostChoice
from launcher.common.phrases import files_of_size, named_hosts
from launcher.common.progress import OnProgress
from launcher.common.records import Value
from launcher.host import wire
from launcher.host.files import read_json, write_json
from launcher.interactive.workdir import LISTING_TIMEOUT, byte_counter, connect_and_ask, grouped, readable
from launcher.machines.connect import hosts_of
from launcher.options.merge import Options, check, with_defaults
from launcher.project import bundle, left_out, sources
from launcher.project.tree import Tree, cache_file
from launcher.pulumi.stack import PulumiStack
from launcher.ssh.link import Link
from launcher.ssh.stream import Stream

FOLDER = "~/synced"
CHUNK = 256 << 10  # bytes


class Synced(Value, frozen=True, kw_only=True):
    host: int
    sent: int  # files
    bytes: int
    removed: tuple[str, ...]
    set_aside: tuple[str, ...] = ()  # what had been changed on the host, and was in the way
    aside_folder: str = ""


class SyncResult(Value, frozen=True, kw_only=True):
    root: str
    folder: str = FOLDER
    hosts: tuple[Synced, ...]

    def steps(self) -> list[str]:
        lines = []
        for (sent, size, removed), hosts in grouped({h.host: (h.sent, h.bytes, h.removed) for h in self.hosts}).items():
            where = named_hosts(hosts)
            if sent:
                lines.append(f"send {files_of_size(sent, size)} from {self.root} to {self.folder} on {where}")
            lines += [f"remove {path} on {where}" for path in removed]
        return [*lines, f"make {self.folder} the folder in which exec, repl and debug run"]


class Changes(NamedTuple):
    send: tuple[str, ...]
    remove: list[str]
    forget: list[str]  # no longer synced, but changed on the host, and so left there


def _record_file(stack: PulumiStack) -> Path:
    """Holds the root, digest and tokens of the tree that this computer last synced to the stack."""
    return cache_file("synced", stack.owner)


def _last_sync(stack: PulumiStack) -> dict[str, Any]:
    with suppress(ValueError):
        return read_json(_record_file(stack)) or {}
    return {}


def synced_root(stack: PulumiStack) -> Path:
    return Path(_last_sync(stack).get("root", stack.project.root))


def _changes(
    wanted: Mapping[str, str], there: Mapping[str, str], survey: Mapping[str, Any], spared: set[str] | None
) -> Changes:
    """`spared` is given for --delete. Even without it, a file that left the project is removed as stale code."""
    altered, gone = set(survey["altered"]), there.keys() - wanted.keys()
    remove = gone - altered
    if spared is not None:
        remove |= {path for path in (*survey["extras"], *gone) if path not in wanted and path not in spared}
    send = tuple(path for path in sorted(wanted) if there.get(path) != wanted[path] or path in altered)
    return Changes(send, sorted(remove, reverse=True), sorted(gone - remove))


def _archive(tree: Tree, paths: tuple[str, ...]) -> bytes:
    buffer = io.BytesIO()
    bundle.write_archive(buffer, {path: tree.entries[path] for path in paths})
    return buffer.getvalue()


def sync(
    stack: PulumiStack,
    root: Path | None = None,
    *,
    hosts: HostChoice = None,
    delete: bool = False,
    max_sync_mb: float | None = None,
    on_progress: OnProgress | None = None,
    dry_run: bool = False,
) -> SyncResult:
    """Send what `train` would. `delete` also removes what only the hosts have, unless the ignore rules cover it."""
    options = check(with_defaults(Options(sync=root, max_sync_mb=max_sync_mb), stack.project.root))
    tree, cluster, last = sources.files(stack.project, options)[1], stack.cluster(), _last_sync(stack)
    wanted, chosen = {path: entry.token for path, entry in tree.entries.items()}, hosts_of(cluster, hosts)
    digest = hashlib.sha256(json.dumps(wanted, sort_keys=True).encode()).hexdigest()[:24]
    fleet, surveys = connect_and_ask(
        cluster, chosen, "Listing", "mirror.survey", LISTING_TIMEOUT, known=last.get("tree"), extras=delete
    )
    there = {host: last["tokens"] if each["tokens"] is None else each["tokens"] for host, each in surveys.items()}
    spared = None
    if delete:
        on_hosts = {path for host, survey in surveys.items() for path in (*survey["extras"], *there[host])}
        spared = left_out.excluded(tree.root, on_hosts - wanted.keys())
    changes = {host: _changes(wanted, there[host], survey, spared) for host, survey in surveys.items()}
    sizes = {host: sum(tree.entries[path].size for path in each.send) for host, each in changes.items()}
    # Hosts nearly always need the same files, and then share one archive.
    archives = {} if dry_run else {send: _archive(tree, send) for send in {each.send for each in changes.values()}}
    count = byte_counter(sum(len(archives.get(each.send, b"")) for each in changes.values()), on_progress)

    def update(link: Link) -> list[Any]:
        send, remove, forget = changes[link.index]
        request = {"before": surveys[link.index]["tree"], "tree": digest, "remove": remove, "forget": forget}
        stream = Stream(link, "mirror.update", tokens={path: wanted[path] for path in send}, **request)
        archive = io.BytesIO(archives[send])
        while chunk := archive.read(CHUNK):
            stream.send(wire.STDIN, chunk)
            count(len(chunk))
        stream.send(wire.STDIN)
        return json.loads(stream.result())

    with fleet:
        answers = [[[], ""]] * len(chosen) if dry_run else fleet.all("Syncing", update, chosen)
    if not dry_run and (last.get("tree"), last.get("root")) != (digest, str(tree.root)):
        write_json(_record_file(stack), {"tree": digest, "root": str(tree.root), "tokens": wanted})
    done = (
        Synced(
            host=host,
            sent=len(changes[host].send),
            bytes=sizes[host],
            removed=tuple(map(readable, sorted(changes[host].remove))),
            set_aside=tuple(map(readable, kept)),
            aside_folder=aside if kept else "",
        )
        for host, (kept, aside) in zip(chosen, answers, strict=True)
    )
    return SyncResult(root=str(tree.root), hosts=tuple(done))
