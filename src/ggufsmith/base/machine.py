"""What a run may use of this machine: threads, memory and the cache folder."""

import os
import sys
from pathlib import Path

from ggufsmith.base.errors import require_at_least, writing
from ggufsmith.base.sizes import parse_size


def thread_count(threads: int | None) -> int:
    require_at_least(1, threads=threads)
    if threads is not None:
        return threads
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_budget(memory: int | str | None) -> int:
    if memory is not None:
        return parse_size(memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4


def cache_folder(name: str) -> Path:
    """A folder under GGUFSMITH_CACHE, created on first use."""
    system = (
        "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    )
    root = Path(os.environ.get("GGUFSMITH_CACHE") or Path(system, "ggufsmith")).expanduser()
    with writing(root / name):
        root.mkdir(0o700, parents=True, exist_ok=True)  # it will hold parts of private models
        (root / name).mkdir(exist_ok=True)
    return root / name
