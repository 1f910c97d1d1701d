"""The part of a streamed checkpoint that is on disk: the layer in use, and the one that comes next.

The checkpoint is cut into chunks, each of which is one request and one file in the cache. Threads fetch the
chunks that are wanted. A chunk that is no longer wanted stays until a new one needs its room.
"""

import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import writing
from ggufsmith.base.inputs import reading
from ggufsmith.base.system import host
from ggufsmith.base.waiting import POLLING_SECONDS
from ggufsmith.cache.store import WINDOW, own_files, unused_entry
from ggufsmith.convert.remote_file import RemoteFile

_CONNECTIONS = 6

# A layer's number, or the name of a tensor outside the layers.
Group = int | str


@dataclass(frozen=True, eq=False)
class Chunk:
    """A range of a file, with tensors of one `group`. To read `small` tensors does not fetch their group."""

    number: int
    file: RemoteFile
    start: int
    stop: int
    group: Group
    small: bool

    @property
    def size(self) -> int:
        return self.stop - self.start


class Window:
    """Serves chunks to any thread. Its entry in the cache has that `key`, and outlasts a killed run.

    A reader says which layers it will `expect`. One that does not is taken to go through them in order.
    The `head` is the group that counts as the layer after the last.
    """

    def __init__(self, chunks: Sequence[Chunk], head: Group | None, key: str, label: str) -> None:
        self._groups: dict[Group | None, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self._groups[chunk.group].append(chunk)
        self._head = head

        self._changed = threading.Condition()  # guards all that follows
        self._layers: tuple[int, ...] = ()
        self._is_guessing = True  # whether `_layers` come from the reads, and not from `expect`
        self._tables: set[Group] = set()  # the groups outside the layers that were read during this layer
        self._earlier_tables: set[Group] = set()  # and during the one before
        self._on_disk: dict[Chunk, Path] = {}  # the least recently read first
        self._unread: set[Chunk] = set()  # since they were fetched
        self._fetching: set[Chunk] = set()
        self._readers = Counter[Chunk]()
        self._failures: dict[Chunk, Exception] = {}
        self._checksums: dict[Chunk, int] = {}
        self._threads = 0
        self._is_closed = False

        self._entry = ExitStack()
        self._folder = self._entry.enter_context(unused_entry(WINDOW, key, label))
        self._take_over(chunks)

    def _path(self, chunk: Chunk, checksum: int) -> Path:
        return self._folder / f"{chunk.number}-{checksum:08x}.chunk"

    def _take_over(self, chunks: Sequence[Chunk]) -> None:
        """Keeps the chunks that an earlier run has left, if they are as it fetched them."""
        by_number = {str(chunk.number): chunk for chunk in chunks}
        for path in own_files(self._folder):
            chunk = by_number.get(path.name.partition("-")[0])
            with reading(path):
                data = path.read_bytes()
            checksum = zlib.crc32(data)
            if chunk and len(data) == chunk.size and path == self._path(chunk, checksum):
                self._on_disk[chunk] = path
                self._checksums[chunk] = checksum
            else:
                path.unlink()

    def expect(self, layers: Sequence[int]) -> None:
        """Fetches those layers, in that order, in place of any others."""
        with self._changed:
            self._is_guessing = False
            self._move_to(tuple(layers))
            self._start_threads()

    def _move_to(self, layers: tuple[int, ...]) -> None:
        if layers[:1] != self._layers[:1]:
            self._earlier_tables = self._tables
            self._tables = set()
        self._layers = layers

    def _note_read(self, chunk: Chunk) -> None:
        group = chunk.group
        if chunk.small:
            return
        if isinstance(group, str):
            self._tables.add(group)
            return
        is_behind = self._is_guessing and self._layers[:1] == (group + 1,)
        is_unexpected = not (group in self._layers or chunk in self._on_disk or is_behind)
        if is_unexpected or (self._is_guessing and group in self._layers[1:]):
            self._is_guessing = True
            self._move_to((group, group + 1))

    def _wanted(self) -> dict[Chunk, None]:
        """The chunks to have on disk, the most urgent first."""
        head = None if self._is_guessing else self._head  # a file has its head before its layers
        layers = [layer if layer in self._groups else head for layer in self._layers]
        groups = [*self._tables, *layers, *self._earlier_tables]
        of_groups = (chunk for group in groups for chunk in self._groups.get(group, ()))
        return dict.fromkeys([*self._readers, *of_groups])

    def _missing(self) -> list[Chunk]:
        if self._is_closed:
            return []
        settled = self._on_disk.keys() | self._fetching | self._failures.keys()
        return [chunk for chunk in self._wanted() if chunk not in settled]

    def _start_threads(self) -> None:
        """The threads are daemons, so that Ctrl-C does not wait for the end of a rate limit."""
        for _ in range(min(len(self._missing()), _CONNECTIONS - self._threads)):
            self._threads += 1
            threading.Thread(target=self._fetch_missing, daemon=True).start()

    def _make_room(self) -> None:
        """Removes unwanted chunks, until the window is no larger than all that is wanted."""
        wanted = self._wanted()
        excess = sum(chunk.size for chunk in (*self._on_disk, *self._fetching))
        excess -= sum(chunk.size for chunk in wanted)
        unwanted = [chunk for chunk in self._on_disk if chunk not in wanted]
        for chunk in sorted(unwanted, key=self._unread.__contains__):  # a slow thread may yet read those
            if excess > 0:
                excess -= chunk.size
                with suppress(OSError):
                    self._on_disk.pop(chunk).unlink()

    def _next_to_fetch(self) -> Chunk | None:
        with self._changed:
            missing = self._missing()
            if not missing:
                self._threads -= 1
                return None
            self._fetching.add(missing[0])
            if not missing[0].small:  # or a norm that is read early would empty a stopped run's window
                self._make_room()
            return missing[0]

    def _fetch_missing(self) -> None:
        while chunk := self._next_to_fetch():
            outcome: Path | Exception
            try:
                outcome = self._fetch(chunk)
            except Exception as error:  # which is raised for whoever reads the chunk
                outcome = error
            with self._changed:
                self._fetching.remove(chunk)
                if isinstance(outcome, Path):
                    self._on_disk[chunk] = outcome
                    self._unread.add(chunk)
                else:
                    self._failures[chunk] = outcome
                self._changed.notify_all()

    def _fetch(self, chunk: Chunk) -> Path:
        """Downloads a chunk. One that was downloaded before must have the same bytes again."""
        partial = self._folder / f"{chunk.number}.{threading.get_native_id()}.chunk"
        checksum = 0
        try:
            with writing(self._folder), partial.open("wb") as file:
                for piece in chunk.file.pieces(chunk.start, chunk.stop):
                    if self._is_closed:
                        raise InterruptedError("the stream is closed")
                    checksum = zlib.crc32(piece, checksum)
                    file.write(piece)
            if self._checksums.setdefault(chunk, checksum) != checksum:
                raise chunk.file.changed(
                    f"the bytes from {chunk.start:,} on are not those of an earlier read"
                )
            path = self._path(chunk, checksum)
            with writing(self._folder):
                host.replace(partial, path)
            return path
        finally:
            with suppress(OSError):
                partial.unlink()

    @contextmanager
    def _held(self, chunk: Chunk) -> Iterator[Path]:
        """A chunk's file, which stays during the block. If fetching it ahead failed, it is tried again."""
        try:
            with self._changed:
                self._readers[chunk] += 1
                before = self._layers, len(self._tables)
                self._note_read(chunk)
                self._failures.pop(chunk, None)
                if chunk not in self._on_disk or before != (self._layers, len(self._tables)):
                    self._start_threads()
                while not (chunk in self._on_disk or chunk in self._failures or self._is_closed):
                    self._changed.wait(POLLING_SECONDS)
                if self._is_closed:
                    raise InterruptedError("the stream is closed")
                if chunk not in self._on_disk:
                    raise self._failures[chunk]
                path = self._on_disk.pop(chunk)
                self._on_disk[chunk] = path
                self._unread.discard(chunk)
            yield path
        finally:
            with self._changed:
                self._readers -= Counter([chunk])

    def read_into(self, out: Bytes, chunk: Chunk, offset: int) -> None:
        """Fills `out` from a chunk, from that offset in the Hub's file on."""
        with self._held(chunk) as path, reading(path), path.open("rb") as file:
            file.seek(offset - chunk.start)
            if file.readinto(out.data) != len(out):
                raise chunk.file.changed(f"its copy {path} was cut short")

    def close(self) -> None:
        """Stops fetching, and leaves the chunks to the next reader of this checkpoint."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._entry.close()
