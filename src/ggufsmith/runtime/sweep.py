"""Runs chunks of text through a model with the layers outside and the batches inside, so that one
layer's weights are in memory at a time and each is read once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import Advance, progress
from ggufsmith.runtime.basics import Observer
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.layers import Layer
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States

_BATCH_TOKENS = 1024
_PACKED_FROM = 3  # batches, which repay the packing of a layer
_MEMORY_PARTS = 32  # the states get one: a sweep reads them once a layer, so spilling costs it little


def even_batches(chunks: Tensor) -> list[TokenBatch]:
    """Whole chunks of [chunks, context], a few at a time."""
    return [
        TokenBatch.whole(tokens) for tokens in torch.split(chunks, max(1, _BATCH_TOKENS // chunks.shape[1]))
    ]


def uneven_batches(texts: Sequence[NDArray[np.int64]]) -> tuple[list[TokenBatch], list[list[int]]]:
    """Batches of texts that are equally long, so that none is padded, and which texts each holds."""
    batches, members = [], []
    for length, alike in groupby(np.argsort([*map(len, texts)], kind="stable"), lambda i: len(texts[i])):
        for indices in torch.split(torch.tensor(list(alike)), max(1, _BATCH_TOKENS // length)):
            members.append(indices.tolist())
            batches.append(TokenBatch.whole(torch.from_numpy(np.stack([texts[i] for i in members[-1]]))))
    return batches, members


class Sweep:
    """The one layer loop. `states` are those of each batch, [tokens, width], as far as it has come. Any set
    of states that it keeps takes one of so many `parts` of `memory`, and the rest goes to disk."""

    def __init__(self, model: Model, batches: list[TokenBatch], memory: int, parts: int) -> None:
        self.model, self.batches, self._memory, self._parts = model, batches, memory, parts
        self.states = self.keep(map(model.embed, batches))
        self._advance: Advance = lambda amount: None

    def keep(self, values: Iterable[Tensor]) -> States:
        states = States(self.model.ops, self._memory, self._parts)
        for x in values:
            states.append(x)
        return states

    def depths(self, title: str, depths: Sequence[int]) -> Iterator[int]:
        """Gives each in turn, and shows the progress through them."""
        with progress(title, len(depths)) as self._advance:
            yield from depths

    @property
    def packs(self) -> bool:
        return len(self.batches) >= _PACKED_FROM

    def layer(self, depth: int, observer: Observer | None = None) -> Layer:
        return self.model.layer(depth, observer, resident=self.packs)

    def forward(self, block: Callable[[Tensor, TokenBatch], Tensor], depth: int, share: float = 1) -> None:
        """Moves the states through a layer, or through that `share` of one."""
        for index, batch in enumerate(self.batches):
            self.states[index] = self.model.require_finite(block(self.states[index], batch), depth)
            self._advance(share / len(self.batches))

    def backward(self, layer: Layer, inputs: Iterable[Tensor]) -> None:
        """Turns the states from gradients of a layer's outputs into those of its `inputs`."""
        for index, (batch, given) in enumerate(zip(self.batches, inputs, strict=True)):
            x = given.clone().requires_grad_()
            layer(x, batch).backward(self.states[index])  # type: ignore[no-untyped-call]
            assert x.grad is not None
            self.states[index] = x.grad
            self._advance(1 / len(self.batches))

    def normed(self) -> Iterator[Tensor]:
        """What the head meets."""
        return (self.model.require_finite(self.model.final_norm(x)) for x in self.states)

    def save(self) -> Iterator[Floats]:
        return (x.cpu().numpy() for x in self.states)

    def restore(self, batches: Iterable[Floats]) -> None:
        self.states = self.keep(self.model.ops.place(torch.from_numpy(x)) for x in batches)


def sweep(
    model: Model, chunks: Tensor | list[TokenBatch], memory: int, title: str, observer: Observer | None = None
) -> States:
    """The normed last states of each batch, as [tokens, hidden]. Every chunk starts with an empty cache."""
    run = Sweep(model, even_batches(chunks) if isinstance(chunks, Tensor) else chunks, memory, _MEMORY_PARTS)
    for depth in run.depths(title, range(model.settings.layers)):
        run.forward(run.layer(depth, observer), depth)
    for index, x in enumerate(run.normed()):
        run.states[index] = x
    return run.states
