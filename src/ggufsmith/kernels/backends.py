"""Opens the backend that --device asks for. A GPU is used only as far as it has passed the self-check."""

import os
from collections.abc import Callable, Collection

import torch

from ggufsmith.base.errors import GgufsmithError, UnsupportedError
from ggufsmith.base.machine import thread_count
from ggufsmith.base.memory import UNLIMITED, MemoryBudget
from ggufsmith.base.options import choose
from ggufsmith.base.progress import log
from ggufsmith.kernels import self_check
from ggufsmith.kernels.checks import NO_CROSSOVERS, CheckResult, Crossovers
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.devices import HOST, Device, XpuDevice, explaining_memory
from ggufsmith.kernels.gpu.cuda import CudaDevice
from ggufsmith.kernels.gpu.device import KernelDevice
from ggufsmith.kernels.gpu.metal import MetalDevice
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.ops import Ops

GPUS: dict[str, Callable[[int | None], Device]] = {"cuda": CudaDevice, "mps": MetalDevice, "xpu": XpuDevice}


def visible_gpu() -> str | None:
    """The kind of GPU that torch sees, if there is one."""
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "xpu" if torch.xpu.is_available() else None


def uses_kernels() -> bool:
    """Whether our kernels override torch. GGUFSMITH_KERNELS=off leaves everything to torch."""
    return choose("GGUFSMITH_KERNELS", os.environ.get("GGUFSMITH_KERNELS") or "on", "on", "off") == "on"


def open_device(device: str) -> Device:
    """Opens "cpu", or a GPU such as "cuda:1". Any failure of a driver or a library is an UnsupportedError."""
    name, _, index = device.partition(":")
    if name == "cpu":
        return HOST
    try:
        with explaining_memory(name):
            return GPUS[name](int(index) if index else None)
    except GgufsmithError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UnsupportedError(
            f"the {name} device cannot be started ({cause})",
            "Use --device cpu, or update the GPU's driver to one that this torch supports.",
        ) from error


def make_ops(
    device: Device,
    threads: int,
    round_activations: bool,
    memory: MemoryBudget = UNLIMITED,
    disabled: Collection[str] = (),
    crossovers: Crossovers = NO_CROSSOVERS,
) -> Ops:
    """The backend on a device, with all of our kernels that run there but for those that are `disabled`."""
    if uses_kernels() and device is HOST:
        return CpuOps(threads, round_activations, memory)
    if uses_kernels() and isinstance(device, KernelDevice) and not device.without_kernels:
        return GpuOps(
            device,
            round_activations,
            threads=threads,
            memory=memory,
            disabled=disabled,
            crossovers=crossovers,
        )
    # On a CPU, `--activations float` also asks for products in float32.
    half = None if device is HOST and not round_activations else device.half
    return Ops(device, round_activations=round_activations, half=half, threads=threads, memory=memory)


def _checked(device: str, *, again: bool) -> tuple[Device, CheckResult]:
    """A GPU on which torch works, and what the self-check found there.

    With `again`, a GPU that is remembered as failing is checked once more.
    """
    gpu = open_device(device)
    with_kernels = uses_kernels() and not gpu.without_kernels
    with self_check.one_at_a_time(gpu, with_kernels):
        result = self_check.remembered(gpu, with_kernels)
        if result is None or (result.torch_failures and again):
            log.info(f"checking {gpu.description}; the result is remembered")
            checks = self_check.check_briefly(gpu, thread_count(None), with_kernels)
            races = self_check.race(gpu, with_kernels, checks)
            result = self_check.remember(gpu, with_kernels, checks, races)
    if result.torch_failures:
        raise UnsupportedError(
            f"torch failed {len(result.torch_failures)} of its checks on {gpu.description}, "
            f"first {result.torch_failures[0]}",
            "Run `ggufsmith doctor` to check it again and see the details, or use --device cpu.",
        )
    if result.failed_overrides:
        self_check.require_responding(gpu)
        log.info(
            f"our kernels for {', '.join(result.failed_overrides)} failed their checks on this GPU, so torch "
            "does that work; `ggufsmith doctor` checks again"
        )
    elif gpu.without_kernels:
        log.info(
            f"torch runs without our kernels on this GPU, and the CPU encodes blocks: {gpu.without_kernels}"
        )
    return gpu, result


def choose_device(device: str) -> tuple[Device, CheckResult]:
    """The device that a value of --device means, and what the self-check found on it."""
    if device == "cpu":
        return HOST, CheckResult()
    if device != "auto":
        return _checked(device, again=True)
    name = visible_gpu()
    if name is not None:
        try:
            return _checked(name, again=False)
        except GgufsmithError as error:
            log.info(f"using the CPU: {error.message}. {error.hint}")
    return HOST, CheckResult()
