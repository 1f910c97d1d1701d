"""A disk of limited size, as far as a program can tell by asking for its free bytes."""

import shutil
from collections import namedtuple
from contextlib import suppress

from ggufsmith.base.system import host

_Usage = namedtuple("Usage", "total used free")


def used_bytes(*folders):
    """The bytes that the files under those folders take. A sparse file counts by what is written of it."""
    total = 0
    for folder in folders:
        with suppress(FileNotFoundError):
            for path in folder.rglob("*"):
                with suppress(FileNotFoundError):
                    total += 0 if path.is_dir() or path.is_symlink() else host.bytes_on_disk(path)
    return total


def set_quota(monkeypatch, size, *folders):
    def usage(path):
        used = used_bytes(*folders)
        return _Usage(size, used, size - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
