"""Which run has a stack. Each takes it with a numbered claim, which is created only if absent."""

from functools import partial
from typing import NamedTuple

from launcher.bucket.base import Bucket
from launcher.common.records import encode
from launcher.history.events import Claim
from launcher.history.journal import Journal
from launcher.history.state import History
from launcher.host.layout import StackKeys

KEPT_CLAIMS = 500  # so that listing them takes one request


def _last_claim(bucket: Bucket, owner: str) -> tuple[int, Claim | None]:
    prefix = StackKeys(owner).claims
    items = bucket.items(prefix)
    claims = bucket.load_all(items[-1:], Claim)
    return int(items[-1].key[len(prefix) :]) if items else 0, claims[0] if claims else None


def latest_run(bucket: Bucket, owner: str) -> str | None:
    """The last run to have been given the stack."""
    _, last = _last_claim(bucket, owner)
    return last.run if last else None


def _holds(history: History, owner: str) -> bool:
    if not history.events:
        return False
    submission = history.submission
    return submission.spec.cluster.owner == owner and not (submission.closed or submission.queued)


class Occupancy(NamedTuple):
    claims: int  # how many there have been
    holder: Journal | None  # of the run that has the stack, if it has not closed


def occupancy(bucket: Bucket, owner: str, likely: str | None = None) -> Occupancy:
    """Naming the `likely` last run saves a round trip."""
    journal, read_claims = Journal(bucket, likely) if likely else None, partial(_last_claim, bucket, owner)
    number, last = bucket.together(read_claims, journal.refresh)[0] if journal else read_claims()
    if last is None:
        return Occupancy(number, None)
    if not (journal and journal.run == last.run and last.opened < journal.next_number):
        journal = Journal(bucket, last.run)
        journal.refresh()
    return Occupancy(number, journal if _holds(journal.history, owner) else None)


def holding(bucket: Bucket, owner: str) -> Journal | None:
    return occupancy(bucket, owner).holder


def holder(bucket: Bucket, owner: str) -> str | None:
    """The name of the run that has the stack."""
    journal = holding(bucket, owner)
    return journal.run if journal else None


def claim(bucket: Bucket, owner: str, run: str, opened: int = 0, free_after: int | None = None) -> str | None:
    """Give the stack to `run`, or return the run that has it. Claims are numbered, so of two launchers one loses.

    `free_after` is the number of a claim whose run the caller has seen closed. The next number is then tried unasked.
    """
    prefix, ours, number = StackKeys(owner).claims, Claim(run=run, opened=opened), free_after
    while number is None or not bucket.create(f"{prefix}{number + 1:09}", encode(ours)):
        number, last = _last_claim(bucket, owner)
        if last == ours:
            return None
        if last and last.run != run and _holds(Journal(bucket, last.run).refresh(), owner):
            return last.run
    if number > KEPT_CLAIMS:
        bucket.delete(f"{prefix}{number - KEPT_CLAIMS:09}")
    return None
