"""What --size, --bpw, --fit or a preset's size allows, and the types that make the most of it."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ggufsmith.arch.family import OCTOBER_2026
from ggufsmith.base.errors import OptionError, listing
from ggufsmith.base.memory import UNLIMITED
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.blocks import BF16, F16, IQ1_M, Q2_0, Q4_K, TYPES, BlockType
from ggufsmith.formats.gguf_writer import ALIGNMENT, aligned
from ggufsmith.formats.joined import fused_groups
from ggufsmith.formats.plan import MEASURED, Choice, Plan
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.quant.allocation import Candidate, allocate, allocate_in_time, total_of
from ggufsmith.quant.grids import TERNARY, Grids
from ggufsmith.quant.planner import nearest_preset
from ggufsmith.quant.policy import Preset
from ggufsmith.runtime.needs import Estimator

# The KL divergence that each tensor would add in each type. It is infinite where llama.cpp overflows.
Costs = Mapping[str, Mapping[BlockType, float]]


class CostTables(NamedTuple):
    """The costs of the tensors as they are, and of those that may be rotated after their rotation.

    Tensors that lie on `grids` cost nothing in those types.
    """

    plain: Costs
    rotated: Costs
    grids: Grids


OTHER_METADATA = 1024  # bytes by which another program's file of a preset may be smaller than ours
_ALLOW_MORE = "Allow more. Overrides, and widths that 256 does not divide, raise that size."
_FAST_FROM = 4  # bits of a preset's base type. Below that, the slow grids are far closer than any other type.
_SLOWER = 1.07  # than the preset, in generating. Whole files measure slower than their types add up to.


def candidates(tensor: Layout) -> tuple[BlockType, ...]:
    """The types that can hold a tensor, from the smallest up to the type that it has."""
    block = next(size for size in (256, 64, 32, 1) if tensor.columns % size == 0)
    smaller = [type for type in TYPES.values() if block in type.budgets and type.bits < tensor.type.bits]
    if tensor.matrices > 1:  # CUDA has no batched kernel for experts in this type
        smaller = [type for type in smaller if type != IQ1_M]
    smaller.sort(key=lambda type: (type.bits, type.name))
    return *smaller, tensor.type


@dataclass(frozen=True)
class Budget:
    """A limit on the bytes of a file or, unless `whole_file`, of its tensor data."""

    text: str  # the option, for messages
    limit: int
    whole_file: bool = True
    preset: Preset | None = None  # whose size this is. The file keeps its name.
    tensors: Container[str] | None = None  # that count toward the limit, if not all do
    advice: Callable[[int], str] = lambda needed: _ALLOW_MORE  # given the bytes of the smallest file
    most_bits: float = math.inf  # of a type, unless a tensor can take no other

    @property
    def keeps_speed(self) -> bool:
        return self.preset is not None and self.preset.base.bits >= _FAST_FROM

    def layouts(self, tensor: Layout, *, recent: bool) -> list[Layout]:
        """The layouts that a tensor may take. `recent` adds Q2_0, which older builds of llama.cpp lack."""
        types = [type for type in candidates(tensor) if type.decoding or not self.keeps_speed]
        types = [type for type in types if recent or type != Q2_0]
        types = [*dict.fromkeys([*types, tensor.type])]
        types = [type for type in types if type.bits <= self.most_bits] or types
        return [Layout(tensor.shape, type) for type in types]

    def bytes_of(self, tensor: Layout) -> int:
        return aligned(tensor.bytes, ALIGNMENT) if self.whole_file else tensor.bytes


def bits_budget(source: WeightSource, bpw: float) -> Budget:
    weights = sum(tensor.weights for tensor in source.tensors.values())
    return Budget(f"--bpw {bpw:g}", math.floor(bpw * weights / 8), whole_file=False)


class _Pool:
    """The tensors that count toward one budget.

    The `free` ones among them may take any of their `layouts`.
    """

    def __init__(
        self, source: WeightSource, plan: Plan, free: list[str], budget: Budget, header: int
    ) -> None:
        members = {name for name in plan.tensors if budget.tensors is None or name in budget.tensors}
        varied = [name for name in free if name in members]
        counted_header = header if budget.whole_file and budget.tensors is None else 0
        fixed = counted_header + sum(budget.bytes_of(plan.tensors[name]) for name in members - set(varied))
        for recent in (False, True):
            self.layouts = {name: budget.layouts(source.tensors[name], recent=recent) for name in varied}
            sizes = [[budget.bytes_of(layout) for layout in layouts] for layouts in self.layouts.values()]
            smallest = fixed + sum(map(min, sizes))
            self.largest = fixed + sum(map(max, sizes))
            if smallest <= budget.limit or budget.preset:
                break
        # A preset's size is not refused for want of room for metadata.
        if budget.preset and budget.limit < smallest <= budget.limit + 2 * OTHER_METADATA:
            budget = replace(budget, limit=smallest)
        if smallest > budget.limit:
            raise _too_small(budget, plan, smallest)
        if recent:
            log.warning(
                f"only {Q2_0} meets this budget. It loses much, and a llama.cpp from before {OCTOBER_2026} "
                "may not load the file; a larger budget avoids it"
            )
        self.budget = budget
        self.room = budget.limit - fixed
        self.mean_bits = 8 * self.room / max(1, sum(source.tensors[name].weights for name in varied))
        self.data = min(budget.limit, self.largest) - counted_header


def _too_small(budget: Budget, plan: Plan, smallest: int) -> OptionError:
    if budget.whole_file:
        verb = "has" if budget.tensors is None else "puts there"
        least = f"{verb} {smallest:,} ({format_size(smallest)})"
    else:
        weights = sum(choice.weights for choice in plan.tensors.values())
        least = f"takes {math.ceil(800 * smallest / weights) / 100} bits a weight"
    return OptionError(
        f"{budget.text} allows {budget.limit:,} bytes, but the smallest possible file {least}",
        budget.advice(smallest),
    )


class Allocator:
    """Chooses the types of a plan's `free` tensors, and refuses budgets that no file meets.

    `header` is the file's bytes besides its tensors. `draft` is the given plan, named for the budget's preset
    or for the preset that is nearest in bits.
    """

    def __init__(
        self, source: WeightSource, plan: Plan, free: list[str], budgets: Sequence[Budget], header: int
    ) -> None:
        self._active = Estimator(source, 1, UNLIMITED).active
        self._pools = [_Pool(source, plan, free, budget, header) for budget in budgets]
        self.expected_size = sum(pool.data for pool in self._pools) + header
        preset = budgets[0].preset or nearest_preset(source, self.expected_size - header)
        self.draft = replace(plan, preset=preset.name, file_type=preset.file_type, types=MEASURED)

    def plan(self, costs: Costs, grids: Grids) -> Plan:
        tensors = dict(self.draft.tensors)
        for pool in self._pools:
            options = {name: self._options(pool, name, costs[name]) for name in pool.layouts}
            self._require_room(pool, options, costs)
            options = self._with_grids(pool, options, costs, grids)
            for name, option in self._choose_together(pool, options).items():
                reason = f"budget; adds about {option.cost:.1e} of KL divergence"
                if option.type in grids.get(name, ()):
                    reason = "the weights are on this type's grid"
                tensors[name] = Choice(tensors[name].shape, option.type, reason)
        for name, choice in tensors.items():
            if costs.get(name, {}).get(choice.type) == math.inf:
                raise OptionError(
                    f"{name} is to be {choice.type}, and its inputs are too large for llama.cpp in that type",
                    f"Give it BF16, with `--tensor-type {name}=BF16` before any other --tensor-type.",
                )
        return replace(self.draft, tensors=tensors)

    def _options(self, pool: _Pool, name: str, costs: Mapping[BlockType, float]) -> list[Candidate]:
        """A tensor's candidates, without those in which llama.cpp would overflow.

        BF16 takes the place of an F16 that overflows, at the same size.
        """
        options = []
        for layout in pool.layouts[name]:
            size = pool.budget.bytes_of(layout)
            time = self._time(name, layout)
            cost = costs.get(layout.type, 0)
            if cost < math.inf:
                options.append(Candidate(layout.type, size, cost, time))
            elif layout.type == F16:
                options.append(Candidate(BF16, size, 0, time))
        return options

    def _with_grids(
        self, pool: _Pool, options: Mapping[str, list[Candidate]], costs: Costs, grids: Grids
    ) -> dict[str, list[Candidate]]:
        """The options, with the types that hold a tensor without loss.

        A tensor takes such a type outright if that needs no more than the budget's mean bits.
        """
        widened = dict(options)
        settled = {}
        for name in options.keys() & grids.keys():
            types = [type for type in grids[name] if costs[name].get(type, 0) < math.inf]
            types = [type for type in types if type not in TERNARY or not pool.budget.keeps_speed]
            layouts = [Layout(self.draft.tensors[name].shape, type) for type in types]
            exact = [Candidate(x.type, pool.budget.bytes_of(x), 0, self._time(name, x)) for x in layouts]
            widened[name] = [option for option in options[name] if option.type not in types] + exact
            if affordable := [option for option in exact if option.type.bits <= pool.mean_bits]:
                settled[name] = affordable[:1]
        narrowed = widened | settled
        smallest = sum(min(option.bytes for option in each) for each in narrowed.values())
        return narrowed if smallest <= pool.room else widened

    @staticmethod
    def _require_room(pool: _Pool, options: Mapping[str, list[Candidate]], costs: Costs) -> None:
        """Refuses a budget that only types which overflow would meet."""
        smallest = {name: min((x.bytes for x in each), default=math.inf) for name, each in options.items()}
        if sum(smallest.values()) > pool.room:
            names = [name for name in options if math.inf in costs[name].values()]
            raise OptionError(
                f"{pool.budget.text} cannot be met: in smaller types, the inputs of {listing(names)} "
                "are too large for llama.cpp",
                "Allow more, and start from the model's 16-bit weights.",
            )

    def _time(self, name: str, layout: Layout) -> float:
        """The time that a tensor adds to a token, relative to a weight in Q4_K.

        A GPU is limited by memory bandwidth, so no type is rated as faster than its size allows.
        """
        return self._active.get(name, 0) * max(layout.type.decoding or 0, layout.type.bits / Q4_K.bits)

    def _choose_together(self, pool: _Pool, options: Mapping[str, list[Candidate]]) -> dict[str, Candidate]:
        """Each tensor's choice. Matrices that llama.cpp fuses get one type, if their options agree."""
        groups: list[tuple[str, ...]] = []
        for group in fused_groups(options):
            type_lists = {tuple(option.type for option in options[name]) for name in group}
            groups += [group] if len(type_lists) == 1 else [(name,) for name in group]
        summed = {}  # by each group's first name
        for group in groups:
            by_type = zip(*(options[name] for name in group), strict=True)
            summed[group[0]] = [total_of(same_type) for same_type in by_type]
        chosen = self._choose(pool, summed)
        indices = {name: summed[group[0]].index(chosen[group[0]]) for group in groups for name in group}
        return {name: options[name][index] for name, index in indices.items()}

    def _choose(self, pool: _Pool, options: Mapping[str, list[Candidate]]) -> dict[str, Candidate]:
        budget = pool.budget
        if budget.keeps_speed:
            times = {name: self._time(name, choice) for name, choice in self.draft.tensors.items()}
            fixed = sum(time for name, time in times.items() if name not in pool.layouts)
            return allocate_in_time(options, pool.room, _SLOWER * sum(times.values()) - fixed)
        chosen = allocate(options, pool.room, budget.limit // 100)
        unused = pool.room - sum(option.bytes for option in chosen.values())
        if unused > budget.limit // 100:
            is_whole = pool.largest <= budget.limit
            cause = "the model needs no more" if is_whole else "no choice of types comes closer"
            log.info(f"{format_size(unused)} of the budget is not used, since {cause}")
        return chosen
