"""What an error in each column of a matrix costs, without the price of its whole Hessian.

Rounded to nearest, a column's error counts by the Hessian's diagonal. Under GPTQ it counts by the square of
its pivot in the Cholesky factor: the part of its input that the columns still to be rounded cannot imitate.
Most of what they can imitate lies in a few directions, which any 256 columns show. So only the blocks along
the diagonal are measured, and the work grows with the width and not with its square.
"""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.calibrate.capture import Inputs
from ggufsmith.calibrate.hessian import Hessians, damping_for, effective_tokens, mirror, overflow, unit_for
from ggufsmith.kernels.algebra import Algebra


def column_costs(hessians: Hessians, inputs: Inputs, matrix: int, share: float, *, gptq: bool) -> Doubles:
    """For inputs whose mean squared length is 1. They are of that `share` of the calibration text."""
    algebra, like, weights = hessians.algebra, inputs.batches[0], []
    spans = [slice(start, start + algebra.SPAN) for start in range(0, like.shape[1], algebra.SPAN)]
    blocks = [like.new_zeros((like[:, span].shape[1],) * 2) for span in spans] if gptq else []
    sums = like.new_zeros((2, like.shape[1]))
    for x, roots, later in hessians.weighted(inputs, inputs.batches, matrix, inputs.by_token):
        others = x[later]  # GPTQ cancels the error along the first tokens' one large direction
        sums += torch.stack([others.square().sum(0), x.square().sum(0)])
        weights.append(roots[later])
        for block, span in zip(blocks if len(others) else (), spans, strict=False):
            algebra.add_products(block, others[:, span], others[:, span], upper=True)
    ordinary, whole = sums.cpu().numpy().astype(np.float64)
    if not np.isfinite(whole).all():
        raise overflow(inputs.names[0])
    unit = unit_for(ordinary, whole)
    diagonal = (ordinary if gptq else whole) / unit
    damping = damping_for(ordinary, unit, diagonal, effective_tokens(weights) / share, tied=False)
    costs = diagonal + damping
    for block, span in zip(blocks, spans, strict=False):
        costs[span] = _pivots(algebra, mirror(block) / unit, damping[span], costs[span])
    relative: Doubles = costs / (ordinary / unit + damping).sum()
    return relative


def _pivots(algebra: Algebra, block: Tensor, damping: Doubles, diagonal: Doubles) -> Doubles:
    """Squared. The most important column is rounded first, and all others make up for it."""
    order = np.argsort(diagonal, kind="stable")
    block.diagonal().add_(algebra.place(damping.astype(np.float32)))
    placed = algebra.place(order)
    if (factors := algebra.factor_block(block[placed].index_select(1, placed))) is None:
        return diagonal
    pivots: Doubles = factors[0].diagonal().double().square().numpy()[np.argsort(order)]
    return pivots
