"""Which matrices a file rotates: those that are measured to lose less that way."""

import math
from collections.abc import Mapping

from ggufsmith.base.progress import log
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.joined import fused_groups
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.budget import Costs, CostTables
from ggufsmith.quant.rotation import rotating


def _groups(plan: Plan, costs: CostTables) -> list[tuple[str, ...]]:
    """The matrices that may be rotated. Those that llama.cpp fuses are rotated together or not at all."""
    return fused_groups([name for name in costs.rotated if plan.rotates(name)])


def _cost_in(costs: Mapping[BlockType, float], type: BlockType) -> float:
    """The cost in a type or, if that was not tried, in the one that is nearest in bits."""
    if type in costs:
        return costs[type]
    tried = [each for each in costs if costs[each] < math.inf]
    return costs[min(tried, key=lambda each: abs(each.bits - type.bits))] if tried else 0


def _helps(costs: CostTables, types: Mapping[str, BlockType]) -> bool:
    """Whether some matrices, in those types, together lose less if they are rotated."""
    if not all(type.quantized for type in types.values()):
        return False
    plain = sum(_cost_in(costs.plain[name], type) for name, type in types.items())
    rotated = sum(_cost_in(costs.rotated[name], type) for name, type in types.items())
    return rotated < plain


def costs_in_better_basis(draft: Plan, costs: CostTables) -> Costs:
    """Each tensor's cost in each type, rotated wherever `choose_rotation` would rotate it."""
    better = {name: dict(row) for name, row in costs.plain.items()}
    for group in _groups(draft, costs):
        for name in group:
            for type, cost in costs.rotated[name].items():
                if _helps(costs, dict.fromkeys(group, type)):
                    better[name][type] = cost
    return better


def choose_rotation(source: WeightSource, plan: Plan, costs: CostTables) -> Plan:
    """The plan, whose types are final, with only those matrices rotated that gain by it.

    A matrix that keeps its stored blocks is not rounded, and so is not rotated.
    """
    chosen: list[str] = []
    for group in _groups(plan, costs):
        types = {name: plan.tensors[name].type for name in group}
        are_rounded = all(type != source.tensors[name].type for name, type in types.items())
        if are_rounded and _helps(costs, types):
            chosen += group
    plan = rotating(plan, frozenset(chosen))
    if not plan.rotation:
        log.info("no matrix gains by a rotation, so the file has none, and any llama.cpp can run it")
    return plan
