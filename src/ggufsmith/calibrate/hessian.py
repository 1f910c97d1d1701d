"""The Hessian of a matrix's loss: the second moments of its inputs, and how far to trust them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from ggufsmith.base.arrays import Doubles
from ggufsmith.base.errors import InputError
from ggufsmith.calibrate.capture import Capture, Inputs
from ggufsmith.calibrate.visits import Visits
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.runtime.states import States

_SHRINKAGE = 0.1
_SHRINKAGE_PER_COLUMN = 2  # for each token seen
_DAMPING = 0.1  # of the mean column
_BULK_DAMPING = 0.4  # of the median column, which a few huge ones do not raise
_TIED_DAMPING = 1.0
_SINK_WEIGHT = 300  # every later token reads the first one's key and value, so an error there counts so often


def overflow(name: str) -> InputError:
    return InputError(f"the inputs of {name} overflow when squared", "Pass --calibration none.")


def diagonals(products: Tensor) -> Doubles:
    return products.diagonal(dim1=1, dim2=2).cpu().numpy().astype(np.float64)


@dataclass(frozen=True)
class Columns:
    """The diagonals of a stack's Hessians, [matrices, columns]. `ordinary` leaves out each chunk's first
    token, whose activations can be thousands of times the others'. `tokens` is how many equally weighted
    tokens would be as reliable. A `tied` head's rows are read as embeddings too, where all columns count
    alike."""

    whole: Doubles
    ordinary: Doubles
    tokens: Doubles  # [matrices]
    tied: bool = False

    @cached_property
    def unit(self) -> Doubles:
        """An ordinary column's sum of squares, [matrices, 1]. What follows is in this unit."""
        least = np.maximum(1e-12 * self.whole.max(1, keepdims=True), 1e-30)
        unit: Doubles = np.maximum(self.ordinary.mean(1, keepdims=True), least)
        return unit

    @property
    def diagonal(self) -> Doubles:
        return self.whole / self.unit

    @property
    def damping(self) -> Doubles:
        """What to add to the diagonal. Text unlike the calibration's has other correlations, and a few
        tokens show false ones. The fewer tokens, the more is added, until in effect only an imatrix is left.
        With none, all columns count alike."""
        ordinary = self.ordinary / self.unit
        shrinkage = _SHRINKAGE + _SHRINKAGE_PER_COLUMN * ordinary.shape[1] / self.tokens.clip(1)[:, None]
        floor = _DAMPING * shrinkage.clip(1) + _BULK_DAMPING * np.median(ordinary, 1, keepdims=True)
        damping: Doubles = shrinkage * ordinary + floor + _TIED_DAMPING * self.tied
        return damping + 1e-5 * self.diagonal  # for float32's sake


@dataclass(frozen=True)
class Hessian:
    """`products` is the weighted sum of x' x over the tokens, for each matrix of a stack."""

    products: Tensor
    columns: Columns


@dataclass(frozen=True)
class Drifted:
    """For a stack in a model whose earlier matrices are rounded: `cross` is the sum of x' y, for its inputs x
    there. y is what those lack of the original's or, with `of_outputs`, what it would have to add to its
    outputs to bring the stream back to the original's."""

    cross: Tensor
    of_outputs: bool


@dataclass(frozen=True)
class Group:
    """Tensors that share their input, and the statistics of any slice of the `matrices` in their stacks. They
    are computed when they are asked for. Where there is `drift`, each rounded tensor must be put in
    `rounded`."""

    names: list[str]
    matrices: int
    of_experts: bool
    scores: Mapping[str, Tensor]
    hessian: Callable[[slice], Hessian]
    drift: Callable[[slice], Drifted] | None = None
    rounded: dict[str, Stored] | None = None

    def stacks(self, size: int) -> list[slice]:
        return [slice(start, min(start + size, self.matrices)) for start in range(0, self.matrices, size)]


def mirror(algebra: Algebra, products: Tensor) -> Tensor:
    """Fills the lower triangles from the upper, in place."""
    for start in range(0, products.shape[1], Algebra.SPAN):
        here, later = slice(start, start + Algebra.SPAN), slice(start + Algebra.SPAN, None)
        square = products[:, here, here].triu()
        products[:, here, here] = square + square.triu(1).mT
        products[:, later, here] = algebra.transposed(products[:, here, later])
    return products


class Hessians:
    """Those of the original model, measured as a text passes through it."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self.algebra, self.sweeps = capture, capture.algebra, {"original": capture}

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Group]]:
        for layer in self.capture.layers(title, first):
            yield (
                Group(x.names, x.matrices, x.of_experts, x.scores, partial(self.hessian, x, x.batches))
                for captured in layer
                for x in captured.inputs
            )

    def visits(self, inputs: Inputs, matrices: slice) -> tuple[Visits, Visits]:
        """Those of ordinary tokens, and those of first tokens."""
        visits, slots = inputs.visits.to(matrices), self.capture.model.blueprint.slots
        firsts = visits.where(visits.table["first"])
        if any(slots[name][0].remembered for name in inputs.names):
            firsts.table["root"] *= _SINK_WEIGHT**0.5
        return visits.where(~visits.table["first"]), firsts

    @staticmethod
    def pieces(inputs: Inputs, visits: Visits) -> list[Visits]:
        """An expert has too few tokens in one batch for a fast product."""
        return visits.by_batch() if inputs.matrices == 1 else [visits]

    def hessian(self, inputs: Inputs, batches: States, matrices: slice) -> Hessian:
        """`batches` are the inputs' own, or their counterparts in a rounded model."""
        algebra, width, (others, firsts) = self.algebra, batches.width, self.visits(inputs, matrices)
        products = algebra.zeros(others.matrices, width, width)
        for piece in self.pieces(inputs, others):
            algebra.add_moments(
                products, piece.gather(algebra, batches, by_token=inputs.by_token), piece.offsets
            )
        ordinary, x = diagonals(products), firsts.gather(algebra, batches, by_token=inputs.by_token)
        algebra.add_grouped(products, x, x, firsts.offsets, upper=True)
        if not np.isfinite(whole := diagonals(products)).all():
            raise overflow(inputs.names[0])
        is_tied = inputs.names == [Role.EMBEDDING.tensor()]
        return Hessian(mirror(algebra, products), Columns(whole, ordinary, others.effective_tokens, is_tied))
