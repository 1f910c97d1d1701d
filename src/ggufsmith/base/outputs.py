"""Atomic output files: check, write under a temporary name, sync, rename."""

import glob
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import OutputError, writing
from ggufsmith.base.locks import acquire
from ggufsmith.base.running_digest import RunningDigest
from ggufsmith.base.sizes import format_size
from ggufsmith.base.system import host

# Takes the temporary name of each output, once all are complete and before any is renamed.
Record = Callable[[Mapping[Path, Path]], None]

_CACHED_BYTES = 1 << 25  # of a streamed file, between two releases of its pages


def check_output(path: Path, inputs: Iterable[Path], *, force: bool, size: int = 0) -> None:
    """Refuses, before any long work, an output that cannot or must not be written."""
    if fault := host.name_fault(path.name):
        raise OutputError(f"cannot write {path}: {fault}", "Choose another name.")
    with writing(path):
        if path.exists():
            for source in inputs:
                if source.exists() and path.samefile(source):
                    raise OutputError(f"the output {path} is the input {source}", "Choose another.")
            if not path.is_file():
                raise OutputError(f"{path} is not a regular file", "Name a file.")
            if not force:
                raise OutputError(f"{path} already exists", "Pass --force to replace it.")
            if host.is_pinned(path):
                raise OutputError(f"{path} is open in another program", "Close that, or choose another name.")
    check_room(path, size)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Refuses an output that another run is making."""
    check_room(path, 0)
    name = os.fsencode(os.path.normcase(path.name))
    lock = path.with_name(f".{hashlib.sha256(name).hexdigest()[:16]}.lock")
    with ExitStack() as stack:
        try:
            stack.callback(host.unlock, acquire(lock, wait=False), removing=True)
        except BlockingIOError:
            raise OutputError(
                f"another run is making {path}", "Wait for it to end, or name another output with -o."
            ) from None
        except OSError:  # a disk without locks, where the later run is refused when it ends
            stack.callback(_discard, lock)
        yield


def _temporaries(paths: Iterable[Path]) -> dict[Path, Path]:
    """The hidden names of a set of outputs. All begin as the first one's does, whose mark stands for all."""
    first, *others = paths
    stem = f".{first.name[:48]}.{secrets.token_hex(4)}"
    numbered = {path: path.with_name(f"{stem}.{number}.partial") for number, path in enumerate(others)}
    return {first: first.with_name(f"{stem}.partial"), **numbered}


def _remove_abandoned(path: Path) -> None:
    """Removes the temporary files that killed runs left for this output. A live run marks its own."""
    for first in path.parent.glob(f".{glob.escape(path.name[:48])}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), host.abandoned(first):
            for other in path.parent.glob(f"{glob.escape(first.stem)}.*.partial"):
                other.unlink()
            first.unlink()


def check_room(path: Path, size: int) -> None:
    """Refuses an output whose folder cannot take that many bytes."""
    with writing(path):
        if not path.parent.is_dir():
            raise OutputError(f"the folder {path.parent} does not exist", "Create it, or name another.")
        if not os.access(path.parent, os.W_OK):
            raise OutputError(f"the folder {path.parent} is not writable", "Choose another.")
        _remove_abandoned(path)
        free = shutil.disk_usage(path.parent).free
    if size > free:
        raise OutputError(
            f"{path} needs {format_size(size)}, but its disk has {format_size(free)} free",
            "Free some space, or write to another disk.",
        )


def _as_view(data: bytes | Bytes) -> memoryview:
    return memoryview(data if isinstance(data, bytes) else data.reshape(-1).data)


class OutputFile:
    """A file of known size, written by range from any thread under its `temporary` name.

    It is opened for each write, since a model can have more shards than a process may keep open.
    """

    def __init__(self, path: Path, temporary: Path) -> None:
        self._path = path
        self._temporary = temporary

    @contextmanager
    def _opened(self) -> Iterator[FileIO]:
        with writing(self._path), self._temporary.open("r+b", buffering=0) as file:
            yield file

    def write(self, offset: int, data: bytes | Bytes) -> None:
        view = _as_view(data)
        with self._opened() as file:
            file.seek(offset)
            done = 0
            while done < len(view):
                done += file.write(view[done:])
            host.write_back(file, offset, done)  # beside the work, and not all at the final sync

    def read(self, offset: int, size: int) -> Bytes:
        """Reads back what was written."""
        with self._opened() as file:
            file.seek(offset)
            return np.fromfile(file, np.uint8, size)

    def sync(self) -> None:
        """Waits until what was written is on disk."""
        with self._opened() as file:
            os.fsync(file.fileno())

    def digest(self) -> bytes:
        """SHA-256 of what has been written."""
        with self._opened() as file:
            return hashlib.file_digest(file, "sha256").digest()

    def complete(self) -> None:
        """Gives the file the permissions of any that it replaces, and waits until it is on disk."""
        with self._opened() as file:
            host.take_permissions(file, self._path)
            os.fsync(file.fileno())


class StreamedFile(OutputFile):
    """An output that this run writes whole, and does not read back.

    Its pages leave the page cache once they are on disk. The next writes then take the same memory, which is
    faster than new memory, and the inputs stay cached. `running_digest` spares `digest` its reading.
    """

    def __init__(self, path: Path, temporary: Path, size: int, running_digest: RunningDigest | None) -> None:
        super().__init__(path, temporary)
        self._size = size
        self._running_digest = running_digest
        self._cached_bytes = 0

    def write(self, offset: int, data: bytes | Bytes) -> None:
        view = _as_view(data)
        with self._running_digest.writing(offset, view) if self._running_digest else nullcontext():
            super().write(offset, data)
        self._cached_bytes += len(view)
        if self._cached_bytes >= _CACHED_BYTES:
            self._cached_bytes = 0
            with self._opened() as file:
                host.write_back(file, 0, self._size)

    def digest(self) -> bytes:
        known = self._running_digest.result(self._size) if self._running_digest else None
        return known or super().digest()


def create_output(temporary: Path, path: Path, size: int) -> FileIO:
    """Creates an output of zeros under its temporary name. A replacement is private until it is complete."""
    with writing(path):
        return host.create(temporary, size, replaces=path)


def _discard(temporary: Path) -> None:
    with suppress(OSError):  # it has its name by now, or was never made
        temporary.unlink()


def _set_aside(temporaries: Mapping[Path, Path], cause: str) -> OutputError:
    """Moves the outputs that cannot take their names into a new folder, so that no work is lost."""
    first = next(iter(temporaries))
    with writing(first):
        folder = Path(tempfile.mkdtemp(prefix="ggufsmith-", dir=first.parent))
        for path, temporary in temporaries.items():
            if temporary.exists():
                host.replace(temporary, folder / path.name)
    return OutputError(cause, f"This run's output is in {folder}.")


def _are_shards(paths: Iterable[Path]) -> bool:
    """Whether a set of outputs has more files of the first one's kind."""
    first, *others = paths
    return any(path.suffix == first.suffix for path in others)


def _rename_all(temporaries: Mapping[Path, Path]) -> None:
    with ExitStack() as stack:
        for path, temporary in temporaries.items():
            stack.callback(host.replace, temporary, path)  # so a signal during one does not skip the others
        if _are_shards(temporaries):
            try:
                for path in temporaries:
                    host.remove(path)
            except OSError:
                stack.pop_all()
                raise


def give_names(temporaries: Mapping[Path, Path], *, force: bool, record: Record | None = None) -> None:
    """Renames complete outputs from their temporary names, once all are on disk.

    Without `force` they replace nothing. The first stands for all: it is named last, and older shards
    are removed before any is replaced. So a set that is half replaced cannot be opened.
    """
    for path, temporary in temporaries.items():
        OutputFile(path, temporary).complete()
    if not force and (taken := next(filter(Path.exists, temporaries), None)):
        raise _set_aside(temporaries, f"{taken} appeared during the run, and is kept")
    if record:
        record(temporaries)
    with writing(next(iter(temporaries))):
        try:
            _rename_all(temporaries)
        except PermissionError as error:
            cause = f"cannot replace {error.filename2 or error.filename}, which another program may have open"
            raise _set_aside(temporaries, cause) from error


@contextmanager
def atomic_outputs(
    sizes: Mapping[Path, int], *, force: bool = True, record: Record | None = None
) -> Iterator[dict[Path, OutputFile]]:
    """Zero-filled files that take their names by `give_names`, if the block ends without an error."""
    temporaries = _temporaries(sizes)
    first, *others = sizes
    with ExitStack() as stack:
        stack.callback(_discard, temporaries[first])
        with writing(first):
            _remove_abandoned(first)
            # Another run may take the file for abandoned before it is marked.
            while not temporaries[first].exists():
                host.mark_in_use(stack.enter_context(create_output(temporaries[first], first, sizes[first])))
        for path in others:
            stack.callback(_discard, temporaries[path])
            create_output(temporaries[path], path, sizes[path]).close()
        hashing = stack.enter_context(ThreadPoolExecutor(1))
        files: dict[Path, OutputFile] = {}
        are_shards = _are_shards(sizes)  # which hold a digest of each other
        for path, temporary in temporaries.items():
            running_digest = RunningDigest(hashing) if are_shards else None
            files[path] = StreamedFile(path, temporary, sizes[path], running_digest)
        yield files
        give_names(temporaries, force=force, record=record)


@contextmanager
def atomic_output(path: Path, size: int, *, force: bool = True) -> Iterator[OutputFile]:
    with atomic_outputs({path: size}, force=force) as files:
        yield files[path]


def write_atomically(path: Path, data: bytes, *, force: bool = True) -> None:
    with atomic_output(path, len(data), force=force) as file:
        file.write(0, data)
