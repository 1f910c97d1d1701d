"""Folders in the cache for copies of what a Python program holds in memory. Each lasts for one call."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ggufsmith.base.locks import locked
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.system import host

_KIND = "in-memory"
_LOCK = ".lock"
_CONTENT = "copies"


def remove_abandoned_copies() -> None:
    """Removes each folder that no call is using, such as that of a notebook whose kernel was killed."""
    for lock_file in cache_folder(_KIND).glob(f"*/{_LOCK}"):
        with suppress(OSError):  # it is in use
            lock = host.lock(lock_file, "r+", shared=False, wait=False)
            content = lock_file.with_name(_CONTENT)
            shutil.rmtree(content, ignore_errors=True)
            host.unlock(lock, removing=not content.exists())  # Windows keeps a file that is still mapped
            lock_file.parent.rmdir()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder. It is not in the system's temporary folder, which may be too small for a model."""
    remove_abandoned_copies()
    folder = cache_folder(_KIND) / uuid.uuid4().hex[:8]
    try:
        with locked(folder / _LOCK, folder):
            (folder / _CONTENT).mkdir()
            yield folder / _CONTENT
    finally:
        remove_abandoned_copies()
