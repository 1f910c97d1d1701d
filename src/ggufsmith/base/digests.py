"""SHA-256 of files. A large file is read once, and again only when its size, times or place change."""

import hashlib
import re
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from ggufsmith.base.errors import OutputError
from ggufsmith.base.inputs import InputFile
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.progress import progress
from ggufsmith.base.records import key_of, read_record, write_record
from ggufsmith.base.system import host
from ggufsmith.base.waiting import POLLING_SECONDS

_LARGE = 1 << 24
_PIECE = 1 << 20


def _note_on(path: Path) -> Path:
    return cache_folder("digests") / f"{key_of(str(path.resolve()))}.json"


def _remember(path: Path, stamp: list[int], digest: str) -> None:
    with suppress(OutputError):  # without a cache, it is read each time
        write_record(_note_on(path), path=str(path.resolve()), stamp=stamp, sha256=digest)


def _remembered(path: Path, stamp: list[int]) -> str | None:
    with suppress(OutputError):
        note = read_record(_note_on(path))
        if note.get("stamp") == stamp:
            return str(note["sha256"])
    return None


class _Hashing:
    """A large file that a thread of the pool hashes, unless it is `stopped`."""

    def __init__(self, file: InputFile, pool: Executor, stopped: threading.Event) -> None:
        self._file = file
        self._stopped = stopped
        self._bytes_done = 0
        self._digest = pool.submit(self._run)

    def _run(self) -> str | None:
        file = self._file
        stamp = file.stamp()
        digest = hashlib.sha256()
        while self._bytes_done < file.size:
            if self._stopped.is_set():
                return None
            piece = file.read(self._bytes_done, min(_PIECE, file.size - self._bytes_done))
            digest.update(piece.data)
            self._bytes_done += len(piece)
        _remember(file.path, stamp, digest.hexdigest())
        return digest.hexdigest()

    def result(self) -> str | None:
        """Waits for the digest, and shows the progress meanwhile. None if the hashing was stopped."""
        shown = self._bytes_done
        with progress("Computing a checksum", self._file.size - shown) as advance:
            while wait([self._digest], POLLING_SECONDS).not_done:
                done = self._bytes_done
                advance(done - shown)
                shown = done
            advance(self._file.size - shown)
        return self._digest.result()


_under_way: dict[tuple[Path, tuple[int, ...]], _Hashing] = {}  # by each file's path and stamp


@contextmanager
def hashing(paths: Iterable[Path], threads: int) -> Iterator[None]:
    """A block during which those files are hashed side by side, ahead of whoever asks for their digests."""
    stopped = threading.Event()
    own = []
    with ThreadPoolExecutor(threads) as pool:
        try:
            for file in (InputFile(path) for path in paths if path.is_file()):
                stamp = file.stamp()
                key = file.path.resolve(), tuple(stamp)
                if file.size >= _LARGE and key not in _under_way and not _remembered(file.path, stamp):
                    _under_way[key] = _Hashing(file, pool, stopped)
                    own.append(key)
            yield
        finally:
            stopped.set()
            for key in own:
                _under_way.pop(key, None)


def open_digest(file: InputFile) -> str:
    """The digest of the file that was opened, whatever has its name by now."""
    stamp = file.stamp()
    if file.size < _LARGE:
        return hashlib.sha256(file.read(0, file.size).data).hexdigest()
    under_way = _under_way.get((file.path.resolve(), tuple(stamp)))
    digest = under_way.result() if under_way else _remembered(file.path, stamp)
    if digest:
        return digest
    stopped = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            return str(_Hashing(file, pool, stopped).result())
        finally:
            stopped.set()


def file_digest(path: Path) -> str:
    return open_digest(InputFile(path))


def note_digest(path: Path, digest: str) -> None:
    """Keeps the digest that was taken while a file was written, so that the file is not read for it."""
    file = InputFile(path)
    if file.size >= _LARGE:
        _remember(path, file.stamp(), digest)


def move(path: Path, target: Path) -> None:
    """Renames a file, and keeps its digest known."""
    digest = file_digest(path)
    host.replace(path, target)
    note_digest(target, digest)


def forget_missing() -> None:
    for note in cache_folder("digests").iterdir():
        record = read_record(note) if re.fullmatch(r"[0-9a-f]{32}\.json", note.name) else {}
        if record.keys() == {"version", "path", "stamp", "sha256"} and not Path(record["path"]).exists():
            note.unlink(missing_ok=True)
