"""Moving or reading many files at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
SMALL = 1 << 20  # bytes up to which a file's time in transit is mostly the round trip
THREADS = 32  # for small files. With 40 ms each, that stays under the 1,000 writes a second at which a bucket starts
THREADS_FOR_LARGE = 8


def in_parallel(
    work: Callable[[T], object], sizes: Mapping[T, int], on_progress: Callable[[int, int], object] | None = None
) -> None:
    """Call `work` on each key of `sizes`. After an error or an interruption, only the calls under way are finished."""
    left = sorted(sizes, key=sizes.__getitem__, reverse=True)[::-1]  # taken from the end, so the largest starts first
    done, total = [0] * THREADS, sum(sizes.values())
    taking, large_at_once = threading.Lock(), threading.Semaphore(THREADS_FOR_LARGE)

    def take_turns(thread: int) -> None:
        while True:
            with large_at_once:  # held throughout a large file, but only to take a small one
                with taking:
                    if not left:
                        return
                    each = left.pop()
                if sizes[each] > SMALL:
                    work(each)
            if sizes[each] <= SMALL:
                work(each)
            done[thread] += sizes[each]

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            running = {pool.submit(take_turns, thread) for thread in range(min(THREADS, len(sizes)))}
            while running:
                ended, running = wait(running, timeout=0.25, return_when=FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                if on_progress:
                    on_progress(sum(done), total)
        finally:
            with taking:
                left.clear()
