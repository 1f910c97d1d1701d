"""What a run may use of this machine: threads, memory and the cache folder."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base import cgroup
from ggufsmith.base.errors import require_at_least, writing
from ggufsmith.base.memory import MemoryBudget
from ggufsmith.base.options import choose, option
from ggufsmith.base.sizes import parse_size

DEVICES = "auto", "cpu", "cuda", "mps", "xpu"
LIMITS = "--threads", "--memory"  # a command that needs less than they allow still obeys them
_ACTIVATIONS = "int8", "float"
TORCH_BYTES = 400_000_000  # that Python and the libraries take, before any work


def thread_count(threads: int | None) -> int:
    """The number of threads that was asked for, or else one for each processor that this process may use."""
    require_at_least(1, threads=threads)
    if threads is not None:
        return threads
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(processors, cgroup.processor_limit()))


def usable_memory() -> int:
    """The machine's memory in bytes, or a container's limit where that is lower."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(installed, cgroup.memory_limit()))


def device_named(device: str, option: str = "device") -> str:
    """A device's name in lower case. A GPU's may end in its number, as in "cuda:1"."""
    numbered = re.fullmatch(r"(cuda|mps|xpu):\d{1,4}", device.lower())
    return numbered[0] if numbered else choose(option, device, *DEVICES)


@dataclass
class Resources:
    threads: int | None = option(None, "Default: one for each processor.", "N", scope="run")
    device: str = option(
        "auto",
        "cpu, cuda, mps, xpu, or one GPU as in cuda:1. auto takes a GPU that works.",
        "DEVICE",
        scope="run",
    )
    memory: int | str | None = option(
        None, "Such as 8GiB. Default: three quarters of the machine's.", "SIZE", scope="run"
    )
    activations: str = option("int8", "int8 rounds them as llama.cpp does on a CPU.", choices=_ACTIVATIONS)

    def __post_init__(self) -> None:
        self.device = device_named(self.device)
        if self.device == "auto":
            self.device = device_named(os.environ.get("GGUFSMITH_DEVICE") or "auto", "GGUFSMITH_DEVICE")
        self.activations = choose("activations", self.activations, *_ACTIVATIONS)
        self.thread_count = thread_count(self.threads)
        self.memory_budget = usable_memory() * 3 // 4 if self.memory is None else parse_size(self.memory)
        working_memory = max(self.memory_budget - TORCH_BYTES, (self.memory_budget + 1) // 2)
        self.working_memory = MemoryBudget(working_memory)

    @property
    def names_gpu(self) -> bool:
        return self.device not in ("auto", "cpu")


def cache_root() -> Path:
    """The folder that GGUFSMITH_CACHE names, or else `ggufsmith` in the user's cache folder."""
    system = (
        "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    )
    return Path(os.environ.get("GGUFSMITH_CACHE") or Path(system, "ggufsmith")).expanduser()


def cache_folder(name: str) -> Path:
    """A folder in the cache, created on first use."""
    root = cache_root()
    with writing(root / name):
        root.mkdir(0o700, parents=True, exist_ok=True)  # it will hold parts of private models
        (root / name).mkdir(exist_ok=True)
    return root / name
