"""The codebooks of the IQ and FP4 types, and the programs that search their grids."""

from functools import cache

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from ggufsmith.formats.blocks import BlockType

_MOST_STEPS = 768  # the room that encoders/grid_search.h has


@cache
def codebook(type: BlockType) -> NDArray[np.int8]:
    """Sixteen levels, a grid as [entries, values], or nothing."""
    if not type.codebook:
        return np.empty(0, np.int8)
    codec = getattr(quants, type.codebook)
    if type.group == 1:
        return np.array(codec.kvalues, np.int8)
    codec.init_grid()
    return np.array(codec.grid, np.int8).reshape(codec.grid_shape)


def search_program(type: BlockType) -> NDArray[np.int16]:
    """What encoders/grid_search.h runs: the step count, then levels, roots, entries and steps.

    Slots start as the costs of all second halves, and one that is infinite. A step makes a new slot
    from the lesser of two. A first half's root is the slot that ends up with its cheapest partner.
    """
    grid = codebook(type)
    if grid.ndim != 2:
        return np.empty(0, np.int16)
    levels, digits = np.unique(grid, return_inverse=True)
    length = grid.shape[1] // 2
    halves = len(levels) ** length
    powers = len(levels) ** np.arange(length)[::-1]
    first, second = (digits.reshape(-1, 2, length) @ powers).T  # each entry's halves, as numbers
    entries = np.zeros((halves, halves), np.int16)
    entries[first, second] = np.arange(len(grid))
    needs = np.zeros((halves, halves + 1 + _MOST_STEPS), np.int16)
    needs[first, second] = 1
    needs[~needs.any(axis=1), halves] = 1
    steps = _share_minimums(needs, halves + 1)
    return np.concatenate(
        [[len(steps)], levels, needs.argmax(axis=1), entries.ravel(), np.ravel(steps)]
    ).astype(np.int16)


def warp_search_table(type: BlockType) -> NDArray[np.int32]:
    """What gpu/bodies/warp_search.h reads: the grid's levels, and then a word for each entry.

    The word has a byte for each quarter of the entry: the lane that holds the cost of that quarter's value.
    """
    grid = codebook(type)
    if grid.ndim != 2:
        return np.empty(0, np.int32)
    levels, digits = np.unique(grid, return_inverse=True)
    length = grid.shape[1] // 4
    powers = len(levels) ** np.arange(length)[::-1]
    lanes = digits.reshape(-1, 4, length) @ powers + [0, 16, 0, 16]
    return np.concatenate([levels, lanes @ 256 ** np.arange(4)]).astype(np.int32)


def _share_minimums(needs: NDArray[np.int16], slots: int) -> list[tuple[int, int]]:
    """Joins the two slots that most rows need together, until each row needs one."""
    together = np.triu(needs[:, :slots].T @ needs, 1)
    together = np.pad(together, ((0, _MOST_STEPS), (0, 0)))
    steps: list[tuple[int, int]] = []
    while True:
        a, b = divmod(int(together[:slots, :slots].argmax()), slots)
        if not together[a, b]:
            return steps
        rows = np.flatnonzero(needs[:, a] & needs[:, b])
        needs[rows, a] = needs[rows, b] = 0
        others = needs[rows, :slots].sum(axis=0, dtype=np.int16)
        for slot in (a, b):
            together[:slot, slot] -= others[:slot]
            together[slot, slot:slots] -= others[slot:]
        together[a, b] = 0
        together[:slots, slots] = others
        needs[rows, slots] = 1
        steps.append((a, b))
        slots += 1
