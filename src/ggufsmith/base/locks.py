"""Locks between runs. The system releases one when its process ends, however that happens."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ggufsmith.base.outputs import writing
from ggufsmith.base.progress import log


def _acquire(path: Path, mode: int, subject: str) -> int:
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError as error:  # or it was a folder, which another run removed just then
            if Path(error.filename).is_symlink():
                raise
        with suppress(FileNotFoundError), path.open("a+b") as file:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info(f"waiting for another run, which is using {subject}")
                fcntl.flock(file, mode)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or its last holder removed it
                return os.dup(file.fileno())


@contextmanager
def locked(path: Path, subject: object, *, shared: bool = False) -> Iterator[None]:
    """Waits for the lock file at `path`, which guards `subject`. Its holder may remove it."""
    with writing(path):
        descriptor = _acquire(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, str(subject))
    try:
        yield
    finally:
        os.close(descriptor)
