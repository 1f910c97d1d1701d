"""Arrays in the cache, as numpy's .npz. They are written one at a time, and have checksums."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.errors import writing
from ggufsmith.base.system import host
from ggufsmith.cache.store import if_cacheable

Array = NDArray[Any]
AddArray = Callable[[str, Array], None]


@contextmanager
def array_writer(path: Path) -> Iterator[AddArray]:
    """The file appears whole or, if its disk fails, not at all. The caller holds its folder's lock."""
    temporary = path.with_suffix(".partial")
    stack = ExitStack()
    archive: zipfile.ZipFile | None = None

    def add(name: str, array: Array) -> None:
        nonlocal archive
        intact = archive
        archive = None
        if intact:
            with if_cacheable(), writing(path):
                with intact.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
                archive = intact

    try:
        with if_cacheable(), writing(path):
            file = stack.enter_context(temporary.open("wb"))
            archive = stack.enter_context(zipfile.ZipFile(file, "w"))
        yield add
        if archive:
            with if_cacheable(), writing(path):
                archive.close()
                file.flush()
                os.fsync(file.fileno())
                file.close()
                host.replace(temporary, path)
    finally:
        with suppress(OSError):
            stack.close()
        with suppress(OSError):
            temporary.unlink()


def is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False
