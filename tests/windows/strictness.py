"""Makes Python under Wine refuse what Windows refuses, by default, and Wine allows.

`install` makes this the `sitecustomize` of every process. The rules are from Microsoft's pages "Maximum Path
Length Limitation", "CreateSymbolicLinkW", "MoveFileExW" and "SetEndOfFile". Locked ranges, which Wine lets
others read and write, have a test of their own.
"""

import ctypes
import functools
import ntpath
import os
import sys

_PATH_NOT_FOUND = 3
_ACCESS_DENIED = 5
_MORE_DATA = 234
_USER_MAPPED_FILE = 1224
_PRIVILEGE_NOT_HELD = 1314
_LONGEST_PATH = 259
_LONGEST_FOLDER = 247
_PATHS_IN_AN_EVENT = {
    "open": 1,
    "os.listdir": 1,
    "os.scandir": 1,
    "os.remove": 1,
    "os.rmdir": 1,
    "os.rename": 2,
    "os.link": 2,
}


def _require_short(path, longest=_LONGEST_PATH):
    if not isinstance(path, str | os.PathLike):
        return
    text = os.fsdecode(path)
    if not text.startswith("\\\\?\\") and len(os.path.abspath(text)) > longest:  # noqa: PTH100
        raise OSError(0, "The system cannot find the path specified", text, _PATH_NOT_FOUND)


def _is_ours():
    """Whether the event comes straight from ggufsmith, or from it through pathlib."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"] == "pathlib":
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("ggufsmith")


def _audit(event, arguments):
    if event in _PATHS_IN_AN_EVENT:
        for path in arguments[: _PATHS_IN_AN_EVENT[event]]:
            _require_short(path)
    if event == "os.mkdir":
        _require_short(arguments[0], _LONGEST_FOLDER)
    elif event == "os.symlink":
        raise ctypes.WinError(_PRIVILEGE_NOT_HELD)
    # These two fail on Windows whenever anyone has a file there open or mapped, so we must never need them.
    elif event == "os.rename" and os.path.isdir(arguments[0]) and _is_ours():  # noqa: PTH112
        raise ctypes.WinError(_ACCESS_DENIED)
    elif event == "os.truncate" and _is_ours():
        raise ctypes.WinError(_USER_MAPPED_FILE)


def _only_short(function):
    """For the functions that raise no event."""

    @functools.wraps(function)
    def checked(path, *arguments, **options):
        _require_short(path)
        return function(path, *arguments, **options)

    return checked


def _final_path(path, ask_windows=ntpath._getfinalpathname):
    """Here Wine is the stricter one: version 8 cannot tell the real name of a long path."""
    try:
        return ask_windows(path)
    except OSError as error:
        if error.winerror != _MORE_DATA:
            raise
        return path


ntpath._getfinalpathname = _final_path
sys.addaudithook(_audit)
os.stat = _only_short(os.stat)
os.lstat = _only_short(os.lstat)
