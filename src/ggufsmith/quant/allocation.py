"""One type for each tensor, at the least total cost within a size: a multiple-choice knapsack."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import BlockType

_MAX_UNITS = 100_000  # into which the spare bytes are cut
_LOG_PRICE_RANGE = -2.0, 3.0  # of time, in powers of ten of the mean cost for a unit of time
_BISECTIONS = 8
_LOG_BYTE_PRICE_RANGE = -40.0, 20.0  # of a byte, in powers of ten of KL divergence


@dataclass(frozen=True)
class Candidate:
    """A type that a tensor may take, with the KL divergence that it would cost."""

    type: BlockType
    bytes: int
    cost: float
    time: float = 0  # that it adds to generating a token


def total_of(candidates: Sequence[Candidate]) -> Candidate:
    """One candidate for several tensors that take the same type."""
    return Candidate(
        candidates[0].type,
        bytes=sum(each.bytes for each in candidates),
        cost=sum(each.cost for each in candidates),
        time=sum(each.time for each in candidates),
    )


def allocate(options: Mapping[str, list[Candidate]], room: int, slack: int) -> dict[str, Candidate]:
    """The cheapest choice within `room` bytes that leaves at most `slack` bytes unused.

    If every choice leaves more, the result is the cheapest of all. The smallest options must fit.
    """
    floors = {name: min(option.bytes for option in choices) for name, choices in options.items()}
    largest = sum(max(option.bytes for option in choices) for choices in options.values())
    spare = min(room, largest) - sum(floors.values())
    extras = [option.bytes - floors[name] for name, choices in options.items() for option in choices]
    exact_unit = math.gcd(*extras) or 1
    unit = exact_unit * max(1, math.ceil(spare / exact_unit / _MAX_UNITS))

    # least[n] is the lowest cost of the tensors so far at n units above their floors, rounding each up.
    # used[n] is the exact number of bytes of that choice.
    capacity = spare // unit + 1
    least = np.full(capacity, np.inf)
    least[0] = 0
    used = np.zeros(capacity, np.int64)
    best_indices = {}
    for name, choices in options.items():
        next_least = np.full_like(least, np.inf)
        next_used = np.zeros_like(used)
        best_indices[name] = np.zeros(capacity, np.uint8)
        for index, option in enumerate(choices):
            extra = option.bytes - floors[name]
            units = cdiv(extra, unit)
            if units >= capacity:
                continue
            cost = least[: capacity - units] + option.cost
            better = cost < next_least[units:]
            np.copyto(next_least[units:], cost, where=better)
            np.copyto(next_used[units:], used[: capacity - units] + extra, where=better)
            np.copyto(best_indices[name][units:], index, where=better)
        least = next_least
        used = next_used

    nearly_full = np.where(used >= room - slack - sum(floors.values()), least, np.inf)
    eligible = nearly_full if np.isfinite(nearly_full).any() else least
    units_left = int(eligible.argmin())
    chosen = {}
    for name in reversed(list(options)):
        chosen[name] = options[name][best_indices[name][units_left]]
        units_left -= cdiv(chosen[name].bytes - floors[name], unit)
    _spend_the_rest(options, chosen, room)
    return chosen


def _spend_the_rest(options: Mapping[str, list[Candidate]], chosen: dict[str, Candidate], room: int) -> None:
    """Upgrades tensors in `chosen`, greedily, with the few bytes that rounding to units left."""
    while True:
        left = room - sum(option.bytes for option in chosen.values())
        savings = [
            (chosen[name].cost - option.cost, name, index)
            for name, choices in options.items()
            for index, option in enumerate(choices)
            if 0 <= option.bytes - chosen[name].bytes <= left and option.cost < chosen[name].cost
        ]
        if not savings:
            return
        _, name, index = max(savings)
        chosen[name] = options[name][index]


def _without_hopeless(options: Mapping[str, list[Candidate]], room: int) -> dict[str, list[Candidate]]:
    """The options, less those that cannot be in the cheapest choice within `room` bytes.

    This is the knapsack's Lagrangian relaxation. With a price on bytes, each tensor has a cheapest option,
    and their sum bounds the cost of every choice from below. An option is hopeless if it raises that bound
    past the cost of a choice that is known to fit.
    """
    costs = np.full((len(options), max(map(len, options.values()), default=1)), np.inf)
    sizes = np.zeros_like(costs)
    for row, choices in enumerate(options.values()):
        costs[row, : len(choices)] = [option.cost for option in choices]
        sizes[row, : len(choices)] = [option.bytes for option in choices]

    def cheapest_at(log_price: float) -> NDArray[np.int64]:
        return np.asarray((costs + 10**log_price * sizes).argmin(1))

    low, high = _LOG_BYTE_PRICE_RANGE
    while high - low > 1e-6:
        middle = (low + high) / 2
        if sizes[np.arange(len(sizes)), cheapest_at(middle)].sum() <= room:
            high = middle
        else:
            low = middle

    fitting = {name: options[name][index] for name, index in zip(options, cheapest_at(high), strict=True)}
    _spend_the_rest(options, fitting, room)
    priced = costs + 10**high * sizes
    bound = priced.min(1).sum() - 10**high * room
    gap = sum(option.cost for option in fitting.values()) - bound
    raises = priced - priced.min(1, keepdims=True)
    return {
        name: [x for x, rise in zip(choices, row, strict=False) if rise <= gap or x is fitting[name]]
        for (name, choices), row in zip(options.items(), raises, strict=True)
    }


def allocate_in_time(options: Mapping[str, list[Candidate]], room: int, time: float) -> dict[str, Candidate]:
    """The cheapest choice within `room` bytes that generates a token within `time`.

    Time gets a price, which is added to each cost, and bisection finds the lowest price that is enough. If no
    price is enough, the result is the choice at the highest price.
    """

    def choose_at(price: float) -> dict[str, Candidate]:
        priced = {
            name: [replace(option, cost=option.cost + price * option.time) for option in choices]
            for name, choices in options.items()
        }
        chosen = allocate(_without_hopeless(priced, room), room, room)
        return {name: options[name][priced[name].index(option)] for name, option in chosen.items()}

    def is_in_time(chosen: dict[str, Candidate]) -> bool:
        return sum(option.time for option in chosen.values()) <= time

    best = choose_at(0)
    if is_in_time(best):
        return best
    total_cost = sum(option.cost for option in best.values())
    if not total_cost:
        total_cost = max(option.cost for choices in options.values() for option in choices)
    unit_price = total_cost / max(time, 1)
    low, high = _LOG_PRICE_RANGE
    best = choose_at(unit_price * 10**high)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        chosen = choose_at(unit_price * 10**middle)
        if is_in_time(chosen):
            best = chosen
            high = middle
        else:
            low = middle
    return best
