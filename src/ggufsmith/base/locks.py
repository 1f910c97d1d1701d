"""Locks between runs. The system releases one when its process ends, however that happens."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ggufsmith.base.errors import writing
from ggufsmith.base.progress import log


def acquire(path: Path, *, shared: bool = False, wait: bool = True) -> int:
    """A descriptor that holds the lock file at `path`. Its holder may remove the file."""
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError as error:  # or it was a folder, which another run removed just then
            if Path(error.filename).is_symlink():
                raise
        with suppress(FileNotFoundError), path.open("a+b") as file:
            fcntl.flock(file, mode)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or its last holder removed it
                return os.dup(file.fileno())


@contextmanager
def locked(path: Path, subject: object, *, shared: bool = False) -> Iterator[None]:
    """Waits for the lock file at `path`, which guards `subject`."""
    with writing(path):
        try:
            descriptor = acquire(path, shared=shared, wait=False)
        except BlockingIOError:
            log.info(f"waiting for another run, which is using {subject}")
            descriptor = acquire(path, shared=shared)
    try:
        yield
    finally:
        os.close(descriptor)
