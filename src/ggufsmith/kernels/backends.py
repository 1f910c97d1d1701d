"""Chooses a backend. A GPU is used only after it has passed the brief suite on this machine."""

import copy
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from ggufsmith.base.errors import GgufsmithError, OutputError, UnsupportedError
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.progress import log, progress
from ggufsmith.base.records import read_record, write_record
from ggufsmith.kernels.checks import Check
from ggufsmith.kernels.gpu.cuda import CudaDevice
from ggufsmith.kernels.gpu.device import FOLDER, Device
from ggufsmith.kernels.gpu.metal import MetalDevice
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.native import CpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.case import Case, Inputs, Run

GPUS: dict[str, Callable[[], Device]] = {"cuda": CudaDevice, "mps": MetalDevice}
_SECONDS_TO_TIME = 0.2


def visible_gpu() -> str | None:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


def make_ops(gpu: Device | None, threads: int, rounding: bool, memory: float = math.inf) -> Ops:
    return CpuOps(threads, rounding, memory) if gpu is None else GpuOps(gpu, rounding)


def narrowed(gpu: Device) -> Device:
    """The same device, said to have two processors, so that small cases take the tiles of large ones."""
    gpu = copy.copy(gpu)
    gpu.limits = replace(gpu.limits, processors=2)
    return gpu


def _out_of_memory(error: Exception) -> bool:
    """torch's CUDA allocator, its MPS one and the CUDA driver each raise their own type."""
    return not isinstance(error, GgufsmithError) and "out of memory" in str(error).lower()


@contextmanager
def explaining_memory(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _out_of_memory(error):
            raise
        raise GgufsmithError(
            f"the {name} device ran out of memory",
            "It must hold one layer and one batch. Close other programs that use it, "
            "lower --context or --memory, or use --device cpu.",
        ) from error


def seconds_per_call(run: Run, gpu: Device | None) -> float:
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if gpu:
            gpu.synchronize()
        if (elapsed := time.perf_counter() - start) > _SECONDS_TO_TIME:
            return elapsed / calls
        calls *= 4


def run_checks(
    gpu: Device | None, threads: int, cases: Sequence[Case], *, timed: bool = False
) -> list[Check]:
    name = gpu.name if gpu else "cpu"

    def check(case: Case) -> Check:
        label = name, case.op, case.type.name, case.shape
        try:
            ops = make_ops(gpu, threads, case.rounding)
            error = case.error(case.result(ops))
            seconds = seconds_per_call(case.prepare(Inputs(ops)), gpu) if timed else None
        except Exception as failure:  # whatever a driver or a compiler raises
            if _out_of_memory(failure):
                raise
            return Check(*label, ok=False, failure=f"{type(failure).__name__}: {failure}")
        return Check(*label, error <= case.allowed(ops), error, seconds=seconds)

    checks = []
    cases = [case for case in cases if selections.applies(case, name)]
    with (
        explaining_memory(name),
        progress(f"{'Timing' if timed else 'Checking'} {name}", len(cases)) as advance,
    ):
        for case in cases:
            checks.append(check(case))
            advance(1)
    return checks


def check_briefly(gpu: Device | None, threads: int) -> list[Check]:
    return run_checks(gpu and narrowed(gpu), threads, selections.brief())


def _verdict_path(gpu: Device) -> Path:
    """Another card, library or kernel source has another verdict."""
    digest = hashlib.sha256(gpu.description.encode())
    for path in sorted([*FOLDER.parent.rglob("*.h"), *FOLDER.glob("*.py")]):
        digest.update(path.read_bytes())
    return cache_folder("devices") / f"{digest.hexdigest()[:32]}.json"


def remember(gpu: Device, checks: Sequence[Check]) -> list[str]:
    """Records and returns the checks that failed."""
    failed = [f"{check.op} {check.type}" for check in checks if not check.ok]
    with suppress(OutputError):  # without a cache, the next run checks again
        write_record(_verdict_path(gpu), failed=failed)
    return failed


def _remembered(gpu: Device) -> list[str] | None:
    with suppress(OutputError):
        return read_record(_verdict_path(gpu)).get("failed")
    return None


def open_gpu(name: str) -> Device:
    """Opens the GPU of that backend. Any failure of its driver or libraries is an UnsupportedError."""
    try:
        with explaining_memory(name):
            return GPUS[name]()
    except GgufsmithError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UnsupportedError(
            f"the {name} device cannot be started ({cause})",
            "Use --device cpu, or update the GPU's driver to one that this torch supports.",
        ) from error


def _working(name: str, *, again: bool) -> Device:
    """With `again`, a failure that is remembered is checked once more."""
    gpu = open_gpu(name)
    failed = _remembered(gpu)
    if failed is None or (failed and again):
        log.info(f"checking the kernels on {gpu.description}; the result is remembered")
        failed = remember(gpu, check_briefly(gpu, 1))
    if failed:
        raise UnsupportedError(
            f"{gpu.description} failed {len(failed)} of its checks, first {failed[0]}",
            "Run `ggufsmith doctor` to check it again and see the details, or use --device cpu.",
        )
    return gpu


def choose_gpu(device: str) -> Device | None:
    """The GPU that a value of --device means, or None for the CPU."""
    if device != "auto":
        return None if device == "cpu" else _working(device, again=True)
    if (name := visible_gpu()) is None:
        return None
    try:
        return _working(name, again=False)
    except GgufsmithError as error:
        log.info(f"using the CPU: {error}. {error.hint}")
        return None
