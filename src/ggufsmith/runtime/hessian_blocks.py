"""Which inputs get a block-diagonal Hessian. Estimates ask too, so this imports no torch.

A whole Hessian takes memory with the square of its width, and time to factor with the cube. A feed-forward
network's neurons are only weakly correlated, so little is lost if errors stay within a block of them.
docs/internals/rounding.md has the measurement.
"""

import math
from itertools import pairwise

from ggufsmith.base.sizes import cdiv

_WIDEST_BLOCK = 4096
_WIDEST_TYPE = 256  # columns in a block of any type
WIDEST_ROTATION = 1024  # columns in a block of `--rotate`


def hessian_blocks(columns: int, hidden: int) -> list[slice]:
    """The ranges of a matrix's columns that each have a Hessian, in a model with that hidden size.

    The residual stream's channels are strongly correlated, so an input that is no wider stays whole.
    No range divides a type's block or a rotation's.
    """
    count = cdiv(columns, _WIDEST_BLOCK) if columns > hidden else 1
    alignment = max(_WIDEST_TYPE, math.gcd(columns, WIDEST_ROTATION))
    runs = cdiv(columns, alignment)
    starts = [index * runs // count * alignment for index in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*starts, columns])]
