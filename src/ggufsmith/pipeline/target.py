"""What a file is made to: a preset, a recipe, or a budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.base.errors import InputError, OptionError, listing, nearest, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size, parse_size
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.imatrix import Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.prediction import prediction_tensors
from ggufsmith.formats.recipe import Recipe, read_recipe
from ggufsmith.formats.roles import Role, is_quantizable
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.budget import Allocator, Budget, bits_budget, fitting_budget
from ggufsmith.pipeline.writing import file_layout
from ggufsmith.quant.planner import Overrides, make_plan, nearest_preset, not_overridden
from ggufsmith.quant.policy import Preset
from ggufsmith.quant.presets import PRESETS, find_preset

DEFAULT_PRESET = "Q4_K_M"


@dataclass(frozen=True)
class Target:
    """Exactly one of the first five is given."""

    preset: Preset | None
    recipe: Recipe | None
    size: int | None
    bpw: float | None
    fit: int | None
    context: int | None
    overrides: Overrides
    strict: bool

    @classmethod
    def of(
        cls,
        preset: str | None,
        recipe: StrPath | None,
        size: int | str | None,
        bpw: float | None,
        fit: int | str | None,
        context: int | None,
        overrides: Overrides,
        strict: bool,
    ) -> "Target":
        named = {"--type": preset, "--recipe": recipe, "--size": size, "--bpw": bpw, "--fit": fit}
        given = [option for option, value in named.items() if value is not None]
        if len(given) > 1:
            raise OptionError(f"{' and '.join(given)} exclude each other", "Give one.")
        if overrides.pure and given not in ([], ["--type"]):
            raise OptionError(f"--pure takes a preset's base type, and {given[0]} has none", "Drop one.")
        if context is not None and fit is None:
            raise OptionError(
                "--context says how much KV cache --fit leaves room for", "Give --fit too, or drop it."
            )
        if bpw is not None and not 0 < bpw < math.inf:
            raise OptionError(f"--bpw is {bpw}, but must be a positive number", "Try 4.5.")
        require_at_least(1, context=context)
        return cls(
            find_preset(DEFAULT_PRESET if preset is None else preset) if given in ([], ["--type"]) else None,
            None if recipe is None else read_recipe(as_path(recipe)),
            None if size is None else parse_size(size),
            bpw,
            None if fit is None else parse_size(fit),
            context,
            overrides,
            strict,
        )

    @property
    def is_budget(self) -> bool:
        return self.preset is None and self.recipe is None

    @property
    def files(self) -> list[Path]:
        return [self.recipe.path] if self.recipe else []

    def plan(self, source: WeightSource, *, has_imatrix: bool) -> Plan:
        """For a budget, only the overridden types are final."""
        if self.preset:
            return make_plan(source, self.preset, self.overrides, has_imatrix=has_imatrix, strict=self.strict)
        unseen = prediction_tensors(source)  # which a budget cannot measure, and leaves to the default preset
        own = {name: tensor.type for name, tensor in source.tensors.items() if name not in unseen}
        listed = _recipe_types(self.recipe, source) if self.recipe else own
        plan = make_plan(
            source,
            PRESETS[DEFAULT_PRESET],
            self.overrides,
            has_imatrix=has_imatrix,
            strict=self.strict,
            listed=listed,
        )
        name = self.recipe.preset if self.recipe else None
        numbered = [preset for preset in PRESETS.values() if preset.file_type == name]
        if isinstance(name, str) or numbered:
            return _named(plan, numbered[0] if numbered else find_preset(str(name)))
        return _named(plan, nearest_preset(source, sum(choice.bytes for choice in plan.tensors.values())))

    def allocator(
        self, source: WeightSource, plan: Plan, imatrix: Imatrix | None, spare: int = 0
    ) -> tuple[Plan, Allocator]:
        """Refuses a budget that no file meets. The plan gets the name of the preset nearest to it in size.
        `spare` bytes are kept for the headers of shards."""
        if self.fit is not None:
            budget = fitting_budget(source, self.fit, self.context)
            log.info(f"{budget.text} leaves {format_size(budget.limit)} for the file")
        else:
            budget = bits_budget(source, self.bpw) if self.bpw else Budget("--size", self.size or 0)
        header, free = (
            min(file_layout(source, plan, imatrix).offsets.values()) + spare,
            not_overridden(source, self.overrides),
        )
        data = Allocator(source, plan, free, budget, header).expected_size - header
        plan = _named(plan, nearest_preset(source, data))
        return plan, Allocator(source, plan, free, budget, header)


def _named(plan: Plan, preset: Preset) -> Plan:
    return replace(plan, preset=preset.name, file_type=preset.file_type)


def _recipe_types(recipe: Recipe, source: WeightSource) -> Mapping[str, BlockType]:
    """One of the two models may have tied its embedding and head where the other has not."""
    types, head, embedding = dict(recipe.types), Role.OUTPUT.tensor(), Role.EMBEDDING.tensor()
    wanted = [name for name, tensor in source.tensors.items() if is_quantizable(name, tensor.shape)]
    if head not in wanted and head in types:
        types[embedding] = types.pop(head)
        log.info(f"the model's embedding is also its head, and takes the recipe's type for {head}")
    if foreign := [name for name in types if name not in wanted]:
        hint = nearest(foreign[0], wanted) if len(foreign) == 1 else "It was probably made for another model."
        fault = "is never quantized" if foreign[0] in source.tensors else "the model lacks"
        raise InputError(f"{recipe.path} lists {listing(foreign)}, which {fault}", hint[:200])
    if head in wanted and head not in types and embedding in types:
        types[head] = types[embedding]
        log.info(f"the recipe has no {head}, which takes the type of the embedding")
    if lacking := [name for name in wanted if name not in types]:
        raise InputError(
            f"{recipe.path} lacks {listing(lacking)}", "Add a type for each, or use this model's recipe."
        )
    return types
