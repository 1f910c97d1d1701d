"""The second moments of a matrix's inputs, and how much of them to believe."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from ggufsmith.base.arrays import Doubles

_SHRINKAGE = 0.1
_SHRINKAGE_PER_COLUMN = 2  # for each token seen
_DAMPING = 0.1
TIED_DAMPING = 1.0  # for a head whose rows are read as embeddings too


@dataclass(frozen=True)
class Hessian:
    """`products` is the weighted sum of x' x over the tokens. `ordinary` is its diagonal without each
    chunk's first token, whose activations can be thousands of times the others'. `tokens` is how many
    equally weighted tokens would be as reliable. `damping` is for a second use of the weights, in which
    all columns count alike."""

    products: Tensor
    ordinary: Doubles
    tokens: float
    damping: float = 0

    @cached_property
    def unit(self) -> float:
        """An ordinary column's sum of squares. What follows is in this unit."""
        return max(float(self.ordinary.mean()), 1e-12 * float(self._diagonal.max()), 1e-30)

    @cached_property
    def _diagonal(self) -> Doubles:
        return self.products.diagonal().cpu().numpy().astype(np.float64)

    @property
    def diagonal(self) -> Doubles:
        return self._diagonal / self.unit

    @property
    def doubt(self) -> Doubles:
        """What to add to the diagonal. Text unlike the calibration's has other correlations, and a few
        tokens show false ones. The fewer tokens, the more is added, until in effect only an imatrix is
        left. With none, all columns count alike."""
        shrinkage = _SHRINKAGE + _SHRINKAGE_PER_COLUMN * len(self.ordinary) / max(self.tokens, 1)
        floor = (
            _DAMPING * max(1.0, shrinkage) + self.damping + 1e-5 * self.diagonal
        )  # the last for float32's sake
        return shrinkage * self.ordinary / self.unit + floor
