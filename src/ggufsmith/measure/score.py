"""The result of an evaluation. It stands apart so that reports need no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    """Errors are standard errors over the `tokens` scored. The optional figures need a reference:
    `kld` is in nats, and `same_top` is the share of tokens where both models' likeliest agree."""

    ppl: float
    ppl_error: float
    tokens: int
    activations: str
    kld: float | None = None
    kld_error: float | None = None
    same_top: float | None = None
    reference_ppl: float | None = None
    device: str = "cpu"
