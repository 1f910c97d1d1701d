"""Locks between runs. The system releases one when its process ends, however that happens."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from ggufsmith.base.errors import writing
from ggufsmith.base.progress import log
from ggufsmith.base.system import host


def acquire(path: Path, *, shared: bool = False, wait: bool = True) -> FileIO:
    """Holds the lock file at `path` until `host.unlock`, which may also remove the file."""
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError as error:  # or it was a folder, which another run removed just then
            if os.path.lexists(error.filename) and not Path(error.filename).is_dir():
                raise
        with suppress(FileNotFoundError):
            return host.lock(path, "a+", shared=shared, wait=wait)


@contextmanager
def locked(path: Path, subject: object, *, shared: bool = False) -> Iterator[None]:
    """Waits for the lock file at `path`, which guards `subject`."""
    with writing(path):
        try:
            file = acquire(path, shared=shared, wait=False)
        except BlockingIOError:
            log.info(f"waiting for another run, which is using {subject}")
            file = acquire(path, shared=shared)
    try:
        yield
    finally:
        host.unlock(file)
