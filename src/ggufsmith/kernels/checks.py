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
class Race:
    """The seconds that our kernel and a vendor's `library`, "BLAS" or "SDPA", took for so many tokens.

    `failure` says why there are no times.
    """

    library: str
    tokens: int
    our_seconds: float | None = None
    library_seconds: float | None = None
    failure: str | None = None

    @property
    def library_wins(self) -> bool:
        """A library must be 5% faster, so that noise seldom changes the choice."""
        if self.our_seconds is None or self.library_seconds is None:
            return False
        return self.library_seconds < 0.95 * self.our_seconds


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
