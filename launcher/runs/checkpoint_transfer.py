"""A run's checkpoints in the bucket: listing them, and moving one in or out."""

import json
import os
import shutil
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.common.errors import LauncherError, UsageError
from launcher.common.naming import check_name
from launcher.common.phrases import files_of_size, shortened
from launcher.common.progress import OnProgress, log
from launcher.common.records import Value
from launcher.history.journal import Journal
from launcher.host.bucket import Item
from launcher.host.files import DRAFT
from launcher.host.layout import RunKeys
from launcher.host.parallel import in_parallel
from launcher.host.patterns import TRAINER_STATE
from launcher.host.text import object_name
from launcher.project.root import Project
from launcher.pulumi.stack import PulumiStack
from launcher.runs.checkpoints import finding
from launcher.runs.checkpoints.finding import Checkpoint
from launcher.runs.checkpoints.layouts import KERAS_METADATA, MARKER, ORBAX, RANDOM_STATES, TORCH_METADATA, step_of
from launcher.runs.collect import default_folder
from launcher.runs.session import find_run

UPLOADING = ".tpus-upload"  # in a step's folder while an upload of ours is unfinished
WRITTEN_LAST = (ORBAX, TRAINER_STATE, RANDOM_STATES, TORCH_METADATA, KERAS_METADATA)
LARGEST_STEP = 10**15 - 1


@dataclass(frozen=True)
class CheckpointFolder:
    """Where one run's checkpoints are. The run need not have started."""

    bucket: Bucket
    run: str


class Saved(Value, frozen=True, kw_only=True):
    run: str
    step: int | None  # None where its name has none, as with ckpt.pt
    complete: bool
    location: str
    files: int
    bytes: int
    modified: float | None


def find(project: Project, stack: str | None = None, run: str | None = None, new: bool = False) -> CheckpointFolder:
    """The named run, by default the latest. A name that only has uploads counts, and with `new` any name does."""
    if run is not None:
        check_name(run)
    try:
        with find_run(project, stack, run) as session:
            return CheckpointFolder(session.bucket, session.name)
    except UsageError as unknown:
        if run is None:
            raise
        try:
            bucket = open_bucket(PulumiStack.select(project, stack).bucket_url())
        except UsageError:
            if new or stack:
                raise
            raise unknown from None
        if new or bucket.items(RunKeys(run).checkpoints):
            return CheckpointFolder(bucket, run)
        raise


def _items(saves: CheckpointFolder, checkpoint: Checkpoint) -> list[Item]:
    key = checkpoint.key(saves.run)
    items = saves.bucket.items(key.rpartition("/")[0] + "/")
    return [item for item in items if checkpoint.is_folder or item.key == key]


def _described(saves: CheckpointFolder, checkpoint: Checkpoint, items: list[Item] | None = None) -> Saved:
    items = _items(saves, checkpoint) if items is None else items
    return Saved(
        run=saves.run,
        step=checkpoint.step,
        complete=checkpoint.complete,
        location=saves.bucket.locate(checkpoint.key(saves.run)),
        files=len(items),
        bytes=sum(item.size for item in items),
        modified=max((item.modified for item in items), default=None),
    )


def list_checkpoints(saves: CheckpointFolder, incomplete: bool = False) -> list[Saved]:
    """Oldest first. Incomplete ones are named in a warning, unless they are asked for."""
    found = list(finding.checkpoints(saves.bucket, saves.run))[::-1]
    if not incomplete:
        _warn_of([each for each in found if not each.complete])
    items = saves.bucket.items(RunKeys(saves.run).checkpoints)
    keys = [item.key for item in items]

    def within(checkpoint: Checkpoint) -> list[Item]:
        key = checkpoint.key(saves.run)
        return items[bisect_left(keys, key) : bisect_right(keys, key + "\U0010ffff" * checkpoint.is_folder)]

    return [_described(saves, each, within(each)) for each in found if each.complete or incomplete]


def _warn_of(torn: list[Checkpoint]) -> None:
    if torn:
        log.warning("Passed over, as being written or cut off: %s.", shortened([each.label for each in torn], 10))


def latest(saves: CheckpointFolder) -> Saved | None:
    """None only where the bucket answered that there is no complete checkpoint."""
    complete, torn = finding.latest(saves.bucket, saves.run)
    _warn_of(torn)
    return _described(saves, complete) if complete else None


def _amount(sizes: Iterable[int]) -> str:
    listed = list(sizes)
    return files_of_size(len(listed), sum(listed))


@dataclass(frozen=True)
class Upload:
    saves: CheckpointFolder
    source: Path
    step: int
    key: str
    files: dict[str, int]  # sizes, by path in `source`
    replaces: list[Item]
    later: int | None  # a complete step after this one, which a resumed run would prefer
    started: bool  # the name is that of a run, and not a new one

    def steps(self) -> list[str]:
        where = self.saves.bucket.locate(self.key)
        planned = [f"replace the {_amount(item.size for item in self.replaces)} in {where}"] if self.replaces else []
        planned.append(f"upload {_amount(self.files.values())} from {self.source} to {where}")
        return [*planned, f"write {MARKER}, which makes it step {self.step} of run {self.saves.run}"]


def _files_in(source: Path) -> dict[str, int]:
    def fail(error: OSError) -> None:
        raise error

    files = {}
    for parent, _, names in source.walk(on_error=fail, follow_symlinks=True):
        for path in (parent / name for name in names):
            name = str(path.relative_to(source))
            if not path.is_file() or object_name(name) != name:
                raise UsageError(f"{path} is a broken link, no plain file, or has a name that no bucket takes. Fix it.")
            files[name] = path.stat().st_size
    return files


def _check_whole(source: Path, files: dict[str, int]) -> None:
    if not files.keys() - {MARKER}:
        raise UsageError(f"{source} is empty. Give the folder of one checkpoint.")
    inner = [name.partition("/") for name in files]
    steps = [folder for folder, _, rest in inner if rest in (MARKER, ORBAX) and step_of(folder) is not None]
    if steps and not files.keys() & {MARKER, ORBAX}:
        raise UsageError(f"{source} holds whole checkpoints. Give one, such as {source / steps[0]}.")
    torn = UPLOADING in files or "orbax-checkpoint-tmp" in source.resolve().name
    with suppress(FileNotFoundError, ValueError, AttributeError):
        notes = json.loads((source / ORBAX).read_bytes())
        torn |= bool(notes.get("init_timestamp_nsecs")) and not notes.get("commit_timestamp_nsecs")
    if torn and MARKER not in files:
        raise UsageError(f"{source} is a save that never finished. Give an earlier step.")


def plan_upload(saves: CheckpointFolder, source: Path, step: int | None = None, replace: bool = False) -> Upload:
    """`step` defaults to the number in the folder's name."""
    bucket, named = saves.bucket, step_of(source.resolve().name)
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder. Give the folder of one checkpoint.")
    _check_whole(source, files := _files_in(source))
    step = named if step is None else step
    if step is None or not 0 <= step <= LARGEST_STEP:
        raise UsageError(f"Say which step {source} is, with a whole number from 0: --step 1000")
    history = Journal(bucket, saves.run).refresh()
    if history.events and not history.submission.finished:
        raise LauncherError(
            f"Run {saves.run} has not ended, and may be writing checkpoints. Use: tpus wait {saves.run}, or tpus kill"
        )
    found = [each for each in finding.checkpoints(bucket, saves.run) if each.is_folder]
    same = next((each for each in found if each.step == step), None)
    key = (
        same.key(saves.run)
        if same
        else f"{RunKeys(saves.run).checkpoints}{source.resolve().name if named == step else step}/"
    )
    there = bucket.items(key)
    if same and there and not replace and (same.complete or not bucket.exists(key + UPLOADING)):
        state = "a complete" if same.complete else "an unmarked"
        raise UsageError(f"Run {saves.run} already has {state} step {step}. To overwrite it, add --replace.")
    if Path(bucket.locate(key)) == source.resolve():
        raise UsageError(f"{source} is that very checkpoint. To mark it as complete, create {MARKER} in it.")
    later = next((each.step for each in found if each.complete and (each.step or 0) > step), None)
    return Upload(saves, source, step, key, files, there, later, bool(history.events))


def upload(plan: Upload, on_progress: OnProgress | None = None) -> Saved:
    """Whatever marks a step as complete goes first and comes back last, so no reader ever takes a part for all."""
    bucket, key, markers = plan.saves.bucket, plan.key, (*WRITTEN_LAST, MARKER)
    there = {item.key for item in bucket.items(key)}
    for marker in reversed(markers):
        if key + marker in there:
            bucket.delete(key + marker)
    bucket.write(key + UPLOADING, b"")
    left_over = {item.key.removeprefix(key) for item in plan.replaces} - {*plan.files, UPLOADING}
    in_parallel(lambda name: bucket.delete(key + name), dict.fromkeys(left_over, 0))
    data = {name: size for name, size in plan.files.items() if name not in markers}
    in_parallel(lambda name: bucket.upload(key + name, plan.source / name), data, on_progress)
    arrived = {item.key.removeprefix(key): item.size for item in bucket.items(key)}
    if arrived != {**data, UPLOADING: 0}:
        raise LauncherError(f"{plan.source} or {bucket.locate(key)} changed during the upload. Upload it again.")
    for marker in plan.files.keys() & WRITTEN_LAST:
        bucket.upload(key + marker, plan.source / marker)
    bucket.write(key + MARKER, (plan.source / MARKER).read_bytes() if MARKER in plan.files else b"Uploaded by tpus.\n")
    bucket.delete(key + UPLOADING)
    if plan.later is not None:
        log.warning("Run %s also has step %d, and resumes from its latest.", plan.saves.run, plan.later)
    name = key.removeprefix(RunKeys(plan.saves.run).checkpoints)
    return _described(plan.saves, Checkpoint(name=name, step=plan.step, complete=True))


@dataclass(frozen=True)
class Download:
    saves: CheckpointFolder
    checkpoint: Checkpoint
    items: list[Item]
    target: Path
    default: bool  # the target is under collected/

    def steps(self) -> list[str]:
        amount = _amount(item.size for item in self.items)
        origin = self.saves.bucket.locate(self.checkpoint.key(self.saves.run))
        return [f"download {self.checkpoint.label}, {amount}, from {origin} to {self.target}"]


def plan_download(saves: CheckpointFolder, step: int | None = None, into: Path | None = None) -> Download:
    """The step, by default the latest, becomes a new folder or file in `into`."""
    complete = [each for each in finding.checkpoints(saves.bucket, saves.run) if each.complete]
    chosen = next((each for each in complete if step in (None, each.step)), None)
    if chosen is None:
        steps = ", ".join(str(each.step) for each in complete[:20] if each.step is not None)
        what = f"step {step}. Its complete steps are {steps}" if steps else "checkpoint"
        raise LauncherError(f"Run {saves.run} has no complete {what}. See: tpus checkpoints list {saves.run} --all")
    key = chosen.key(saves.run)
    target = (into or default_folder(saves.run) / "checkpoints") / Path(key).name
    if os.path.lexists(target):
        raise UsageError(f"{target} already exists. Move it away, or choose another folder with --into.")
    items = _items(saves, chosen)
    if odd := next((item.key for item in items if {"", ".", ".."} & {*item.key.split("/")}), None):
        raise LauncherError(f"{saves.bucket.locate(odd)} has a name that would lead out of {target}. Remove it.")
    return Download(saves, chosen, items, target, default=into is None)


def download(plan: Download, on_progress: OnProgress | None = None) -> Path:
    """It appears only once it is whole."""
    bucket, key = plan.saves.bucket, plan.checkpoint.key(plan.saves.run)
    draft = plan.target.with_name(DRAFT + os.urandom(8).hex())
    draft.mkdir(parents=True)
    if plan.default and not (ignore := plan.target.parents[2] / ".gitignore").exists():
        ignore.write_text("*\n")
    try:
        with suppress(FileNotFoundError):
            sizes, copy = {item.key: item.size for item in plan.items}, draft / plan.target.name
            in_parallel(lambda at: bucket.download(at, copy / at.removeprefix(key), sizes[at]), sizes, on_progress)
            if _items(plan.saves, plan.checkpoint) == plan.items:
                return copy.rename(plan.target)
        raise LauncherError(
            f"The checkpoint, {plan.checkpoint.label}, was removed or changed during the download. Try again."
        )
    finally:
        shutil.rmtree(draft, ignore_errors=True)
