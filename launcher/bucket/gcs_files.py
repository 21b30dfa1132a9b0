"""One file to or from Cloud Storage. A large one moves in slices, several at once, since Google limits each stream.

Google's library checks a CRC32C for each slice that it sends, and for each whole file that it fetches.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from google.api_core.exceptions import RetryError
from google.cloud.storage import Blob, transfer_manager
from google.cloud.storage.exceptions import InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY

from launcher.host.parallel import SMALL

TRANSFER: dict[str, Any] = {"retry": DEFAULT_RETRY, "timeout": 120}
SLICE = 16 << 20  # bytes
MOST_SLICES = 10_000  # Google's limit for one upload
STREAMS_FOR_ONE_FILE = 8
STREAMS = 12  # for all files together. Each holds a slice in memory
AT_ONE_GO = {"single_shot_download": True}  # the library otherwise reads 8 kB at a time, which keeps a core busy

_free_streams, _next_in_line = threading.Semaphore(STREAMS), threading.Lock()


@contextmanager
def _streams(size: int) -> Iterator[int]:
    """Wait for as many streams as a file can use. A small file takes too little memory to be counted."""
    count = min(math.ceil(size / SLICE), STREAMS_FOR_ONE_FILE) if size > SMALL else 0
    taken = 0
    try:
        if count:
            with _next_in_line:  # two files that each took half of what they need would wait for ever
                while taken < count:
                    taken += _free_streams.acquire()
        yield count
    finally:
        if taken:
            _free_streams.release(taken)


def _for_slices() -> dict[str, Any]:
    """Like TRANSFER, but once one slice has given up, so do the rest. In an outage each would else wait its turn."""
    failures: list[RetryError] = []

    def retry(request: Callable[[], Any]) -> Callable[[], Any]:
        def unless_given_up() -> Any:
            if failures:
                raise failures[0]
            try:
                return TRANSFER["retry"](request)()
            except RetryError as error:
                failures.append(error)
                raise

        return unless_given_up

    return TRANSFER | {"retry": retry}


def upload(blob: Blob, source: Path) -> None:
    size = source.stat().st_size
    with _streams(size) as streams:
        if size > 2 * SLICE:
            with suppress(InvalidResponse):  # a role or bucket that allows no multipart uploads may take a plain one
                transfer_manager.upload_chunks_concurrently(
                    str(source),
                    blob,
                    chunk_size=max(SLICE, math.ceil(size / MOST_SLICES)),
                    worker_type=transfer_manager.THREAD,
                    max_workers=streams,
                    **_for_slices(),
                )
                return
        blob.upload_from_filename(str(source), **TRANSFER)


def download(blob: Blob, target: Path, size: int | None) -> None:
    """An object of unknown size comes in one stream."""
    with _streams(size or 0) as streams:
        if streams > 1:
            blob.reload(**TRANSFER)  # pins all slices to one version
        if streams > 1 and not blob.content_encoding:  # Google may ignore ranges in an object that is stored gzipped
            transfer_manager.download_chunks_concurrently(
                blob,
                str(target),
                chunk_size=SLICE,
                download_kwargs=_for_slices() | AT_ONE_GO,
                worker_type=transfer_manager.THREAD,
                max_workers=streams,
            )
        else:
            blob.download_to_filename(str(target), **TRANSFER, **(AT_ONE_GO if size and size <= SLICE else {}))
