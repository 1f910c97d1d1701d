"""The calls into Windows that Python's library lacks. Each raises OSError as Python's own do."""

import sys

assert sys.platform == "win32"

import ctypes
import msvcrt
import os
from ctypes import wintypes
from pathlib import Path

CREATE_NEW_PROCESS_GROUP = 0x200

_GENERIC_READ = 0x80000000
_GENERIC_WRITE = 0x40000000
_SHARE_NOTHING = 0
_SHARE_READ_WRITE_DELETE = 7
_CREATE_NEW = 1
_OPEN_EXISTING = 3
_FILE_ATTRIBUTE_NORMAL = 0x80
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_LOCKFILE_FAIL_IMMEDIATELY = 1
_LOCKFILE_EXCLUSIVE_LOCK = 2
_ERROR_LOCK_VIOLATION = 33
_FILE_BASIC_INFO = 0
_DACL_SECURITY_INFORMATION = 4
_LARGEST_SECURITY_DESCRIPTOR = 1 << 17  # an access list has at most 64 kB

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = wintypes.HANDLE
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("internal", ctypes.c_size_t * 2),
        ("offset", ctypes.c_uint64),
        ("event", wintypes.HANDLE),
    )


class _FileBasicInfo(ctypes.Structure):
    _fields_ = (
        ("creation_time", ctypes.c_int64),
        ("last_access_time", ctypes.c_int64),
        ("last_write_time", ctypes.c_int64),
        ("change_time", ctypes.c_int64),
        ("attributes", wintypes.DWORD),
    )


def _require(succeeded: object) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


def _handle(descriptor: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))


def _open(path: Path, access: int, sharing: int, disposition: int) -> int:
    handle = _kernel32.CreateFileW(
        str(path), wintypes.DWORD(access), sharing, None, disposition, _FILE_ATTRIBUTE_NORMAL, None
    )
    _require(handle != _INVALID_HANDLE)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def create_renamable(path: Path) -> int:
    """Creates a file that can be renamed or removed while the returned descriptor is open."""
    return _open(path, _GENERIC_READ | _GENERIC_WRITE, _SHARE_READ_WRITE_DELETE, _CREATE_NEW)


def open_alone(path: Path) -> None:
    """Opens a file and closes it again. Raises PermissionError if anyone else has it open."""
    os.close(_open(path, _GENERIC_READ, _SHARE_NOTHING, _OPEN_EXISTING))


def set_end_of_file(descriptor: int) -> None:
    """Makes the file end at its position. What is added reads as zeros, and takes its room on disk now."""
    _require(_kernel32.SetEndOfFile(_handle(descriptor)))


def change_time(descriptor: int) -> int:
    info = _FileBasicInfo()
    _require(
        _kernel32.GetFileInformationByHandleEx(
            _handle(descriptor), _FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info)
        )
    )
    return int(info.change_time)


def copy_access_list(source: Path, target: Path) -> None:
    security = ctypes.create_string_buffer(_LARGEST_SECURITY_DESCRIPTOR)
    needed = wintypes.DWORD()
    _require(
        _advapi32.GetFileSecurityW(
            str(source), _DACL_SECURITY_INFORMATION, security, len(security), ctypes.byref(needed)
        )
    )
    _require(_advapi32.SetFileSecurityW(str(target), _DACL_SECURITY_INFORMATION, security))


def try_lock(descriptor: int, offset: int, *, shared: bool) -> bool:
    """Locks the byte at that offset, unless another lock is in the way."""
    flags = _LOCKFILE_FAIL_IMMEDIATELY | (0 if shared else _LOCKFILE_EXCLUSIVE_LOCK)
    place = _Overlapped(offset=offset)
    is_locked = _kernel32.LockFileEx(_handle(descriptor), flags, 0, 1, 0, ctypes.byref(place))
    _require(is_locked or ctypes.get_last_error() == _ERROR_LOCK_VIOLATION)
    return bool(is_locked)


def unlock(descriptor: int, offset: int) -> None:
    place = _Overlapped(offset=offset)
    _require(_kernel32.UnlockFileEx(_handle(descriptor), 0, 1, 0, ctypes.byref(place)))
