"""Fetching a run's files. They always come through the bucket, so it works with or without the hosts."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from filecmp import cmp
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.common.errors import LauncherError, UsageError
from launcher.common.phrases import counted, files_of_size, shortened
from launcher.common.progress import log, phase
from launcher.history.state import Attempt
from launcher.host import contents, manifests
from launcher.host.patterns import is_loose, matches, matches_any
from launcher.machines.connect import choose_hosts
from launcher.options.merge import check_patterns
from launcher.project.root import Project
from launcher.runs.checkpoints.layouts import MARKER
from launcher.runs.logs import choose_attempt
from launcher.runs.session import Session, find_run
from launcher.ssh.fleet import FleetError
from launcher.ssh.link import Refused

FOLDER = "collected"
TRIES = 3  # a job that is still running can replace a file during its download
PLACES = ("outputs", "work", "checkpoints", "evidence")  # of two files with one name, the earlier place's keeps it


@dataclass(frozen=True)
class Stored:
    parts: Sequence[Sequence[str | int]] | None  # None for a link to a folder, or to nothing
    mode: int = 0o644
    target: str = ""

    @property
    def size(self) -> int:
        return sum(int(size) for _, _, size in self.parts or ())


@dataclass(frozen=True)
class CollectPlan:
    into: Path
    files: dict[str, dict[int, Stored]]  # by path, then by host
    unmatched: list[str]

    def steps(self) -> list[str]:
        return [
            f"download {name} from {counted(len(hosts), 'host')} into {self.into}" for name, hosts in self.files.items()
        ]


def run_and_patterns(project: Project, stack: str | None, words: Sequence[str]) -> tuple[Session, Sequence[str]]:
    """The first word is a run if there is one of that name, and else a pattern."""
    if words:
        with suppress(UsageError):
            return find_run(project, stack, words[0]), words[1:]
    return find_run(project, stack), words


def default_folder(run: str) -> Path:
    """`collected/RUN`, which keeps itself out of git and out of later syncs."""
    return Path(FOLDER, run)


def _leads_out(link: str, target: str) -> bool:
    return os.path.normpath(Path(link).parent / target).startswith(("/", ".."))


def _in_snapshots(session: Session, attempt: Attempt, hosts: Sequence[int]) -> dict[tuple[str, str], dict[int, Stored]]:
    """By place and name, then by host. A copy that a host was given in a recovery counts as its writer's."""
    state = manifests.latest(session.bucket, session.name, attempt.number, attempt.started.hosts)
    found: dict[tuple[str, str], dict[int, Stored]] = defaultdict(dict)
    for files in state.values():
        for path, entry in files.items():
            place, _, name = path.partition("/")
            is_wanted = entry["parts"] is not None or (
                entry["kind"] == "link" and not _leads_out(name, entry["target"])
            )
            if is_wanted and entry["by"][1] in hosts:
                found[place, name][entry["by"][1]] = Stored(entry["parts"], entry["mode"], entry["target"])
    return found


def _plain_files(
    session: Session, attempts: Sequence[Attempt], hosts: Sequence[int]
) -> dict[tuple[str, str], dict[int, Stored]]:
    """The single files in the checkpoint folder, and what these attempts' crashes and stalls left."""
    keys, found = session.journal.keys, defaultdict[tuple[str, str], dict[int, Stored]](dict)
    items = session.bucket.items(keys.checkpoints)
    marked = tuple(item.key.removesuffix(MARKER) for item in items if item.key.endswith(f"/{MARKER}"))
    for item in items:
        if is_loose(name := item.key.removeprefix(keys.checkpoints)) and not item.key.startswith(marked):
            found["checkpoints", name][0] = Stored([[item.key.removeprefix(keys.root), 0, item.size]])
    for attempt in attempts:  # a later attempt's file replaces an earlier one's
        for item in session.bucket.items(prefix := keys.evidence(attempt.number, 0).removesuffix("host-0/")):
            owner, _, name = item.key.removeprefix(prefix + "host-").partition("/")
            if owner.isdecimal() and int(owner) in hosts:
                found["evidence", name][int(owner)] = Stored([[item.key.removeprefix(keys.root), 0, item.size]])
    return found


def plan(
    session: Session,
    patterns: Sequence[str] = (),
    into: Path | None = None,
    attempt: int | None = None,
    hosts: str | int | None = None,
    places: Sequence[str] = PLACES,
) -> CollectPlan:
    """With no patterns, it is the output folder."""
    check_patterns(patterns)
    attempts = [choose_attempt(session, attempt)] if attempt else session.history.attempts
    chosen = choose_hosts(hosts, max((each.started.hosts for each in session.history.attempts), default=0))
    found = _in_snapshots(session, attempts[-1], chosen) if attempts else {}
    if patterns:
        found |= _plain_files(session, attempts, chosen)
    files: dict[str, dict[int, Stored]] = {}
    names = set()
    for place in places if patterns else places[:1]:
        for (where, name), versions in sorted(found.items()):
            if where == place and (not patterns or matches_any(name, patterns)):
                files[f"{place}/{name}" if name in names else name] = dict(sorted(versions.items()))
                names.add(name)
    unmatched = [pattern for pattern in patterns if not any(matches(name, pattern) for name in names)]
    return CollectPlan(into or default_folder(session.name), dict(sorted(files.items())), unmatched)


def refresh(session: Session, patterns: Sequence[str]) -> None:
    """Have hosts that are still there upload what is newer."""
    history = session.history
    released = history.submission.closed and history.submission.closed.released
    end = history.attempts[-1].ended if history.attempts else None
    if history.attempts and not released and (patterns or not (end and end.saved)):
        try:
            with phase("Saving the hosts' files to the bucket"):
                session.driver.save(session.name, history.attempts[-1].number, tuple(patterns), tries=1)
        except FleetError as error:
            if any(isinstance(failure, Refused) for failure in error.failures.values()):
                raise
            log.warning("%s\nOnly what is already in the bucket is collected.", error)


def _make_folder_for(into: Path, name: str) -> None:
    target = into / name
    if not target.parent.resolve().is_relative_to(into.resolve()) or target.name == "..":
        raise LauncherError(f"{name} would be written outside {into}, so it is not collected. Choose an empty folder.")
    target.parent.mkdir(parents=True, exist_ok=True)


def fetch(session: Session, plan: CollectPlan) -> list[Path]:
    """A file that is the same on every host that has it is written once; else each goes under host-N/."""
    if not plan.files:
        return []
    plan.into.mkdir(parents=True, exist_ok=True)
    if plan.into.parent == Path(FOLDER) and not (ignore := plan.into.with_name(".gitignore")).exists():
        ignore.write_text("*\n")
    wanted = {(name, host): each for name, hosts in plan.files.items() for host, each in hosts.items()}
    with (
        phase(f"Downloading {files_of_size(len(wanted), sum(each.size for each in wanted.values()))}"),
        TemporaryDirectory(prefix=".tpus-", dir=plan.into) as scratch,
    ):
        # Paths are plain strings here, since pathlib would take longer over a small file than the disk does.
        copies = {version: f"{scratch}/{number}" for number, version in enumerate(wanted)}
        parts = {copies[version]: each.parts for version, each in wanted.items() if each.parts is not None}
        contents.download(session.bucket, session.journal.keys.root, parts)
        for version, each in wanted.items():
            if each.parts is None:
                Path(copies[version]).symlink_to(each.target)
            else:
                os.chmod(copies[version], each.mode & 0o755 | 0o600)  # noqa: PTH101
        return _put_in_place(plan, copies)


def _put_in_place(plan: CollectPlan, copies: dict[tuple[str, int], str]) -> list[Path]:
    """`copies` are the downloaded files, by name and host."""
    written, checked_folders = [], set[str]()
    for name, hosts in plan.files.items():
        first, *others = paths = [copies[name, host] for host in hosts]
        if all(_is_same(Path(first), Path(other)) for other in others):
            placed = {name: first}
        else:
            placed = {f"host-{host}/{name}": path for host, path in zip(hosts, paths, strict=True)}
        for relative, path in placed.items():
            folder, _, last = relative.rpartition("/")
            if folder not in checked_folders or last == "..":
                _make_folder_for(plan.into, relative)
                checked_folders.add(folder)
            written.append(target := plan.into / relative)
            os.replace(path, target)  # noqa: PTH105
            if any(each.parts is None for each in hosts.values()):
                checked_folders.clear()  # a new link may change where a folder's name leads
    return written


def _is_same(first: Path, other: Path) -> bool:
    if first.is_symlink() or other.is_symlink():
        return first.is_symlink() and other.is_symlink() and first.readlink() == other.readlink()
    return cmp(first, other, shallow=False)


def collect(
    session: Session,
    patterns: Sequence[str] = (),
    into: Path | None = None,
    attempt: int | None = None,
    hosts: str | int | None = None,
) -> list[Path]:
    """Raises if a pattern matches nothing, after fetching what the others match."""
    refresh(session, patterns)
    for left in reversed(range(TRIES)):
        chosen = plan(session, patterns, into, attempt, hosts)
        try:
            written = fetch(session, chosen)
            break
        except FileNotFoundError as error:
            if not left:
                raise LauncherError(f"{error}. If the job keeps replacing that file, collect it afterwards.") from error
    if written:
        log.info("Collected %s into %s.", counted(len(written), "file"), chosen.into)
    if chosen.unmatched or not written:
        there = list(plan(session, ["*"], into, attempt, hosts).files)
        listing = shortened(there, 10)
        advice = f"It has: {listing}. Fetch them with: tpus collect {session.name} '*'" if there else "It wrote none."
        raise LauncherError(
            f"No file of run {session.name} matches {', '.join(chosen.unmatched) or 'its outputs'}. {advice}"
        )
    return written
