"""Runs chunks of text through a model with the layers outside and the batches inside, so that one
layer's weights are in memory at a time and each is read once."""

import torch
from torch import Tensor

from ggufsmith.base.progress import progress
from ggufsmith.runtime.basics import Observer
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.span import Span
from ggufsmith.runtime.states import States

_BATCH_TOKENS = 1024


def batches(chunks: Tensor) -> list[Span]:
    """Whole chunks of [chunks, context], a few at a time."""
    return [Span.whole(tokens) for tokens in torch.split(chunks, max(1, _BATCH_TOKENS // chunks.shape[1]))]


def sweep(model: Model, chunks: Tensor, memory: int, title: str, observer: Observer | None = None) -> States:
    """The normed last states of each batch, as [tokens, hidden]. Every chunk starts with an empty cache."""
    states, spans = States(model.ops, memory), batches(chunks)
    for span in spans:
        states.append(model.embed(span))
    with progress(title, model.settings.layers * len(states)) as advance:
        for depth in range(model.settings.layers):
            layer = model.layer(depth, observer)
            for index, span in enumerate(spans):
                states[index] = model.require_finite(layer(states[index], span), depth)
                advance(1)
            del layer
    for index in range(len(states)):
        states[index] = model.require_finite(model.final_norm(states[index]))
    return states
