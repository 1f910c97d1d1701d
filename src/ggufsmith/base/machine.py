"""What a run may use of this machine: threads, memory and the cache folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import platformdirs

from ggufsmith.base.errors import OptionError, require_at_least, writing
from ggufsmith.base.memory import MemoryBudget
from ggufsmith.base.options import choose, option
from ggufsmith.base.sizes import parse_size
from ggufsmith.base.system import cgroup, host

DEVICES = "auto", "cpu", "cuda", "mps", "xpu"
LIMITS = "--threads", "--memory"  # a command that needs less than they allow still obeys them
_ACTIVATIONS = "int8", "float"
TORCH_BYTES = 400_000_000  # that Python and the libraries take, before any work


def thread_count(threads: int | None) -> int:
    """The number of threads that was asked for, or else one for each processor that this process may use."""
    require_at_least(1, threads=threads)
    if threads is not None:
        return threads
    return int(min(host.processor_count(), cgroup.processor_limit()))


def usable_memory() -> int:
    """The machine's memory in bytes, or a container's limit where that is lower."""
    import psutil

    return int(min(psutil.virtual_memory().total, cgroup.memory_limit()))


def device_named(device: str, option: str = "device") -> str:
    """The normal form of a value of --device: one of DEVICES, or as in "cuda:1", "cuda:0,1" and "cuda:all".

    `option` is what errors call the value.
    """
    text = re.sub(r"\s*([:,])\s*", r"\1", device.strip().lower())
    if re.fullmatch(r"all|\d+(,\d+)*", text):
        raise OptionError(f"{option} {device!r} does not say which kind of GPU", f"Write it as cuda:{text}.")
    if ":" not in text and "," not in text:
        return choose(option, device.strip(), *DEVICES)

    def refused(cause: str) -> OptionError:
        return OptionError(f"{option} {device!r} {cause}", "Name GPUs as in cuda:1, cuda:0,1,2 or cuda:all.")

    entries = text.split(",")
    kinds = [entry.partition(":")[0] for entry in entries if ":" in entry or entry in DEVICES]
    if len(set(kinds)) > 1:
        raise refused(f"mixes {' and '.join(dict.fromkeys(kinds))}, but a run uses one kind of device")
    if not entries[0].startswith(("cuda:", "mps:", "xpu:")):
        raise refused("does not start with cuda:, mps: or xpu:")

    kind = kinds[0]
    indices = [entry.removeprefix(f"{kind}:") for entry in entries]
    if kind == "mps" and (len(indices) > 1 or "all" in indices):
        raise OptionError(f"{option} {device!r} asks for several GPUs, but a Mac has one", "Write mps.")
    if indices == ["all"]:
        return f"{kind}:all"

    numbers: list[int] = []
    for index in indices:
        if not re.fullmatch(r"[0-9]{1,4}", index):
            raise refused(f"has {repr(index) if index else 'nothing'} where a GPU's number belongs")
        if int(index) in numbers:
            raise refused(f"names {kind}:{int(index)} twice")
        numbers.append(int(index))
    return f"{kind}:{','.join(map(str, numbers))}"


@dataclass
class Resources:
    title: ClassVar[str] = "Machine"

    threads: int | None = option(
        None, "The number of CPU threads. Default: one for each processor.", "N", scope="run"
    )
    device: str = option(
        "auto",
        "cpu, cuda, mps, xpu, or GPUs as in cuda:1, cuda:0,1 and cuda:all. auto takes a GPU that works.",
        "DEVICE",
        scope="run",
    )
    memory: int | str | None = option(
        None,
        "The most memory to use, such as 8GiB. Default: three quarters of the machine's.",
        "SIZE",
        scope="run",
    )
    activations: str = option(
        "int8",
        "The precision of activations. int8 rounds them as llama.cpp does on a CPU.",
        choices=_ACTIVATIONS,
    )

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

    @property
    def named_kind(self) -> str:
        """The kind of GPU that was named, such as "cuda", or else "cpu"."""
        return self.device.partition(":")[0] if self.names_gpu else "cpu"

    @property
    def names_several_gpus(self) -> bool:
        """Whether `device` is a list of GPUs or `all` of them. Only torch can tell that `all` is just one."""
        return "," in self.device or self.device.endswith(":all")


def cache_root() -> Path:
    """The folder that GGUFSMITH_CACHE names, or else `ggufsmith` in the user's cache folder."""
    folder = os.environ.get("GGUFSMITH_CACHE") or platformdirs.user_cache_dir("ggufsmith", appauthor=False)
    return host.reachable(Path(folder).expanduser())


def cache_folder(name: str) -> Path:
    """A folder in the cache, created on first use."""
    root = cache_root()
    with writing(root / name):
        root.mkdir(0o700, parents=True, exist_ok=True)  # it will hold parts of private models
        (root / name).mkdir(exist_ok=True)
    return root / name
