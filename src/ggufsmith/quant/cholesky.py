"""The Cholesky factors of a stack's Hessians, and rounding with error feedback under them.

The loss of a row's errors e is e H e'. With H = R' R and R upper triangular, that is the sum of squares of
R e', whose last term holds the last column alone. So columns are sorted with the most important last, and
rounded from there back, each toward the value that cancels its term. This needs no inverse of H. Columns stay
in their blocks, and each scale is fitted to the values as they stand when their turn comes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Bytes, Doubles
from ggufsmith.calibrate.hessian import Hessian
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Algebra

Nesting = tuple[int, ...]


def nesting(type: BlockType) -> Nesting:
    """The runs of columns that must stay together: a block, a sub-block, and what is rounded at once."""
    return type.size, type.sub_block, type.group


def _by_importance(importance: Doubles, runs: Nesting) -> NDArray[np.int64]:
    """Each matrix's columns, least important first at each level."""
    keys = [np.broadcast_to(np.arange(importance.shape[1]), importance.shape)]
    for size in reversed(runs):
        keys += [keys[0] // size, importance.reshape(len(importance), -1, size).sum(2).repeat(size, 1)]
    return np.lexsort(keys)


@dataclass(frozen=True)
class _Span:
    """The sorted columns `start` to `stop`. `lower` is the transposed inverse of R's block there, and the
    rest are tables of kernels/encoders/feedback.h."""

    start: int
    stop: int
    lower: Tensor
    importance: Tensor
    push: Tensor


class Cholesky:
    """The factors R of damped and sorted Hessians, for the types whose runs are all among `runs`."""

    def __init__(self, algebra: Algebra, hessian: Hessian, runs: Nesting) -> None:
        self._algebra, self._group, columns = algebra, runs[-1], hessian.columns
        self._unit, damping = algebra.place(columns.unit[..., None].astype(np.float32)), columns.damping
        self._columns = _by_importance(columns.diagonal + damping, runs)
        self._order, self._each = (
            algebra.place(self._columns),
            algebra.place(np.arange(len(damping))[:, None]),
        )
        while not (sound := self._factor(hessian.products, damping)).all():  # rounding made one indefinite
            damping = np.where(sound[:, None], damping, 4 * damping + 1e-3 * columns.diagonal)

    def _factor(self, products: Tensor, damping: Doubles) -> NDArray[np.bool_]:
        """Leaves the blocks of R that lie above its diagonal ones, and a span for each of those."""
        algebra, order, width = self._algebra, self._order, products.shape[1]
        bounds = [(start, min(start + algebra.SPAN, width)) for start in range(0, width, algebra.SPAN)]
        r = self._r = algebra.zeros(*products.shape)  # [matrices, columns, columns]
        for start, stop in bounds:
            picks = order[:, None, start:].expand(-1, stop - start, -1)
            r[:, start:stop, start:] = (
                products[self._each, order[:, start:stop]].gather(2, picks) / self._unit
            )
        added = np.take_along_axis(damping, self._columns, 1).astype(np.float32)
        r.diagonal(dim1=1, dim2=2).add_(algebra.place(added))
        self._spans, sound = [], []
        for start, stop in bounds:
            square, lower, is_sound = algebra.factor_blocks(r[:, start:stop, start:stop])
            push = lower / lower.diagonal(dim1=1, dim2=2)[..., None]
            self._spans.append(_Span(start, stop, lower, self._importance(square), push))
            r[:, start:stop, stop:] = rest = algebra.product(lower.mT, r[:, start:stop, stop:])
            algebra.add_products(r[:, stop:, stop:], rest, rest, -1, upper=True)
            sound.append(is_sound)
        return torch.stack(sound).all(0).cpu().numpy()

    def _importance(self, square: Tensor) -> Tensor:
        """The columns of a group cannot make up for each other, so each counts by all of its rows."""
        groups = square.shape[1] // self._group
        own = square.view(-1, groups, self._group, groups, self._group).diagonal(dim1=1, dim2=3).square()
        first, *rest = own.unbind(1)  # added in order, for the same bits on every processor
        return sum(rest, first).mT.flatten(1).contiguous()

    def _solved(self, correction: Tensor) -> Tensor:
        """The y of R' y = correction, by forward substitution."""
        y = correction[self._each, self._order].contiguous() / self._unit
        for span in self._spans:
            here, above = y[:, span.start : span.stop], self._r[:, : span.start, span.start : span.stop]
            self._algebra.add_products(here, above, y[:, : span.start], -1)
            here.copy_(self._algebra.product(span.lower.mT, here))
        return y

    def round(self, weights: Tensor, type: BlockType, correction: Tensor | None = None) -> Bytes:
        """Weights [matrices, rows, columns] as [matrices, rows, blocks, bytes]. With a `correction`
        [matrices, columns, rows], the aim is weights + correction' / H."""
        algebra, parts = self._algebra, list[Tensor]()
        # [matrices, columns, rows]: the weights, until their span is rounded
        errors = algebra.transposed(weights)[self._each, self._order]
        owed = algebra.zeros(*errors.shape) if correction is None else self._solved(correction)
        within_blocks = (self._order % type.size).int()
        for span in reversed(self._spans):
            places, later = slice(span.start, span.stop), slice(span.stop, None)
            algebra.add_products(owed[:, places], self._r[:, places, later].mT, errors[:, later])
            values = errors[:, places].clone(memory_format=torch.contiguous_format)
            algebra.add_products(values, span.lower, owed[:, places])
            tables = within_blocks[:, places].contiguous(), span.importance, span.push
            parts.append(algebra.round_span(type, values, *tables, check=not parts))
            errors[:, places] -= values
        in_order = torch.cat(parts[::-1], 2).cpu().numpy().reshape(*weights.shape[:2], -1, type.bytes)
        back = np.argsort(self._columns[:, :: type.size])
        return np.stack([blocks.take(places, 1) for blocks, places in zip(in_order, back, strict=True)])
