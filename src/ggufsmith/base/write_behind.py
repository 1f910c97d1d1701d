"""Writing on a thread of its own, so that the caller goes on meanwhile."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class WriteBehind:
    """Runs writes in the order in which they are given, with up to `room` bytes waiting.

    After a write has failed, no later one runs, and the next call raises its error.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._thread = ThreadPoolExecutor(1)
        self._waiting = deque[tuple[Future[None], int]]()  # each write with its bytes
        self._lock = threading.Lock()
        self._failure: BaseException | None = None

    def _run(self, write: Callable[[], None]) -> None:
        if self._failure:
            raise self._failure
        try:
            write()
        except BaseException as error:
            self._failure = error
            raise

    def submit(self, write: Callable[[], None], size: int = 0) -> None:
        with self._lock:
            self._waiting.append((self._thread.submit(self._run, write), size))
            waiting_bytes = sum(size for _, size in self._waiting)
            while self._waiting and (waiting_bytes > self._room or self._waiting[0][0].done()):
                oldest, oldest_size = self._waiting.popleft()
                waiting_bytes -= oldest_size
                oldest.result()

    def flush(self) -> None:
        """Waits until all that was submitted is written."""
        self._thread.submit(self._run, lambda: None).result()

    def close(self) -> None:
        """Finishes the writes that wait, and raises nothing. A run that is stopped thus keeps its work."""
        self._thread.shutdown()
