"""Large files move in slices and small ones many at a time, with bounded memory and every checksum."""

import random
import threading

import pytest

from launcher.bucket import gcs_files, open_bucket
from launcher.common.errors import Unavailable
from launcher.host import parallel
from launcher.host.parallel import in_parallel
from tests.standins.storage import SMALLEST_PART

DATA = random.Random(0).randbytes(2 * SMALLEST_PART + 1)


@pytest.fixture
def bucket(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(gcs_files, "SLICE", SMALLEST_PART)
    cloud.storage.add_bucket("lab")
    (tmp_path / "up").write_bytes(DATA)
    return open_bucket("gs://lab")


def test_a_large_file_goes_and_comes_in_slices(cloud, bucket, tmp_path):
    bucket.upload("data/a b#ü", tmp_path / "up")
    bucket.download("data/a b#ü", tmp_path / "down", len(DATA))
    assert (tmp_path / "down").read_bytes() == DATA
    assert (cloud.calls["storage.multipart_upload"], cloud.calls["storage.get"]) == (1 + 3 + 1, 1 + 3)
    assert not cloud.storage.multipart_uploads


def test_a_small_file_takes_one_request_each_way(cloud, bucket, tmp_path):
    (tmp_path / "up").write_bytes(b"small")
    bucket.upload("data/a", tmp_path / "up")
    bucket.download("data/a", tmp_path / "down", 5)
    assert ((tmp_path / "down").read_bytes(), cloud.calls["storage"]) == (b"small", 2)


def test_a_bucket_that_refuses_slices_gets_one_stream(cloud, bucket, tmp_path):
    bucket.upload("where-the-stand-in-takes-no-parts", tmp_path / "up")
    assert bucket.read("where-the-stand-in-takes-no-parts") == DATA
    cloud.iam.lacking = {"storage.objects.create"}
    with pytest.raises(Unavailable, match="No access"):
        bucket.upload("data/a", tmp_path / "up")


@pytest.mark.parametrize("size", [5, len(DATA)])
def test_damaged_bytes_never_take_the_files_place(cloud, bucket, tmp_path, size):
    cloud.storage.put("lab", "data/a", DATA[:size])
    cloud.storage.blobs["lab"]["data/a"].data = DATA[: size - 1] + b"?"
    with pytest.raises(Unavailable, match="Checksum mismatch"):
        bucket.download("data/a", tmp_path / "into/a", size)
    assert not any((tmp_path / "into").iterdir())


def test_a_large_object_that_has_gone_or_changed_since_its_listing(cloud, bucket, tmp_path):
    with pytest.raises(FileNotFoundError):
        bucket.download("data/a", tmp_path / "down", len(DATA))
    cloud.storage.put("lab", "data/a", b"shorter")
    bucket.download("data/a", tmp_path / "down", len(DATA))
    assert (tmp_path / "down").read_bytes() == b"shorter"


def test_an_outage_is_waited_out_once_and_not_for_each_slice(cloud, bucket, tmp_path, monkeypatch):
    def fail_from_now_on(*_):
        cloud.outages = {"storage"}

    monkeypatch.setattr(gcs_files, "SLICE", 1 << 20)
    monkeypatch.setattr(gcs_files, "STREAMS_FOR_ONE_FILE", 1)
    monkeypatch.setitem(gcs_files.TRANSFER, "retry", gcs_files.DEFAULT_RETRY.with_timeout(0))
    monkeypatch.setattr(cloud.iam, "require", fail_from_now_on)
    with pytest.raises(Unavailable, match="gave no answer"):
        bucket.upload("data/a", tmp_path / "up")
    assert cloud.calls["storage"] == 2  # the upload's start, and the first of its 11 slices


def test_files_wait_for_streams_so_that_memory_is_bounded():
    entered = threading.Event()

    def second():
        with gcs_files._streams(10**12):
            entered.set()

    with gcs_files._streams(10**12) as streams:
        (thread := threading.Thread(target=second)).start()
        assert streams == gcs_files.STREAMS_FOR_ONE_FILE and not entered.wait(0.2)
    thread.join(10)
    assert entered.is_set()


@pytest.mark.parametrize(("size", "at_once"), [(4000, parallel.THREADS), (10**9, parallel.THREADS_FOR_LARGE)])
def test_more_small_files_than_large_ones_move_at_once(size, at_once):
    all_there, running, counts = threading.Barrier(at_once, timeout=30), set(), []

    def move(name):
        running.add(name)
        all_there.wait()
        counts.append(len(running))
        running.remove(name)

    in_parallel(move, dict.fromkeys(range(3 * at_once), size))
    assert (len(counts), max(counts)) == (3 * at_once, at_once)
