"""The `doctor` command."""

from dataclasses import dataclass

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.machine import DEVICES, thread_count
from ggufsmith.base.options import choose
from ggufsmith.kernels.checks import Check
from ggufsmith.kernels.codec import instruction_set


@dataclass(frozen=True)
class Backend:
    """`detail` describes the device or, if it is not `available`, says why and what to do."""

    name: str
    available: bool
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """`ok` is whether every check passed."""

    backends: tuple[Backend, ...]
    checks: tuple[Check, ...]
    ok: bool


def check_backends(*, bench: bool = False, device: str = "auto", threads: int | None = None) -> Diagnosis:
    """Checks the kernels on every backend that is available, or on one `device`. With `bench` it also
    checks and times larger cases. `device="auto"` in later runs goes by this result."""
    device, threads = choose("device", device, *DEVICES), thread_count(threads)

    from ggufsmith.kernels.backends import check_briefly, open_gpu, remember, run_checks
    from ggufsmith.kernels.suite import selections
    from ggufsmith.runtime.backend import quiet_torch

    backends, checks = [], []
    for name in DEVICES[1:] if device == "auto" else [device]:
        try:
            gpu = None if name == "cpu" else open_gpu(name)
        except UnsupportedError as error:
            if device != "auto":
                raise
            backends.append(Backend(name, False, f"{error}. {error.hint}"))
            continue
        backends.append(
            Backend(name, True, gpu.description if gpu else f"{instruction_set()}, {threads} threads")
        )
        with quiet_torch():
            found = check_briefly(gpu, threads)
            found += run_checks(gpu, threads, selections.timed(), timed=True) if bench else []
        if gpu:
            remember(gpu, found)
        checks += found
    return Diagnosis(tuple(backends), tuple(checks), all(check.ok for check in checks))
