"""The Hessian of a matrix's loss: the second moments of its inputs, and how far to trust them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.errors import InputError
from ggufsmith.calibrate.assignments import Assignments
from ggufsmith.calibrate.capture import Inputs
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States

_SHRINKAGE = 0.1
_SHRINKAGE_PER_COLUMN = 2  # for each token seen
_DAMPING = 0.1  # of the mean column
_BULK_DAMPING = 0.4  # of the median column, which a few huge ones do not raise
_TIED_DAMPING = 1.0
_FLOAT32_DAMPING = 1e-5  # of each column itself, to outweigh float32's errors
_ROTATED_AT_ONCE = 2048  # rows of a Hessian. A whole one may take gigabytes, and so would each copy.
_SINK_WEIGHT = 300  # every later token reads the first one's key and value, so an error there counts so often


def overflow(name: str) -> InputError:
    return InputError(f"the inputs of {name} overflow when squared", "Pass --calibration none.")


def diagonals(products: Tensor) -> Tensor:
    """A copy of a stack's diagonals: [matrices, size]."""
    return products.diagonal(dim1=1, dim2=2).clone(memory_format=torch.contiguous_format)


class HessianDiagonal:
    """The diagonals of a stack's Hessians, and the damping that follows from them. All is on the device.

    whole: [matrices, columns].
    ordinary: the same without each chunk's first token, whose activations can be thousands of times larger.
    tokens: [matrices], how many equally weighted tokens would be as reliable.
    tied: whether the matrix is a head whose rows are read as embeddings too, where all columns count alike.
    """

    def __init__(
        self, algebra: Algebra, whole: Tensor, ordinary: Tensor, tokens: Tensor, tied: bool = False
    ) -> None:
        self.whole = whole
        self.ordinary = ordinary
        self.tokens = tokens
        self.tied = tied
        least_unit = (1e-12 * whole.amax(1, keepdim=True)).clamp(min=1e-30)
        # An ordinary column's sum of squares, [matrices, 1]. `relative` and `damping` are in this unit.
        self.unit = torch.maximum(algebra.sums(ordinary / ordinary.shape[1]), least_unit)
        self.relative = whole / self.unit
        self.damping = self._damping()

    def _damping(self) -> Tensor:
        """What to add to the diagonal.

        Text unlike the calibration's has other correlations, and a few tokens show false ones. The fewer
        tokens, the more is added, until in effect only an imatrix is left. With none, all columns count
        alike.
        """
        ordinary = self.ordinary / self.unit
        columns = ordinary.shape[1]
        shrinkage = _SHRINKAGE + _SHRINKAGE_PER_COLUMN * columns / self.tokens.clamp(min=1)[:, None]
        median = ordinary.sort(1).values[:, columns // 2, None]
        floor = _DAMPING * shrinkage.clamp(min=1) + _BULK_DAMPING * median
        damping = shrinkage * ordinary + floor + _TIED_DAMPING * self.tied
        return damping + _FLOAT32_DAMPING * self.relative

    def after_damping(self, whole: Tensor) -> "HessianDiagonal":
        """The diagonal of Hessians that have been damped, and then changed to have the diagonal `whole`."""
        diagonal = copy.copy(self)
        diagonal.whole = whole
        diagonal.relative = whole / self.unit
        diagonal.damping = _FLOAT32_DAMPING * diagonal.relative
        return diagonal


@dataclass(frozen=True)
class Hessian:
    """The weighted sum of x' x over the tokens, as `products` [matrices, columns, columns].

    Whoever uses it must refuse a diagonal that is not finite, once the device has computed that.
    """

    products: Tensor
    diagonal: HessianDiagonal


def mirror(algebra: Algebra, products: Tensor) -> Tensor:
    """Fills the lower triangles from the upper ones, in place."""
    for start in range(0, products.shape[1], SPAN):
        here = slice(start, start + SPAN)
        later = slice(start + SPAN, None)
        square = products[:, here, here].triu()
        products[:, here, here] = square + square.triu(1).mT
        algebra.gather(products[:, here, later].mT, out=products[:, later, here])
    return products


def rotate_hessian(algebra: Algebra, hessian: Hessian, transform: Callable[[Tensor], Tensor]) -> Hessian:
    """The damped Hessians of inputs whose rows went through the `transform`. The given ones are overwritten.

    Damping comes first. After a rotation, a few huge channels are in every diagonal entry, and a share of
    that diagonal would drown the rest.
    """
    products = hessian.products
    diagonal = hessian.diagonal
    products.diagonal(dim1=1, dim2=2).add_(diagonal.damping * diagonal.unit)
    for side in (products.mT, products):
        for start in range(0, side.shape[1], _ROTATED_AT_ONCE):
            band = side[:, start : start + _ROTATED_AT_ONCE]
            rows = algebra.gather(band).flatten(0, 1)
            band.copy_(transform(rows).view(band.shape))
    return Hessian(products, diagonal.after_damping(diagonals(products)))


def split_assignments(model: Model, inputs: Inputs, matrices: slice) -> tuple[Assignments, Assignments]:
    """The assignments of ordinary tokens to those matrices, and those of each chunk's first token.

    A first token is the attention sink, so it weighs more in matrices whose outputs the KV cache keeps.
    """
    assignments = inputs.assignments.to(matrices)
    firsts = assignments.where(assignments.table["first"])
    if any(model.blueprint.slots[name][0].remembered for name in inputs.names):
        firsts.table["weight"] *= _SINK_WEIGHT**0.5
    return assignments.where(~assignments.table["first"]), firsts


def in_parts(inputs: Inputs, assignments: Assignments) -> list[Assignments]:
    """A dense matrix's assignments batch by batch. An expert has too few in one batch for a fast product."""
    return assignments.by_batch() if inputs.matrices == 1 else [assignments]


def measure_hessian(
    model: Model, inputs: Inputs, batches: States, matrices: slice, columns: slice
) -> Hessian:
    """The Hessians of those matrices, for that range of their columns.

    `batches` are the inputs' own, or their counterparts in a rounded model.
    """
    algebra = model.ops.algebra
    others, firsts = split_assignments(model, inputs, matrices)
    width = columns.stop - columns.start
    products = algebra.zeros(others.matrices, width, width)
    for part in in_parts(inputs, others):
        x = part.gather(algebra, batches, by_token=inputs.by_token, columns=columns)
        algebra.add_moments(products, x, part.offsets)
    ordinary = diagonals(products)

    x = firsts.gather(algebra, batches, by_token=inputs.by_token, columns=columns)
    algebra.add_grouped(products, x, x, firsts.offsets, upper=True)

    tokens = algebra.from_numpy(others.effective_tokens.astype(np.float32))
    is_tied = inputs.names == [Role.EMBEDDING.tensor()]
    diagonal = HessianDiagonal(algebra, diagonals(products), ordinary, tokens, is_tied)
    return Hessian(mirror(algebra, products), diagonal)
