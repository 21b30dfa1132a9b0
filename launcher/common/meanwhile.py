"""Making a call in the background, so that its wait for the network overlaps with other work."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def meanwhile[T](call: Callable[[], T]) -> Future[T]:
    """Its thread is a daemon, unlike a pool's, so Ctrl-C does not wait for it."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
