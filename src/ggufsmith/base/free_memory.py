"""How much memory llama.cpp will have for a model on this machine."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import parse_size
from ggufsmith.base.system import cgroup

AUTO = "auto"
_STEP = 256  # MiB, so that a small change does not give another file
_MOST_GPUS = 16  # as in llama.cpp
_SMALL_MAC = 32 << 30  # bytes
_BETWEEN_SIZES = re.compile(r"(?<=[a-z])\s*[,+]\s*", re.IGNORECASE)
_REPEATED = re.compile(r"(\d{1,6})\s*[x*\N{MULTIPLICATION SIGN}]\s*(.+)", re.IGNORECASE)
_RENDER_DEVICES = Path("/sys/class/drm")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}


class _NvidiaGpu(NamedTuple):
    uuid: str
    name: str
    free: str  # MiB, or "[N/A]" where the GPU shares the host's memory


def _nvidia_gpus() -> list[_NvidiaGpu]:
    """The GPUs that nvidia-smi lists, in the order of their buses. A CPU build of torch would see none."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    query = [program, "--query-gpu=uuid,name,memory.free", "--format=csv,noheader,nounits"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    lines = done.stdout.splitlines() if done.returncode == 0 else []
    return [_NvidiaGpu(*line.split(", ")) for line in lines]


def _ask_for_size(flag: str, cause: str) -> OptionError:
    return OptionError(
        f"{flag} auto cannot tell how much memory llama.cpp will have: {cause}",
        f"Give a size, such as {flag} 8GiB. `llama-server --list-devices` prints what each GPU has free.",
    )


def _visible(gpus: list[_NvidiaGpu], flag: str) -> list[_NvidiaGpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves. CUDA stops at the first entry that names none."""
    entries = os.environ.get("CUDA_VISIBLE_DEVICES")
    if entries is None:
        return gpus
    visible = []
    for entry in map(str.strip, entries.split(",")):
        if entry.startswith("MIG-"):
            raise _ask_for_size(flag, "CUDA_VISIBLE_DEVICES names a part of a GPU")
        if entry.isdigit():
            # CUDA numbers the fastest first, and nvidia-smi does not say which that is.
            if len({gpu.name for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
                cause = "the GPUs differ, and without CUDA_DEVICE_ORDER=PCI_BUS_ID their numbers are unknown"
                raise _ask_for_size(flag, cause)
            named = gpus[int(entry) : int(entry) + 1]
        else:
            named = [gpu for gpu in gpus if entry and gpu.uuid.startswith(entry)]
        if len(named) != 1:
            break
        visible += named
    return visible


def _other_gpu() -> str | None:
    """The maker of a GPU that nvidia-smi does not list, if this machine has one."""
    for device in sorted(_RENDER_DEVICES.glob("renderD*/device")):
        vendor = (
            _VENDORS.get((device / "vendor").read_text().strip()) if (device / "vendor").exists() else None
        )
        # Intel's built-in graphics are always on the first bus, and have only the host's memory.
        if vendor and not (vendor == "Intel" and device.resolve().name.startswith("0000:00:")):
            return vendor
    return None


def _free_on_gpus(flag: str) -> list[int]:
    """The free MiB of each visible GPU. There is none where llama.cpp will run on the CPU."""
    gpus = _nvidia_gpus()
    if not gpus and (maker := _other_gpu()):
        raise _ask_for_size(flag, f"this machine has a GPU by {maker}, which nvidia-smi does not list")
    visible = _visible(gpus, flag)
    for gpu in visible:
        if not gpu.free.isdigit():
            raise _ask_for_size(flag, f"nvidia-smi gives no free memory for the {gpu.name}")
    return [int(gpu.free) for gpu in visible]


def _free_on_host() -> int:
    """The free MiB of the host, within a container's limit."""
    import psutil

    return int(min(psutil.virtual_memory().available, cgroup.memory_left())) >> 20


def _in_steps(free: list[int], place: str, flag: str) -> tuple[int, ...]:
    sizes = [each - each % _STEP for each in free]
    text = ",".join(f"{size}MiB" for size in sizes)
    log.info(f"{text} is free on the {place}, so this is {flag} {text}")
    return tuple(size << 20 for size in sizes)


def is_auto(size: int | str) -> bool:
    return str(size).strip().lower() == AUTO


def host_memory(size: int | str, flag: str) -> int:
    """A size in bytes. "auto" is what is free on the host."""
    return _in_steps([_free_on_host()], "host", flag)[0] if is_auto(size) else parse_size(size)


def listed_sizes(sizes: int | str) -> list[str]:
    """Each GPU's size in `24GiB,16GiB` or `4x24GiB`. Only a comma after a unit parts two sizes."""
    listed = []
    for item in _BETWEEN_SIZES.split(str(sizes).strip()):
        repeated = _REPEATED.fullmatch(item)
        listed += [repeated[2]] * min(int(repeated[1]), _MOST_GPUS + 1) if repeated else [item]
    if not 0 < len(listed) <= _MOST_GPUS:
        raise OptionError(f"llama.cpp runs on 1 to {_MOST_GPUS} GPUs, and {sizes} is not that", "Correct it.")
    return listed


def gpu_share(unified: int) -> int:
    """The bytes that macOS lets the GPU use, by default, of a Mac with that much memory."""
    return unified * 2 // 3 if unified <= _SMALL_MAC else unified * 3 // 4


def _free_on_a_mac() -> int:
    import psutil

    return min(_free_on_host(), gpu_share(psutil.virtual_memory().total) >> 20)


def device_memories(sizes: int | str, flag: str, *, needs_gpu: bool) -> tuple[int, ...]:
    """The bytes of each device. "auto" is what is free on the GPUs or, without any, on the host."""
    if not is_auto(sizes):
        return tuple(map(parse_size, listed_sizes(sizes)))
    if sys.platform == "darwin":
        if needs_gpu:
            raise OptionError(
                "a Mac's GPU shares the host's memory, so --ram would count it twice", "Drop --ram."
            )
        return _in_steps([_free_on_a_mac()], "Mac's GPU", flag)
    if free := _free_on_gpus(flag):
        return _in_steps(free, "GPUs" if free[1:] else "GPU", flag)
    if needs_gpu:
        raise OptionError(
            f"{flag} auto finds no NVIDIA GPU, and --ram needs a GPU", "Give its memory as a size."
        )
    return (host_memory(sizes, flag),)
