"""The cache: results that are named by what they were made from, and dropped when least recently used."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ggufsmith.base.disks import free_bytes
from ggufsmith.base.errors import OptionError, OutputError, writing
from ggufsmith.base.locks import acquire, locked
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.base.sizes import parse_size
from ggufsmith.base.system import host

WINDOW = "window"
KINDS = "imatrix", "hessians", "costs", "reference", "resume", WINDOW

_DEFAULT_LIMIT = "50GB"
_ENTRY = "[0-9a-f]" * 32
# Whatever else lies in an entry is someone else's. `before-` files are a release's, which `clear` must free.
_OWN_FILE = re.compile(
    r"\.?(snapshot|costs|imatrix|states|replies|(before-|growing-)?\d+)\.(json|npz|(json\.\w{8}\.)?partial)"
    r"|\d+[-.][0-9a-f]+\.chunk"
)
_RESUME_SECONDS = 7 * 86400  # for which a stopped run is kept, whatever the limit
_LABEL = ".label"  # is also the entry's lock, and has the time of its last use


def size_limit() -> int:
    try:
        return parse_size(os.environ.get("GGUFSMITH_CACHE_LIMIT") or _DEFAULT_LIMIT)
    except OptionError as error:
        raise OptionError(f"GGUFSMITH_CACHE_LIMIT: {error.message}", error.hint) from error


@contextmanager
def if_cacheable() -> Iterator[None]:
    """A result that cannot be written to the cache is only computed again."""
    try:
        yield
    except OutputError as error:
        log.warning(
            f"{error.message}, so the run goes on without the cache; GGUFSMITH_CACHE names another place"
        )


@contextmanager
def cache_entry(kind: str, key: str, model: str, *, shared: bool = False) -> Iterator[Path]:
    """An entry's folder, which no pruning removes meanwhile. Unless `shared`, no other run has it. Without a
    cache to write to, it is a folder that cannot exist."""
    limit = size_limit()
    folder = Path(os.devnull, kind)
    with ExitStack() as stack:
        with if_cacheable():
            label = cache_folder(kind) / key / _LABEL
            stack.enter_context(locked(label, f"the cached {kind} of {model}", shared=shared))
            folder = label.parent
            with writing(label):
                label.write_bytes(os.fsencode(model))
        yield folder
        is_empty = not own_files(folder)  # once it is unlocked, it may be gone
    if is_empty:
        _remove(folder)
    prune(limit, sparing_stopped_runs=True)


def _is_in_use(kind: str, key: str) -> bool:
    try:
        host.unlock(acquire(cache_folder(kind) / key / _LABEL, wait=False))
    except BlockingIOError:
        return True
    return False


def unused_entry(kind: str, key: str, model: str) -> AbstractContextManager[Path]:
    """`cache_entry` for a key of which each of several runs at once needs an entry of its own."""
    keys = (key_of(key, number) for number in count())
    with writing(cache_folder(kind)):
        return cache_entry(kind, next(each for each in keys if not _is_in_use(kind, each)), model)


def remove_windows() -> None:
    """Frees the chunks of streamed checkpoints that no run is reading."""
    for entry in entries():
        if entry.kind == WINDOW:
            _remove(entry.path)


def own_files(folder: Path) -> list[Path]:
    """The files of an entry, but for its label."""
    return [path for path in folder.glob("*") if _OWN_FILE.fullmatch(path.name)]


@dataclass(frozen=True)
class CacheEntry:
    """One entry of the cache. `used` is in seconds since 1970."""

    kind: str
    model: str
    size: int
    used: float
    path: Path


def entries() -> list[CacheEntry]:
    """The least recently used first."""
    found = []
    for kind in KINDS:
        with suppress(OutputError):
            for label in cache_folder(kind).glob(f"{_ENTRY}/{_LABEL}"):
                with suppress(OSError):  # another run is changing it
                    size = sum(file.stat().st_size for file in (label, *own_files(label.parent)))
                    model = os.fsdecode(label.read_bytes())
                    found.append(CacheEntry(kind, model, size, label.stat().st_mtime, label.parent))
    return sorted(found, key=lambda entry: entry.used)


def _remove(folder: Path) -> bool:
    """Removes an entry, unless a run is using it."""
    try:
        label = host.lock(folder / _LABEL, "r+", shared=False, wait=False)
        is_emptied = False
        try:
            for file in own_files(folder):
                file.unlink()
            is_emptied = True
        finally:
            host.unlock(label, removing=is_emptied)
    except OSError:
        return False
    with suppress(OSError):  # a run that wants it has begun it anew, or it holds someone's file
        folder.rmdir()
    return True


def prune(limit: int, *, sparing_stopped_runs: bool = False) -> list[CacheEntry]:
    """Gives the entries that it removed."""
    since = time.time() - _RESUME_SECONDS if sparing_stopped_runs else math.inf
    found = [entry for entry in entries() if entry.kind != "resume" or entry.used < since]
    removed = []
    excess = sum(entry.size for entry in found) - limit
    for entry in found:
        if (excess > 0 or not limit) and _remove(entry.path):
            excess -= entry.size
            removed.append(entry)
    return removed


def has_room(folder: Path, size: int) -> bool:
    """Whether an entry of that size would stay, and leave half of the disk's free space."""
    return folder.is_dir() and size <= 0.9 * size_limit() and size <= free_bytes(folder) / 2
