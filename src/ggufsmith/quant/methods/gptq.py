"""GPTQ: round a matrix's columns in turn, and move each one's error onto those that remain.

Frantar et al., arXiv 2210.17323, fitted to GGUF's blocks.

The loss of a row's errors e is e H e'. With H = R' R and R upper triangular, that is the sum of squares of
R e', whose last term holds the last column alone. So columns are sorted with the most important last, and
rounded from there back, each toward the value that cancels its term. This needs no inverse of H. Columns stay
in their blocks, and each scale is fitted to the values as they stand when their turn comes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ggufsmith.calibrate.hessian import Hessian
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.kernels.devices import Download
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
    The factor of a matrix that `is_definite` denies is of no use, and neither is what it has rounded.
    """

    order: Tensor  # [matrices, columns]
    r: Tensor  # [matrices, columns, columns]
    spans: list[Span]
    unit: Tensor  # [matrices, 1, 1]
    is_definite: Download  # [matrices]


def _by_importance(algebra: Algebra, importance: Tensor, geometry: BlockGeometry) -> Tensor:
    """Each matrix's columns, with the least important first at each level of the geometry."""
    matrices, columns = importance.shape
    order = algebra.arange(columns).expand(matrices, -1)
    for size in reversed(geometry):
        run_importance = algebra.sums(importance.view(matrices, -1, size))[..., 0]
        run_ranks = run_importance.argsort(dim=1, stable=True).argsort(dim=1)
        ranks = run_ranks.gather(1, order // size)
        order = order.gather(1, ranks.argsort(dim=1, stable=True))
    return order


def _group_importance(block: Tensor, group: int) -> Tensor:
    """Each column's importance, from R's diagonal block [matrices, span, span].

    The columns of a group cannot make up for each other, so each counts by all of its group's rows.
    """
    groups = block.shape[1] // group
    squares = block.view(-1, groups, group, groups, group).diagonal(dim1=1, dim2=3).square()
    first, *rest = squares.unbind(1)  # added in order, for the same bits on every processor
    return sum(rest, first).mT.flatten(1).contiguous()


def try_factorizing(
    hessian: Hessian, geometry: BlockGeometry, algebra: Algebra, damping: Tensor | None = None
) -> HessianFactor:
    """Damps, sorts and factors a stack's Hessians, for all types of that geometry, by a blocked Cholesky.

    It does not wait for the device, so the caller must ask later whether each matrix `is_definite`.
    """
    diagonal = hessian.diagonal
    order = _by_importance(algebra, diagonal.relative + diagonal.damping, geometry)
    damping = diagonal.damping if damping is None else damping
    width = order.shape[1]
    bounds = [(start, min(start + SPAN, width)) for start in range(0, width, SPAN)]
    unit = diagonal.unit[..., None]

    r = algebra.zeros(*hessian.products.shape)
    for start, stop in bounds:
        band = algebra.gather(
            hessian.products, order[:, start:stop], order[:, start:], r[:, start:stop, start:]
        )
        band /= unit
    r.diagonal(dim1=1, dim2=2).add_(damping.gather(1, order))

    spans = []
    are_definite = []
    identities = (algebra.zeros(1, SPAN) + 1).diag_embed()
    for start, stop in bounds:
        block, lower, is_definite = algebra.factor_blocks(r[:, start:stop, start:stop])
        are_definite.append(is_definite)
        # The encoders get sound tables even for a matrix that has failed.
        identity = identities[:, : stop - start, : stop - start]
        block = torch.where(is_definite[:, None, None], block, identity).contiguous()
        lower = torch.where(is_definite[:, None, None], lower, identity).contiguous()
        feedback = lower / lower.diagonal(dim1=1, dim2=2)[..., None]
        spans.append(Span(slice(start, stop), lower, _group_importance(block, geometry.group), feedback))
        rest = algebra.product(lower.mT, r[:, start:stop, stop:])
        algebra.gather(rest, out=r[:, start:stop, stop:])
        algebra.add_products(r[:, stop:, stop:], rest, rest, -1, upper=True)
    return HessianFactor(order, r, spans, unit, algebra.download(torch.stack(are_definite).all(0)))


def factorize(hessian: Hessian, geometry: BlockGeometry, algebra: Algebra) -> HessianFactor:
    """`try_factorizing` for finite Hessians, with more damping until every matrix is definite."""
    damping = hessian.diagonal.damping
    while True:
        factor = try_factorizing(hessian, geometry, algebra, damping)
        is_definite = factor.is_definite.array()
        if is_definite.all():
            return factor
        del factor  # it is as large as the Hessian
        # Rounding in float32 has made a matrix indefinite.
        stronger = 4 * damping + 1e-3 * hessian.diagonal.relative
        damping = torch.where(algebra.from_numpy(is_definite[:, None]), damping, stronger)


def _forward_substitution(factor: HessianFactor, correction: Tensor, algebra: Algebra) -> Tensor:
    """The y of R' y = correction, both [matrices, columns, rows]."""
    y = algebra.gather(correction, factor.order) / factor.unit
    for span in factor.spans:
        earlier = slice(span.columns.start)
        here = y[:, span.columns]
        algebra.add_products(here, factor.r[:, earlier, span.columns], y[:, earlier], -1)
        here.copy_(algebra.product(span.lower.mT, here))
    return y


def gptq(
    weight: Tensor, factor: HessianFactor, type: BlockType, algebra: Algebra, correction: Tensor | None = None
) -> QuantizedTensor[Tensor]:
    """Rounds weight [matrices, rows, columns] with error feedback.

    With a `correction` [matrices, columns, rows], the target is weight + correction' / H.
    """
    # [matrices, columns, rows]. A span holds its weights until it is rounded, and then its errors.
    errors = algebra.gather(weight.mT, factor.order)
    if correction is None:
        accumulated = algebra.zeros(*errors.shape)
    else:
        accumulated = _forward_substitution(factor, correction, algebra)
    index_in_block = (factor.order % type.size).int()

    encoded: list[Tensor] = []
    for span in reversed(factor.spans):
        here = span.columns
        rounded_already = slice(here.stop, None)
        algebra.add_products(
            accumulated[:, here],
            factor.r[:, here, rounded_already].mT,
            errors[:, rounded_already],
            rough=True,
        )
        target = algebra.gather(errors[:, here])
        algebra.add_products(target, span.lower, accumulated[:, here])
        tables = index_in_block[:, here].contiguous(), span.importance, span.feedback
        encoded.append(algebra.round_span(type, target, *tables, check=not encoded))
        algebra.subtract(errors[:, here], target)  # which now holds the rounded values

    matrices, rows, _ = weight.shape
    sorted_blocks = torch.cat(encoded[::-1], 2).view(-1, type.bytes)
    unsorting = factor.order[:, :: type.size].argsort(dim=1)  # [matrices, blocks in a row]
    row_starts = algebra.arange(matrices * rows).view(matrices, rows, 1) * unsorting.shape[1]
    blocks = sorted_blocks.index_select(0, (row_starts + unsorting[:, None]).flatten())
    return QuantizedTensor(type, blocks.view(matrices, rows, -1))
