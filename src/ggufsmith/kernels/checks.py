"""The results of checking a backend. They stand apart so that reports need no torch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """One case on one backend. `error` is relative to a float64 reference, `failure` says why the case
    could not run, and `seconds` is the time of one call."""

    backend: str
    op: str
    type: str
    shape: str
    ok: bool
    error: float | None = None
    failure: str | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Crossovers:
    """The token counts from which the vendor's libraries replace our kernels. None is never.

    `blas` counts the tokens of a matmul, and `sdpa` those of one sequence.
    """

    blas: int | None = None
    sdpa: int | None = None


NO_CROSSOVERS = Crossovers()


@dataclass(frozen=True)
class CheckResult:
    """What the self-check found on a GPU.

    With any `torch_failures` the GPU is not used, and `failed_overrides` are disabled.
    """

    torch_failures: list[str] = field(default_factory=list)
    failed_overrides: list[str] = field(default_factory=list)
    crossovers: Crossovers = NO_CROSSOVERS
