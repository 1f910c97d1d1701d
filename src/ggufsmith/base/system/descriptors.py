"""Open files, of which only so many are kept. A model may have more shards than a process may open."""

import os
import weakref
from pathlib import Path
from threading import Lock

_SHARE_OF_LIMIT = 4  # the rest is for outputs, sockets and the program that calls us


class Descriptor:
    """A file that is open for reading until nothing refers to this object."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


_kept: weakref.WeakKeyDictionary[object, Descriptor] = weakref.WeakKeyDictionary()  # the oldest first
_lock = Lock()


def descriptor_for(owner: object, path: Path, limit: int | None) -> Descriptor:
    """The descriptor that is kept for `owner`, or else a new one for `path`. It stays open while the owner
    lives, unless newer descriptors need its place under the process's `limit`."""
    with _lock:
        descriptor = _kept.get(owner)
        if descriptor is None:
            if limit:
                for oldest in list(_kept)[: -(limit // _SHARE_OF_LIMIT)]:
                    del _kept[oldest]
            descriptor = Descriptor(path)
            _kept[owner] = descriptor
        return descriptor
