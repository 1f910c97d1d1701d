"""What a file must meet."""

from dataclasses import dataclass
from typing import ClassVar

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.options import option
from ggufsmith.evaluate.score import Metrics

# Past these figures a file is no longer its model. Files of 1 to 2 bits of large models stay within them.
_LOST_KLD = 1.5
_LOST_COSINE = 0.8
_LOST_ORDER = 0.65  # chance gives 0.5

REPLY_GATES = "min_expected", "max_changed", "max_worse"


def lost_model(metrics: Metrics) -> str | None:
    """A warning for a file that is far from its original, whatever its gate. None for any other."""
    score, similarity, ordering, _ = metrics
    if score and score.kld is not None and not score.kld <= _LOST_KLD:
        figures = f"its KL divergence is {score.kld:.2f}, and it keeps {score.same_top:.0%} of the top tokens"
    elif similarity and not similarity.mean >= _LOST_COSINE:
        figures = f"its embeddings have a cosine similarity of {similarity.mean:.2f} to the original's"
    elif ordering and not ordering.same_order >= _LOST_ORDER:
        figures = f"it orders only {ordering.same_order:.0%} of the pairs of passages as the original does"
    else:
        return None
    return f"this file no longer behaves as its model: {figures}. Do not use it. Make a larger file."


@dataclass
class Gate:
    """The limits that a file's metrics must keep to."""

    title: ClassVar[str] = "Gates"

    max_kld: float | None = option(
        None, "Exit with 3 if the KL divergence from the original is above X.", "X", scope="file"
    )
    min_expected: float | None = option(
        None, "Exit with 3 if a smaller share of replies is as expected, such as 0.9.", "SHARE", scope="file"
    )
    max_changed: int | None = option(
        None, "Exit with 3 if more than N replies differ from the original's.", "N", scope="file"
    )
    max_worse: int | None = option(
        None, "Exit with 3 if more than N replies are worse than the original's.", "N", scope="file"
    )

    def __post_init__(self) -> None:
        if self.max_kld is not None and not self.max_kld >= 0:
            raise OptionError(f"--max-kld is {self.max_kld}, but a KL divergence is 0 or more", "Try 0.05.")
        if self.min_expected is not None and not 0 <= self.min_expected <= 1:
            raise OptionError(
                f"--min-expected is {self.min_expected:g}, but a share is from 0 to 1", "Try 0.9."
            )
        require_at_least(0, max_changed=self.max_changed, max_worse=self.max_worse)

    @property
    def flags(self) -> list[str]:
        """The flags of the limits that are given."""
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value is not None]

    @property
    def counts_replies(self) -> bool:
        return any(getattr(self, name) is not None for name in REPLY_GATES)

    def miss(self, metrics: Metrics) -> str | None:
        """How the metrics fall short, if they do."""
        score = metrics.validation
        found = metrics.replies
        if score and self.max_kld is not None and not (score.kld or 0) <= self.max_kld:
            return f"the KL divergence is {score.kld:.6f}, above --max-kld {self.max_kld:g}"
        if not found:
            return "the text has no replies to count" if self.counts_replies else None
        if self.min_expected is not None and found.expected / found.replies < self.min_expected:
            return (
                f"{found.expected} of {found.replies} replies are as expected, "
                f"under --min-expected {self.min_expected:g}"
            )
        changed = found.replies - (found.identical or 0)
        if self.max_changed is not None and changed > self.max_changed:
            return f"{changed} of {found.replies} replies changed, above --max-changed {self.max_changed}"
        worse = changed if found.worse is None else found.worse  # a change that was not judged may be worse
        if self.max_worse is not None and worse > self.max_worse:
            return f"{worse} of {found.replies} replies are worse, above --max-worse {self.max_worse}"
        return None
