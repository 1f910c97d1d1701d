"""From a text's last states to its embedding or its score."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm

POOLED = {"mean": slice(None), "cls": slice(1), "last": slice(-1, None)}  # the tokens whose mean is taken


def after_pooling(load: Loader) -> list[Callable[[Tensor], Tensor]]:
    """The steps that pooled states [texts, hidden] go through."""
    steps: list[Callable[[Tensor], Tensor]] = []
    if load.stream.dense_modules:
        steps += [Linear(load, Role.POOLED_UP), Linear(load, Role.POOLED_DOWN)]
    if not (ranker := load.stream.ranker):
        return steps
    if ranker.dense:
        tanh = partial(load.ops.activate, Activation.TANH)
        steps += [
            Linear(load, Role.RANK_DENSE),
            tanh if ranker.activation == "tanh" else torch.nn.functional.gelu,
        ]
    if ranker.norm:
        steps.append(Norm(load, Role.RANK_NORM))
    steps.append(Linear(load, Role.RANK_OUTPUT))
    return [*steps, load.ops.softmax] if ranker.answers else steps
