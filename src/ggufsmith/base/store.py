"""The cache: results that are named by what they were made from, and dropped when least recently used."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError, OptionError, OutputError
from ggufsmith.base.inputs import read_json
from ggufsmith.base.locks import locked
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import parse_size

KINDS = "text", "imatrix", "hessians", "costs", "reference", "resume"

_METHOD = 1  # raise it with any change to what is computed, so that older results are not used
_DEFAULT_LIMIT = "50GB"
_ENTRY = "[0-9a-f]" * 32 + "*"
_LABEL = ".label"  # is also the entry's lock, and has the time of its last use


def key_of(*parts: object) -> str:
    """The parts must be of JSON's types."""
    return hashlib.sha256(json.dumps([_METHOD, *parts], sort_keys=True).encode()).hexdigest()[:32]


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is absent, damaged or of another version, and so has to be made anew."""
    with suppress(InputError):
        if (record := read_json(path)).get("version") == 1:
            return record
    return {}


def write_record(path: Path, /, **fields: object) -> None:
    write_atomically(path, json.dumps({"version": 1, **fields}).encode())


def size_limit() -> int:
    try:
        return parse_size(os.environ.get("GGUFSMITH_CACHE_LIMIT") or _DEFAULT_LIMIT)
    except OptionError as error:
        raise OptionError(f"GGUFSMITH_CACHE_LIMIT: {error}", error.hint) from error


@contextmanager
def cache_entry(kind: str, key: str, model: str, *, shared: bool = False) -> Iterator[Path]:
    """An entry's folder, which no pruning removes meanwhile. Unless `shared`, no other run has it."""
    limit = size_limit()
    with ExitStack() as stack:
        try:
            folder = cache_folder(kind) / key
            stack.enter_context(locked(folder / _LABEL, f"the cached {kind} of {model}", shared=shared))
        except OutputError as error:
            log.warning(f"{error}, so no {kind} is cached; GGUFSMITH_CACHE names another place")
            yield Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return
        (folder / _LABEL).write_bytes(os.fsencode(model))
        yield folder
        is_empty = [*folder.iterdir()] == [folder / _LABEL]  # once it is unlocked, it may be gone
    if is_empty:
        _remove(folder)
    prune(limit)


@dataclass(frozen=True)
class CacheEntry:
    """`used` is in seconds since 1970."""

    kind: str
    model: str
    size: int
    used: float
    path: Path


def entries() -> list[CacheEntry]:
    """The least recently used first. An earlier layout left single files, which are only ever pruned."""
    found = []
    for kind in KINDS:
        for path in cache_folder(kind).glob(_ENTRY):
            with suppress(FileNotFoundError):  # another run is changing it
                files = [*path.iterdir()] if path.is_dir() else [path]
                label = path / _LABEL if path / _LABEL in files else path
                model = os.fsdecode(label.read_bytes()) if label != path else ""
                size = sum(file.stat().st_size for file in files)
                found.append(CacheEntry(kind, model, size, label.stat().st_mtime, path))
    return sorted(found, key=lambda entry: entry.used)


def _remove(path: Path) -> bool:
    """Unless a run is using it."""
    if path.is_file():
        path.unlink(missing_ok=True)
        return True
    with suppress(OSError), (path / _LABEL).open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock.fileno()), (path / _LABEL).stat()):
            for file in sorted(path.iterdir(), key=lambda file: file.name == _LABEL):
                file.unlink()
            with suppress(OSError):  # a run that wants it has begun it anew
                path.rmdir()
            return True
    return False


def prune(limit: int) -> list[CacheEntry]:
    """Gives the entries that it removed."""
    found, removed = entries(), []
    excess = sum(entry.size for entry in found) - limit
    for entry in found:
        if (excess > 0 or not limit) and _remove(entry.path):
            excess -= entry.size
            removed.append(entry)
    return removed


def has_room(folder: Path, size: int) -> bool:
    """Whether an entry of that size would stay, and leave half of the disk's free space."""
    return size <= 0.9 * size_limit() and size <= shutil.disk_usage(folder).free / 2
