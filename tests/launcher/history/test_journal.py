import pytest

from launcher.bucket.base import FolderBucket
from launcher.common.errors import LauncherError, Unavailable, UsageError
from launcher.history import events
from launcher.history.claims import claim, holder, occupancy
from launcher.history.journal import Journal, histories, open_journal
from launcher.runs.checkpoints import finding
from tests.support import samples
from tests.support.memory import MemoryBucket


def opened(bucket, run):
    journal = Journal(bucket, run)
    assert journal.append(events.Opened(at=1, by="a", spec=samples.spec(run)))
    return journal


def test_of_two_writers_one_loses_and_learns_what_the_other_wrote(tmp_path):
    bucket = FolderBucket(str(tmp_path))
    first, second = opened(bucket, "run"), open_journal(bucket, "run")
    assert first.append(events.Replacing(at=2, by="a"))
    assert not second.append(events.Replacing(at=2, by="b"))
    assert second.history.watcher == "a"


def test_a_journal_that_could_not_be_read_does_not_count_as_just_read():
    def fail():
        raise Unavailable("503")

    journal = Journal(MemoryBucket(before=fail), "run")
    with pytest.raises(Unavailable):
        journal.refresh()
    assert not journal.is_just_read


def test_a_stack_has_one_run_until_that_closes():
    bucket = MemoryBucket()
    first, _ = opened(bucket, "first"), opened(bucket, "second")
    assert [claim(bucket, "owner", run) for run in ("first", "second", "first")] == [None, "first", None]
    first.append(events.Closed(at=2, by="a"))
    assert (holder(bucket, "owner"), claim(bucket, "owner", "second")) == (None, None)
    assert [history.submission.closed is not None for history in histories(bucket)] == [True, False]


def test_a_stack_that_was_seen_free_is_not_taken_from_a_run_that_was_resumed_since():
    bucket = MemoryBucket()
    first, _ = opened(bucket, "first"), opened(bucket, "second")
    claim(bucket, "owner", "first")
    first.append(events.Closed(at=2, by="a"))
    assert occupancy(bucket, "owner", likely="first") == (1, None)
    first.append(events.Opened(at=3, by="a", spec=samples.spec("first")))
    assert claim(bucket, "owner", "first", opened=2) is None
    assert claim(bucket, "owner", "second", free_after=1) == "first"


def test_a_wrong_guess_at_the_last_run_still_finds_the_one_that_has_the_stack():
    bucket = MemoryBucket()
    opened(bucket, "first"), opened(bucket, "second")
    claim(bucket, "owner", "second")
    assert occupancy(bucket, "owner", likely="first").holder.run == "second"


def test_no_event_follows_a_write_that_failed_in_the_background():
    def fail():
        raise Unavailable("503")

    journal = opened(MemoryBucket(), "run")
    with journal.overlapping():
        journal.alongside(fail)
        with pytest.raises(Unavailable):
            journal.append(events.Replacing(at=2, by="a"))
    assert len(open_journal(journal.bucket, "run").history.events) == 1


def test_a_run_whose_launcher_died_while_opening_it_is_listed_once_it_is_taken_over():
    bucket = MemoryBucket()
    bucket.delete(opened(bucket, "run").keys.summary)
    open_journal(bucket, "run").append(events.Watching(at=2, by="b"))
    assert [history.spec.run for history in histories(bucket)] == ["run"]


def test_a_mistyped_run_gets_a_suggestion():
    bucket = MemoryBucket()
    opened(bucket, "baseline")
    with pytest.raises(UsageError, match="Did you mean baseline"):
        open_journal(bucket, "baselin")


@pytest.mark.parametrize(("data", "advice"), [(b'{"format": 99}', "Upgrade tpu-stacks"), (b"{", "is damaged")])
def test_a_record_that_cannot_be_read_is_named(data, advice):
    bucket = MemoryBucket()
    bucket.write("runs/run/events/000000.json", data)
    with pytest.raises(LauncherError, match=f"000000.json.*{advice}"):
        open_journal(bucket, "run")


def test_only_a_complete_checkpoint_counts(tmp_path):
    keys = ["9/commit_success.txt", "step_10/commit_success.txt", "20/_CHECKPOINT_METADATA", "30/shard"]
    keys += ["40.orbax-checkpoint-tmp/_CHECKPOINT_METADATA", "best/commit_success.txt"]
    for bucket, step, torn in ((MemoryBucket(), 10, [30, 20]), (FolderBucket(str(tmp_path)), 20, [30])):
        for key in keys:
            bucket.write(f"runs/run/checkpoints/{key}", b"")
        found, passed_over = finding.latest(bucket, "run")
        assert (found.step, [checkpoint.step for checkpoint in passed_over]) == (step, torn)


def test_a_listing_error_is_not_the_absence_of_checkpoints():
    def fail():
        raise Unavailable("503")

    with pytest.raises(Unavailable):
        finding.latest(MemoryBucket(before=fail), "run")
