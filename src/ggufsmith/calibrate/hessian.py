"""The Hessian of a matrix's loss: the second moments of its inputs, and how far to trust them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.base.errors import InputError
from ggufsmith.calibrate.capture import Capture, Inputs
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.states import States

_SHRINKAGE = 0.1
_SHRINKAGE_PER_COLUMN = 2  # for each token seen
_DAMPING = 0.1
_TIED_DAMPING = 1.0
_SINK_WEIGHT = 300  # every later token reads the first one's key and value, so an error there counts so often


def unit_for(ordinary: Doubles, diagonal: Doubles) -> float:
    return max(float(ordinary.mean()), 1e-12 * float(diagonal.max()), 1e-30)


def damping_for(ordinary: Doubles, unit: float, diagonal: Doubles, tokens: float, *, tied: bool) -> Doubles:
    """What to add to a Hessian's diagonal. Text unlike the calibration's has other correlations, and a few
    tokens show false ones. The fewer tokens, the more is added, until in effect only an imatrix is left. With
    none, all columns count alike."""
    shrinkage = _SHRINKAGE + _SHRINKAGE_PER_COLUMN * len(ordinary) / max(tokens, 1)
    floor = _DAMPING * max(1.0, shrinkage) + (_TIED_DAMPING if tied else 0)
    return shrinkage * ordinary / unit + (floor + 1e-5 * diagonal)  # for float32's sake


def effective_tokens(roots: list[Tensor]) -> float:
    """How many equally weighted tokens are as reliable as those with these roots of their weights."""
    each = np.concatenate([x.square().cpu().numpy() for x in roots]).astype(np.float64)
    return float(each.sum() ** 2 / np.square(each).sum()) if each.any() else 0.0


def overflow(name: str) -> InputError:
    return InputError(f"the inputs of {name} overflow when squared", "Pass --calibration none.")


@dataclass(frozen=True)
class Hessian:
    """`products` is the weighted sum of x' x over the tokens. `ordinary` is its diagonal without each
    chunk's first token, whose activations can be thousands of times the others'. `tokens` is how many
    equally weighted tokens would be as reliable. A `tied` head's rows are read as embeddings too, where all
    columns count alike."""

    products: Tensor
    ordinary: Doubles
    tokens: float
    tied: bool = False

    @cached_property
    def unit(self) -> float:
        """An ordinary column's sum of squares. What follows is in this unit."""
        return unit_for(self.ordinary, self._diagonal)

    @cached_property
    def _diagonal(self) -> Doubles:
        return self.products.diagonal().cpu().numpy().astype(np.float64)

    @property
    def diagonal(self) -> Doubles:
        return self._diagonal / self.unit

    @property
    def damping(self) -> Doubles:
        return damping_for(self.ordinary, self.unit, self.diagonal, self.tokens, tied=self.tied)


@dataclass(frozen=True)
class Drifted:
    """For a matrix in a model whose earlier ones are rounded: `cross` is the sum of x' y, for its inputs x
    there. y is what those lack of the original's or, with `of_outputs`, what it would have to add to its
    outputs to bring the stream back to the original's."""

    cross: Tensor
    of_outputs: bool


@dataclass(frozen=True)
class Group:
    """Tensors that share their input, and the statistics of each of the `matrices` in their stacks. They are
    computed when they are asked for. Where there is `drift`, each rounded tensor must be put in `rounded`."""

    names: list[str]
    matrices: int
    of_experts: bool
    hessian: Callable[[int], Hessian]
    drift: Callable[[int], Drifted] | None = None
    rounded: dict[str, Stored] | None = None


def mirror(products: Tensor) -> Tensor:
    """Fills the lower triangle from the upper, in place."""
    for start in range(0, len(products), Algebra.SPAN):
        stop = start + Algebra.SPAN
        square = products[start:stop, start:stop].triu()
        products[start:stop, start:stop] = square + square.triu(1).T
        products[stop:, start:stop] = products[start:stop, stop:].T.contiguous()
    return products


class Hessians:
    """Those of the original model, measured as a text passes through it."""

    def __init__(self, capture: Capture, algebra: Algebra) -> None:
        self.capture, self.algebra, self.sweeps = capture, algebra, {"original": capture}

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Group]]:
        for layer in self.capture.layers(title, first):
            yield (
                Group(each.names, each.matrices, each.of_experts, partial(self.hessian, each, each.batches))
                for captured in layer
                for each in captured.inputs
            )

    def weighted(
        self, inputs: Inputs, batches: States, matrix: int, by_token: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each batch: the rows that one matrix of the stack meets, times the roots of their weights;
        those roots; and which rows start no chunk. For an expert, a token counts by its share."""
        slots = self.capture.model.blueprint.slots
        sink = _SINK_WEIGHT if any(slots[name][0].remembered for name in inputs.names) else 1
        for index, x in enumerate(batches):
            if inputs.routings:
                routing = inputs.routings[index]
                own = slice(*routing.offsets[matrix : matrix + 2])
                tokens = routing.tokens[own]
                x = x.index_select(0, tokens) if by_token else x[own]
                roots = x.new_ones(len(x)) if routing.shares is None else routing.shares[own]
            else:
                tokens, roots = self.algebra.place(np.arange(len(x))), x.new_ones(len(x))
            later = tokens % len(self.capture.chunks[0]) > 0
            roots = torch.where(later, roots, roots * sink**0.5)
            yield x * roots[:, None], roots, later

    def hessian(self, inputs: Inputs, batches: States, matrix: int) -> Hessian:
        """`batches` are the inputs' own, or their counterparts in a rounded model."""
        ops, like, weights = self.capture.model.ops, batches[0], []
        columns = like.shape[1]
        products, ordinary = like.new_zeros((columns, columns)), like.new_zeros((1, columns))
        for x, roots, later in self.weighted(inputs, batches, matrix, inputs.by_token):
            self.algebra.add_products(products, x, x, upper=True)
            if len(others := later.nonzero()[:, 0]):
                ops.add_squares(ordinary, x, Route(ops.place(torch.tensor([0, len(others)])), others))
            weights.append(roots[others])
        if not products.diagonal().isfinite().all():
            raise overflow(inputs.names[0])
        tokens, is_tied = effective_tokens(weights), inputs.names == [Role.EMBEDDING.tensor()]
        return Hessian(mirror(products), ordinary[0].cpu().numpy().astype(np.float64), tokens, is_tied)
