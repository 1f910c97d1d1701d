"""The result of measuring a drafter. It is apart from the measurement, which imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Acceptance:
    """How often a drafter's first token is the target's most likely one, at so many `tokens` of a text.

    That is the `rate` at which greedy decoding accepts the token. The original drafter has `reference_rate`
    at the same positions, and `same_draft` is how often the two propose the same token. Each error is a
    standard error, and `difference_error` is that of `rate - reference_rate`.
    """

    tokens: int
    rate: float
    rate_error: float
    reference_rate: float | None = None
    difference_error: float | None = None
    same_draft: float | None = None
