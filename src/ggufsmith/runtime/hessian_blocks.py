"""Which inputs get a block-diagonal Hessian. Estimates ask too, so this imports no torch.

A whole Hessian takes memory with the square of its width, and time to factor with the cube. A feed-forward
network's neurons are only weakly correlated, so little is lost if errors stay within a block of them.
docs/rounding.md has the measurement.
"""

from itertools import pairwise

from ggufsmith.base.sizes import cdiv

_WIDEST_BLOCK = 4096
_ALIGNMENT = 256  # columns, so that no block of any type is divided


def hessian_blocks(columns: int, hidden: int) -> list[slice]:
    """The ranges of a matrix's columns that each have a Hessian, in a model with that hidden size.

    The residual stream's channels are strongly correlated, so an input that is no wider stays whole.
    """
    count = cdiv(columns, _WIDEST_BLOCK) if columns > hidden else 1
    runs = cdiv(columns, _ALIGNMENT)
    starts = [index * runs // count * _ALIGNMENT for index in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*starts, columns])]
