"""The result of comparing a model's replies. It is apart from the comparison, which imports torch."""

from dataclasses import dataclass

from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Rows, SideBySide, Table
from ggufsmith.evaluate.verdicts import BETTER, SIGNIFICANCE, WORSE

_MOST_SHOWN = 20
_PROMPT_SHOWN = 200  # characters
_FEW_REPLIES = 20  # with fewer, only a gross loss is beyond chance


def _odds(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _heading(name: str, cut_short: bool | None) -> str:
    return f"{name} (cut short)" if cut_short else name


@dataclass(frozen=True, repr=False)
class ChangedReply(Result):
    """A reply that is not the reference's or, without a reference, not the expected one.

    `place` names its chat, and `prompt` is the message before it. `expected` is None for a prompt alone.
    `faults` say whether it loops, runs on or breaks its format. It is `cut_short` if it reached its limit.

    The other fields need a reference. `verdict` is "worse", "better" or "different", and the first two have a
    `reason`. `likelihood_shift` is the reply's mean log-probability under the reference, less that of the
    reference's own reply, in nats per token. The two replies begin with `shared_tokens` that are the same.
    """

    place: str
    prompt: str
    expected: str | None
    reply: str
    reference_reply: str | None = None
    verdict: str | None = None
    reason: str | None = None
    likelihood_shift: float | None = None
    shared_tokens: int | None = None
    faults: tuple[str, ...] = ()
    cut_short: bool = False
    reference_cut_short: bool | None = None

    _main_fields = ("place", "verdict", "reason")

    def _remarks(self) -> list[str]:
        remarks = []
        if self.verdict:
            remarks.append(f"{self.verdict}: {self.reason}" if self.reason else "only different")
        unsaid = [fault for fault in self.faults if f"this file's reply {fault}" not in (self.reason or "")]
        if unsaid:
            remarks.append(f"this file's reply {' and '.join(unsaid)}")
        if self.likelihood_shift is not None and self.shared_tokens is not None:
            remarks.append(f"likelihood {self.likelihood_shift:+.2f} per token")
            remarks.append(f"departs at token {self.shared_tokens + 1}")
        return remarks

    def side_by_side(self) -> SideBySide:
        prompt = " ".join(self.prompt.split())
        ellipsis = "…" if prompt[_PROMPT_SHOWN:] else ""
        caption = [f"{self.place}: {prompt[:_PROMPT_SHOWN]}{ellipsis}"]
        if remarks := self._remarks():
            caption.append("; ".join(remarks))
        texts = {
            "expected": self.expected,
            _heading("original", self.reference_cut_short): self.reference_reply,
            _heading("this file", self.cut_short): self.reply,
        }
        return SideBySide(caption, {heading: text for heading, text in texts.items() if text is not None})

    def _sections(self) -> Sections:
        yield self.side_by_side()


@dataclass(frozen=True, repr=False)
class Replies(Result):
    """A model's greedy completions, counted and judged.

    Of so many `replies`, how many are as `expected`, how many of the reference's are, and how many are
    `identical` to the reference's. For `prompts_alone`, the reference's reply is the expected one.

    `changed` has the replies that are not identical, the worst first or, without a reference, those that
    are not as expected. A validation leaves it out. A changed reply is `worse`, `better` or only `different`.
    `p_value` is the sign test's for the first two counts. Open-ended replies that have become notably less
    likely have a `likelihood_p_value` too. The difference is `beyond_chance` if either is under 0.05.

    `likelihood_shift` is the mean over all replies, and `shared_tokens` the median over those that changed.
    `cut_short` counts the replies that reached their limit. `passed` is whether a given gate was met.
    """

    replies: int
    expected: int
    reference_expected: int | None = None
    identical: int | None = None
    changed: tuple[ChangedReply, ...] | None = None
    worse: int | None = None
    better: int | None = None
    different: int | None = None
    p_value: float | None = None
    likelihood_p_value: float | None = None
    beyond_chance: bool | None = None
    likelihood_shift: float | None = None
    likelihood_shift_error: float | None = None
    shared_tokens: int | None = None
    cut_short: int | None = None
    prompts_alone: bool | None = None
    passed: bool | None = None

    _main_fields = ("replies", "expected", "identical", "worse", "better", "beyond_chance", "passed")

    @property
    def is_open_ended(self) -> bool:
        """Whether the count of expected replies adds nothing to the count of changed ones."""
        if self.prompts_alone:
            return (self.expected, self.reference_expected) == (self.identical, self.replies)
        return self.expected == self.reference_expected == 0 and self.worse is not None

    @property
    def conclusion(self) -> str | None:
        """The answer in a sentence, or None if the replies were not judged against a reference."""
        if self.worse is None or self.better is None or self.p_value is None:
            return None
        if self.identical == self.replies:
            return "No reply changed."
        odds = _odds(self.p_value)
        if self.p_value < SIGNIFICANCE:
            direction = WORSE if self.worse > self.better else BETTER
            return f"This file is {direction} than the original, beyond chance ({odds})."
        if self.beyond_chance and self.likelihood_p_value is not None:
            return (
                "This file is worse than the original, beyond chance: "
                f"its replies are less likely ({_odds(self.likelihood_p_value)})."
            )
        if self.worse > self.better and self.replies < _FEW_REPLIES:
            return (
                f"{self.worse} of {self.replies} replies got worse. So few cannot tell a loss from chance "
                f"({odds}): give {_FEW_REPLIES} or more."
            )
        return (
            f"Nothing got worse beyond chance ({odds})." if self.worse else "Nothing got worse beyond chance."
        )

    def _counts(self) -> str:
        changed = None if self.identical is None else self.replies - self.identical
        if self.is_open_ended and changed is not None:
            return f"{changed} of {self.replies} replies changed"
        if self.prompts_alone and changed is None:
            return f"{self.replies} prompts, whose replies were not all written"
        parts = [f"{self.expected} of {self.replies} replies are as expected"]
        if self.reference_expected is not None:
            parts.append(f"the original has {self.reference_expected}")
        if changed is not None:
            parts.append(f"{changed or 'none'} changed")
        return "; ".join(parts)

    def _detail_rows(self) -> Rows:
        yield "replies", self._counts()
        if self.shared_tokens is not None:
            yield "changes", f"{self.worse} worse, {self.better} better, {self.different} only different"
            shift = f"{self.likelihood_shift:+.3f} ± {self.likelihood_shift_error:.3f}"
            yield "likelihood", f"{shift} nats per token, as the original rates the replies"
            yield "departure", f"at token {self.shared_tokens + 1} (the median of the changed replies)"
        if self.cut_short:
            yield "cut short", f"{self.cut_short} of this file's replies reached their limit of tokens"
        if self.passed is not None:
            yield "gate", "met" if self.passed else "missed"

    def rows(self) -> Rows:
        """The result as rows of a validation's table."""
        yield from self._detail_rows()
        if self.conclusion and self.identical != self.replies:
            yield "conclusion", self.conclusion

    def cells(self) -> dict[str, str]:
        """The result as cells of a file's row in a table of many, by heading."""
        cells = {}
        if not self.prompts_alone:
            cells["as expected"] = f"{self.expected} of {self.replies}"
        cells["same replies"] = "" if self.identical is None else f"{self.identical} of {self.replies}"
        if self.worse is not None:
            remark = " (beyond chance)" if self.beyond_chance else ""
            cells["worse / better"] = f"{self.worse} / {self.better}{remark}"
        return cells

    def _sections(self) -> Sections:
        if self.conclusion:
            yield self.conclusion
        yield Table(self._detail_rows())
        if self.reference_expected is None and not self.expected:
            yield "If these chats are open-ended, give the original with --reference to judge the replies."
        changed = self.changed or ()
        yield from (reply.side_by_side() for reply in changed[:_MOST_SHOWN])
        if rest := changed[_MOST_SHOWN:]:
            yield f"And {len(rest)} more, which --json lists, as does `changed` in Python."
