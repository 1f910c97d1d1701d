"""What --size, --bpw, --fit or a preset's size allows, and the types that make the most of it."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from ggufsmith.arch.family import OCTOBER_2026
from ggufsmith.base.errors import OptionError, listing
from ggufsmith.base.memory import UNLIMITED
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.blocks import BF16, F16, Q2_0, Q4_K, TYPES, BlockType
from ggufsmith.formats.gguf_writer import ALIGNMENT, aligned
from ggufsmith.formats.plan import MEASURED, Choice, Plan
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.quant.allocation import Candidate, allocate, allocate_in_time
from ggufsmith.quant.planner import nearest_preset
from ggufsmith.quant.policy import Preset
from ggufsmith.runtime.needs import Estimator

# The KL divergence that each tensor would add in each type. It is infinite where llama.cpp overflows.
Costs = Mapping[str, Mapping[BlockType, float]]

OTHER_METADATA = 1024  # bytes by which another program's file of a preset may be smaller than ours
_ALLOW_MORE = "Allow more. Overrides, and widths that 256 does not divide, raise that size."
_FAST_FROM = 4  # bits of a preset's base type. Below that, the slow grids are far closer than any other type.
_SLOWER = 1.07  # than the preset, in generating. Whole files measure slower than their types add up to.


def candidates(tensor: Layout) -> tuple[BlockType, ...]:
    """The types that can hold a tensor, up to the one that it has. Those smaller than that come first."""
    block = next(size for size in (256, 64, 32, 1) if tensor.columns % size == 0)
    smaller = [type for type in TYPES.values() if block in type.budgets and type.bits < tensor.type.bits]
    return *sorted(smaller, key=lambda type: (type.bits, type.name)), tensor.type


@dataclass(frozen=True)
class Budget:
    """At most `limit` bytes: of the file or, unless `whole_file`, of its tensor data. `text` is the
    option. A budget that is the size of a `preset` keeps its name. It may be for only some `tensors`. Its
    `advice` is for a user whose smallest file needs so many bytes."""

    text: str
    limit: int
    whole_file: bool = True
    preset: Preset | None = None
    tensors: Container[str] | None = None
    advice: Callable[[int], str] = lambda needed: _ALLOW_MORE

    @property
    def keeps_speed(self) -> bool:
        return self.preset is not None and self.preset.base.bits >= _FAST_FROM

    def layouts(self, tensor: Layout, *, recent: bool) -> list[Layout]:
        """Only with `recent` do they include one that older builds of llama.cpp lack."""
        types = [type for type in candidates(tensor) if type.decoding or not self.keeps_speed]
        types = [type for type in types if recent or type != Q2_0]
        return [Layout(tensor.shape, type) for type in dict.fromkeys([*types, tensor.type])]

    def bytes_of(self, tensor: Layout) -> int:
        return aligned(tensor.bytes, ALIGNMENT) if self.whole_file else tensor.bytes


def bits_budget(source: WeightSource, bpw: float) -> Budget:
    weights = sum(tensor.weights for tensor in source.tensors.values())
    return Budget(f"--bpw {bpw:g}", math.floor(bpw * weights / 8), whole_file=False)


class _Share:
    """The tensors that one budget is for. The `free` ones among them may take those `layouts`."""

    def __init__(
        self, source: WeightSource, plan: Plan, free: list[str], budget: Budget, header: int
    ) -> None:
        own = {
            name: x for name, x in plan.tensors.items() if budget.tensors is None or name in budget.tensors
        }
        counted, varied = header if budget.whole_file and budget.tensors is None else 0, own.keys() & free
        fixed = counted + sum(budget.bytes_of(choice) for name, choice in own.items() if name not in varied)
        for recent in (False, True):
            self.layouts = {
                name: budget.layouts(source.tensors[name], recent=recent) for name in free if name in varied
            }
            smallest, self.largest = (
                fixed + sum(pick(map(budget.bytes_of, layouts)) for layouts in self.layouts.values())
                for pick in (min, max)
            )
            if smallest <= budget.limit or budget.preset:
                break
        # A preset's size is not refused for want of room for metadata.
        if budget.preset and budget.limit < smallest <= budget.limit + 2 * OTHER_METADATA:
            budget = replace(budget, limit=smallest)
        if smallest > budget.limit:
            bits = math.ceil(800 * smallest / sum(choice.weights for choice in plan.tensors.values())) / 100
            least = (
                f"{'has' if budget.tensors is None else 'puts there'} {smallest:,} ({format_size(smallest)})"
            )
            raise OptionError(
                f"{budget.text} allows {budget.limit:,} bytes, but the smallest possible file "
                + (least if budget.whole_file else f"takes {bits} bits a weight"),
                budget.advice(smallest),
            )
        if recent:
            log.warning(
                f"only {Q2_0} meets this budget, and llama.cpp is known to load it since {OCTOBER_2026}"
            )
        self.budget, self.room = budget, budget.limit - fixed
        self.data = min(budget.limit, self.largest) - counted


class Allocator:
    """Varies the `free` tensors of a plan, whose file has `header` bytes besides its tensors. It refuses
    budgets that no file meets. Its `draft` is that plan, named for its preset or the nearest in bits."""

    def __init__(
        self, source: WeightSource, plan: Plan, free: list[str], budgets: Sequence[Budget], header: int
    ) -> None:
        self._active = Estimator(source, 1, UNLIMITED).active
        self._shares = [_Share(source, plan, free, budget, header) for budget in budgets]
        self.expected_size = sum(share.data for share in self._shares) + header
        preset = budgets[0].preset or nearest_preset(source, self.expected_size - header)
        self.draft = replace(plan, preset=preset.name, file_type=preset.file_type, types=MEASURED)

    def plan(self, costs: Costs) -> Plan:
        tensors = dict(self.draft.tensors)
        for share in self._shares:
            options = {name: self._options(share, name, costs[name]) for name in share.layouts}
            self._require_room(share, options, costs)
            for name, option in self._choose(share, options).items():
                tensors[name] = Choice(
                    tensors[name].shape, option.type, f"budget; adds about {option.cost:.1e} of KL divergence"
                )
        for name, choice in tensors.items():
            if costs.get(name, {}).get(choice.type) == math.inf:
                raise OptionError(
                    f"{name} is to be {choice.type}, and its inputs are too large for llama.cpp in that type",
                    f"Give it BF16, with `--tensor-type {name}=BF16` before any other --tensor-type.",
                )
        return replace(self.draft, tensors=tensors)

    def _options(self, share: _Share, name: str, costs: Mapping[BlockType, float]) -> list[Candidate]:
        """A tensor's candidates, but for those in which llama.cpp would overflow. BF16 then takes the place
        of F16, at the same size."""
        options = []
        for layout in share.layouts[name]:
            size = share.budget.bytes_of(layout)
            time = self._time(name, layout)
            cost = costs.get(layout.type, 0)
            if cost < math.inf:
                options.append(Candidate(layout.type, size, cost, time))
            elif layout.type == F16:
                options.append(Candidate(BF16, size, 0, time))
        return options

    @staticmethod
    def _require_room(share: _Share, options: Mapping[str, list[Candidate]], costs: Costs) -> None:
        """Refuses a budget that only types which overflow would meet."""
        smallest = {name: min((x.bytes for x in each), default=math.inf) for name, each in options.items()}
        if sum(smallest.values()) > share.room:
            names = [name for name in options if math.inf in costs[name].values()]
            raise OptionError(
                f"{share.budget.text} cannot be met: in smaller types, the inputs of {listing(names)} "
                "are too large for llama.cpp",
                "Allow more, and start from the model's 16-bit weights.",
            )

    def _time(self, name: str, layout: Layout) -> float:
        """The worse of a CPU's, and of a device that waits only for its memory."""
        return self._active.get(name, 0) * max(layout.type.decoding or 0, layout.type.bits / Q4_K.bits)

    def _choose(self, share: _Share, options: Mapping[str, list[Candidate]]) -> dict[str, Candidate]:
        budget = share.budget
        if budget.keeps_speed:
            times = {name: self._time(name, choice) for name, choice in self.draft.tensors.items()}
            fixed = sum(time for name, time in times.items() if name not in options)
            return allocate_in_time(options, share.room, _SLOWER * sum(times.values()) - fixed)
        chosen = allocate(options, share.room, budget.limit // 100)
        if (unused := share.room - sum(option.bytes for option in chosen.values())) > budget.limit // 100:
            is_whole = share.largest <= budget.limit
            cause = "the model needs no more" if is_whole else "no choice of types comes closer"
            log.info(f"{format_size(unused)} of the budget is not used, since {cause}")
        return chosen
