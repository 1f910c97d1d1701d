"""Times our kernels against the vendor's libraries, on the user's GPU and at the sizes of an 8B model."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ggufsmith.base.memory import UNLIMITED
from ggufsmith.base.progress import progress
from ggufsmith.kernels.checks import Crossovers, Race
from ggufsmith.kernels.devices import Device
from ggufsmith.kernels.gpu.device import KernelDevice
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.case import Case, CaseInputs, Run

_SECONDS_TO_TIME = 0.2
_SECONDS_FOR_A_TRY = 0.01
_TRIES = 3
_ALWAYS = Crossovers(blas=1, sdpa=1)


def seconds_per_call(run: Run, device: Device, at_least: float | None = None) -> float:
    """The mean time of as many calls as take `at_least` so many seconds, by default a fifth of one."""
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        device.synchronize()
        elapsed = time.perf_counter() - start
        if elapsed > (at_least or _SECONDS_TO_TIME):
            return elapsed / calls
        calls *= 4


def _result_and_seconds(case: Case, ops: GpuOps) -> tuple[Tensor, float]:
    run = case.prepare(CaseInputs(ops))
    result = run()  # the first call also compiles
    ops.device.synchronize()
    return result, min(seconds_per_call(run, ops.device, _SECONDS_FOR_A_TRY) for _ in range(_TRIES))


def _race(library: str, tokens: int, case: Case, make_ops: Callable[..., GpuOps]) -> Race:
    """A library that fails, runs out of memory or disagrees with our kernel has lost."""
    try:
        expected, our_seconds = _result_and_seconds(case, make_ops(case.rounding))
        result, library_seconds = _result_and_seconds(case, make_ops(case.rounding, crossovers=_ALWAYS))
        difference = float((result - expected).norm() / expected.norm())
    except Exception as error:  # whatever a driver or a library raises
        return Race(library, tokens, failure=f"{type(error).__name__}: {error}")
    if not difference <= 2 * case.on_gpu:
        return Race(library, tokens, failure=f"its result differs from ours by {difference:.1e}")
    return Race(library, tokens, our_seconds, library_seconds)


def run_races(gpu: KernelDevice, disabled: Sequence[str]) -> list[Race]:
    """Runs the races of each library, unless a kernel that they need is `disabled`."""
    entries = [entry for entry in selections.races() if not selections.RACED[entry[0]] & set(disabled)]
    # Without a GPU's memory, the BLAS would get the matrix in many small tiles, and lose by their launches.
    memory = UNLIMITED.with_gpu(gpu.free_memory() or 0, unified=gpu.unified)
    make_ops = partial(GpuOps, gpu, memory=memory, disabled=disabled)
    races = []
    with progress(f"Timing libraries on {gpu.name}", len(entries)) as advance:
        for library, tokens, case in entries:
            races.append(_race(library, tokens, case, make_ops))
            advance(1)
    return races


def _crossover(races: Sequence[Race], library: str) -> int | None:
    """The fewest tokens from which a library has won every race. One that has ever failed is never used."""
    own = [race for race in races if race.library == library]
    if any(race.failure for race in own):
        return None
    crossover = None
    for race in sorted(own, key=lambda race: -race.tokens):
        if not race.library_wins:
            break
        crossover = race.tokens
    return crossover


def crossovers_of(races: Sequence[Race]) -> Crossovers:
    return Crossovers(blas=_crossover(races, "BLAS"), sdpa=_crossover(races, "SDPA"))
