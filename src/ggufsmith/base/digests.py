"""SHA-256 of files. A large file is read once, and again only when its size, times or place change."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ggufsmith.base.errors import OutputError
from ggufsmith.base.inputs import reading
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.progress import progress
from ggufsmith.base.store import key_of, read_record, write_record

_LARGE = 1 << 24


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _note_on(path: Path) -> Path:
    return cache_folder("digests") / f"{key_of(str(path.resolve()))}.json"


def _remember(path: Path, status: os.stat_result, digest: str) -> None:
    with suppress(OutputError):  # without a cache, it is read each time
        write_record(_note_on(path), path=str(path.resolve()), stamp=_stamp(status), sha256=digest)


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        if (status := os.fstat(file.fileno())).st_size < _LARGE:
            return hashlib.file_digest(file, "sha256").hexdigest()
        with suppress(OutputError):
            if (note := read_record(_note_on(path))).get("stamp") == _stamp(status):
                return str(note["sha256"])
        digest = hashlib.sha256()
        with progress("Hashing", status.st_size) as advance:
            while piece := file.read(1 << 20):
                digest.update(piece)
                advance(len(piece))
    _remember(path, status, digest.hexdigest())
    return digest.hexdigest()


def move(path: Path, target: Path) -> None:
    """Renames a file, and keeps its digest known."""
    digest = file_digest(path)
    path.replace(target)
    if (status := target.stat()).st_size >= _LARGE:
        _remember(target, status, digest)


def forget_missing() -> None:
    for note in cache_folder("digests").glob("*.json"):
        if not ((path := read_record(note).get("path")) and Path(path).exists()):
            note.unlink(missing_ok=True)
