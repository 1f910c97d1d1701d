"""Lets a model write, many sequences at a time, with its weights and a KV cache in memory."""

from collections import deque
from collections.abc import Callable, Container, Sequence

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.inputs import Floats
from ggufsmith.base.progress import Advance
from ggufsmith.runtime.basics import Span
from ggufsmith.runtime.cache import LayerCache
from ggufsmith.runtime.model import Model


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


class Decoder:
    """A whole model in memory. Layers past the first `resident` are loaded again for every step."""

    def __init__(self, model: Model, resident: int | None = None) -> None:
        self._model = model
        self._layers = [model.layer(index) for index in range(model.settings.layers)[:resident]]
        self._head = model.head()

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache() for _ in range(self._model.settings.layers)]

    def step(self, span: Span, cache: Sequence[LayerCache]) -> Tensor:
        """Gives each sequence's next logits."""
        model = self._model
        x = model.embed(span)
        for depth, layer_cache in enumerate(cache):
            layer = self._layers[depth] if depth < len(self._layers) else model.layer(depth)
            x = layer(x, span, layer_cache)
        return model.require_finite(self._head(model.final_norm(span.split(x, -1)[:, -1])))

    def write(self, writers: Sequence[Writer], length: int, temperature: float, advance: Advance) -> None:
        """Takes every sequence to that length. What one writes does not depend on the others."""
        cache = self.new_cache()
        for position in range(length - 1):
            tokens = torch.tensor([writer.tokens[-1:] for writer in writers])
            logits = self.step(Span(tokens, position, length), cache)
            for writer, row in zip(
                writers, self._model.ops.softmax(logits / temperature).cpu().numpy(), strict=True
            ):
                writer.extend(row)
            advance(len(writers))
