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
from ggufsmith.calibrate.hessian import Columns, Hessians, diagonals, overflow
from ggufsmith.kernels.algebra import Algebra


def column_costs(hessians: Hessians, inputs: Inputs, matrix: int, share: float, *, gptq: bool) -> Doubles:
    """For inputs whose mean squared length is 1. They are of that `share` of the calibration text."""
    algebra, visits = hessians.algebra, hessians.visits(inputs, slice(matrix, matrix + 1))
    others, firsts = (each.gather(algebra, inputs.batches, by_token=inputs.by_token) for each in visits)
    ordinary, rest = (x.square().sum(0, keepdim=True).cpu().double().numpy() for x in (others, firsts))
    if not np.isfinite(whole := ordinary + rest).all():
        raise overflow(inputs.names[0])
    # GPTQ cancels the error along the first tokens' one large direction.
    columns = Columns(ordinary if gptq else whole, ordinary, visits[0].effective_tokens / share)
    costs, damping = (columns.diagonal + columns.damping)[0], columns.damping[0]
    if gptq:
        costs = _pivots(algebra, others * float(columns.unit[0, 0] ** -0.5), damping, costs)
    relative: Doubles = costs / (ordinary / columns.unit + damping).sum()
    return relative


def _pivots(algebra: Algebra, x: Tensor, damping: Doubles, diagonal: Doubles) -> Doubles:
    """Squared. In each block the most important column is rounded first, and all others make up for it."""
    (tokens, width), span = x.shape, algebra.SPAN
    order, padding = np.lexsort([diagonal, np.arange(width) // span]), -width % span
    x = torch.nn.functional.pad(x.index_select(1, algebra.place(order)), (0, padding))
    by_block = x.view(tokens, x.shape[1] // span, span).transpose(0, 1)
    blocks = algebra.product(by_block, by_block)
    added = np.pad(damping[order], (0, padding), constant_values=1).astype(np.float32)
    blocks.diagonal(dim1=1, dim2=2).add_(algebra.place(added.reshape(-1, span)))
    r, _, sound = algebra.factor_blocks(blocks)
    pivots: Doubles = np.square(diagonals(r)).ravel()[np.argsort(order)]
    return pivots if sound.all() else diagonal
