"""Moving or reading many files at once."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from launcher.common.progress import OnProgress

THREADS = 8


def in_parallel[T](work: Callable[[T], object], sizes: Mapping[T, int], on_progress: OnProgress | None) -> None:
    """Call `work` on each key of `sizes`. After an error or an interruption, only the calls under way are finished."""
    left, done, total = list(reversed(list(sizes))), [0] * THREADS, sum(sizes.values())
    taking = threading.Lock()

    def take_turns(thread: int) -> None:
        while True:
            with taking:
                if not left:
                    return
                each = left.pop()
            work(each)
            done[thread] += sizes[each]

    with ThreadPoolExecutor(THREADS) as pool:
        running = {pool.submit(take_turns, thread) for thread in range(min(THREADS, len(sizes)))}
        try:
            while running:
                ended, running = wait(running, timeout=0.25, return_when=FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                if on_progress:
                    on_progress(sum(done), total)
        finally:
            with taking:
                left.clear()
