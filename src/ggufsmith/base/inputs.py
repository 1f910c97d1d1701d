"""Reading input files."""

import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import webencodings
from numpy.typing import NDArray

from ggufsmith.base.errors import InputError

StrPath = str | os.PathLike[str]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

DOWNLOAD_AGAIN = "If a download was interrupted, fetch the file again."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's and the decoder's complaints about a file into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not {error.encoding.upper()} text: bad byte at offset {error.start}",
            "If it is text in another encoding, save it as UTF-8.",
        ) from error


class InputFile:
    """A large file, read by range from any thread.

    It is not mapped: mapped pages count as memory in use, and crash the process if the file shrinks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = os.fstat(self._descriptor)
        self.size = self._opened.st_size

    def read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        done, count = 0, 1
        with reading(self.path):
            while done < size and count:
                count = os.preadv(self._descriptor, [data[done : done + (1 << 30)].data], offset + done)
                done += count
        now = os.fstat(self._descriptor)
        if done < size or (now.st_size, now.st_mtime_ns) != (self.size, self._opened.st_mtime_ns):
            raise InputError(
                f"{self.path} changed while it was being read", "Run again when nothing is writing to it."
            )
        return data


def refuse_stand_in(path: Path) -> None:
    """Refuses the files that a failed download leaves in place of the real one."""
    with reading(path), path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself", "Run `git lfs pull` there.")
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is an HTML page", "Download the file itself, not the page about it.")


def read_text(path: Path) -> str:
    """A text file with plain line ends. A byte-order mark selects the encoding, else it is UTF-8."""
    with reading(path):
        data = path.read_bytes()
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    if "\0" in text:
        raise InputError(
            f"{path} is not text: zero byte at offset {data.index(0)}",
            "If it is UTF-16 without a byte-order mark, save it as UTF-8.",
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    refuse_stand_in(path)
    hint = f"Correct it. {DOWNLOAD_AGAIN}"
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}", hint) from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object", hint)
    return value
