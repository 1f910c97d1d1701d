"""The SHA-256 of a file, taken while the file is written, so that it need not be read again."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from threading import Lock

_MOST_PADDING = 1 << 12  # bytes


class RunningDigest:
    """Follows the writes to a zero-filled file for as long as they go from its start to its end.

    A write may skip some padding. The `executor` does the hashing, beside the write itself.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._sha256 = hashlib.sha256()
        self._end = 0  # of what is hashed
        self._is_following = True
        self._lock = Lock()

    def _is_next(self, offset: int) -> bool:
        return self._is_following and 0 <= offset - self._end <= _MOST_PADDING

    @contextmanager
    def writing(self, offset: int, data: memoryview) -> Iterator[None]:
        """Hashes the data that the block writes at that offset."""
        with self._lock:
            is_next = self._is_next(offset)
            self._is_following = False  # and so it stays if the write fails
            if not is_next:
                yield
                return
            self._sha256.update(bytes(offset - self._end))
            hashed = self._executor.submit(self._sha256.update, data)
            yield
            hashed.result()
            self._end = offset + len(data)
            self._is_following = True

    def result(self, size: int) -> bytes | None:
        """The digest of the file, which has that size, or None if its writes were not in order."""
        if not self._is_next(size):
            return None
        sha256 = self._sha256.copy()
        sha256.update(bytes(size - self._end))
        return sha256.digest()
