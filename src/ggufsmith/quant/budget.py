"""What --size, --bpw, --fit or a preset's size allows, and the types that make the most of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ggufsmith.arch.blueprint import BATCH
from ggufsmith.arch.family import OCTOBER_2026
from ggufsmith.arch.registry import family_of_gguf
from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.blocks import F16, Q2_0, Q4_K, TYPES, BlockType
from ggufsmith.formats.gguf_writer import ALIGNMENT, aligned
from ggufsmith.formats.plan import MEASURED, Choice, Plan
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.quant.allocation import Candidate, allocate, allocate_in_time
from ggufsmith.quant.planner import nearest_preset
from ggufsmith.quant.policy import Preset
from ggufsmith.runtime.needs import Estimator

# The KL divergence that each tensor would add in each type.
Costs = Mapping[str, Mapping[BlockType, float]]

OTHER_METADATA = 1024  # bytes by which another program's file of a preset may be smaller than ours
_FIT_CONTEXT = 4096
_SPARE_SHARE = 0.05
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
    option. A budget that is the size of a `preset` keeps its name."""

    text: str
    limit: int
    whole_file: bool = True
    preset: Preset | None = None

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


def fitting_budget(source: WeightSource, memory: int, context: int | None, projector: int = 0) -> Budget:
    """Leaves room for the bytes of a `projector`, for an F16 KV cache, for one batch's activations and
    logits, and a twentieth besides."""
    blueprint = family_of_gguf(source.metadata).check(source)
    s = blueprint.settings
    context = context or min(_FIT_CONTEXT, s.context)
    if context > s.context:
        log.warning(f"the model was trained on at most {s.context} tokens of context, not {context}")
    cache = blueprint.cache_bytes(F16, aligned(context, 256), lean=True)
    working = 4 * min(BATCH, context) * (s.vocabulary + blueprint.working_values)
    headroom = working + round(_SPARE_SHARE * memory)
    parts = f"{format_size(cache)} of KV cache for {context} tokens and {format_size(headroom)} of headroom"
    parts = f"{format_size(projector)} of projector, {parts}" if projector else parts
    return Budget(
        f"--fit {format_size(memory)}, less {parts},", max(0, memory - projector - cache - headroom)
    )


class Allocator:
    """Varies the `free` tensors of a plan, whose file has `header` bytes besides its tensors. It refuses a
    budget that no file meets. Its `draft` is that plan, named for its preset or the nearest in size."""

    def __init__(
        self, source: WeightSource, plan: Plan, free: list[str], budget: Budget, header: int
    ) -> None:
        self._budget, self._active = budget, Estimator(source, 1, 0).active
        counted, varied = header if budget.whole_file else 0, set(free)
        fixed = counted + sum(budget.bytes_of(c) for name, c in plan.tensors.items() if name not in varied)
        for recent in (False, True):
            self._layouts = {name: budget.layouts(source.tensors[name], recent=recent) for name in free}
            smallest, self._largest = (
                fixed + sum(pick(map(budget.bytes_of, layouts)) for layouts in self._layouts.values())
                for pick in (min, max)
            )
            if smallest <= budget.limit or budget.preset:
                break
        # A preset's size is not refused for want of room for metadata.
        if budget.preset and budget.limit < smallest <= budget.limit + 2 * OTHER_METADATA:
            self._budget = budget = replace(budget, limit=smallest)
        self._room = budget.limit - fixed
        if smallest > budget.limit:
            bits = math.ceil(800 * smallest / sum(choice.weights for choice in plan.tensors.values())) / 100
            least = f"has {smallest:,} ({format_size(smallest)})"
            raise OptionError(
                f"{budget.text} allows {budget.limit:,} bytes, but the smallest possible file "
                + (least if budget.whole_file else f"takes {bits} bits a weight"),
                "Allow more. Overrides, and widths that 256 does not divide, raise that size.",
            )
        if recent:
            log.warning(
                f"only {Q2_0} meets this budget, and llama.cpp is known to load it since {OCTOBER_2026}"
            )
        self.expected_size = min(budget.limit, self._largest) - counted + header
        preset = budget.preset or nearest_preset(source, self.expected_size - header)
        self.draft = replace(plan, preset=preset.name, file_type=preset.file_type, types=MEASURED)

    def plan(self, costs: Costs) -> Plan:
        options = {
            name: [
                Candidate(x.type, self._budget.bytes_of(x), costs[name].get(x.type, 0), self._time(name, x))
                for x in layouts
            ]
            for name, layouts in self._layouts.items()
        }
        tensors = dict(self.draft.tensors)
        for name, option in self._choose(options).items():
            tensors[name] = Choice(
                tensors[name].shape, option.type, f"budget; adds about {option.cost:.1e} of KL divergence"
            )
        return replace(self.draft, tensors=tensors)

    def _time(self, name: str, layout: Layout) -> float:
        """The worse of a CPU's, and of a device that waits only for its memory."""
        return self._active.get(name, 0) * max(layout.type.decoding or 0, layout.type.bits / Q4_K.bits)

    def _choose(self, options: Mapping[str, list[Candidate]]) -> dict[str, Candidate]:
        budget = self._budget
        if budget.keeps_speed:
            times = {name: self._time(name, choice) for name, choice in self.draft.tensors.items()}
            fixed = sum(time for name, time in times.items() if name not in options)
            return allocate_in_time(options, self._room, _SLOWER * sum(times.values()) - fixed)
        chosen = allocate(options, self._room, budget.limit // 100)
        if (unused := self._room - sum(option.bytes for option in chosen.values())) > budget.limit // 100:
            is_whole = self._largest <= budget.limit
            cause = "the model needs no more" if is_whole else "no choice of types comes closer"
            log.info(f"{format_size(unused)} of the budget is not used, since {cause}")
        return chosen
