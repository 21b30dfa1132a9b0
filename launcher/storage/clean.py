"""Carrying out a plan of `clean`. Time has passed since it was made, so each part is checked again before it goes."""

import time
from collections.abc import Iterable
from functools import partial
from itertools import batched

from launcher.bucket.base import Bucket
from launcher.common.progress import OnProgress, log
from launcher.common.records import Value
from launcher.cost import removed_runs
from launcher.history.events import Claim
from launcher.host.bucket import Item
from launcher.host.layout import RunKeys, StackKeys
from launcher.runs.checkpoint_transfer import WRITTEN_LAST
from launcher.runs.checkpoints.layouts import MARKER
from launcher.storage.needs import Needs
from launcher.storage.plan import CHECKPOINTS, RUN, CleanPlan, Removal, Target, why_shared_stays

FRESH = 1.0  # seconds for which a look at the bucket's runs counts as current
BATCH = 200  # objects that are deleted between two checks


class CleanResult(Value, frozen=True, kw_only=True):
    removed: tuple[Removal, ...]
    bytes: int
    notes: tuple[str, ...]  # what stays, and why
    dry_run: bool = False


def preview(plan: CleanPlan) -> CleanResult:
    return _result([target.removal for target in plan.targets], plan.notes, dry_run=True)


def _result(removed: list[Removal], notes: list[str], dry_run: bool = False) -> CleanResult:
    size = sum(each.bytes for each in removed)
    return CleanResult(removed=tuple(removed), bytes=size, notes=tuple(notes), dry_run=dry_run)


def clean(plan: CleanPlan, on_progress: OnProgress | None = None) -> CleanResult:
    """It deletes no object that the plan did not list, besides a removed run's summary and claims."""
    cleaner, removed, notes = _Cleaner(plan, on_progress), [], list(plan.notes)
    for target in plan.targets:
        try:
            cleaner.remove(target)
            removed.append(target.removal)
        except _Needed:
            name = f"Run {target.name}" if target.kind in (RUN, CHECKPOINTS) else target.name
            notes.append(f"{name} has come into use since it was listed, so what is left of it stays.")
            log.warning("%s", notes[-1])
    return _result(removed, notes)


class _Needed(Exception):
    pass


class _Cleaner:
    def __init__(self, plan: CleanPlan, on_progress: OnProgress | None) -> None:
        self.choice, self.on_progress = plan.choice, on_progress
        self.done, self.total = 0, sum(target.removal.bytes for target in plan.targets)
        self.looked: dict[tuple[str, bool], tuple[float, Needs]] = {}

    def remove(self, target: Target) -> None:
        self._check(target)
        if target.kind == RUN:
            self._remove_run(target)
        elif target.kind == CHECKPOINTS:
            self._delete_files(target, target.items)
        else:
            self._remove_shared(target)
        for folder in target.folders:
            target.bucket.remove_empty_folders(folder)

    def _needs(self, target: Target) -> Needs:
        """Shared files get a look of their own, which comes after the removal of the runs that referred to them."""
        key = target.bucket.url, target.kind in (RUN, CHECKPOINTS)
        if key not in self.looked or time.monotonic() - self.looked[key][0] >= FRESH:
            needs = Needs.read(target.bucket)
            self.looked[key] = time.monotonic(), needs
        return self.looked[key][1]

    def _check(self, target: Target) -> None:
        bucket, name, needs = target.bucket, target.name, self._needs(target)
        if target.kind in (RUN, CHECKPOINTS):
            next_event = RunKeys(name).event(len(target.history.events) if target.history else 0)
            is_needed = bool(needs.why_run_stays(name)) or bucket.exists(next_event)
        else:
            marker = bucket.item(f"{name}.json" if target.kind == "data" else name)
            is_needed = why_shared_stays(needs, self.choice, name, [marker] if marker else []) is not None
        if is_needed:
            raise _Needed

    def _delete_files(self, target: Target, items: Iterable[Item]) -> None:
        """What marks a checkpoint as complete goes first, so that no half of one is ever resumed from."""
        markers, rest = list[Item](), list[Item]()
        for item in items:
            (markers if item.key.rpartition("/")[2] in (MARKER, *WRITTEN_LAST) else rest).append(item)
        for number, batch in enumerate([*batched(markers, BATCH), *batched(rest, BATCH)]):
            if number:
                self._check(target)
            _delete(target.bucket, (item.key for item in batch))
            self.done += sum(item.size for item in batch)
            if self.on_progress:
                self.on_progress(self.done, self.total)

    def _remove_run(self, target: Target) -> None:
        """Its record goes last, so that a removal that is cut short can be repeated."""
        bucket, keys = target.bucket, RunKeys(target.name)
        self._delete_files(target, (item for item in target.items if not item.key.startswith(keys.events)))
        self._check(target)
        if target.history:
            removed_runs.keep(bucket, target.history)
            for owner in {submission.spec.cluster.owner for submission in target.history.submissions}:
                _delete(bucket, [key for key, claim in self._claims(bucket, owner).items() if claim.run == target.name])
        bucket.delete(keys.event(0))  # with no first event, the others are not read
        _delete(bucket, (item.key for item in target.items if item.key.startswith(keys.events)))
        bucket.delete(keys.summary)

    def _claims(self, bucket: Bucket, owner: str) -> dict[str, Claim]:
        """A claim must not outlive its run, since it makes that run the stack's latest."""
        items = bucket.items(StackKeys(owner).claims)
        return {item.key: claim for item in items for claim in bucket.load_all([item], Claim)}

    def _remove_shared(self, target: Target) -> None:
        bucket, marker = target.bucket, f"{target.name}.json"
        if target.folders:  # an upload may have been resumed, or a command may have written more scratch
            inside = bucket.items(target.folders[0])
            if why_shared_stays(self._needs(target), self.choice, target.name, inside) is not None:
                raise _Needed
            self._check(target)
        if target.kind != "data":
            return self._delete_files(target, target.items)
        bucket.delete(marker)
        try:
            self._delete_files(target, (item for item in target.items if item.key != marker))
        finally:
            if bucket.exists(marker):  # a `train` took the files that were left for an upload to resume
                bucket.delete(marker)
                log.warning("A run took %s during its removal, and may lack files. Start it again.", target.name)


def _delete(bucket: Bucket, keys: Iterable[str]) -> None:
    bucket.together(*(partial(bucket.delete, key) for key in keys))
