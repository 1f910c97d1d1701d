"""Trades memory for speed in glibc's malloc. Other allocators are left as they are."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TIGHT = 2_000_000_000
_SPARE = 4  # times what a run needs, since the gaps between kept blocks cannot be foreseen

_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}  # where glibc settles


def _tune(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for setting in settings.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def return_freed_memory(budget: int) -> None:
    """glibc keeps freed blocks of up to 32 MB, which is faster, but leaves some hundred MB in gaps. Under a
    tight budget, it returns those over 1 MB to the system from now on."""
    if budget < _TIGHT:
        _tune({_MMAP_THRESHOLD: 1 << 20})


@contextmanager
def keeping_freed_memory(budget: int, needed: int) -> Iterator[None]:
    """Meanwhile, with memory to spare, blocks of any size are used again. The system would clear every page
    of a new one, which takes up to a fifth of the time of rounding."""
    if keeps := budget >= max(_TIGHT, _SPARE * needed):
        _tune(_KEEPING)
    try:
        yield
    finally:
        if keeps:
            _tune(_USUAL)
