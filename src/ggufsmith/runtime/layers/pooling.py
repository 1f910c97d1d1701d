"""From a text's last hidden states to its embedding or its score."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ggufsmith.arch.parts.pooling import FoldedRanker
from ggufsmith.formats.roles import Role
from ggufsmith.runtime.layers.feed_forward import activate
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm

POOLED = {"mean": slice(None), "cls": slice(1), "last": slice(-1, None)}  # the tokens whose mean is taken


def after_pooling(load: Loader) -> list[Callable[[Tensor], Tensor]]:
    """The steps that pooled states [texts, hidden] go through."""
    steps: list[Callable[[Tensor], Tensor]] = []
    if load.stream.projection:  # which is linear, so it may follow the pooling
        steps.append(Linear(load, Role.OUTPUT))
    if load.stream.dense_modules:
        steps += [Linear(load, Role.POOLED_UP), Linear(load, Role.POOLED_DOWN)]
    ranker = load.stream.ranker
    if not ranker or isinstance(ranker, FoldedRanker):
        return steps
    if ranker.dense:
        activation = "tanh" if ranker.activation == "tanh" else "exact_gelu"
        steps += [Linear(load, Role.RANK_DENSE), partial(activate, load.ops, activation)]
    if ranker.norm:
        steps.append(load_norm(load, Role.RANK_NORM))
    steps.append(Linear(load, Role.RANK_OUTPUT))
    if ranker.answers:
        steps.append(load.ops.softmax)
    return steps
