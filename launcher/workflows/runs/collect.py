"""Fetching a run's files. They always come through the bucket, so it works with or without the hosts."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from filecmp import cmp
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.adapters.remote.fleet import FleetError
from launcher.adapters.remote.link import Refused
from launcher.host.bucket import Item
from launcher.host.patterns import matches, matches_any
from launcher.values.errors import LauncherError, UsageError
from launcher.values.phrases import counted, files_of_size, shortened
from launcher.values.progress import log, phase
from launcher.values.project import Project
from launcher.workflows.hosts.connect import choose_hosts
from launcher.workflows.runs.logs import choose_attempt
from launcher.workflows.runs.session import Session, find_run

FOLDER = "collected"


@dataclass(frozen=True)
class CollectPlan:
    into: Path
    files: dict[str, dict[int, Item]]  # by path, then by host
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


def plan(
    session: Session,
    patterns: Sequence[str] = (),
    into: Path | None = None,
    attempt: int | None = None,
    hosts: str | int | None = None,
) -> CollectPlan:
    """Patterns match in the output folder and among the working folder's new files. None means all outputs."""
    for pattern in patterns:
        if pattern.startswith(("/", "~")) or ".." in pattern.split("/"):
            raise UsageError(f"{pattern} is outside the job's folders. Give a relative pattern, or use tpus copy.")
    attempts = [choose_attempt(session, attempt)] if attempt else session.history.attempts
    chosen = choose_hosts(hosts, max((each.started.hosts for each in session.history.attempts), default=0))
    found: dict[tuple[str, str], dict[int, Item]] = defaultdict(dict)
    for each in attempts:  # a later attempt's file replaces an earlier one's
        for kind in ("evidence", "work", "outputs") if patterns else ("outputs",):
            prefix = f"{session.journal.keys.attempt(each.number)}{kind}/host-"
            for item in session.store.items(prefix.removesuffix("host-")):
                host, _, name = item.key.removeprefix(prefix).partition("/")
                wanted = host.isdecimal() and int(host) in chosen
                if wanted and (not patterns or matches_any(name, patterns)):
                    found[name, kind][int(host)] = item
    clashes = {name for name, kind in found if kind != "outputs" and (name, "outputs") in found}
    files = {f"{k}/{name}" if name in clashes and k != "outputs" else name: v for (name, k), v in sorted(found.items())}
    unmatched = [pattern for pattern in patterns if not any(matches(name, pattern) for name, _ in found)]
    return CollectPlan(into or default_folder(session.name), files, unmatched)


def refresh(session: Session, patterns: Sequence[str]) -> None:
    """Have hosts that are still there upload what is newer, or was too large to save unasked."""
    history = session.history
    released = history.stint.closed and history.stint.closed.released
    end = history.attempts[-1].ended if history.attempts else None
    if history.attempts and not released and (patterns or not (end and end.saved)):
        try:
            with phase("Saving the hosts' files to the bucket"):
                session.site.save(session.name, history.attempts[-1].number, tuple(patterns), tries=1)
        except FleetError as error:
            if any(isinstance(failure, Refused) for failure in error.failures.values()):
                raise
            log.warning("%s\nOnly what is already in the bucket is collected.", error)


def _target(into: Path, name: str) -> Path:
    target = into / name
    if not target.parent.resolve().is_relative_to(into.resolve()) or target.name == "..":
        raise LauncherError(f"{name} would be written outside {into}, so it is not collected. Choose an empty folder.")
    return target


def fetch(session: Session, plan: CollectPlan) -> list[Path]:
    """A file that is the same on every host that has it is written once; else each goes under host-N/."""
    if not plan.files:
        return []
    plan.into.mkdir(parents=True, exist_ok=True)
    if plan.into.parent == Path(FOLDER) and not (ignore := plan.into.with_name(".gitignore")).exists():
        ignore.write_text("*\n")
    items = [item for hosts in plan.files.values() for item in hosts.values()]
    written = []
    with (
        phase(f"Downloading {files_of_size(len(items), sum(item.size for item in items))}"),
        TemporaryDirectory(prefix=".tpus-", dir=plan.into) as scratch,
        ThreadPoolExecutor(8) as pool,
    ):
        copies = {item.key: Path(scratch, str(number)) for number, item in enumerate(items)}
        list(pool.map(session.store.download, copies, copies.values()))
        for name, hosts in plan.files.items():
            first, *others = paths = [copies[item.key] for item in hosts.values()]
            if all(cmp(first, other, shallow=False) for other in others):
                placed = {name: first}
            else:
                placed = {f"host-{host}/{name}": path for host, path in zip(hosts, paths, strict=True)}
            for relative, path in placed.items():
                target = _target(plan.into, relative)
                target.parent.mkdir(parents=True, exist_ok=True)
                written.append(path.replace(target))
    return written


def collect(
    session: Session,
    patterns: Sequence[str] = (),
    into: Path | None = None,
    attempt: int | None = None,
    hosts: str | int | None = None,
) -> list[Path]:
    """Raises if a pattern matches nothing, after fetching what the others match."""
    refresh(session, patterns)
    chosen = plan(session, patterns, into, attempt, hosts)
    written = fetch(session, chosen)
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
