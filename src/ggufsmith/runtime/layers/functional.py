"""Small functions of tensors, in forms that give the same bits on every CPU."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.kernels.operands import Activation
from ggufsmith.kernels.ops import Ops


def identity(x: Tensor) -> Tensor:
    return x


def scaled(x: Tensor, factor: float) -> Tensor:
    """x times the factor. A factor of 1 costs nothing."""
    return x if factor == 1 else x * factor


def softcap(ops: Ops, x: Tensor, cap: float) -> Tensor:
    return ops.activate(Activation.TANH, x / cap) * cap


def stable_topk(scores: Tensor, k: int) -> Tensor:
    """The indices of each row's k highest scores. Of equal scores, the earlier one comes first."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def arange_beside(x: Tensor, count: int) -> Tensor:
    """The integers below `count`, made on the device of x, so that nothing is uploaded."""
    return x.new_ones(count, dtype=torch.int64).cumsum(0) - 1


def weighted_sum(ops: Ops, x: Tensor, weights: Tensor) -> Tensor:
    """Sums each group of rows. x: [groups * rows, width]; weights: [groups, rows]."""
    return ops.mix(x, arange_beside(x, len(x)).view(weights.shape), weights)


def ordered_sum(x: Tensor, dim: int) -> Tensor:
    """The sum along a short dimension, from its first term to its last."""
    first, *rest = x.unbind(dim)
    return sum(rest, first)


def row_sums(ops: Ops, x: Tensor) -> Tensor:
    """The sum of each row, from its first term to its last. x: [rows, width]; result: [rows, 1]."""
    return ops.cumsum(x)[:, -1:]


def sqrt(x: Tensor) -> Tensor:
    """The square root of positive values. Not every CPU rounds torch.sqrt in the same way."""
    return x.rsqrt().reciprocal()


def additive_mask(ops: Ops, hidden: NDArray[np.bool_]) -> Tensor:
    """An attention mask on the device: -inf where a key is hidden, and 0 elsewhere."""
    mask = np.where(hidden, np.float32(-np.inf), np.float32(0))
    return ops.to_device(torch.from_numpy(mask))
