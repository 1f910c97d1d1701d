"""Sums the products of what one matrix was applied to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.errors import InputError
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.kernels.ops import Route
from ggufsmith.measure.drift import Misses
from ggufsmith.measure.recording import Inputs, Walk
from ggufsmith.quant.hessian import Hessian
from ggufsmith.runtime.states import States

# Every later token reads the first one's key and value, so an error there counts this many times.
_SINK_WEIGHT = 300


def mirror(products: Tensor) -> Tensor:
    """Fills the lower triangle from the upper, in place."""
    for start in range(0, len(products), SPAN):
        stop = start + SPAN
        square = products[start:stop, start:stop].triu()
        products[start:stop, start:stop] = square + square.triu(1).T
        products[stop:, start:stop] = products[start:stop, stop:].T.contiguous()
    return products


@dataclass(frozen=True)
class Products:
    """Over the tokens that one matrix of a stack meets. For an expert, each counts by its share."""

    walk: Walk
    algebra: Algebra
    inputs: Inputs
    matrix: int

    def _rows(self, batches: States, by_token: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each batch: the weighted rows, what they were multiplied by, and which start no chunk."""
        slots = self.walk.model.blueprint.slots
        sink = _SINK_WEIGHT if any(slots[name][0].remembered for name in self.inputs.names) else 1
        for index, x in enumerate(batches):
            if self.inputs.routings:
                routing = self.inputs.routings[index]
                span = slice(*routing.offsets[self.matrix : self.matrix + 2])
                tokens = routing.tokens[span]
                x = x.index_select(0, tokens) if by_token else x[span]
                roots = x.new_ones(len(x)) if routing.shares is None else routing.shares[span]
            else:
                tokens, roots = self.algebra.place(torch.arange(len(x))), x.new_ones(len(x))
            later = tokens % self.walk.context > 0
            roots = torch.where(later, roots, roots * sink**0.5)
            yield x * roots[:, None], roots, later

    def hessian(self, misses: Misses | None = None) -> Hessian:
        """Of the original model's inputs, or of the rounded one's."""
        batches, ops = misses.inputs if misses else self.inputs.batches, self.walk.model.ops
        like, weights = batches[0], []
        columns = like.shape[1]
        products, ordinary = like.new_zeros((columns, columns)), like.new_zeros((1, columns))
        for x, roots, later in self._rows(batches, self.inputs.by_token):
            self.algebra.add_products(products, x, x, upper=True)
            if len(others := later.nonzero()[:, 0]):
                ops.add_squares(ordinary, x, Route(ops.place(torch.tensor([0, len(others)])), others))
            weights.append(roots[others].square().cpu().numpy())
        if not products.diagonal().isfinite().all():
            raise InputError(
                f"the inputs of {self.inputs.names[0]} overflow when squared", "Pass --calibration none."
            )
        each = np.concatenate(weights).astype(np.float64)
        tokens = float(each.sum() ** 2 / np.square(each).sum()) if each.any() else 0.0
        return Hessian(mirror(products), ordinary[0].cpu().numpy().astype(np.float64), tokens)

    def cross(self, misses: Misses) -> Tensor:
        """The sum of x' y, for the rounded model's inputs x and what was lost, y."""
        products = misses.inputs[0].new_zeros((misses.inputs[0].shape[1], misses.lost[0].shape[1]))
        lost = self._rows(misses.lost, misses.of_outputs or self.inputs.by_token)
        for (x, _, _), (y, _, _) in zip(self._rows(misses.inputs, self.inputs.by_token), lost, strict=True):
            self.algebra.add_products(products, x, y)
        return products


@dataclass(frozen=True)
class Group:
    """Tensors that share their inputs, and the Hessian for each of the `matrices` in their stacks."""

    names: list[str]
    matrices: int
    of_experts: bool
    hessian: Callable[[int], Hessian]


def group_of(walk: Walk, algebra: Algebra, inputs: Inputs, misses: Misses | None = None) -> Group:
    def hessian(matrix: int) -> Hessian:
        return Products(walk, algebra, inputs, matrix).hessian(misses)

    return Group(inputs.names, inputs.matrices, inputs.of_experts, hessian)
