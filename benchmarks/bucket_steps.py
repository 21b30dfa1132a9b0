"""The transfers that `bucket_transfers` times and that have no command of their own: STEP FOLDER.

Each is a process that imports only what it needs.
"""

import sys
from pathlib import Path
from typing import Any

BUCKET, RUN, PREFIX = "lab", "run", "mine/"


def _job(attempt: int) -> Any:
    """As on a host whose home is $HOME."""
    from launcher.host.job import Job

    place = {"index": 0, "count": 1, "earlier_hosts": 1}
    job = Job({"run": RUN, "attempt": attempt, "store": f"gs://{BUCKET}", "opened": 0, **place})
    for folder in (job.folder, job.outputs, job.work):
        folder.mkdir(parents=True)
    return job


def data(folder: Path) -> None:
    from launcher.bucket import open_bucket
    from launcher.project.data import Dataset, upload

    upload(open_bucket(f"gs://{BUCKET}"), Dataset("data", str(folder)))


def save(folder: Path) -> None:
    from launcher.host.snapshots import Snapshots

    job = _job(1)
    moved = folder.rename(job.outputs / folder.name)
    assert Snapshots(job).take()
    moved.rename(folder)


def restore(folder: Path) -> None:
    from launcher.host.restore import restore

    restore(job := _job(2), folder)
    job.outputs.rename(folder)


def google_upload(folder: Path) -> None:
    from google.cloud.storage import Client, transfer_manager

    bucket = Client().bucket(BUCKET)
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    if len(names) == 1:
        transfer_manager.upload_chunks_concurrently(str(folder / names[0]), bucket.blob(PREFIX + names[0]))
    else:
        transfer_manager.upload_many_from_filenames(bucket, names, str(folder), PREFIX, raise_exception=True)


def google_download(folder: Path) -> None:
    from google.cloud.storage import Client, transfer_manager

    bucket = Client().bucket(BUCKET)
    names = [blob.name.removeprefix(PREFIX) for blob in bucket.list_blobs(prefix=PREFIX)]
    folder.mkdir()
    if len(names) == 1:
        transfer_manager.download_chunks_concurrently(bucket.blob(PREFIX + names[0]), str(folder / names[0]))
    else:
        transfer_manager.download_many_to_path(bucket, names, str(folder), PREFIX, raise_exception=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
