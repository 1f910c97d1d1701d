"""GPTQ: round a matrix's columns in turn, and move each one's error onto those that remain.

Frantar et al., arXiv 2210.17323, fitted to GGUF's blocks.

The loss of a row's errors e is e H e'. With H = R' R and R upper triangular, that is the sum of squares of
R e', whose last term holds the last column alone. So columns are sorted with the most important last, and
rounded from there back, each toward the value that cancels its term. This needs no inverse of H. Columns stay
in their blocks, and each scale is fitted to the values as they stand when their turn comes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.calibrate.hessian import Hessian
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.quant.tensor import QuantizedTensor


class BlockGeometry(NamedTuple):
    """The runs of columns that stay together: a block, a sub-block, and a group that is rounded at once."""

    block: int
    sub_block: int
    group: int

    @classmethod
    def of(cls, type: BlockType) -> "BlockGeometry":
        return cls(type.size, type.sub_block, type.group)


@dataclass(frozen=True)
class Span:
    """A range of the sorted columns, which one call of the encoder rounds.

    `lower` is the transposed inverse of R's block there. The other two are tables of encoders/feedback.h.
    """

    columns: slice
    lower: Tensor  # [matrices, span, span]
    importance: Tensor  # [matrices, span]
    feedback: Tensor  # [matrices, span, span]


@dataclass(frozen=True)
class HessianFactor:
    """The Cholesky factors R of a stack's damped and sorted Hessians, which were divided by `unit`.

    Of `r`, only the blocks above the diagonal ones are R's. Each of those on the diagonal has a span.
    """

    order: NDArray[np.int64]  # [matrices, columns]
    r: Tensor  # [matrices, columns, columns]
    spans: list[Span]
    unit: Tensor  # [matrices, 1, 1]


def _by_importance(importance: Doubles, geometry: BlockGeometry) -> NDArray[np.int64]:
    """Each matrix's columns, with the least important first at each level of the geometry."""
    columns = np.broadcast_to(np.arange(importance.shape[1]), importance.shape)
    keys = [columns]
    for size in reversed(geometry):
        run_importance = importance.reshape(len(importance), -1, size).sum(2).repeat(size, 1)
        keys += [columns // size, run_importance]
    return np.lexsort(keys)


def _sorted_rows(algebra: Algebra, x: Tensor, order: NDArray[np.int64]) -> Tensor:
    """The rows of each matrix of x [matrices, columns, ...], in that matrix's order."""
    matrices = algebra.from_numpy(np.arange(len(order))[:, None])
    return x[matrices, algebra.from_numpy(order)]


def _group_importance(block: Tensor, group: int) -> Tensor:
    """Each column's importance, from R's diagonal block [matrices, span, span].

    The columns of a group cannot make up for each other, so each counts by all of its group's rows.
    """
    groups = block.shape[1] // group
    squares = block.view(-1, groups, group, groups, group).diagonal(dim1=1, dim2=3).square()
    first, *rest = squares.unbind(1)  # added in order, for the same bits on every processor
    return sum(rest, first).mT.flatten(1).contiguous()


def _try_factorizing(
    algebra: Algebra, hessian: Hessian, order: NDArray[np.int64], damping: Doubles, group: int
) -> tuple[HessianFactor, NDArray[np.bool_]]:
    """A blocked Cholesky factorization, and whether each matrix was positive definite."""
    width = order.shape[1]
    bounds = [(start, min(start + SPAN, width)) for start in range(0, width, SPAN)]
    unit = algebra.from_numpy(hessian.diagonal.unit[..., None].astype(np.float32))
    matrices = algebra.from_numpy(np.arange(len(order))[:, None])
    indices = algebra.from_numpy(order)

    r = algebra.zeros(*hessian.products.shape)
    for start, stop in bounds:
        rows = hessian.products[matrices, indices[:, start:stop]]
        columns = indices[:, None, start:].expand(-1, stop - start, -1)
        r[:, start:stop, start:] = rows.gather(2, columns) / unit
    sorted_damping = np.take_along_axis(damping, order, 1).astype(np.float32)
    r.diagonal(dim1=1, dim2=2).add_(algebra.from_numpy(sorted_damping))

    spans = []
    are_definite = []
    for start, stop in bounds:
        block, lower, is_definite = algebra.factor_blocks(r[:, start:stop, start:stop])
        feedback = lower / lower.diagonal(dim1=1, dim2=2)[..., None]
        spans.append(Span(slice(start, stop), lower, _group_importance(block, group), feedback))
        are_definite.append(is_definite)
        rest = algebra.product(lower.mT, r[:, start:stop, stop:])
        r[:, start:stop, stop:] = rest
        algebra.add_products(r[:, stop:, stop:], rest, rest, -1, upper=True)
    return HessianFactor(order, r, spans, unit), torch.stack(are_definite).all(0).cpu().numpy()


def factorize(hessian: Hessian, geometry: BlockGeometry, algebra: Algebra) -> HessianFactor:
    """Damps, sorts and factors a stack's Hessians, for all types of that geometry."""
    diagonal = hessian.diagonal
    damping = diagonal.damping
    order = _by_importance(diagonal.relative + damping, geometry)
    while True:
        factor, is_definite = _try_factorizing(algebra, hessian, order, damping, geometry.group)
        if is_definite.all():
            return factor
        del factor  # it is as large as the Hessian
        # Rounding in float32 has made a matrix indefinite.
        damping = np.where(is_definite[:, None], damping, 4 * damping + 1e-3 * diagonal.relative)


def _forward_substitution(factor: HessianFactor, correction: Tensor, algebra: Algebra) -> Tensor:
    """The y of R' y = correction, both [matrices, columns, rows]."""
    y = _sorted_rows(algebra, correction, factor.order).contiguous() / factor.unit
    for span in factor.spans:
        earlier = slice(span.columns.start)
        here = y[:, span.columns]
        algebra.add_products(here, factor.r[:, earlier, span.columns], y[:, earlier], -1)
        here.copy_(algebra.product(span.lower.mT, here))
    return y


def gptq(
    weight: Tensor, factor: HessianFactor, type: BlockType, algebra: Algebra, correction: Tensor | None = None
) -> QuantizedTensor:
    """Rounds weight [matrices, rows, columns] with error feedback.

    With a `correction` [matrices, columns, rows], the target is weight + correction' / H.
    """
    # [matrices, columns, rows]. A span holds its weights until it is rounded, and then its errors.
    errors = _sorted_rows(algebra, algebra.transposed(weight), factor.order)
    if correction is None:
        accumulated = algebra.zeros(*errors.shape)
    else:
        accumulated = _forward_substitution(factor, correction, algebra)
    index_in_block = algebra.from_numpy((factor.order % type.size).astype(np.int32))

    encoded: list[Tensor] = []
    for span in reversed(factor.spans):
        here = span.columns
        rounded_already = slice(here.stop, None)
        algebra.add_products(
            accumulated[:, here], factor.r[:, here, rounded_already].mT, errors[:, rounded_already]
        )
        target = errors[:, here].clone(memory_format=torch.contiguous_format)
        algebra.add_products(target, span.lower, accumulated[:, here])
        tables = index_in_block[:, here].contiguous(), span.importance, span.feedback
        encoded.append(algebra.round_span(type, target, *tables, check=not encoded))
        errors[:, here] -= target  # which now holds the rounded values

    matrices, rows, _ = weight.shape
    sorted_blocks = torch.cat(encoded[::-1], 2).cpu().numpy().reshape(matrices, rows, -1, type.bytes)
    unsorting = np.argsort(factor.order[:, :: type.size])
    blocks = np.stack(
        [matrix.take(indices, 1) for matrix, indices in zip(sorted_blocks, unsorting, strict=True)]
    )
    return QuantizedTensor(type, blocks.reshape(matrices, rows, -1))
