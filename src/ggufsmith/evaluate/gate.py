"""What a file must meet."""

from dataclasses import dataclass

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.options import option
from ggufsmith.evaluate.score import Verdict


@dataclass
class Gate:
    max_kld: float | None = option(None, "Exit with 3 if the KL divergence is higher.", "X", scope="file")
    min_expected: float | None = option(
        None, "Exit with 3 if a smaller share of replies is as expected, such as 0.9.", "SHARE", scope="file"
    )
    max_changed: int | None = option(
        None, "Exit with 3 if more replies differ from the original's.", "N", scope="file"
    )

    def __post_init__(self) -> None:
        if self.max_kld is not None and not self.max_kld >= 0:
            raise OptionError(f"--max-kld is {self.max_kld}, but a KL divergence is 0 or more", "Try 0.05.")
        if self.min_expected is not None and not 0 <= self.min_expected <= 1:
            raise OptionError(
                f"--min-expected is {self.min_expected:g}, but a share is from 0 to 1", "Try 0.9."
            )
        require_at_least(0, max_changed=self.max_changed)

    @property
    def flags(self) -> list[str]:
        """Those that are given."""
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value is not None]

    @property
    def counts_replies(self) -> bool:
        return self.min_expected is not None or self.max_changed is not None

    def miss(self, verdict: Verdict) -> str | None:
        """How the figures fall short, if they do."""
        score, found = verdict.validation, verdict.replies
        if score and self.max_kld is not None and not (score.kld or 0) <= self.max_kld:
            return f"the KL divergence is {score.kld:.6f}, above --max-kld {self.max_kld:g}"
        if not found:
            return "the text has no replies to count" if self.counts_replies else None
        if self.min_expected is not None and found.expected / found.replies < self.min_expected:
            return (
                f"{found.expected} of {found.replies} replies are as expected, "
                f"under --min-expected {self.min_expected:g}"
            )
        if (
            self.max_changed is not None
            and (changed := found.replies - (found.identical or 0)) > self.max_changed
        ):
            return f"{changed} of {found.replies} replies changed, above --max-changed {self.max_changed}"
        return None
