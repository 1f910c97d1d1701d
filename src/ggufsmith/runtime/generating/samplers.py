"""How the next token is chosen from a row of logits."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Doubles, Floats
from ggufsmith.base.errors import OptionError
from ggufsmith.base.options import changed_flags, option, options_of, refuse_unused

_TRUNCATIONS = "top_k", "top_p", "min_p", "typical"


@dataclass(frozen=True)
class Sampling:
    """Applied in llama.cpp's order: penalties, top-k, typical, top-p, min-p, temperature. Mirostat takes the
    place of the four in the middle. A temperature of 0 takes the likeliest token."""

    temperature: float | None = option(
        None, "Default: 0, or 1 with a sampler.", "T", flag="--temperature --temp"
    )
    top_k: int = option(0, "Keep the likeliest few tokens.")
    top_p: float = option(1, "Keep the likeliest, up to this share.")
    min_p: float = option(0, "Keep those this likely, relative to the first.")
    typical: float = option(1, "Keep the most typical, up to this share.")
    mirostat: int = option(0, "Its version, 1 or 2.")
    mirostat_entropy: float = option(5, "Its target, in bits.")
    mirostat_rate: float = option(0.1, "How fast it steers.")
    repeat_penalty: float = option(1, "A factor for recent tokens.")
    frequency_penalty: float = option(0, "An amount for each recent use.")
    presence_penalty: float = option(0, "An amount for any recent use.")
    repeat_window: int = option(64, "How many tokens are recent.")

    def __post_init__(self) -> None:
        ranges: dict[str, tuple[float, float]] = {"mirostat": (0, 2), "repeat_penalty": (1e-6, 1e6)}
        ranges |= dict.fromkeys(("top_p", "min_p", "typical", "mirostat_rate"), (0, 1))
        ranges |= dict.fromkeys(("frequency_penalty", "presence_penalty"), (-1e6, 1e6))
        for name, value in vars(self).items():
            low, high = ranges.get(name, (0, 10**9))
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
    shares = np.exp(logits - logits.max())
    return np.asarray(shares / shares.sum())


def draw(shares: Doubles | Floats, random: np.random.Generator) -> int:
    """An index, with a chance in proportion to its share."""
    cumulative = shares.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(random.random() * cumulative[-1], "right"))


def _reaching(shares: Doubles, total: float) -> int:
    """How many of the first make up that much."""
    return int(shares.cumsum().searchsorted(total)) + 1


class Sampler:
    """For one sequence. Its randomness follows from the seed and the prompt alone."""

    def __init__(
        self, sampling: Sampling, seed: int, prompt: Sequence[int], suppressed: Sequence[int] = ()
    ) -> None:
        self._suppressed = [*suppressed]
        self._s, self._random = sampling, np.random.default_rng([seed, len(prompt), *map(abs, prompt)])
        self._temperature = sampling.effective_temperature
        self._most_surprise = 2 * sampling.mirostat_entropy  # in bits

    def __call__(self, logits: Floats, history: Sequence[int]) -> int:
        s, scores = self._s, self._penalized(logits.astype(np.float64), history)
        scores[self._suppressed] = -np.inf
        if self._temperature == 0:
            return int(scores.argmax())
        ids = self._mirostat(scores / self._temperature) if s.mirostat else self._likely(scores)
        shares = softmax(scores[ids] / self._temperature)
        pick = draw(shares, self._random)
        self._most_surprise -= s.mirostat_rate * (-math.log2(shares[pick] or 1e-300) - s.mirostat_entropy)
        return int(ids[pick])

    def _penalized(self, scores: Doubles, history: Sequence[int]) -> Doubles:
        s = self._s
        recent = history[max(0, len(history) - s.repeat_window) :]
        for token, count in Counter(token for token in recent if token >= 0).items():  # and not of images
            scores[token] *= 1 / s.repeat_penalty if scores[token] > 0 else s.repeat_penalty
            scores[token] -= count * s.frequency_penalty + s.presence_penalty
        return scores

    def _likely(self, scores: Doubles) -> NDArray[np.int64]:
        s, ids = self._s, np.arange(len(scores))
        if 0 < s.top_k < len(ids):
            ids = np.sort(np.argpartition(-scores, s.top_k - 1)[: s.top_k])
        if s.typical < 1:  # those whose surprise is nearest to the expected one
            surprises = -np.log((shares := softmax(scores[ids])) + 1e-300)
            order = np.abs(surprises - (shares * surprises).sum()).argsort(kind="stable")
            ids = ids[order[: _reaching(shares[order], s.typical)]]
        if s.top_p < 1:
            ids = ids[(-scores[ids]).argsort(kind="stable")]
            ids = ids[: _reaching(softmax(scores[ids]), s.top_p)]
        return ids[scores[ids] >= scores[ids].max() + math.log(s.min_p)] if s.min_p else ids

    def _mirostat(self, scores: Doubles) -> NDArray[np.int64]:
        """Basu et al. (2021). Version 1 fits Zipf's law to the first hundred, and version 2 cuts directly."""
        ids, most = (-scores).argsort(kind="stable"), min(self._most_surprise, 500)
        logs = np.log(softmax(scores[ids]) + 1e-300)
        if self._s.mirostat == 2:
            return ids[: max(1, np.count_nonzero(-logs / math.log(2) <= most))]
        steps, drops = np.diff(np.log(np.arange(1, len(ids[:100]) + 1))), -np.diff(logs[:100])
        exponent = max(float((steps * drops).sum() / (steps * steps).sum()), 1e-3)
        excess = exponent - 1 or 1e-9
        log_count = (most * math.log(2) + math.log(excess / (1 - len(ids) ** -excess))) / exponent
        return ids[: max(1, int(math.exp(min(log_count, math.log(len(ids) + 1)))))]
