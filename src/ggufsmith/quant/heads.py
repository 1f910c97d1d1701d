"""Error feedback among the rows of each attention head, under the Hessian of its scores."""

import numpy as np
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.calibrate.hessian import diagonals
from ggufsmith.kernels.algebra import Algebra

_STEPS = 8  # Rows that are rounded at once cannot make up for each other. One at a time gains little more.
_SHRINKAGE = 0.1
_DAMPING = 0.05


class HeadFactor:
    """For blocks [heads, size, size]. `order` sorts each head's rows with the most important last, and they
    are rounded from there back, in `steps`."""

    def __init__(self, algebra: Algebra, blocks: Tensor) -> None:
        self._algebra, size = algebra, blocks.shape[1]
        diagonal = diagonals(blocks)
        unit = diagonal.mean(1, keepdims=True)
        usable = (unit > 1e-30) & (unit < 1e30)  # any other head gets no feedback
        unit, diagonal = np.where(usable, unit, np.inf), np.where(usable, diagonal, 0)
        self.order = np.argsort(diagonal, 1, kind="stable")
        relative = np.take_along_axis(diagonal, self.order, 1) / unit
        picks = algebra.place(self.order)[:, None].expand_as(blocks)
        h = blocks.nan_to_num().gather(2, picks).gather(1, picks.mT)
        h /= algebra.place(unit[..., None].astype(np.float32))
        h.diagonal(dim1=1, dim2=2).add_(algebra.place((_SHRINKAGE * relative + _DAMPING).astype(np.float32)))
        self._trace = diagonals(h).sum(1)
        self._r, self._lower, _ = algebra.factor_blocks(h)  # the damping is far above float32's errors
        step = -(-size // _STEPS)
        self.steps = [slice(start, min(start + step, size)) for start in range(0, size, step)][::-1]

    def push(self, step: slice, errors: Tensor) -> Tensor:
        """How far the step's rows should move, for the errors [heads, size, columns] of those after it."""
        algebra, later = self._algebra, slice(step.stop, None)
        shares = algebra.product(self._r[:, step, later], self._lower[:, step, step])
        return algebra.product(shares, errors[:, later])

    @property
    def share_left(self) -> Doubles:
        """Of each row's loss."""
        left = sum(self._r[:, step, step].square().sum((1, 2)).cpu().numpy() for step in self.steps)
        shares: Doubles = (left / self._trace).repeat(self.order.shape[1])
        return shares
