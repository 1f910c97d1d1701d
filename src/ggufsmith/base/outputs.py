"""Atomic output files: check, write under a temporary name, sync, rename."""

import fcntl
import glob
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import OutputError, writing
from ggufsmith.base.locks import acquire
from ggufsmith.base.sizes import format_size


def check_output(path: Path, inputs: Iterable[Path], *, force: bool, size: int = 0) -> None:
    """Refuses, before any long work, an output that cannot or must not be written."""
    with writing(path):
        if path.exists():
            for source in inputs:
                if source.exists() and path.samefile(source):
                    raise OutputError(f"the output {path} is the input {source}", "Choose another.")
            if not path.is_file():
                raise OutputError(f"{path} is not a regular file", "Name a file.")
            if not force:
                raise OutputError(f"{path} already exists", "Pass --force to replace it.")
    check_room(path, size)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Refuses an output that another run is making."""
    check_room(path, 0)
    lock = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.lock")
    with ExitStack() as stack:
        try:
            stack.callback(os.close, acquire(lock, wait=False))
        except BlockingIOError:
            raise OutputError(
                f"another run is making {path}", "Wait for it to end, or name another output with -o."
            ) from None
        except OSError:  # a disk without locks, where the later run is refused when it ends
            pass
        stack.callback(_discard, lock)
        yield


def _remove_abandoned(path: Path) -> None:
    """The temporary files that killed runs left for this output. A run locks its own."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:48])}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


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


class OutputFile:
    """A file of known size, written by range from any thread."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor

    def write(self, offset: int, data: bytes | Bytes) -> None:
        view = memoryview(data if isinstance(data, bytes) else data.reshape(-1).data)
        with writing(self._path):
            done = 0
            while done < len(view):
                done += os.pwrite(self._descriptor, view[done:], offset + done)
            if hasattr(os, "posix_fadvise"):
                # Starts the write to disk now, beside the work, and not all at the final sync.
                os.posix_fadvise(self._descriptor, offset, done, os.POSIX_FADV_DONTNEED)

    def digest(self) -> bytes:
        """SHA-256 of what has been written."""
        with writing(self._path), open(self._descriptor, "rb", closefd=False) as file:
            return hashlib.file_digest(file, "sha256").digest()


def _create(temporary: Path, path: Path) -> FileIO:
    """A file that replaces another is never open to more people than that one."""
    if not path.exists():
        return temporary.open("x+b", buffering=0)
    older = path.stat()
    file = FileIO(temporary, "x+", opener=lambda name, flags: os.open(name, flags, 0o600))
    with suppress(PermissionError):  # it stays private
        os.fchown(file.fileno(), -1, older.st_gid)
        os.fchmod(file.fileno(), stat.S_IMODE(older.st_mode))
    return file


def _discard(temporary: Path) -> None:
    with suppress(OSError):  # it has its name by now, or was never made
        temporary.unlink()


def _rename(temporary: Path, path: Path) -> None:
    with writing(path):
        temporary.replace(path)


def _set_aside(temporaries: Mapping[Path, Path], taken: Path) -> OutputError:
    with writing(taken):
        folder = Path(tempfile.mkdtemp(prefix="ggufsmith-", dir=taken.parent))
    for path, temporary in temporaries.items():
        _rename(temporary, folder / path.name)
    return OutputError(f"{taken} appeared during the run, and is kept", f"This run's output is in {folder}.")


@contextmanager
def atomic_outputs(sizes: Mapping[Path, int], *, force: bool = True) -> Iterator[dict[Path, OutputFile]]:
    """Zero-filled files that take their names only if the block ends without an error, and once all are
    on disk. Without `force` they replace nothing.

    The first stands for all: it is named last, and an older one is removed before any other is replaced.
    So a set that is half replaced cannot be opened.
    """
    temporaries = {
        path: path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial") for path in sizes
    }
    with ExitStack() as stack:
        descriptors = {}
        for path, temporary in temporaries.items():
            stack.callback(_discard, temporary)
            with writing(path):
                _remove_abandoned(path)
                while not temporary.exists():  # another run may take it for abandoned before it is locked
                    file = stack.enter_context(_create(temporary, path))
                    with suppress(OSError):  # a disk without locks, where nothing counts as abandoned
                        fcntl.flock(file, fcntl.LOCK_EX)
                file.truncate(sizes[path])
            descriptors[path] = file.fileno()
        yield {path: OutputFile(path, descriptor) for path, descriptor in descriptors.items()}
        for path, descriptor in descriptors.items():
            with writing(path):
                os.fsync(descriptor)
        if not force and (taken := next(filter(Path.exists, sizes), None)):
            raise _set_aside(temporaries, taken)
        for path, temporary in temporaries.items():
            stack.callback(_rename, temporary, path)  # so a signal during one does not skip the others
        first, *others = sizes
        if any(path.suffix == first.suffix for path in others):
            with writing(first):
                first.unlink(missing_ok=True)


@contextmanager
def atomic_output(path: Path, size: int, *, force: bool = True) -> Iterator[OutputFile]:
    with atomic_outputs({path: size}, force=force) as files:
        yield files[path]


def write_atomically(path: Path, data: bytes, *, force: bool = True) -> None:
    with atomic_output(path, len(data), force=force) as file:
        file.write(0, data)
