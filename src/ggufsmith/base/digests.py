"""SHA-256 of files. A large file is read once, and again only when its size, times or place change."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from ggufsmith.base.errors import OutputError
from ggufsmith.base.inputs import InputFile
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.progress import progress
from ggufsmith.base.records import key_of, read_record, write_record

_LARGE = 1 << 24
_PIECE = 1 << 20


def _note_on(path: Path) -> Path:
    return cache_folder("digests") / f"{key_of(str(path.resolve()))}.json"


def _remember(path: Path, stamp: list[int], digest: str) -> None:
    with suppress(OutputError):  # without a cache, it is read each time
        write_record(_note_on(path), path=str(path.resolve()), stamp=stamp, sha256=digest)


def open_digest(file: InputFile) -> str:
    """The digest of the file that was opened, whatever has its name by now."""
    stamp = file.stamp()
    digest = hashlib.sha256()
    if file.size < _LARGE:
        return hashlib.sha256(file.read(0, file.size).data).hexdigest()
    with suppress(OutputError):
        note = read_record(_note_on(file.path))
        if note.get("stamp") == stamp:
            return str(note["sha256"])
    with progress("Hashing", file.size) as advance:
        for offset in range(0, file.size, _PIECE):
            piece = file.read(offset, min(_PIECE, file.size - offset)).data
            digest.update(piece)
            advance(len(piece))
    _remember(file.path, stamp, digest.hexdigest())
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    return open_digest(InputFile(path))


def move(path: Path, target: Path) -> None:
    """Renames a file, and keeps its digest known."""
    file = InputFile(path)
    digest = open_digest(file)
    path.replace(target)
    if file.size >= _LARGE:
        _remember(target, file.stamp(), digest)


def forget_missing() -> None:
    for note in cache_folder("digests").iterdir():
        record = read_record(note) if re.fullmatch(r"[0-9a-f]{32}\.json", note.name) else {}
        if record.keys() == {"version", "path", "stamp", "sha256"} and not Path(record["path"]).exists():
            note.unlink(missing_ok=True)
