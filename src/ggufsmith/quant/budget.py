"""What --size, --bpw and --fit allow, and the types that make the most of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ggufsmith.arch.blueprint import BATCH
from ggufsmith.arch.registry import family_of_gguf
from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.blocks import F16, TYPES, BlockType
from ggufsmith.formats.gguf_writer import ALIGNMENT, aligned
from ggufsmith.formats.plan import Choice, Plan
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.quant.planner import nearest_preset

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


_FIT_CONTEXT = 4096
_SPARE_SHARE = 0.05


@dataclass(frozen=True)
class Budget:
    """At most `limit` bytes: of the file or, unless `whole_file`, of its tensor data. `text` is the
    option."""

    text: str
    limit: int
    whole_file: bool = True

    def bytes_of(self, tensor: Layout) -> int:
        return aligned(tensor.bytes, ALIGNMENT) if self.whole_file else tensor.bytes


def bits_budget(source: WeightSource, bpw: float) -> Budget:
    weights = sum(tensor.weights for tensor in source.tensors.values())
    return Budget(f"--bpw {bpw:g}", math.floor(bpw * weights / 8), whole_file=False)


def fitting_budget(source: WeightSource, memory: int, context: int | None) -> Budget:
    """Leaves room for an F16 KV cache, for one batch's activations and logits, and a twentieth besides."""
    blueprint = family_of_gguf(source.metadata).check(source)
    s = blueprint.settings
    context = context or min(_FIT_CONTEXT, s.context)
    if context > s.context:
        log.warning(f"the model was trained on at most {s.context} tokens of context, not {context}")
    cache = blueprint.cache_bytes(F16, aligned(context, 256), lean=True)
    working = 4 * min(BATCH, context) * (s.vocabulary + blueprint.working_values)
    headroom = working + round(_SPARE_SHARE * memory)
    parts = f"{format_size(cache)} of KV cache for {context} tokens and {format_size(headroom)} of headroom"
    return Budget(f"--fit {format_size(memory)}, less {parts},", max(0, memory - cache - headroom))


class Allocator:
    """Varies the `free` tensors of a plan, whose file has `header` bytes besides its tensors. It refuses a
    budget that no file meets. Its `draft` is that plan, named for the preset that is nearest in size."""

    def __init__(
        self, source: WeightSource, plan: Plan, free: list[str], budget: Budget, header: int
    ) -> None:
        self._budget = budget
        self._layouts = {
            name: [Layout(source.tensors[name].shape, type) for type in candidates(source.tensors[name])]
            for name in free
        }
        counted = header if budget.whole_file else 0
        fixed = counted + sum(
            budget.bytes_of(c) for name, c in plan.tensors.items() if name not in self._layouts
        )
        smallest, self._largest = (
            fixed + sum(pick(map(budget.bytes_of, layouts)) for layouts in self._layouts.values())
            for pick in (min, max)
        )
        self._room = budget.limit - fixed
        if smallest > budget.limit:
            bits = math.ceil(800 * smallest / sum(choice.weights for choice in plan.tensors.values())) / 100
            least = f"has {smallest:,} ({format_size(smallest)})"
            raise OptionError(
                f"{budget.text} allows {budget.limit:,} bytes, but the smallest possible file "
                + (least if budget.whole_file else f"takes {bits} bits a weight"),
                "Allow more. Overrides, and widths that 256 does not divide, raise that size.",
            )
        self.expected_size = min(budget.limit, self._largest) - counted + header
        preset = nearest_preset(source, self.expected_size - header)
        self.draft = replace(plan, preset=preset.name, file_type=preset.file_type)

    def plan(self, costs: Costs) -> Plan:
        budget = self._budget
        options = {
            name: [
                Candidate(layout.type, budget.bytes_of(layout), costs[name].get(layout.type, 0))
                for layout in layouts
            ]
            for name, layouts in self._layouts.items()
        }
        chosen = allocate(options, self._room, budget.limit // 100)
        if (unused := self._room - sum(option.bytes for option in chosen.values())) > budget.limit // 100:
            is_whole = self._largest <= budget.limit
            cause = "the model needs no more" if is_whole else "no choice of types comes closer"
            log.info(f"{format_size(unused)} of the budget is not used, since {cause}")
        tensors = dict(self.draft.tensors)
        for name, option in chosen.items():
            tensors[name] = Choice(
                tensors[name].shape, option.type, f"budget; adds about {option.cost:.1e} of KL divergence"
            )
        return replace(self.draft, tensors=tensors)
