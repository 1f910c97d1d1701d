"""Lets a model write chunks of a fixed length, many at a time."""

from collections import deque
from collections.abc import Callable, Container, Sequence

import numpy as np
import torch

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import Advance
from ggufsmith.runtime.cache import KvCache
from ggufsmith.runtime.decoder import Decoder


class Writer:
    """One sequence: a prompt, the model's continuation, and another prompt whenever it stops."""

    def __init__(
        self, next_prompt: Callable[[], Sequence[int]], stop_ids: Container[int], random: np.random.Generator
    ) -> None:
        self._next_prompt, self._stop_ids, self._random = next_prompt, stop_ids, random
        self._forced = deque(next_prompt())
        self.tokens = [self._forced.popleft()]

    def extend(self, probabilities: Floats) -> None:
        if self._forced:
            self.tokens.append(self._forced.popleft())
            return
        cumulative = probabilities.cumsum(dtype=np.float64)
        self.tokens.append(int(cumulative.searchsorted(self._random.random() * cumulative[-1], "right")))
        if self.tokens[-1] in self._stop_ids:
            self._forced.extend(self._next_prompt())


def write(
    decoder: Decoder,
    writers: Sequence[Writer],
    length: int,
    temperature: float,
    suppressed: list[int],
    advance: Advance,
) -> None:
    """Takes every sequence to that length. What one writes does not depend on the others."""
    cache, slots = KvCache(decoder.model, len(writers), length), range(len(writers))
    for _ in range(length - 1):
        logits = decoder.step(cache, slots, torch.tensor([writer.tokens[-1:] for writer in writers]))
        for writer, row in zip(
            writers, decoder.model.ops.softmax(logits / temperature).cpu().numpy(), strict=True
        ):
            row[suppressed] = 0
            writer.extend(row)
        advance(len(writers))
