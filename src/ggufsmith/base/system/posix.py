"""Linux and macOS. The docstrings here also say what each function of windows.py is for."""

import sys

assert sys.platform != "win32"

import fcntl
import os
import resource
import signal
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from ggufsmith.base.system.descriptors import descriptor_for

# Processes

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# Arguments of Popen, for a child that gets no signals from the terminal.
OWN_SESSION: dict[str, Any] = {"start_new_session": True}


def processor_count() -> int:
    """The processors that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_memory(size: int) -> None:
    """Makes allocations fail beyond that many bytes. Only Linux does so."""
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (size, size))


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Ends this process if the block computes for longer, even inside one operation."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def shell_name() -> str:
    """The shell that the user will paste a command into."""
    return "sh"


def expand_wildcards(arguments: Sequence[str]) -> list[str]:
    """The files that a command's arguments name. Here the shell has listed them already."""
    return [*arguments]


# Paths


def reachable(path: Path, *, is_deep: bool = False) -> Path:
    """A form of the path that works however long it is. A folder `is_deep` if a tree is made under it."""
    return path


def readable(text: str) -> str:
    """A text that may have `reachable` paths, with those as a user would type them."""
    return text


def name_fault(name: str) -> str | None:
    """Why no file can have that name, if none can."""
    return None


# Reading


@contextmanager
def input_descriptor(owner: object, path: Path) -> Iterator[int]:
    """A descriptor for `read_at`. It may be the one that the same `owner` had before."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptor = descriptor_for(owner, path, None if limit == resource.RLIM_INFINITY else limit)
    yield descriptor.number


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Reads into the buffer from that offset in the file, and gives the number of bytes."""
    return os.preadv(descriptor, [buffer], offset)


def change_time(descriptor: int) -> int:
    """When anything about a file last changed. Unlike its time of modification, no copy brings this along."""
    return os.fstat(descriptor).st_ctime_ns


def bytes_on_disk(path: Path) -> int:
    """The room that a file takes. What was never written of it may take none."""
    status = path.stat()
    return min(status.st_size, 512 * status.st_blocks)


# Writing


def create(path: Path, size: int, replaces: Path) -> FileIO:
    """Creates a file of zeros. If the file that it `replaces` exists, no one else can read the new one yet.

    The new file can be renamed and removed while it is open.
    """
    mode = 0o600 if replaces.exists() else 0o666
    with ExitStack() as stack:
        file = stack.enter_context(FileIO(path, "x+", opener=partial(os.open, mode=mode)))
        file.truncate(size)
        stack.pop_all()
    return file


def mark_in_use(file: FileIO) -> None:
    """Makes `abandoned` refuse a file from `create`, until that is closed."""
    with suppress(OSError):  # a disk without locks, where nothing counts as abandoned
        fcntl.flock(file, fcntl.LOCK_EX)


@contextmanager
def abandoned(path: Path) -> Iterator[None]:
    """A block in which to remove a file. Raises OSError if the file is marked as in use."""
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def take_permissions(file: FileIO, older: Path) -> None:
    """Gives a file from `create` the permissions of the one that it replaces."""
    with suppress(FileNotFoundError, PermissionError):  # it replaces none, or it stays private
        status = older.stat()
        os.fchown(file.fileno(), -1, status.st_gid)
        os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))


def write_back(file: FileIO, offset: int, size: int) -> None:
    """Starts to write a range to disk. Those of its pages that are on disk already leave the page cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def is_pinned(path: Path) -> bool:
    """Whether a file is open in a way that keeps it from being replaced."""
    return False


def replace(path: Path, target: Path) -> None:
    """Renames a file, over any other. Raises PermissionError if the target stays pinned."""
    path.replace(target)


def remove(path: Path) -> None:
    """Removes a file, if it exists. Raises PermissionError if it stays pinned."""
    path.unlink(missing_ok=True)


# Locks


def lock(path: Path, mode: str, *, shared: bool, wait: bool) -> FileIO:
    """Opens a file and locks it. The lock keeps no one from reading or writing the file.

    Raises BlockingIOError if it may not `wait`, and FileNotFoundError if the last holder removed the file.
    """
    with ExitStack() as stack:
        file = stack.enter_context(FileIO(path, mode))
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise FileNotFoundError(path)
        stack.pop_all()
    return file


def unlock(file: FileIO, *, removing: bool = False) -> None:
    """Closes a locked file. With `removing`, no later holder gets a file that has lost its name."""
    with file:
        if removing:
            with suppress(OSError):
                Path(file.name).unlink()
