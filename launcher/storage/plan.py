"""What `clean` is going to remove. It only reads."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from launcher.bucket.base import Bucket
from launcher.common import clock
from launcher.common.errors import InUse, UsageError, suggestion
from launcher.common.naming import check_name
from launcher.common.phrases import files_of_size, shortened
from launcher.common.progress import phase
from launcher.common.records import Value
from launcher.common.units import duration
from launcher.history.rehearsals import is_rehearsal
from launcher.history.state import History
from launcher.host.bucket import Item
from launcher.host.layout import CACHE_KEY, RunKeys
from launcher.project.root import Project
from launcher.runs import costs
from launcher.runs.ownership import other_owner
from launcher.storage.needs import Needs
from launcher.storage.old_checkpoints import older_than_newest

MIN_AGE = 86400.0  # seconds; `train` uploads code and data some time before it records the run that refers to them
RUN, CHECKPOINTS = "run", "checkpoints"
SHARED = {"bundles": "code", "packages": "package lists", "data": "data", "scratch": "scratch"}  # kinds, by folder
ONLY_WITH_ALL = {"agents": "agents", CACHE_KEY: "cache"}
# The part of an object's key that names the thing it belongs to. A bucket that the user brought may hold other keys.
OURS = re.compile(
    r"bundles/[0-9a-f]{64}$|packages/[0-9a-f]{32}\.json$|data/[0-9a-f]{32}(?=/|\.json$)"
    r"|scratch/[0-9a-f]{12,}(?=/(?:checkpoints|outputs)/)|agents/[0-9a-f]{12}$|cache(?=/)"
)


@dataclass(frozen=True, kw_only=True)
class Choice:
    runs: Sequence[str] = ()
    older_than: float | None = None  # seconds since a run ended
    rehearsals: bool = False
    keep_checkpoints: int | None = None  # the chosen runs then stay, and lose only their older checkpoints
    everything: bool = False
    min_age: float = MIN_AGE


class Removal(Value, frozen=True, kw_only=True):
    bucket: str
    kind: str  # run, checkpoints, code, package lists, data, scratch, agents or cache
    name: str  # of the run, or else the key in the bucket
    detail: str
    files: int
    bytes: int


@dataclass(frozen=True)
class Target:
    bucket: Bucket
    kind: str
    name: str
    items: list[Item]
    detail: str = ""
    history: History | None = None  # of its run, when the plan was made
    folders: Sequence[str] = ()  # those that it leaves empty

    @property
    def removal(self) -> Removal:
        amount = {"files": len(self.items), "bytes": sum(item.size for item in self.items)}
        return Removal(bucket=self.bucket.url, kind=self.kind, name=self.name, detail=self.detail, **amount)


@dataclass
class CleanPlan:
    choice: Choice
    targets: list[Target] = field(default_factory=list)  # in each bucket, runs come before what they refer to
    notes: list[str] = field(default_factory=list)  # what stays, and why

    def steps(self) -> list[str]:
        return [f"remove {line}" for line in describe([target.removal for target in self.targets])]


def describe(removals: Sequence[Removal]) -> list[str]:
    """A line for each run, dataset and scratch folder, and one for all that is left of each other kind."""
    groups = defaultdict(list)
    for each in removals:
        what = {RUN: f"run {each.name}", CHECKPOINTS: f"older checkpoints of run {each.name}"}.get(each.kind)
        what = what or (each.name if each.kind in ("data", "scratch") else f"unused {each.kind}")
        groups[f"{what} ({each.detail})" if each.detail else what, each.bucket].append(each)
    return [
        f"{what} from {bucket}: {files_of_size(sum(each.files for each in same), sum(each.bytes for each in same))}"
        for (what, bucket), same in groups.items()
    ]


def plan(project: Project, stack: str | None, choice: Choice) -> CleanPlan:
    _check(stack, choice)
    buckets, stack_name, owner = costs.scope(project, stack)
    if choice.everything and owner and any(bucket.url.startswith("gs://") for bucket in buckets):
        raise UsageError(f"--all empties the bucket that {stack_name} shares with other stacks. Give -s its base.")
    planned, present = CleanPlan(choice), list[str]()
    for bucket in buckets:
        with phase(f"Listing {bucket.url}"):
            needs = Needs.read(bucket)
            names = sorted({*needs.runs, *bucket.folders("runs/")})
            if twice := [name for name in choice.runs if name in present and name in names]:
                raise UsageError(f"More than one bucket has a run {twice[0]}. Say which, with -s STACK.")
            present += names
            if choice.everything:
                check_unused(bucket, needs)
            chosen = [name for name in names if _is_chosen(project, owner, choice, name, needs.runs.get(name))]
            targets = list(_of_runs(project, bucket, needs, chosen, planned))
            left = needs.without({target.name for target in targets if target.kind == RUN})
            planned.targets += [*targets, *_unused(bucket, left, planned)]
    if unknown := [name for name in choice.runs if name not in present]:
        raise UsageError(f"There is no run {unknown[0]}.{suggestion(unknown[0], present)} List runs with: tpus runs")
    return planned


def _check(stack: str | None, choice: Choice) -> None:
    for name in choice.runs:
        check_name(name)
    by_rule = choice.older_than is not None or choice.rehearsals
    if choice.everything and (choice.runs or by_rule or choice.keep_checkpoints is not None):
        raise UsageError("--all removes every run. Leave out either it, or the names and options that choose runs.")
    if choice.everything and not stack:
        raise UsageError("Say which bucket to empty, such as: tpus clean --all -s base")
    if choice.runs and by_rule:
        raise UsageError("Choose runs either by name, or with --older-than and --rehearsals.")
    if choice.keep_checkpoints is not None and choice.keep_checkpoints < 1:
        raise UsageError("--keep-checkpoints is at least 1. To remove all of a run, use: tpus clean NAME")


def check_unused(bucket: Bucket, needs: Needs) -> None:
    if needs.open:
        names = shortened([history.spec.run for history in needs.open], 5)
        raise InUse(f"{bucket.url} has runs that have not ended: {names}. Wait for them, or use `tpus kill`.")
    if needs.up:
        stack = needs.up[0].stack
        raise InUse(f"Stack {stack} is up, and uses {bucket.url}. First run: tpus down -s {stack}")


def _is_chosen(project: Project, owner: str | None, choice: Choice, name: str, history: History | None) -> bool:
    """Someone else's run is chosen only by its name, or by --all."""
    if choice.everything or choice.runs:
        return choice.everything or name in choice.runs
    if history is None or other_owner(history.spec, project):
        return False
    closed = history.submission.closed
    rules = [is_rehearsal(history.spec)] if choice.rehearsals else []
    rules += [] if choice.older_than is None else [bool(closed and closed.at <= clock.now() - choice.older_than)]
    on_stack = choice.rehearsals or owner in (None, history.spec.cluster.owner)  # a rehearsal has a stack of its own
    return on_stack and all(rules) and bool(rules or choice.keep_checkpoints)


def _of_runs(project: Project, bucket: Bucket, needs: Needs, names: list[str], planned: CleanPlan) -> Iterator[Target]:
    keep = planned.choice.keep_checkpoints
    for name in names:
        history, keys = needs.runs.get(name), RunKeys(name)
        if why := needs.why_run_stays(name):
            if planned.choice.runs:
                raise InUse(f"Nothing was removed. Run {name} has to stay, since {why}.")
            planned.notes.append(f"Run {name} stays as it is, since {why}.")
            continue
        whose = other_owner(history.spec, project) if history else ""
        whose = f"; started by {whose}" if whose else ""
        items = bucket.items(keys.checkpoints if keep else keys.root)
        if history is None and not all(item.key.startswith(keys.checkpoints) for item in items):
            planned.notes.append(f"{bucket.locate(keys.root)} stays, since it holds no run that tpu-stacks recorded.")
        elif not keep:
            state = history.state if history else "never started"
            yield Target(bucket, RUN, name, items, state + whose, history, [keys.root])
        elif items and (older := older_than_newest(bucket, name, items, keep)):
            detail = shortened([each.rstrip("/") for each in reversed(older)], 5) + whose
            folders = [keys.checkpoints + each for each in older if each.endswith("/")]
            files = [item for each in older.values() for item in each]
            yield Target(bucket, CHECKPOINTS, name, files, detail, history, folders)


def why_shared_stays(needs: Needs, choice: Choice, key: str, items: Sequence[Item]) -> str | None:
    """None for what can go. The reason is empty where it is plainly in use."""
    if key in needs.referred:
        return ""
    if any(item.modified > clock.now() - choice.min_age for item in items):
        return f"used in the last {duration(choice.min_age)} (--min-age), perhaps by a run that is starting"
    if key in needs.latest_code and not choice.everything:
        return "the latest code of a project, which its next run builds on"
    if needs.has_hosts and key.startswith(("packages/", *ONLY_WITH_ALL)):
        return "package lists, which the hosts of a stack that is up may use again"
    return None


def _unused(bucket: Bucket, needs: Needs, planned: CleanPlan) -> Iterator[Target]:
    kept = defaultdict[str, list[Item]](list)
    kinds = SHARED | (ONLY_WITH_ALL if planned.choice.everything else {})
    listings = bucket.together(*(partial(bucket.items, f"{folder}/") for folder in kinds))
    for kind, listing in zip(kinds.values(), listings, strict=True):
        groups = defaultdict[str, list[Item]](list)
        for item in listing:
            if whole := OURS.match(item.key):
                groups[whole[0]].append(item)
        for key, items in groups.items():
            if (why := why_shared_stays(needs, planned.choice, key, items)) is None:
                yield Target(bucket, kind, key, items, folders=[f"{key}/"] if items[-1].key != key else [])
            elif why:
                kept[why] += items
    for why, items in kept.items():
        planned.notes.append(f"Spared {files_of_size(len(items), sum(item.size for item in items))}: {why}.")
