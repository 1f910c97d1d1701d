"""The tokens that a prompt can take from another sequence's cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


def as_ids(tokens: Sequence[int]) -> Ids:
    return np.array(tokens, np.int64)


def shared_prefix(cached: Ids, ids: Ids) -> int:
    """How many tokens both begin with.

    The prefix ends at the first image, after which positions may no longer count the tokens.
    """
    length = min(len(cached), len(ids))
    ends = np.flatnonzero((cached[:length] != ids[:length]) | (ids[:length] < 0))
    return int(ends[0]) if len(ends) else length
