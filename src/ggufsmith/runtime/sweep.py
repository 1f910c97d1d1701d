"""Runs chunks of text through a model with the layers outside and the batches inside, so that one
layer's weights are in memory at a time and each is read once."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.progress import progress
from ggufsmith.runtime.basics import Observer
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.span import Span
from ggufsmith.runtime.states import States

_BATCH_TOKENS = 1024
PACKED_FROM = 3  # batches, which repay the packing of a layer
_MEMORY_PARTS = 32  # the states get one: a sweep reads them once a layer, so spilling costs it little


def batches(chunks: Tensor) -> list[Span]:
    """Whole chunks of [chunks, context], a few at a time."""
    return [Span.whole(tokens) for tokens in torch.split(chunks, max(1, _BATCH_TOKENS // chunks.shape[1]))]


def uneven_batches(texts: Sequence[NDArray[np.int64]]) -> tuple[list[Span], list[list[int]]]:
    """Batches of texts that are equally long, so that none is padded, and which texts each holds."""
    spans, members = [], []
    for length, alike in groupby(np.argsort([*map(len, texts)], kind="stable"), lambda i: len(texts[i])):
        for indices in torch.split(torch.tensor(list(alike)), max(1, _BATCH_TOKENS // length)):
            members.append(indices.tolist())
            spans.append(Span.whole(torch.from_numpy(np.stack([texts[i] for i in members[-1]]))))
    return spans, members


def sweep(
    model: Model, chunks: Tensor | list[Span], memory: int, title: str, observer: Observer | None = None
) -> States:
    """The normed last states of each batch, as [tokens, hidden]. Every chunk starts with an empty cache."""
    states = States(model.ops, memory, _MEMORY_PARTS)
    spans = batches(chunks) if isinstance(chunks, Tensor) else chunks
    for span in spans:
        states.append(model.embed(span))
    with progress(title, model.settings.layers * len(states)) as advance:
        for depth in range(model.settings.layers):
            layer = model.layer(depth, observer, resident=len(spans) >= PACKED_FROM)
            for index, span in enumerate(spans):
                states[index] = model.require_finite(layer(states[index], span), depth)
                advance(1)
            del layer
    for index in range(len(states)):
        states[index] = model.require_finite(model.final_norm(states[index]))
    return states
