"""Which of a run's checkpoints newer ones have made needless."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from launcher.bucket.base import Bucket
from launcher.host.bucket import Item
from launcher.runs.checkpoints import finding
from launcher.runs.checkpoints.finding import Checkpoint


def _series(checkpoint: Checkpoint) -> str:
    """Its name without the numbers that change from save to save.

    So model_9.pt does not stand in for optimizer_8.pt, nor seed1/9 for seed2/8.
    """
    parent, _, name = checkpoint.name.rstrip("/").rpartition("/")
    name = re.sub(r"\d+\.\d+|epoch\D?\d+", "#", name)  # a score, and the epoch
    return f"{parent}/" + re.sub(rf"(.*)(?<!\d)0*{checkpoint.step}(?!\d)", r"\1#", name)


def older_than_newest(bucket: Bucket, run: str, items: Sequence[Item], keep: int) -> dict[str, list[Item]]:
    """The files of each checkpoint, by its name, that comes before the newest `keep` complete ones of its series.

    `items` is the run's sorted listing. A checkpoint stays if its name has no step or says "best", or if it was written
    after those that are kept.
    """
    keys, found = [item.key for item in items], list(finding.checkpoints(bucket, run))

    def files(checkpoint: Checkpoint) -> list[Item]:
        key = checkpoint.key(run)
        return list(items[bisect_left(keys, key) : bisect_right(keys, key + "\U0010ffff" * checkpoint.is_folder)])

    def written(checkpoint: Checkpoint) -> float:
        return max((item.modified for item in files(checkpoint)), default=0.0)

    series, older = defaultdict[str, list[Checkpoint]](list), {}
    for each in found:
        if each.step is not None and not each.doubtful and "best" not in each.name.lower():
            series[_series(each)].append(each)
    newest = next((each for each in found if each.complete), None)
    for members in series.values():
        kept = sorted((each for each in members if each.complete), key=lambda each: -(each.step or 0))[:keep]
        if len(kept) == keep:
            last_write = max(map(written, kept))
            for each in members:
                if (each.step or 0) < (kept[-1].step or 0) and 0 < written(each) <= last_write and each != newest:
                    older[each.name] = files(each)
    return older
