"""What buckets hold, by run. It lists every object, so plain `cost` leaves it out."""

from collections import defaultdict
from collections.abc import Sequence

from launcher.bucket.base import Bucket
from launcher.common.progress import phase
from launcher.common.records import Value
from launcher.history.journal import summarised
from launcher.host.bucket import Item
from launcher.host.layout import RunKeys
from launcher.project.root import Project
from launcher.runs import costs

PRICE = 0.020  # dollars per GiB and month: Standard storage in us-central1
KINDS = {"bundles": "code", "packages": "package lists", "data": "data", "scratch": "scratch", "cache": "cache"}
OTHER_STACKS, OTHER = "other stacks' runs", "other"


class Held(Value, frozen=True, kw_only=True):
    bucket: str
    kind: str  # "run", or what else the files are
    run: str | None
    stack: str | None  # None also for checkpoints that were uploaded for a run that is yet to start
    files: int
    bytes: int
    checkpoint_bytes: int
    usd_per_month: float  # 0 for a folder on this computer


class StorageReport(Value, frozen=True, kw_only=True):
    bytes: int
    usd_per_month: float
    usd_per_gib_month: float = PRICE
    rows: tuple[Held, ...]  # for each bucket: its runs, largest first, and then the rest


def monthly_usd(bucket_url: str, size: int) -> float:
    return size / 2**30 * PRICE if bucket_url.startswith("gs://") else 0.0


def storage(project: Project, stack: str | None = None) -> StorageReport:
    """A stack's bucket, where other stacks' runs get one row together; by default every bucket of the project."""
    buckets, _, owner = costs.scope(project, stack)
    return _report([row for bucket in buckets for row in _rows(bucket, owner)])


def storage_of_run(bucket: Bucket, run: str, stack: str) -> StorageReport:
    return _report([_held(bucket, "run", bucket.items(RunKeys(run).root), run, stack)])


def _report(rows: Sequence[Held]) -> StorageReport:
    size, usd = sum(row.bytes for row in rows), sum(row.usd_per_month for row in rows)
    return StorageReport(bytes=size, usd_per_month=float(usd), rows=tuple(rows))


def _rows(bucket: Bucket, owner: str | None) -> list[Held]:
    with phase(f"Listing {bucket.url}"):
        items, clusters = bucket.items(""), {each.spec.run: each.spec.cluster for each in summarised(bucket)}
    runs, rest = defaultdict[str, list[Item]](list), defaultdict[str, list[Item]](list)
    for item in items:
        folder, _, inside = item.key.partition("/")
        if folder != "runs":
            rest[KINDS.get(folder, OTHER)].append(item)
        elif (run := inside.partition("/")[0]) in clusters and owner not in (None, clusters[run].owner):
            rest[OTHER_STACKS].append(item)
        else:
            runs[run].append(item)
    stacks = {run: cluster.stack for run, cluster in clusters.items()}
    rows = sorted((_held(bucket, "run", runs[run], run, stacks.get(run)) for run in runs), key=lambda row: -row.bytes)
    return rows + [_held(bucket, kind, rest[kind]) for kind in (OTHER_STACKS, *KINDS.values(), OTHER) if kind in rest]


def _held(bucket: Bucket, kind: str, items: Sequence[Item], run: str | None = None, stack: str | None = None) -> Held:
    size, checkpoints = sum(item.size for item in items), RunKeys(run).checkpoints if run else ()
    return Held(
        bucket=bucket.url,
        kind=kind,
        run=run,
        stack=stack,
        files=len(items),
        bytes=size,
        checkpoint_bytes=sum(item.size for item in items if item.key.startswith(checkpoints)),
        usd_per_month=monthly_usd(bucket.url, size),
    )
