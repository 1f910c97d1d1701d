"""One prompt's continuation, as it is written."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.runtime.generating.samplers import Sampler
from ggufsmith.tokenizer.detokenizer import Detokenizer

if TYPE_CHECKING:
    from ggufsmith.runtime.generating.generation import Prediction


@dataclass(frozen=True)
class Continuation:
    """The tokens and the text that a model generated after one prompt.

    `probs` are the model's own probabilities of `ids`, before any sampling. `ended_by` is "length", "token",
    "text" or "error". A stop token is not among `ids`, and a stop text is cut from `text`.
    """

    ids: tuple[int, ...]
    text: str
    probs: tuple[float, ...]
    prompt_tokens: int
    ended_by: str
    error: str | None = None


@dataclass(frozen=True)
class Ending:
    """The conditions that stop a continuation."""

    most_tokens: int
    stop_ids: Container[int]
    stop_texts: Sequence[str] = ()


class Draft:
    """A continuation that is still being generated.

    `show` gets the text in pieces, as soon as no stop text can take them back, and None at the end.
    """

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        ending: Ending,
        detokenizer: Detokenizer,
        show: Callable[[str | None], None],
    ) -> None:
        self.tokens = [*prompt]
        self.prompt_tokens = len(prompt)
        self.ended_by = ""
        self.error: GgufsmithError | None = None
        self._sampler = sampler
        self._ending = ending
        self._detokenizer = detokenizer
        self._show = show
        self._probs: list[float] = []
        self._text = ""
        self._shown = 0  # characters

    def advance(self, prediction: "Prediction", row: int) -> None:
        token = self._sampler(prediction.logits[row], self.tokens)
        self.add(token, float(prediction.probabilities[row, token]))

    def add(self, token: int, probability: float) -> None:
        if token in self._ending.stop_ids:
            self.end("token")
            return
        self.tokens.append(token)
        self._probs.append(probability)
        self._text += self._detokenizer(token)
        starts = [self._text.find(stop, self._shown) for stop in self._ending.stop_texts]
        found = [start for start in starts if start >= 0]
        if found:
            self._text = self._text[: min(found)]
            self.end("text")
        elif len(self._probs) == self._ending.most_tokens:
            self.end("length")
        else:
            self._show_until(len(self._text) - self._partial_stop_length())

    def _partial_stop_length(self) -> int:
        """How many of the text's last characters may be the beginning of a stop text."""
        prefixes = (stop[:length] for stop in self._ending.stop_texts for length in range(1, len(stop)))
        return max((len(prefix) for prefix in prefixes if self._text.endswith(prefix)), default=0)

    def _show_until(self, end: int) -> None:
        if end > self._shown:
            self._show(self._text[self._shown : end])
            self._shown = end

    def end(self, cause: str | GgufsmithError) -> None:
        if isinstance(cause, str):
            self.ended_by = cause
        else:
            self.ended_by = "error"
            self.error = cause
        if cause != "text":
            self._text += self._detokenizer.finish()
        self._show_until(len(self._text))
        self._show(None)

    def result(self) -> Continuation:
        return Continuation(
            ids=tuple(self.tokens[self.prompt_tokens :]),
            text=self._text,
            probs=tuple(self._probs),
            prompt_tokens=self.prompt_tokens,
            ended_by=self.ended_by,
            error=self.error.message if self.error else None,
        )
