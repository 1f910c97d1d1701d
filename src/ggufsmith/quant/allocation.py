"""One type for each tensor, at the least total cost within a size: a multiple-choice knapsack."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ggufsmith.formats.blocks import BlockType

_STEPS = 100_000  # into which the spare bytes are cut
_PRICES = -2.0, 3.0  # of time, in powers of ten of the mean cost for a unit of it
_HALVINGS = 8


@dataclass(frozen=True)
class Candidate:
    type: BlockType
    bytes: int
    cost: float
    time: float = 0  # that it adds to generating a token


def allocate(options: Mapping[str, list[Candidate]], room: int, slack: int) -> dict[str, Candidate]:
    """The cheapest choice within `room` bytes that leaves at most `slack` unused or, if there is none, the
    cheapest of all. The smallest options must fit."""
    floors = {name: min(option.bytes for option in choices) for name, choices in options.items()}
    largest = sum(max(option.bytes for option in choices) for choices in options.values())
    spare = min(room, largest) - sum(floors.values())
    exact = math.gcd(*(o.bytes - floors[name] for name, choices in options.items() for o in choices)) or 1
    unit = exact * max(1, math.ceil(spare / exact / _STEPS))

    # least[n] is the lowest cost of the tensors so far at n units above their floors, rounding each up.
    least, used = np.full(spare // unit + 1, np.inf), np.zeros(spare // unit + 1, np.int64)
    least[0], picks = 0, []
    for name, choices in options.items():
        after = np.full_like(least, np.inf)
        used_after = np.zeros_like(used)
        pick = np.zeros(len(least), np.uint8)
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


def allocate_in_time(options: Mapping[str, list[Candidate]], room: int, time: float) -> dict[str, Candidate]:
    """Puts the lowest price on time at which the choice takes no more than `time`. If none is enough, the
    highest."""

    def at(price: float) -> dict[str, Candidate]:
        priced = {
            name: [replace(o, cost=o.cost + price * o.time) for o in each] for name, each in options.items()
        }
        chosen = allocate(priced, room, room)
        return {name: options[name][priced[name].index(option)] for name, option in chosen.items()}

    def is_in_time(chosen: dict[str, Candidate]) -> bool:
        return sum(option.time for option in chosen.values()) <= time

    if is_in_time(best := at(0)):
        return best
    spread = sum(option.cost for option in best.values()) or max(
        o.cost for each in options.values() for o in each
    )
    unit, (low, high) = spread / max(time, 1), _PRICES
    best = at(unit * 10**high)
    for _ in range(_HALVINGS):
        if is_in_time(chosen := at(unit * 10 ** (middle := (low + high) / 2))):
            best, high = chosen, middle
        else:
            low = middle
    return best
