"""The bucket: Cloud Storage, or a folder for `local`."""

import hashlib
from functools import cache

from launcher.bucket.base import Bucket, FolderBucket


@cache
def open_bucket(url: str) -> Bucket:
    if not url.startswith("gs://"):
        return FolderBucket(url)
    from launcher.bucket.gcs import GcsBucket

    return GcsBucket(url)


def requests_bucket_name(url: str) -> str:
    """Of the bucket that goes with the data bucket at `url`, and that jobs cannot write to.

    A watcher acts on what it holds with more rights than a job has, so its name is worked out, and never read from a
    record.
    """
    return f"tpus-requests-{hashlib.sha256(url.encode()).hexdigest()[:16]}"


def open_requests_bucket(url: str) -> Bucket:
    """Local jobs have the user's own rights, so their one folder serves as both buckets."""
    return open_bucket(f"gs://{requests_bucket_name(url)}" if url.startswith("gs://") else url)
