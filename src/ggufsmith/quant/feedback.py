"""Rounds a matrix so that its outputs change least, where each column makes up for the errors of others.

The loss of a row's errors e is e H e', for the Hessian H of the matrix's inputs. With H = R' R and R upper
triangular, that is the sum of squares of R e', whose last term holds the last column alone. So columns are
sorted with the most important last, and rounded from there back, each toward the value that cancels its term.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Bytes, Doubles
from ggufsmith.formats import blocks as t
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import SPAN, Algebra, product
from ggufsmith.quant.hessian import Hessian

_GRIDS = {t.IQ1_S, t.IQ1_M, t.IQ2_XXS, t.IQ2_XS, t.IQ2_S, t.IQ3_XXS, t.IQ3_S}
_SUB_BLOCKS_OF_16 = {t.Q2_K, t.Q3_K, t.Q6_K, t.IQ2_XS, t.IQ2_S, t.IQ1_M}

Nesting = tuple[int, ...]


def nesting(type: BlockType) -> Nesting:
    """The runs of columns that must stay together: a block, a sub-block, and what is rounded at once."""
    return type.size, 16 if type in _SUB_BLOCKS_OF_16 else 32, 8 if type in _GRIDS else 1


def _order(importance: Doubles, runs: Nesting) -> NDArray[np.int64]:
    """Least important first, at each level."""
    keys = [np.arange(len(importance))]
    for size in reversed(runs):
        keys += [keys[0] // size, importance.reshape(-1, size).sum(1).repeat(size)]
    return np.lexsort(keys)


@dataclass(frozen=True)
class _Span:
    """Places `start` to `stop`. `lower` is the transposed inverse of R's block there."""

    start: int
    stop: int
    lower: Tensor
    column: Tensor
    importance: Tensor
    push: Tensor


class Feedback:
    """One Hessian, factored for the types whose runs are all among `runs`."""

    def __init__(self, algebra: Algebra, hessian: Hessian, runs: Nesting) -> None:
        self._algebra, self._runs, self._unit = algebra, runs, hessian.unit
        added = hessian.doubt
        self._places = _order(hessian.diagonal + added, runs)
        self._order = algebra.place(torch.from_numpy(self._places))
        while not self._factor(hessian.products, added):  # rounding made it indefinite
            added = 4 * added + 1e-3 * hessian.diagonal

    def _factor(self, products: Tensor, added: Doubles) -> bool:
        """Leaves the blocks of R that lie above its diagonal ones, and a span for each of those."""
        algebra, group = self._algebra, self._runs[-1]
        r = self._r = products.new_empty(products.shape)
        for start in range(0, len(r), SPAN):
            r[start : start + SPAN] = products[self._order[start : start + SPAN]].index_select(1, self._order)
        r /= self._unit
        r.diagonal().add_(algebra.place(torch.from_numpy(added[self._places].astype(np.float32))))
        self._spans = []
        for start in range(0, len(r), SPAN):
            stop = min(start + SPAN, len(r))
            if (factors := algebra.factor_block(r[start:stop, start:stop])) is None:
                return False
            square, lower = (factor.numpy() for factor in factors)
            # The columns of a group cannot make up for each other.
            own = np.arange(len(square)).reshape(-1, group)
            importance = np.square(square[own[:, :, None], own[:, None, :]]).sum(1).ravel()
            tables = (
                lower,
                self._places[start:stop].astype(np.int32),
                importance,
                lower / lower.diagonal()[:, None],
            )
            span = _Span(start, stop, *(algebra.place(torch.from_numpy(table)) for table in tables))
            self._spans.append(span)
            r[start:stop, stop:] = rest = product(algebra, span.lower.T, r[start:stop, stop:])
            algebra.add_products(r[stop:, stop:], rest, rest, -1, upper=True)
        return True

    def round(self, weights: Tensor, type: BlockType, pull: Tensor | None = None) -> Bytes:
        """Weights [rows, columns] as rows of the type. With `pull` [columns, rows], the aim is
        weights + pull' / H, and not the weights themselves."""
        algebra, r = self._algebra, self._r
        errors = weights.T[self._order].contiguous()  # each span turns from weights into their errors
        owed = errors.new_zeros(errors.shape) if pull is None else pull[self._order] / self._unit
        for span in self._spans if pull is not None else ():
            here = owed[span.start : span.stop]
            algebra.add_products(here, r[: span.start, span.start : span.stop], owed[: span.start], -1)
            here.copy_(product(algebra, span.lower.T, here))
        parts = []
        for span in reversed(self._spans):
            here, original = owed[span.start : span.stop], errors[span.start : span.stop]
            algebra.add_products(here, r[span.start : span.stop, span.stop :].T, errors[span.stop :])
            values = original.clone()
            algebra.add_products(values, span.lower, here)
            parts.append(
                algebra.round_span(type, values, span.column % type.size, span.importance, span.push)
            )
            original -= values
        blocks = torch.cat(parts[::-1], 1).cpu().numpy().reshape(len(weights), -1, type.bytes)
        return np.take(blocks, np.argsort(self._places[:: type.size]), 1).reshape(len(weights), -1)
