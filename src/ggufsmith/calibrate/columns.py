"""What an error in each column of a matrix costs, without the price of its whole Hessian.

Rounded to nearest, a column's error counts by the Hessian's diagonal. Under GPTQ it counts by the square of
its pivot in the Cholesky factor: the part of its input that the columns still to be rounded cannot imitate.
Most of what they can imitate lies in a few directions, which any 256 columns show. So only the blocks along
the diagonal are measured, and the work grows with the width and not with its square.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggufsmith.calibrate.capture import Inputs
from ggufsmith.calibrate.hessian import HessianDiagonal, diagonals, split_assignments
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.runtime.model import Model

_RIDGES = 64  # at which the pivots of a rotated Hessian are found


class ColumnCosts(NamedTuple):
    """Each column's cost [columns], for inputs whose mean squared length is 1.

    They mean nothing unless the `largest_diagonal` of the Hessian is finite.
    """

    costs: Tensor
    largest_diagonal: Tensor


def _sums_of_squares(model: Model, x: Tensor) -> Tensor:
    """[1, columns], from x [tokens, columns]."""
    sums = model.ops.algebra.zeros(1, x.shape[1])
    if len(x):
        model.ops.add_squares(sums, x, None)
    return sums


def column_costs(model: Model, inputs: Inputs, matrix: int, fraction: float, *, gptq: bool) -> ColumnCosts:
    """The costs for one matrix of a stack.

    The inputs are of that `fraction` of the calibration text, whose whole length sets the damping.
    """
    algebra = model.ops.algebra
    others, firsts = split_assignments(model, inputs, slice(matrix, matrix + 1))
    x = others.gather(algebra, inputs.batches, by_token=inputs.by_token)
    ordinary = _sums_of_squares(model, x)
    whole = ordinary + _sums_of_squares(
        model, firsts.gather(algebra, inputs.batches, by_token=inputs.by_token)
    )
    tokens = algebra.from_numpy((others.effective_tokens / fraction).astype(np.float32))
    # GPTQ cancels the error along the first tokens' one large direction.
    diagonal = HessianDiagonal(algebra, ordinary if gptq else whole, ordinary, tokens)
    costs = (diagonal.relative + diagonal.damping)[0]
    if gptq:
        costs = _squared_pivots(algebra, x, diagonal, costs)
    total = (ordinary / diagonal.unit + diagonal.damping).sum()
    return ColumnCosts((costs / total).nan_to_num(nan=1, posinf=1), whole.amax())


def _squared_pivots(algebra: Algebra, x: Tensor, diagonal: HessianDiagonal, damped: Tensor) -> Tensor:
    """Each column's squared Cholesky pivot, with each span's most important column rounded first.

    x: [tokens, columns]. `damped` is the damped diagonal [columns], which serves if there is no factor.
    """
    tokens, width = x.shape
    order = damped.argsort(stable=True)
    order = order[(order // SPAN).argsort(stable=True)]
    padding = -width % SPAN
    sorted_x = algebra.zeros(1, tokens, width + padding)
    algebra.gather(x[None], None, order[None], sorted_x[:, :, :width])
    by_block = sorted_x.view(tokens, (width + padding) // SPAN, SPAN).transpose(0, 1)
    blocks = algebra.product(by_block, by_block) / diagonal.unit
    damping = torch.nn.functional.pad(diagonal.damping[0, order], (0, padding), value=1)
    blocks.diagonal(dim1=1, dim2=2).add_(damping.view(-1, SPAN))
    r, _, is_definite = algebra.factor_blocks(blocks)
    pivots = diagonals(r).square().flatten()[order.argsort()]
    return torch.where(is_definite.all(), pivots, damped)


def rotated_column_costs(algebra: Algebra, costs: Tensor, block_size: int) -> Tensor:
    """The costs [columns] under GPTQ after a Hadamard rotation, from the costs before it.

    The rotated columns of a block are alike, so each gets the block's mean squared pivot. A random rotation's
    pivots are known without a factorization. For costs c and any ridge r, the pivot is the mean of c weighted
    by 1 / (c + r), where a share mean(c / (c + r)) of the columns is still to be rounded.
    """
    blocks = costs.view(-1, 1, block_size).clamp(min=1e-20)
    largest = 100 * blocks.amax(2, keepdim=True)
    smallest = blocks.amin(2, keepdim=True) / 100
    exponents = algebra.arange(_RIDGES)[:, None] / (_RIDGES - 1)
    ridges = largest * (smallest / largest) ** exponents  # [blocks, ridges, 1], falling
    weights = 1 / (blocks + ridges)
    shares = (blocks * weights).mean(2)
    pivots = shares / weights.mean(2)
    mean_pivots = torch.trapezoid(pivots, shares) / (shares[:, -1] - shares[:, 0])
    return mean_pivots[:, None].expand(-1, block_size).flatten()
