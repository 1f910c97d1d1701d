"""Two-sided feedback for queries and keys: a row's error also moves the other rows of its head.

This is YAQA's rounding (Tseng et al., arXiv 2505.22988), under a Hessian of attention's scores as in BoA (Kim
et al., arXiv 2406.13474). The loss is the trace of E H E' G, for the Hessian H of the inputs and G of the
outputs. Rows are taken in steps, and GPTQ rounds each step. Other matrices have a G that is nearly diagonal,
and gain nothing by it.
"""

import math

import torch
from torch import Tensor

from ggufsmith.calibrate.hessian import diagonals
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.ops import Ops
from ggufsmith.quant.methods.gptq import HessianFactor, gptq
from ggufsmith.quant.tensor import QuantizedTensor

_STEPS = 8  # Rows that are rounded at once cannot make up for each other. One at a time gains little more.
_SHRINKAGE = 0.1
_DAMPING = 0.05


class HeadFactor:
    """The Cholesky factors of the score Hessians [heads, head_dim, head_dim] of a matrix's heads.

    `order` sorts each head's rows with the most important last. They are rounded from there back, in `steps`.
    """

    def __init__(self, algebra: Algebra, hessians: Tensor) -> None:
        self._algebra = algebra
        diagonal = diagonals(hessians)
        head_dim = hessians.shape[1]
        unit = algebra.sums(diagonal / head_dim)
        is_usable = (unit > 1e-30) & (unit < 1e30)  # any other head gets no feedback
        unit = torch.where(is_usable, unit, torch.inf)
        diagonal = torch.where(is_usable, diagonal, 0)
        self.order = diagonal.argsort(dim=1, stable=True)

        h = algebra.gather(hessians.nan_to_num(), self.order, self.order) / unit[..., None]
        damping = _SHRINKAGE * (diagonal.gather(1, self.order) / unit) + _DAMPING
        h.diagonal(dim1=1, dim2=2).add_(damping)
        self._trace = diagonals(h).sum(1)
        self._r, self._lower, _ = algebra.factor_blocks(h)  # the damping is far above float32's errors

        step = math.ceil(head_dim / _STEPS)
        self.steps = [slice(start, min(start + step, head_dim)) for start in range(0, head_dim, step)][::-1]

    def feedback(self, step: slice, errors: Tensor) -> Tensor:
        """How far the step's rows move, given the errors [heads, head_dim, columns] of later rows."""
        later = slice(step.stop, None)
        coefficients = self._algebra.product(self._r[:, step, later], self._lower[:, step, step])
        return self._algebra.product(coefficients, errors[:, later])

    @property
    def fraction_left(self) -> Tensor:
        """The fraction of each head's loss that the feedback leaves: [heads]."""
        left = torch.stack([self._r[:, step, step].square().sum((1, 2)) for step in self.steps]).sum(0)
        return left / self._trace


def two_sided(
    weight: Tensor,
    factor: HessianFactor,
    head_factor: HeadFactor,
    type: BlockType,
    ops: Ops,
    correction: Tensor | None = None,
) -> QuantizedTensor[Tensor]:
    """Rounds weight [1, heads * head_dim, columns]. A `correction` is as `gptq` takes it."""
    heads, head_dim = head_factor.order.shape
    columns = weight.shape[2]
    rows = head_factor.order + head_dim * ops.algebra.arange(heads)[:, None]  # [heads, head_dim]
    # [heads, head_dim, columns]. A step holds its weights until it is rounded, and then its errors.
    errors = ops.algebra.gather(weight, rows.view(1, -1)).view(heads, head_dim, columns)
    corrections = None if correction is None else correction[0].T[rows]

    result = weight.new_empty((1, heads * head_dim, type.row_bytes(columns)), dtype=torch.uint8)
    for step in head_factor.steps:
        target = errors[:, step] + head_factor.feedback(step, errors)
        step_correction = None
        if corrections is not None:
            step_correction = corrections[:, step] + head_factor.feedback(step, corrections)
            step_correction = step_correction.reshape(1, -1, columns).mT
        rounded = gptq(target.view(1, -1, columns), factor, type, ops.algebra, step_correction)
        ops.device.scatter_rows(result[0], rows[:, step].flatten(), rounded.rows[0])
        errors[:, step] -= ops.dequantize(rounded.rows, type).view(heads, -1, columns)
    return QuantizedTensor(type, result)
