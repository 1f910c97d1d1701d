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
from ggufsmith.calibrate.hessian import HessianDiagonal, diagonals, overflow, split_assignments
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.runtime.model import Model


def _sums_of_squares(x: Tensor) -> Doubles:
    """[1, columns], from x [tokens, columns]."""
    return x.square().sum(0, keepdim=True).cpu().double().numpy()


def column_costs(model: Model, inputs: Inputs, matrix: int, fraction: float, *, gptq: bool) -> Doubles:
    """Each column's cost, for inputs whose mean squared length is 1.

    The inputs are of that `fraction` of the calibration text, whose whole length sets the damping.
    """
    algebra = model.ops.algebra
    others, firsts = split_assignments(model, inputs, slice(matrix, matrix + 1))
    x = others.gather(algebra, inputs.batches, by_token=inputs.by_token)
    ordinary = _sums_of_squares(x)
    whole = ordinary + _sums_of_squares(firsts.gather(algebra, inputs.batches, by_token=inputs.by_token))
    if not np.isfinite(whole).all():
        raise overflow(inputs.names[0])
    # GPTQ cancels the error along the first tokens' one large direction.
    diagonal = HessianDiagonal(ordinary if gptq else whole, ordinary, others.effective_tokens / fraction)
    damping = diagonal.damping[0]
    costs = diagonal.relative[0] + damping
    if gptq:
        costs = _squared_pivots(algebra, x * float(diagonal.unit[0, 0] ** -0.5), damping, costs)
    relative: Doubles = costs / (ordinary / diagonal.unit + damping).sum()
    return relative


def _squared_pivots(algebra: Algebra, x: Tensor, damping: Doubles, diagonal: Doubles) -> Doubles:
    """Each column's squared Cholesky pivot, with each span's most important column rounded first."""
    tokens, width = x.shape
    order = np.lexsort([diagonal, np.arange(width) // SPAN])
    padding = -width % SPAN
    x = torch.nn.functional.pad(x.index_select(1, algebra.from_numpy(order)), (0, padding))
    by_block = x.view(tokens, x.shape[1] // SPAN, SPAN).transpose(0, 1)
    blocks = algebra.product(by_block, by_block)
    added = np.pad(damping[order], (0, padding), constant_values=1).astype(np.float32)
    blocks.diagonal(dim1=1, dim2=2).add_(algebra.from_numpy(added.reshape(-1, SPAN)))
    r, _, is_definite = algebra.factor_blocks(blocks)
    pivots: Doubles = np.square(diagonals(r)).ravel()[np.argsort(order)]
    return pivots if is_definite.all() else diagonal
