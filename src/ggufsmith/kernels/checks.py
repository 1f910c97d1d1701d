"""The results of checking a backend. They stand apart so that reports need no torch."""

from dataclasses import dataclass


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
