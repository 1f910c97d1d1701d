"""Windows. posix.py says what each function is for, and the comments here say what Windows does otherwise.

Above all, a file that anyone has open can be neither replaced nor removed, unless all who opened it allow
that. Python's `open` does not.
"""

import sys

assert sys.platform == "win32"

import errno
import faulthandler
import glob
import os
import re
import signal
import time
import winreg
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

from ggufsmith.base.system import win32

T = TypeVar("T")

_POLLING_SECONDS = 0.05
# A virus scanner, the search indexer or another run may have a file open for a moment.
_SECONDS_FOR_A_READER = 5.0
# A file that is being removed cannot be opened, for as long as that takes.
_SECONDS_FOR_A_REMOVAL = 0.25


def _patiently(call: Callable[[], T], seconds: float) -> T:
    """Repeats a call for that long, while it raises PermissionError."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return call()
        time.sleep(_POLLING_SECONDS)
    return call()


# Processes

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGBREAK
OWN_SESSION: dict[str, Any] = {"creationflags": win32.CREATE_NEW_PROCESS_GROUP}


def processor_count() -> int:
    return os.cpu_count() or 1


def limit_memory(size: int) -> None:
    """As on macOS, only the parent's watch limits a child."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """faulthandler's timer needs neither a signal nor the GIL. It counts the time on the clock."""
    with Path(os.devnull).open("wb") as nowhere:
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


@cache
def shell_name() -> str:
    import shellingham

    try:
        return str(shellingham.detect_shell()[0])
    except shellingham.ShellDetectionFailure:
        return "powershell"


def expand_wildcards(arguments: Sequence[str]) -> list[str]:
    """cmd and PowerShell leave this to the program. Brackets are no wildcards in them."""
    paths = []
    for argument in arguments:
        pattern = os.path.expanduser(argument).replace("[", "[[]")  # noqa: PTH111
        has_wildcards = re.search(r"[*?]", argument.removeprefix(_EXTENDED))
        paths += (has_wildcards and sorted(glob.glob(pattern))) or [argument]  # noqa: PTH207
    return paths


# Paths

_EXTENDED = "\\\\?\\"  # lifts the limit of 259 characters
_EXTENDED_NETWORK = "\\\\?\\UNC\\"
_LONGEST_PLAIN_PATH = 170  # which leaves room for a file's name in a folder, and for its temporary name
_RESERVED_NAME = re.compile(r"(CON|PRN|AUX|NUL|COM[1-9]|LPT[1-9]) *(\..*)?", re.IGNORECASE)


@cache
def _has_long_paths() -> bool:
    """Whether an administrator has lifted the limit for all paths."""
    settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
        return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
    return False


def reachable(path: Path, *, is_deep: bool = False) -> Path:
    # Windows takes an extended path as it stands, so any `..` has to go first.
    absolute = os.path.abspath(readable(str(path)))  # noqa: PTH100
    if str(path).startswith(_EXTENDED):
        is_deep = True
    elif _has_long_paths() or absolute.startswith("\\\\.\\"):
        return path
    if len(absolute) <= _LONGEST_PLAIN_PATH and not is_deep:
        return path
    is_on_a_network = absolute.startswith("\\\\")
    return Path(_EXTENDED_NETWORK + absolute[2:] if is_on_a_network else _EXTENDED + absolute)


def readable(text: str) -> str:
    text = text.replace(repr(_EXTENDED)[1:-1], "")  # as an OSError quotes it
    return text.replace(_EXTENDED_NETWORK, "\\\\").replace(_EXTENDED, "")


def name_fault(name: str) -> str | None:
    if character := re.search(r'[<>:"/\\|?*\x00-\x1f]', name):  # a colon would name a hidden stream
        return f"Windows allows no {character[0]!r} in a name"
    if name.endswith((".", " ")):
        return "Windows drops a dot or a space at the end of a name"
    return "Windows keeps that name for a device" if _RESERVED_NAME.fullmatch(name) else None


# Reading


@contextmanager
def input_descriptor(owner: object, path: Path) -> Iterator[int]:
    """Each read opens the file anew. So threads share no position, and no input is pinned between reads."""
    with FileIO(path) as file:
        yield file.fileno()


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    with FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer) or 0


def change_time(descriptor: int) -> int:
    """Python's st_ctime is the time of creation here."""
    return win32.change_time(descriptor)


def bytes_on_disk(path: Path) -> int:
    return path.stat().st_size


# Writing


def create(path: Path, size: int, replaces: Path) -> FileIO:
    with ExitStack() as stack:
        file = stack.enter_context(FileIO(win32.create_renamable(path), "r+"))
        with suppress(OSError):  # it replaces none, or the disk has no access lists
            win32.copy_access_list(replaces, path)
        file.seek(size)
        win32.set_end_of_file(file.fileno())  # Python's `truncate` would write all the zeros
        stack.pop_all()
    return file


def mark_in_use(file: FileIO) -> None:
    """Being open is the mark."""


@contextmanager
def abandoned(path: Path) -> Iterator[None]:
    win32.open_alone(path)
    yield


def take_permissions(file: FileIO, older: Path) -> None:
    """`create` has copied them."""


def write_back(file: FileIO, offset: int, size: int) -> None:
    """Windows writes lazily by itself."""


def is_pinned(path: Path) -> bool:
    """A file that is mapped but no longer open is pinned too, and only replacing it shows that."""
    try:
        _patiently(partial(win32.open_alone, path), _SECONDS_FOR_A_REMOVAL)
    except PermissionError:
        return True
    return False


def replace(path: Path, target: Path) -> None:
    _patiently(partial(path.replace, target), _SECONDS_FOR_A_READER)


def remove(path: Path) -> None:
    _patiently(partial(path.unlink, missing_ok=True), _SECONDS_FOR_A_READER)


# Locks

# Others can neither read nor write a locked range, so it lies past the end of any file.
_LOCKED_OFFSET = 1 << 62


def lock(path: Path, mode: str, *, shared: bool, wait: bool) -> FileIO:
    with ExitStack() as stack:
        file = stack.enter_context(_patiently(partial(FileIO, path, mode), _SECONDS_FOR_A_REMOVAL))
        while not win32.try_lock(file.fileno(), _LOCKED_OFFSET, shared=shared):
            if not wait:
                raise BlockingIOError(errno.EAGAIN, "the file is locked")
            time.sleep(_POLLING_SECONDS)  # Ctrl-C would not end a wait within Windows
        stack.pop_all()
    return file


def unlock(file: FileIO, *, removing: bool = False) -> None:
    with file:
        win32.unlock(file.fileno(), _LOCKED_OFFSET)  # closing alone may take its time to do so
    if removing:
        with suppress(OSError):  # whoever holds it or waits for it by now has it open, and so it stays
            Path(file.name).unlink()
