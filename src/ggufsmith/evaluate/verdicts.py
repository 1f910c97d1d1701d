"""Whether a changed reply is better or worse than the original's, and whether their counts are chance."""

import math
from dataclasses import dataclass

WORSE = "worse"
DIFFERENT = "different"
BETTER = "better"
SIGNIFICANCE = 0.05

# In nats per token. Two sound replies that part at a near tie are rarely as far apart as the first figure.
_NOTABLE_SHIFT = 0.25
_NONSENSE_SHIFT = 1.0


@dataclass(frozen=True)
class Assessment:
    """What is known of one model's reply. `log_prob` is the mean over its tokens, under the original model.

    `is_right` is None where the chat expects no reply, and no scorer is given.
    """

    is_right: bool | None
    faults: tuple[str, ...]
    log_prob: float


def _reason_against(one: Assessment, other: Assessment, *, only_scorer: bool) -> tuple[int, str] | None:
    """Why one reply is worse than the other, with the weight of that reason."""
    if other.is_right and not one.is_right:
        return 4, "is not as expected"
    if one.is_right:
        return None
    shortfall = other.log_prob - one.log_prob
    if not shortfall <= _NONSENSE_SHIFT:
        return 3, "is far less likely"
    if only_scorer:
        return None
    if len(one.faults) > len(other.faults):
        return 2, " and ".join(fault for fault in one.faults if fault not in other.faults)
    if shortfall > _NOTABLE_SHIFT:
        return 1, "is less likely"
    return None


@dataclass(frozen=True)
class Verdict:
    """`name` is "worse", "different" or "better". The worse a reply, the higher its `severity`."""

    name: str
    severity: int = 0
    reason: str | None = None


def judge(reply: Assessment, original: Assessment, *, only_scorer: bool) -> Verdict:
    """The same rules hold for both replies, so that by chance a change is as often better as worse.

    With `only_scorer`, two wrong replies are only different, unless one of them is nonsense.
    """
    our_weight, our_reason = _reason_against(reply, original, only_scorer=only_scorer) or (0, "")
    their_weight, their_reason = _reason_against(original, reply, only_scorer=only_scorer) or (0, "")
    if our_weight > their_weight:
        return Verdict(WORSE, our_weight, f"this file's reply {our_reason}")
    if their_weight > our_weight:
        return Verdict(BETTER, -their_weight, f"the original's reply {their_reason}")
    return Verdict(DIFFERENT)


def sign_test(worse: int, better: int) -> float:
    """A one-sided p-value: the chance that coin tosses fall at least so far to the larger count's side."""
    tosses = worse + better
    outcomes = sum(math.comb(tosses, count) for count in range(max(worse, better), tosses + 1))
    return outcomes / (1 << tosses)
