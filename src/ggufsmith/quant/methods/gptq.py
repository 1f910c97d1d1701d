"""GPTQ: round a matrix's columns in turn, and move each one's error onto those that remain.

Frantar et al., arXiv 2210.17323. The loss of a row's errors e is e H e', for the Hessian H of the matrix's
inputs. With H = R' R and R upper triangular, that is the sum of squares of R e', whose last term holds the
last column alone. So columns are sorted with the most important last, and rounded from there back, each
toward the value that cancels its term. This needs no inverse of H. Columns stay in their blocks, and each
scale is fitted to the values as they stand when their turn comes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Bytes, Doubles
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.plan import Plan
from ggufsmith.quant.method import Method, Reads, Tile
from ggufsmith.runtime.needs import Estimator, Needs

if TYPE_CHECKING:
    from torch import Tensor

    from ggufsmith.calibrate.hessian import Hessian
    from ggufsmith.kernels.algebra import Algebra

Nesting = tuple[int, ...]


def gptq(tile: Tile) -> None:
    statistics, runs = tile.measured, nesting(tile.type)
    if statistics.memo.get("nesting") != runs:  # one factor at a time, since each is as large as its Hessian
        statistics.memo.pop("factors", None)
        factors = [Cholesky(statistics.backend.algebra, hessian, runs) for hessian in statistics.hessians]
        statistics.memo.update(nesting=runs, factors=factors)
    matrices = [
        factor.round(tile.weights[expert], tile.type, tile.correction[expert] if tile.correction else None)
        for expert, factor in enumerate(statistics.memo["factors"])
    ]
    tile.finish(matrices, float(tile.weights.abs().max()))


def nesting(type: BlockType) -> Nesting:
    """The runs of columns that must stay together: a block, a sub-block, and what is rounded at once."""
    return type.size, type.sub_block, type.group


def _by_importance(importance: Doubles, runs: Nesting) -> NDArray[np.int64]:
    """The columns, least important first at each level."""
    keys = [np.arange(len(importance))]
    for size in reversed(runs):
        keys += [keys[0] // size, importance.reshape(-1, size).sum(1).repeat(size)]
    return np.lexsort(keys)


@dataclass(frozen=True)
class _Span:
    """The sorted columns `start` to `stop`. `lower` is the transposed inverse of R's block there, and the
    rest are the tables of kernels/encoders/feedback.h."""

    start: int
    stop: int
    lower: Tensor
    column: Tensor
    importance: Tensor
    push: Tensor


class Cholesky:
    """The factor R of one damped and sorted Hessian, for the types whose runs are all among `runs`."""

    def __init__(self, algebra: Algebra, hessian: Hessian, runs: Nesting) -> None:
        self._algebra, self._group, self._unit = algebra, runs[-1], hessian.unit
        damping = hessian.damping
        self._columns = _by_importance(hessian.diagonal + damping, runs)
        self._order = algebra.place(self._columns)
        while not self._factor(hessian.products, damping):  # rounding made it indefinite
            damping = 4 * damping + 1e-3 * hessian.diagonal

    def _factor(self, products: Tensor, damping: Doubles) -> bool:
        """Leaves the blocks of R that lie above its diagonal ones, and a span for each of those."""
        algebra, step = self._algebra, self._algebra.SPAN
        r = self._r = products.new_empty(products.shape)  # [columns, columns]
        for start in range(0, len(r), step):
            r[start : start + step] = products[self._order[start : start + step]].index_select(1, self._order)
        r /= self._unit
        r.diagonal().add_(algebra.place(damping[self._columns].astype(np.float32)))
        self._spans = []
        for start in range(0, len(r), step):
            stop = min(start + step, len(r))
            if (factors := algebra.factor_block(r[start:stop, start:stop])) is None:
                return False
            square, lower = (factor.numpy() for factor in factors)
            # The columns of a group cannot make up for each other.
            own = np.arange(len(square)).reshape(-1, self._group)
            importance = np.square(square[own[:, :, None], own[:, None, :]]).sum(1).ravel()
            columns, push = self._columns[start:stop].astype(np.int32), lower / lower.diagonal()[:, None]
            self._spans.append(_Span(start, stop, *map(algebra.place, (lower, columns, importance, push))))
            r[start:stop, stop:] = rest = algebra.product(self._spans[-1].lower.T, r[start:stop, stop:])
            algebra.add_products(r[stop:, stop:], rest, rest, -1, upper=True)
        return True

    def _solved(self, correction: Tensor) -> Tensor:
        """The y of R' y = correction, by forward substitution."""
        y = correction[self._order] / self._unit
        for span in self._spans:
            here = y[span.start : span.stop]
            self._algebra.add_products(
                here, self._r[: span.start, span.start : span.stop], y[: span.start], -1
            )
            here.copy_(self._algebra.product(span.lower.T, here))
        return y

    def round(self, weights: Tensor, type: BlockType, correction: Tensor | None = None) -> Bytes:
        """Weights [rows, columns] as rows of the type. With a `correction` [columns, rows], the aim is
        weights + correction' / H."""
        algebra, parts = self._algebra, []
        errors = weights.T[self._order].contiguous()  # [columns, rows]: weights, until their span is rounded
        owed = errors.new_zeros(errors.shape) if correction is None else self._solved(correction)
        for span in reversed(self._spans):
            here, original = owed[span.start : span.stop], errors[span.start : span.stop]
            algebra.add_products(here, self._r[span.start : span.stop, span.stop :].T, errors[span.stop :])
            values = original.clone()
            algebra.add_products(values, span.lower, here)
            blocks = algebra.round_span(type, values, span.column % type.size, span.importance, span.push)
            parts.append(blocks.numpy())
            original -= values
        in_order = np.concatenate(parts[::-1], 1).reshape(len(weights), -1, type.bytes)
        return np.take(in_order, np.argsort(self._columns[:: type.size]), 1).reshape(len(weights), -1)


def _needs(estimator: Estimator, plan: Plan, tokens: int) -> Needs:
    moving = sum(x.weights * x.columns / 2 for x in estimator.matrices.values())
    factoring = sum(x.matrices * x.columns**3 / 3 for x in estimator.inputs)
    return estimator.encoding(plan) + estimator.algebra(2 * (moving + factoring))


GPTQ = Method(gptq, Reads.HESSIANS, _needs)
