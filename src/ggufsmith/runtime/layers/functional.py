"""Small functions of tensors, in forms that give the same bits on every CPU."""

import torch
from torch import Tensor

from ggufsmith.kernels.ops import Ops


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def best(scores: Tensor, count: int) -> Tensor:
    """The places of each row's highest, in an order that ties do not leave to chance."""
    return scores.sort(dim=-1, descending=True, stable=True)[1][..., :count]


def weighted_sum(ops: Ops, x: Tensor, weights: Tensor) -> Tensor:
    """Of each run of the rows of x, by weights [runs, rows in a run]."""
    return ops.mix(x, ops.to_device(torch.arange(len(x)).view(weights.shape)), weights)


def total(x: Tensor, axis: int) -> Tensor:
    """Along a short axis, in order."""
    first, *rest = x.unbind(axis)
    return sum(rest, first)


def root(x: Tensor) -> Tensor:
    """Of positive values. On a CPU, torch's own is not rounded in the same way by every processor."""
    return x.rsqrt().reciprocal()
