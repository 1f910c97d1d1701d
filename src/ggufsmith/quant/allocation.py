"""Chooses one type for each tensor, so that their costs add up to the least that a number of bytes allows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ggufsmith.formats.blocks import TYPES, BlockType
from ggufsmith.formats.source import Layout

# The KL divergence that each tensor would add in each type.
Costs = Mapping[str, Mapping[BlockType, float]]

_STEPS = 100_000  # into which the spare bytes are cut


def candidates(tensor: Layout) -> tuple[BlockType, ...]:
    """The types that can hold a tensor, up to the one that it has. Those smaller than that come first."""
    block = next(size for size in (256, 32, 1) if tensor.columns % size == 0)
    smaller = [type for type in TYPES.values() if block in type.budgets and type.bits < tensor.type.bits]
    return *sorted(smaller, key=lambda type: (type.bits, type.name)), tensor.type


@dataclass(frozen=True)
class Candidate:
    type: BlockType
    bytes: int
    cost: float


def allocate(options: Mapping[str, list[Candidate]], room: int, slack: int) -> dict[str, Candidate]:
    """The cheapest choice within `room` bytes that leaves at most `slack` unused or, if there is none, the
    cheapest of all. The smallest options must fit."""
    floors = {name: min(option.bytes for option in choices) for name, choices in options.items()}
    spare = min(room, sum(max(o.bytes for o in choices) for choices in options.values())) - sum(
        floors.values()
    )
    exact = (
        math.gcd(*(option.bytes - floors[name] for name, choices in options.items() for option in choices))
        or 1
    )
    unit = exact * max(1, math.ceil(spare / exact / _STEPS))

    # least[n] is the lowest cost of the tensors so far at n units above their floors, rounding each up.
    least, used = np.full(spare // unit + 1, np.inf), np.zeros(spare // unit + 1, np.int64)
    least[0], picks = 0, []
    for name, choices in options.items():
        after, used_after, pick = (
            np.full_like(least, np.inf),
            np.zeros_like(used),
            np.zeros(len(least), np.uint8),
        )
        for index, option in enumerate(choices):
            extra = option.bytes - floors[name]
            if (units := -(-extra // unit)) < len(least):
                cost = least[: len(least) - units] + option.cost
                better = cost < after[units:]
                np.copyto(after[units:], cost, where=better)
                np.copyto(used_after[units:], used[: len(least) - units] + extra, where=better)
                np.copyto(pick[units:], index, where=better)
        least, used = after, used_after
        picks.append(pick)

    full = np.where(used >= room - slack - sum(floors.values()), least, np.inf)
    at, chosen = int((full if np.isfinite(full).any() else least).argmin()), {}
    for name, pick in zip(reversed(list(options)), reversed(picks), strict=True):
        chosen[name] = options[name][pick[at]]
        at -= -(-(chosen[name].bytes - floors[name]) // unit)
    _spend_the_rest(options, chosen, room)
    return chosen


def _spend_the_rest(options: Mapping[str, list[Candidate]], chosen: dict[str, Candidate], room: int) -> None:
    """Rounding to units leaves a few bytes."""
    while True:
        left = room - sum(option.bytes for option in chosen.values())
        gains = [
            (chosen[name].cost - option.cost, name, index)
            for name, choices in options.items()
            for index, option in enumerate(choices)
            if 0 <= option.bytes - chosen[name].bytes <= left and option.cost < chosen[name].cost
        ]
        if not gains:
            return
        _, name, index = max(gains)
        chosen[name] = options[name][index]
