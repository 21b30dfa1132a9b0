"""What a bucket's runs and machines still need. `clean` asks when it plans, and again just before it deletes."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from launcher.bucket.base import Bucket
from launcher.cluster import Cluster
from launcher.common.errors import UsageError
from launcher.cost import removed_runs
from launcher.history.claims import holding
from launcher.history.events import Spec
from launcher.history.journal import Journal, histories
from launcher.history.state import History
from launcher.host.layout import StackKeys, bundle_key, packages_key

_PLACE = re.compile(r"\b(?:runs|data|scratch)/[\w.-]+")


def places_named_by(specs: Iterable[Spec]) -> set[str]:
    """Such as runs/NAME, wherever a job's data, command, variables or set-up lines may lead into the bucket."""
    texts = (text for spec in specs for text in (*spec.data, *spec.command, *spec.env.values(), *spec.setup))
    # The search starts anew at each slash, since the path of a local bucket may have such a folder in it too.
    return {found[0] for text in texts for at in re.finditer("/", text) if (found := _PLACE.match(text, at.end()))}


@dataclass(frozen=True)
class Needs:
    runs: dict[str, History]
    removed: list[History]
    up: list[Cluster]  # the stacks that are up

    @classmethod
    def read(cls, bucket: Bucket) -> Self:
        """A run's summary may be missing or out of date, so it is not the only source."""
        summarised, folders, of_stacks = bucket.together(
            partial(histories, bucket), partial(bucket.folders, "runs/"), partial(bucket.items, "stacks/")
        )
        runs = {history.spec.run: history for history in summarised}
        for name in set(folders) - runs.keys():
            with suppress(UsageError):  # no run can have such a name
                if (history := Journal(bucket, name).refresh()).events:
                    runs[name] = history
        published = [each for each in of_stacks if each.key == StackKeys(each.key.split("/")[1]).cluster]
        up = bucket.load_all(published, Cluster)
        runs |= {journal.run: journal.history for cluster in up if (journal := holding(bucket, cluster.owner))}
        return cls(runs, removed_runs.read(bucket, runs.values()), up)

    def without(self, names: Collection[str]) -> "Needs":
        """As it will be once these runs are removed."""
        gone = [self.runs[name] for name in names if name in self.runs]
        return Needs({name: run for name, run in self.runs.items() if name not in names}, self.removed + gone, self.up)

    @cached_property
    def open(self) -> list[History]:
        """Queued runs are among them."""
        return [history for history in self.runs.values() if not history.submission.closed]

    @cached_property
    def _readers(self) -> dict[str, str]:
        return {place: history.spec.run for history in self.open for place in places_named_by([history.spec])}

    def why_run_stays(self, name: str) -> str:
        """Empty for a run whose files may be removed."""
        if reader := self._readers.get(f"runs/{name}"):
            return f"run {reader} has not ended, and names its files"
        if (history := self.runs.get(name)) is None:
            return ""
        spec, ended = history.spec, history.submission.last_end
        if not history.submission.closed:
            return f"it has not ended. Use `tpus wait {name}` or `tpus kill {name}`"
        if spec.sweep and any(other.spec.sweep == spec.sweep for other in self.open):
            return f"its sweep, {spec.sweep}, has not ended"
        if ended and not ended.saved and any(cluster.lease.id == spec.cluster.lease.id for cluster in self.up):
            return f"the hosts of {spec.cluster.stack} have yet to save its files"
        return ""

    @cached_property
    def referred(self) -> set[str]:
        """The keys of the code, package lists, data and scratch that a run or a stack that is up refers to."""
        specs = [submission.spec for history in self.runs.values() for submission in history.submissions]
        leases = [cluster.lease.id for cluster in (*self.up, *(history.spec.cluster for history in self.open))]
        return {
            *(bundle_key(digest) for spec in specs for digest in (spec.bundle.base, spec.bundle.patch)),
            *(packages_key(spec.lock) for spec in specs),
            *places_named_by(specs),
            *(f"scratch/{lease}" for lease in leases),
        }

    @cached_property
    def latest_code(self) -> set[str]:
        """Of each project folder. Its next `train` sends only the changes since, and may be starting right now."""
        every = sorted([*self.runs.values(), *self.removed], key=lambda history: history.submission.opened.at)
        bundles = {(each.spec.started_by, each.spec.project): each.spec.bundle for each in every}
        return {bundle_key(digest) for bundle in bundles.values() for digest in (bundle.base, bundle.patch)}

    @property
    def has_hosts(self) -> bool:
        """Hosts remember their package lists, and hand them to later runs without storing them again."""
        return bool(self.up or self.open)
