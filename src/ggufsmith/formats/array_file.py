"""Arrays in the cache, as numpy's .npz. They are written one at a time, and have checksums."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.outputs import writing

Array = NDArray[Any]
AddArray = Callable[[str, Array], None]


@contextmanager
def array_writer(path: Path) -> Iterator[AddArray]:
    """The file appears whole or not at all. The caller holds its folder's lock."""
    temporary = path.with_suffix(".partial")

    def add(name: str, array: Array) -> None:
        with writing(path), archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array)

    try:
        with writing(path), temporary.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                yield add
            file.flush()
            os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False
