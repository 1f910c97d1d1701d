"""How the next token is chosen from a row of logits."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Doubles, Floats
from ggufsmith.base.errors import OptionError
from ggufsmith.base.options import changed_flags, option, options_of, refuse_unused

_TRUNCATIONS = "top_k", "top_p", "min_p", "typical"
_RANGES: dict[str, tuple[float, float]] = {
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical": (0, 1),
    "mirostat": (0, 2),
    "mirostat_rate": (0, 1),
    "repeat_penalty": (1e-6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "presence_penalty": (-1e6, 1e6),
}
_TINY = 1e-300  # keeps the logarithm of a probability finite


@dataclass(frozen=True)
class Sampling:
    """The options that choose the next token.

    They apply in llama.cpp's order: penalties, top-k, typical, top-p, min-p, temperature. Mirostat replaces
    the four in the middle. A temperature of 0 takes the likeliest token.
    """

    title: ClassVar[str] = "Sampling"

    temperature: float | None = option(
        None,
        "The temperature. Default: 0, which is greedy, or 1 if a sampler is given.",
        "T",
        flag="--temperature --temp",
    )
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0 keeps all.")
    top_p: float = option(1, "Sample from the likeliest tokens, up to this total probability.")
    min_p: float = option(0, "Drop tokens whose probability is under this share of the top token's.")
    typical: float = option(1, "Sample from the most typical tokens, up to this total probability.")
    mirostat: int = option(0, "Sample with Mirostat, version 1 or 2.")
    mirostat_entropy: float = option(5, "Mirostat's target entropy, in bits.")
    mirostat_rate: float = option(0.1, "Mirostat's learning rate.")
    repeat_penalty: float = option(1, "Penalize the logits of recent tokens by this factor.")
    frequency_penalty: float = option(0, "Subtract this from a token's logit for each recent use.")
    presence_penalty: float = option(0, "Subtract this from the logit of each recent token.")
    repeat_window: int = option(64, "How many of the last tokens the penalties count as recent.")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            low, high = _RANGES.get(name, (0, 10**9))
            if value is not None and not low <= value <= high:
                flag = f"--{name.replace('_', '-')}"
                raise OptionError(f"{flag} is {value}, but must be from {low:g} to {high:g}", "Correct it.")
        self._refuse_unused()

    def _given(self, *names: str) -> list[str]:
        return changed_flags(options_of(Sampling), vars(self), *names)

    def _refuse_unused(self) -> None:
        if self.temperature == 0:
            unused = self._given(*_TRUNCATIONS, "mirostat")
            refuse_unused(unused, "a temperature of 0 takes the likeliest token", "Raise --temperature")
        if self.mirostat:
            refuse_unused(self._given(*_TRUNCATIONS), "Mirostat takes its place")
        else:
            unused = self._given("mirostat_entropy", "mirostat_rate")
            refuse_unused(unused, "Mirostat is off", "Give --mirostat 2")
        if not self._given("repeat_penalty", "frequency_penalty", "presence_penalty"):
            refuse_unused(self._given("repeat_window"), "there is no penalty", "Give --repeat-penalty")

    @property
    def effective_temperature(self) -> float:
        """The temperature that was given or else, where a sampler was given, 1."""
        if self.temperature is not None:
            return self.temperature
        return 1 if self._given(*_TRUNCATIONS, "mirostat") else 0

    @property
    def is_greedy(self) -> bool:
        return self.effective_temperature == 0


def softmax(logits: Doubles) -> Doubles:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def draw(probabilities: Doubles | Floats, random: np.random.Generator) -> int:
    """A random index, with those probabilities. They need not sum to 1."""
    cumulative = probabilities.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(random.random() * cumulative[-1], "right"))


def _nucleus_size(probabilities: Doubles, mass: float) -> int:
    """How many of the first probabilities it takes to reach that mass."""
    return int(probabilities.cumsum().searchsorted(mass)) + 1


class Sampler:
    """Chooses one sequence's tokens. Its randomness follows from the seed and the prompt alone."""

    def __init__(
        self, sampling: Sampling, seed: int, prompt: Sequence[int], suppressed: Sequence[int] = ()
    ) -> None:
        self._options = sampling
        self._suppressed = [*suppressed]
        self._seed = seed
        self._prompt = tuple(prompt)
        self._temperature = sampling.effective_temperature
        self._mu = 2 * sampling.mirostat_entropy  # Mirostat's bound on a token's surprise, in bits

    @cached_property
    def _random(self) -> np.random.Generator:
        """Made at the first draw, since seeding by a long prompt is slow."""
        return np.random.default_rng([self._seed, len(self._prompt), *map(abs, self._prompt)])

    def __call__(self, logits: Floats, history: Sequence[int]) -> int:
        """The token that follows `history`, from logits [vocabulary]."""
        options = self._options
        scores = self._penalized(logits.astype(np.float64), history)
        scores[self._suppressed] = -np.inf
        if self._temperature == 0:
            return int(scores.argmax())
        ids = self._mirostat(scores / self._temperature) if options.mirostat else self._truncated(scores)
        probabilities = softmax(scores[ids] / self._temperature)
        index = draw(probabilities, self._random)
        surprise = -math.log2(probabilities[index] or _TINY)
        self._mu -= options.mirostat_rate * (surprise - options.mirostat_entropy)
        return int(ids[index])

    def _penalized(self, scores: Doubles, history: Sequence[int]) -> Doubles:
        options = self._options
        recent = history[max(0, len(history) - options.repeat_window) :]
        counts = Counter(token for token in recent if token >= 0)  # an image's tokens are negative
        for token, count in counts.items():
            scores[token] *= 1 / options.repeat_penalty if scores[token] > 0 else options.repeat_penalty
            scores[token] -= count * options.frequency_penalty + options.presence_penalty
        return scores

    def _truncated(self, scores: Doubles) -> NDArray[np.int64]:
        """The ids that top-k, typical, top-p and min-p sampling leave."""
        options = self._options
        ids = np.arange(len(scores))
        if 0 < options.top_k < len(ids):
            ids = np.sort(np.argpartition(-scores, options.top_k - 1)[: options.top_k])
        if options.typical < 1:
            probabilities = softmax(scores[ids])
            surprises = -np.log(probabilities + _TINY)
            entropy = (probabilities * surprises).sum()
            order = np.abs(surprises - entropy).argsort(kind="stable")
            ids = ids[order[: _nucleus_size(probabilities[order], options.typical)]]
        if options.top_p < 1:
            ids = ids[(-scores[ids]).argsort(kind="stable")]
            ids = ids[: _nucleus_size(softmax(scores[ids]), options.top_p)]
        if options.min_p:
            ids = ids[scores[ids] >= scores[ids].max() + math.log(options.min_p)]
        return ids

    def _mirostat(self, scores: Doubles) -> NDArray[np.int64]:
        """The ids that Mirostat leaves. Basu et al., arXiv 2007.14966."""
        ids = (-scores).argsort(kind="stable")
        vocabulary = len(ids)
        mu = min(self._mu, 500)
        log_probs = np.log(softmax(scores[ids]) + _TINY)
        if self._options.mirostat == 2:
            surprises = -log_probs / math.log(2)
            return ids[: max(1, np.count_nonzero(surprises <= mu))]

        # Version 1 fits Zipf's exponent s to the first hundred tokens, and derives a top-k from it.
        t = np.diff(np.log(np.arange(1, min(vocabulary, 100) + 1)))
        b = -np.diff(log_probs[:100])
        s = max(float((t * b).sum() / (t * t).sum()), 1e-3)
        epsilon = s - 1 or 1e-9
        log_k = (mu * math.log(2) + math.log(epsilon / (1 - vocabulary**-epsilon))) / s
        k = int(math.exp(min(log_k, math.log(vocabulary + 1))))
        return ids[: max(1, k)]
