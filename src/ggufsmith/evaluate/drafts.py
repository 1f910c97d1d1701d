"""The result of measuring a drafter. It is apart from the measurement, which imports torch."""

from dataclasses import dataclass

from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Rows, Table


@dataclass(frozen=True, repr=False)
class Acceptance(Result):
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

    _main_fields = ("rate", "reference_rate", "tokens")

    def rows(self, text: str | None = None) -> Rows:
        original = "" if self.reference_rate is None else f" (original {self.reference_rate:.1%})"
        yield "drafts accepted", f"{self.rate:.1%} ± {self.rate_error:.1%}{original}"
        if self.reference_rate is not None:
            change = self.rate - self.reference_rate
            yield "change in acceptance", f"{change:+.1%} ± {self.difference_error:.1%}"
            yield "same draft", f"{self.same_draft:.1%}"
        source = f" of {text}" if text else ""
        yield "drafted on", f"{self.tokens:,} tokens{source}"

    def _sections(self) -> Sections:
        yield Table(self.rows())
