"""Runs chunks of text through a model with the layers outside and the batches inside, so that one
layer's weights are in memory at a time and each is read once. Every chunk starts with an empty cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import Advance, progress
from ggufsmith.cache.snapshot import Snapshot
from ggufsmith.formats.source import Tensor as Stored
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
    of states that it keeps takes one of so many `parts` of `memory`, and the rest goes to disk. Tensors may
    be given `instead` of the model's. Where it `checks`, the weights are checked as they are read."""

    def __init__(
        self,
        model: Model,
        batches: list[TokenBatch],
        memory: int,
        parts: int = _MEMORY_PARTS,
        *,
        instead: Mapping[str, Stored] | None = None,
        checks: bool = False,
    ) -> None:
        self.model, self.batches, self._memory, self._parts = model, batches, memory, parts
        self.instead, self._checks = instead, checks
        if model.gallery and any(batch.has_pictures for batch in batches):
            model.gallery.prepare(torch.cat([batch.tokens.flatten() for batch in batches]))
        self.states = self.keep(map(model.embed, batches))
        self.done = 0  # layers, of those that `step` and `finish` take it through
        self._advance: Advance = lambda amount: None

    def keep(self, values: Iterable[Tensor], among: int = 1) -> States:
        """They may be one `among` several sets, which share the memory of one."""
        states = States(self.model.ops, self._memory // among, self._parts)
        for x in values:
            states.append(x)
        return states

    def depths(self, title: str, depths: Sequence[int]) -> Iterator[int]:
        """Gives each in turn once it is read, and shows the progress through them. The head is the one after
        the last layer."""
        model = self.model
        with progress(title, len(depths)) if depths else nullcontext(self._advance) as self._advance:
            for at, depth in enumerate(depths):
                model.hold(*depths[at : at + 2])
                if self._checks:
                    model.check_weights(depth if depth < model.depth else None)
                for follow in model.followers:
                    follow(depth)
                yield depth

    @property
    def packs(self) -> bool:
        return len(self.batches) >= _PACKED_FROM

    def layer(self, depth: int, observer: Observer | None = None) -> Layer:
        return self.model.layer(depth, observer, self.instead, resident=self.packs)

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

    def step(self, observer: Observer | None = None) -> None:
        self.forward(self.layer(self.done, observer), self.done)
        self.done += 1

    def finish(
        self, title: str, observer: Observer | None = None, snapshot: Snapshot | None = None
    ) -> States:
        """The normed last states of each batch, as [tokens, hidden]. An observer is shown the prediction
        layers too."""
        layers = self.model.depth
        if snapshot and self.done < snapshot.done:
            self.done = snapshot.resume(layers)
        for _ in self.depths(title, range(self.done, layers)):
            self.step(observer)
            if snapshot:
                snapshot.offer(self.done)
        self.model.reader.hold()
        drafts = self.states
        for depth in self.model.blueprint.predicting if observer else ():
            drafts = self.keep(map(self.layer(depth, observer), drafts, self.batches))
        for index, x in enumerate(self.normed()):
            self.states[index] = x
        return self.states

    def save(self) -> Iterator[Floats]:
        return self.states.save()

    def restore(self, batches: Iterable[Floats]) -> None:
        self.states = self.keep([])
        self.states.restore(batches)
