"""Long calls into other libraries, made so that Ctrl-C does not have to wait for them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

POLLING_SECONDS = 0.05  # On Windows, Ctrl-C ends no wait for a lock or a pipe.


def interruptibly(call: Callable[[], T], meanwhile: Callable[[], object] = lambda: None) -> T:
    """Makes the call on a thread that is abandoned if the caller is interrupted.

    During a long wait, the caller runs `meanwhile` again and again.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while wait([future], POLLING_SECONDS).not_done:
        meanwhile()
    return future.result()
