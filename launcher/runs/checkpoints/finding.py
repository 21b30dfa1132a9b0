"""Finding a run's checkpoints: in its checkpoint folder, and among the files that its hosts wrote."""

from collections.abc import Iterable, Iterator
from functools import partial

from launcher.bucket.base import Bucket
from launcher.common.phrases import shortened
from launcher.common.progress import log
from launcher.common.records import Value
from launcher.history.events import Spec
from launcher.history.state import Attempt
from launcher.host import manifests
from launcher.host.bucket import Item
from launcher.host.layout import RunKeys
from launcher.host.patterns import is_chatter
from launcher.runs.checkpoints.layouts import MARKER, File, Found, find

CHECKPOINTS = "checkpoints"


class Checkpoint(Value, frozen=True, kw_only=True):
    root: str = CHECKPOINTS  # or outputs, or work
    name: str  # its path in there. A folder's ends in a slash, and is empty for the whole of it
    step: int | None
    complete: bool
    doubtful: bool = False  # only its place says that it is a checkpoint

    @property
    def is_folder(self) -> bool:
        return not self.name or self.name.endswith("/")

    def key(self, run: str) -> str:
        return RunKeys(run).checkpoints + self.name

    @property
    def label(self) -> str:
        """As a message names it."""
        if self.root == CHECKPOINTS and self.is_folder and self.step is not None:
            return f"step {self.step}"
        place = {CHECKPOINTS: "checkpoint", manifests.OUTPUTS: "output", manifests.WORK: "working"}[self.root]
        return f"{self.name.rstrip('/')} in the {place} folder" if self.name else f"the {place} folder"


def _judged(root: str, found: Iterable[Found]) -> Iterator[Checkpoint]:
    return (
        Checkpoint(root=root, name=each.name, step=each.step, complete=each.is_complete(), doubtful=each.doubtful)
        for each in found
    )


def files_among(items: Iterable[Item], run: str) -> dict[str, File]:
    """A listing of the run's checkpoint folder, by path in there."""
    prefix = RunKeys(run).checkpoints
    return {item.key.removeprefix(prefix): File(item.size, item.modified) for item in items}


def files_of(bucket: Bucket, run: str) -> dict[str, File]:
    return files_among(bucket.items(RunKeys(run).checkpoints), run)


def checkpoints(bucket: Bucket, run: str) -> Iterator[Checkpoint]:
    """Those in the checkpoint folder, newest first, each checked only when it is reached. A listing error raises."""

    def read(path: str, start: int, size: int) -> bytes:
        return bucket.read_range(RunKeys(run).checkpoints + path, start, size)

    on_disk = not bucket.url.startswith("gs://")
    return _judged(CHECKPOINTS, find(files_of(bucket, run), read, dedicated=True, on_disk=on_disk))


def _in_snapshots(bucket: Bucket, attempt: Attempt) -> Iterator[Checkpoint]:
    """Those in the output folder and the working folder, as the next attempt's hosts will have them."""
    from launcher.host import contents

    run = attempt.spec.run
    state = manifests.latest(bucket, run, attempt.number, attempt.started.hosts)
    entries = manifests.for_host(state, 0, room=float("inf"))[0]

    def read(path: str, start: int, size: int) -> bytes:
        return contents.read(bucket, RunKeys(run).root, entries[path]["parts"], start, size)

    files = {
        path: File(manifests.size_of([entry]), entry["mtime"] / 1e9)
        for path, entry in entries.items()
        if entry["parts"] is not None
    }
    for root in (manifests.OUTPUTS, manifests.WORK):
        inside = {path.partition("/")[2]: file for path, file in files.items() if path.startswith(f"{root}/")}
        reader = partial(lambda root, path, *span: read(f"{root}/{path}", *span), root)
        yield from _judged(root, find(inside, reader, dedicated=False, on_disk=True))


def latest(
    bucket: Bucket, run: str, after: Attempt | None = None, needs_step: bool = False
) -> tuple[Checkpoint | None, list[Checkpoint]]:
    """The newest complete checkpoint, and the newer ones that are of no use.

    Where the checkpoint folder has none, it looks at the files that the attempt `after` left.
    """

    def candidates() -> Iterator[Checkpoint]:
        last_resort = []
        for checkpoint in checkpoints(bucket, run):
            if checkpoint.doubtful:
                last_resort.append(checkpoint)
            else:
                yield checkpoint
        yield from _in_snapshots(bucket, after) if after else ()
        yield from last_resort

    passed_over: list[Checkpoint] = []
    for checkpoint in candidates():
        if checkpoint.complete and not (needs_step and checkpoint.step is None):
            return checkpoint, passed_over
        if not checkpoint.doubtful:
            passed_over.append(checkpoint)
    return None, passed_over


def resume_point(bucket: Bucket, spec: Spec, after: Attempt | None) -> Checkpoint | None:
    """What the attempt that follows `after` is told to resume from."""
    chosen, passed_over = latest(bucket, spec.run, after, needs_step="{step}" in (spec.resume_arg or ""))
    if torn := [each.label for each in passed_over if not each.complete]:
        log.warning(
            "Left alone and not used, as incomplete: %s. To mark a folder as complete, write %s in it last.",
            *(shortened(torn, 5), MARKER),
        )
    if not chosen and (whole := [each.label for each in passed_over if each.complete]):
        log.warning("--resume-arg has {step}, and no step is in the name of %s. Use {path}, or a bare flag.", whole[0])
    return chosen


def last_write(bucket: Bucket, run: str) -> float | None:
    return max((file.modified for path, file in files_of(bucket, run).items() if not is_chatter(path)), default=None)
