"""Atomic output files: check, write under a temporary name, sync, rename."""

import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import OutputError
from ggufsmith.base.sizes import format_size


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror}", "Fix that, or choose another place."
        ) from error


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


def _remove_abandoned(path: Path) -> None:
    """The temporary files that killed runs left for this output. A run locks its own before it has a size."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:48])}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if partial.stat().st_size:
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


def _rename(temporary: Path, path: Path) -> None:
    with writing(path):
        temporary.replace(path)


@contextmanager
def atomic_outputs(sizes: Mapping[Path, int]) -> Iterator[dict[Path, OutputFile]]:
    """Zero-filled files that take their names only if the block ends without an error, and once all are
    on disk. The first is named last."""
    temporaries = {
        path: path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial") for path in sizes
    }
    with ExitStack() as stack:
        descriptors = {}
        for path, temporary in temporaries.items():
            stack.callback(temporary.unlink, missing_ok=True)
            with writing(path):
                file = stack.enter_context(temporary.open("xb", buffering=0))
                with suppress(OSError):  # a disk without locks, where nothing counts as abandoned
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.truncate(sizes[path])
            descriptors[path] = file.fileno()
        yield {path: OutputFile(path, descriptor) for path, descriptor in descriptors.items()}
        for path, descriptor in descriptors.items():
            with writing(path):
                os.fsync(descriptor)
        for path, temporary in temporaries.items():
            stack.callback(_rename, temporary, path)  # so a signal during one does not skip the others


@contextmanager
def atomic_output(path: Path, size: int) -> Iterator[OutputFile]:
    with atomic_outputs({path: size}) as files:
        yield files[path]


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_output(path, len(data)) as file:
        file.write(0, data)
