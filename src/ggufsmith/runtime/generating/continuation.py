"""One prompt's continuation, as it is written."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.runtime.generating.samplers import Sampler
from ggufsmith.tokenizer.detokenizer import Detokenizer

if TYPE_CHECKING:
    from ggufsmith.runtime.generating.generation import Mtp


@dataclass(frozen=True)
class Continuation:
    """`probs` are the model's own for each of `ids`, before any sampling. `ended_by` is "length", "token",
    "text" or "error". A token that stopped it is not among `ids`, and a stop text is cut from `text`."""

    ids: tuple[int, ...]
    text: str
    probs: tuple[float, ...]
    prompt_tokens: int
    ended_by: str
    error: str | None = None


@dataclass(frozen=True)
class Ending:
    most_tokens: int
    stop_ids: Container[int]
    stop_texts: Sequence[str] = ()


class Draft:
    """`show` gets the text in pieces, as soon as no stop text can take them back, and then None."""

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        ending: Ending,
        spell: Detokenizer,
        show: Callable[[str | None], None],
    ) -> None:
        self.tokens, self.prompt_tokens = [*prompt], len(prompt)
        self._sampler, self._ending, self._spell, self._show = sampler, ending, spell, show
        self._probs: list[float] = []
        self._text, self._shown = "", 0
        self.ended_by = ""
        self.error: GgufsmithError | None = None

    def advance(self, prediction: "Mtp", row: int) -> None:
        token = self._sampler(prediction.logits[row], self.tokens)
        self.add(token, float(prediction.probabilities[row, token]))

    def add(self, token: int, probability: float) -> None:
        if token in self._ending.stop_ids:
            return self.end("token")
        self.tokens.append(token)
        self._probs.append(probability)
        self._text += self._spell(token)
        stops = self._ending.stop_texts
        if found := [at for stop in stops if (at := self._text.find(stop, self._shown)) >= 0]:
            self._text = self._text[: min(found)]
            return self.end("text")
        if len(self._probs) == self._ending.most_tokens:
            return self.end("length")
        begun = (n for stop in stops for n in range(1, len(stop)) if self._text.endswith(stop[:n]))
        return self._show_until(len(self._text) - max(begun, default=0))

    def _show_until(self, end: int) -> None:
        if end > self._shown:
            self._show(self._text[self._shown : end])
            self._shown = end

    def end(self, cause: str | GgufsmithError) -> None:
        self.ended_by, self.error = (cause, None) if isinstance(cause, str) else ("error", cause)
        self._text += "" if cause == "text" else self._spell.finish()
        self._show_until(len(self._text))
        self._show(None)

    def result(self) -> Continuation:
        ids, error = tuple(self.tokens[self.prompt_tokens :]), str(self.error) if self.error else None
        return Continuation(ids, self._text, tuple(self._probs), self.prompt_tokens, self.ended_by, error)
