"""How much memory llama.cpp will have for a model on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ggufsmith.base import cgroup
from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import parse_size

AUTO = "auto"
_STEP = 256  # MiB, so that a small change does not give another file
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
    if sys.platform == "darwin":
        return "Apple"
    for device in sorted(_RENDER_DEVICES.glob("renderD*/device")):
        vendor = (
            _VENDORS.get((device / "vendor").read_text().strip()) if (device / "vendor").exists() else None
        )
        # Intel's built-in graphics are always on the first bus, and have only the host's memory.
        if vendor and not (vendor == "Intel" and device.resolve().name.startswith("0000:00:")):
            return vendor
    return None


def _free_on_gpu(flag: str) -> int | None:
    """The free MiB of the visible GPU that has most, or None where llama.cpp will run on the CPU."""
    gpus = _nvidia_gpus()
    if not gpus and (maker := _other_gpu()):
        raise _ask_for_size(flag, f"this machine has a GPU by {maker}, which nvidia-smi does not list")
    visible = _visible(gpus, flag)
    for gpu in visible:
        if not gpu.free.isdigit():
            raise _ask_for_size(flag, f"nvidia-smi gives no free memory for the {gpu.name}")
    return max((int(gpu.free) for gpu in visible), default=None)


def _free_on_host() -> int:
    """The free MiB of the host, within a container's limit."""
    import psutil

    return int(min(psutil.virtual_memory().available, cgroup.memory_left())) >> 20


def _in_steps(free: int, place: str, flag: str) -> int:
    free -= free % _STEP
    log.info(f"the {place} has {free}MiB free, so this is {flag} {free}MiB")
    return free << 20


def _is_auto(size: int | str) -> bool:
    return str(size).strip().lower() == AUTO


def host_memory(size: int | str, flag: str) -> int:
    """A size in bytes. "auto" is what is free on the host."""
    return _in_steps(_free_on_host(), "host", flag) if _is_auto(size) else parse_size(size)


def device_memory(size: int | str, flag: str, *, needs_gpu: bool) -> int:
    """A size in bytes. "auto" is what is free on the GPU or, without one, on the host."""
    if not _is_auto(size):
        return parse_size(size)
    free = _free_on_gpu(flag)
    if free is not None:
        return _in_steps(free, "GPU", flag)
    if needs_gpu:
        raise OptionError(
            f"{flag} auto finds no NVIDIA GPU, and --ram needs a GPU", "Give its memory as a size."
        )
    return host_memory(size, flag)
