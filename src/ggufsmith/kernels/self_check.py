"""Runs the op suite on the user's hardware, and remembers what failed there and what is fastest."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from ggufsmith.base.errors import OutputError, UnsupportedError
from ggufsmith.base.locks import locked
from ggufsmith.base.machine import cache_folder
from ggufsmith.base.progress import progress
from ggufsmith.base.records import read_record, write_record
from ggufsmith.kernels.checks import Check, CheckResult, Crossovers, Race
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.devices import HOST, Device, explaining_memory, is_out_of_memory
from ggufsmith.kernels.gpu.device import KernelDevice
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.ops import Ops
from ggufsmith.kernels.races import crossovers_of, run_races, seconds_per_call
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.case import Case, CaseInputs

_TORCH = "/torch"  # ends the name of a backend without our kernels
_MOST_COMPILERS = 8

MakeOps = Callable[[bool], Ops]  # from whether activations are rounded


def with_two_processors(gpu: KernelDevice) -> KernelDevice:
    """The same GPU, said to have two processors, so that small cases take the tiles of large ones."""
    gpu = copy.copy(gpu)
    gpu.limits = replace(gpu.limits, processors=2)
    return gpu


def _check(backend: str, make_ops: MakeOps, case: Case, timed: bool) -> Check:
    label = backend, case.op, case.type.name, case.shape
    try:
        ops = make_ops(case.rounding)
        error = case.error(case.result(ops))
        seconds = seconds_per_call(case.prepare(CaseInputs(ops)), ops.device) if timed else None
    except Exception as failure:  # whatever a driver or a compiler raises
        if is_out_of_memory(failure):
            raise
        return Check(*label, ok=False, failure=f"{type(failure).__name__}: {failure}")
    return Check(*label, error <= case.allowed(ops), error, seconds=seconds)


def _run(
    backend: str, make_ops: MakeOps, cases: Sequence[Case], timed: bool, threads: int = 1
) -> list[Check]:
    """With several `threads`, the cases run side by side."""

    def check(case: Case) -> Check:
        with torch.inference_mode():
            return _check(backend, make_ops, case, timed)

    checks = []
    with (
        progress(f"{'Timing' if timed else 'Checking'} kernels on {backend}", len(cases)) as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        for result in pool.map(check, cases) if threads > 1 else map(check, cases):
            checks.append(result)
            advance(1)
    return checks


def run_checks(
    device: Device, threads: int, with_kernels: bool, cases: Sequence[Case], *, timed: bool = False
) -> list[Check]:
    """Checks torch alone on a GPU, and then our kernels.

    The CPU core needs nothing of torch to fall back on.
    """

    def torch_alone(rounding: bool) -> Ops:
        return Ops(device, round_activations=rounding, half=device.half, threads=threads)

    checks = []
    with explaining_memory(device.name):
        if device is not HOST or not with_kernels:
            backend = device.name + _TORCH
            checks += _run(backend, torch_alone, [x for x in cases if selections.applies(x, backend)], timed)
        if with_kernels:
            make_ops = (
                partial(GpuOps, device) if isinstance(device, KernelDevice) else partial(CpuOps, threads)
            )
            own_cases = [x for x in cases if selections.applies(x, device.name)]
            # Nearly all the time of CUDA's checks is NVRTC's, which compiles on any thread.
            compilers = min(threads, _MOST_COMPILERS) if device.name == "cuda" and not timed else 1
            checks += _run(device.name, make_ops, own_cases, timed, compilers)
    return checks


def check_briefly(device: Device, threads: int, with_kernels: bool) -> list[Check]:
    if with_kernels and isinstance(device, KernelDevice):
        device = with_two_processors(device)
    return run_checks(device, threads, with_kernels, selections.brief())


def require_responding(gpu: Device) -> None:
    """Refuses a GPU that a faulty kernel has spoiled for the rest of this process."""
    try:
        gpu.to_device(torch.zeros(1)).cpu()
    except RuntimeError as error:
        raise UnsupportedError(
            f"one of our kernels crashed on {gpu.description}",
            "Run the command again. It will use that GPU without the kernel.",
        ) from error


def _record_path(gpu: Device, with_kernels: bool) -> Path:
    """Another GPU, library or version of the backend's source has another record."""
    digest = hashlib.sha256(f"{gpu.description} {with_kernels}".encode())
    folder = Path(__file__).parent
    for path in sorted([*folder.rglob("*.h"), *folder.rglob("*.py")]):
        digest.update(path.read_bytes())
    return cache_folder("devices") / f"{digest.hexdigest()[:32]}.json"


@contextmanager
def one_at_a_time(gpu: Device, with_kernels: bool) -> Iterator[None]:
    """Runs that start together take turns to check, so that they disturb no race and share one result."""
    with ExitStack() as stack:
        with suppress(OutputError):  # without a cache, there is nothing to share
            lock = _record_path(gpu, with_kernels).with_suffix(".lock")
            stack.enter_context(locked(lock, f"the check of {gpu.description}"))
        yield


def _failures(checks: Sequence[Check]) -> CheckResult:
    failed = [check for check in checks if not check.ok]
    torch_failures = [f"{check.op} {check.type}" for check in failed if check.backend.endswith(_TORCH)]
    failed_ops = {check.op for check in failed if not check.backend.endswith(_TORCH)}
    return CheckResult(torch_failures, selections.overrides_behind(failed_ops))


def race(gpu: Device, with_kernels: bool, checks: Sequence[Check]) -> list[Race]:
    """Times the kernels that have passed their checks against the vendor's libraries."""
    failures = _failures(checks)
    if not (with_kernels and isinstance(gpu, KernelDevice)) or failures.torch_failures:
        return []
    return run_races(gpu, failures.failed_overrides)


def remember(
    gpu: Device, with_kernels: bool, checks: Sequence[Check], races: Sequence[Race] = ()
) -> CheckResult:
    """Records what failed among the checks, and who won the races."""
    result = replace(_failures(checks), crossovers=crossovers_of(races))
    with suppress(OutputError):  # without a cache, the next run checks again
        write_record(_record_path(gpu, with_kernels), result=asdict(result))
    return result


def remembered(gpu: Device, with_kernels: bool) -> CheckResult | None:
    with suppress(OutputError):
        if result := read_record(_record_path(gpu, with_kernels)).get("result"):
            crossovers = Crossovers(**result["crossovers"])
            return CheckResult(result["torch_failures"], result["failed_overrides"], crossovers)
    return None
