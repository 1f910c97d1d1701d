"""What a file is made to: a preset, a recipe, or a budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ggufsmith.arch.registry import carried_tensors
from ggufsmith.base.errors import InputError, OptionError, listing, nearest, require_at_least
from ggufsmith.base.free_memory import device_memories, gpu_share, host_memory, is_auto, listed_sizes
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.options import choose, one_or_many, option
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import format_size, parse_size
from ggufsmith.formats.blocks import F16, NVFP4, Q4_0, Q8_0, BlockType, block_type
from ggufsmith.formats.joined import twins
from ggufsmith.formats.mtp import mtp_tensors
from ggufsmith.formats.plan import MEASURED, PRESET, Plan
from ggufsmith.formats.recipe import Recipe, read_recipe
from ggufsmith.formats.roles import Role, is_quantizable, is_unmeasurable
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.budget import OTHER_METADATA, Allocator, Budget, bits_budget
from ggufsmith.quant.fitting import Fit
from ggufsmith.quant.planner import Overrides, TypeOverride, make_plan, nearest_preset, not_overridden
from ggufsmith.quant.policy import Preset
from ggufsmith.quant.presets import PRESETS, find_preset

DEFAULT_PRESET = "Q4_K_M"
_OF_FIT = "context", "cache_type", "ram", "unified"
_CACHE_TYPES = {type.name.lower(): type for type in (F16, Q8_0, Q4_0)}
_SPARED_FROM = 10_000_000  # bytes of a file that does not miss OTHER_METADATA


def refuse_requantizing(source: WeightSource, hint: str) -> None:
    carried = carried_tensors(source)
    for name, tensor in source.tensors.items():
        if tensor.type.quantized and name not in carried:
            raise OptionError(
                f"{source.label} is already quantized ({name} is {tensor.type})",
                f"Rounding twice loses much more, so start from the original model. {hint}",
            )


@dataclass
class TargetOptions:
    """The options that choose a file's types, unchecked. At most one of the first five may be given."""

    title: ClassVar[str] = "Size and tensor types"

    preset: str | None = option(
        None,
        f"A preset, such as Q5_K_M. Default: the size of {DEFAULT_PRESET}, with measured types.",
        "PRESET",
        flag="-t --type --preset",
        scope="target",
    )
    size: int | str | None = option(
        None, "Make the most accurate file of at most this size, such as 4.5GB.", "SIZE", scope="target"
    )
    bpw: float | None = option(
        None, "Make the most accurate file of at most this many bits per weight.", "BITS", scope="target"
    )
    fit: int | str | None = option(
        None,
        "Make the most accurate file that fits this memory with its KV cache: "
        "8GiB, 4x24GiB, 24GiB,12GiB or `auto`.",
        "SIZE",
        scope="target",
    )
    recipe: StrPath | None = option(
        None, "Take each tensor's type from a recipe, or from another GGUF file.", "FILE", scope="target"
    )
    types: str | None = option(
        None,
        "Choose each tensor's type by measurement within the preset's size, or take the preset's own.",
        choices=[MEASURED, PRESET],
        scope="file",
    )
    context: int | None = option(
        None, "The context in tokens that --fit leaves room for. Default: 4096.", "N", scope="file"
    )
    cache_type: str | None = option(
        None,
        "The type of the KV cache that --fit leaves room for. Default: f16.",
        choices=[*_CACHE_TYPES],
        scope="file",
    )
    ram: int | str | None = option(
        None,
        "RAM for the part of the model that does not fit the GPU of --fit, or `auto`.",
        "SIZE",
        scope="file",
    )
    unified: bool = option(
        False, "Take --fit as a Mac's unified memory, of which the GPU may use only a part.", scope="file"
    )
    tensor_types: Sequence[str] = option(
        (),
        "Give this type to the tensors whose names match. The first rule that matches wins.",
        "REGEX=TYPE",
        flag="--tensor-type",
        scope="file",
    )
    output_tensor_type: str | None = option(None, "The type of the output head.", "TYPE", scope="file")
    token_embedding_type: str | None = option(None, "The type of the embeddings.", "TYPE", scope="file")
    leave_output_tensor: bool = option(False, "Do not quantize output.weight.", scope="file")
    pure: bool = option(False, "Give every matrix the preset's base type.", scope="file")
    strict: bool = option(
        False,
        "Fail, and do not fall back to another type, where a type does not fit a tensor's width.",
        scope="file",
    )
    rotate: bool = option(
        False,
        "Apply Hadamard rotations that lower the error. Only the newest llama.cpp loads the file.",
        scope="file",
    )
    allow_requantize: bool = option(False, "Accept an input that is already quantized.")

    @property
    def is_budget(self) -> bool:
        return any(value is not None for value in (self.size, self.bpw, self.fit))

    @property
    def chosen_preset(self) -> Preset:
        return find_preset(DEFAULT_PRESET if self.preset is None else self.preset)

    @property
    def has_measured_types(self) -> bool:
        """Whether --types, or else the preset's name, asks for measured types."""
        if self.types:
            return self.types.lower() == MEASURED
        return self.chosen_preset.measured and not self.pure

    @property
    def spends_a_size(self) -> bool:
        """Whether a budget, or a preset's size, is to be spent by measurement."""
        return self.is_budget or self.has_measured_types

    @property
    def takes_types(self) -> bool:
        """Whether the given --types has an effect."""
        if self.recipe is not None or self.pure:
            return False
        return self.has_measured_types or not self.is_budget

    @property
    def takes_rotation(self) -> bool:
        """Whether any matrix may get under 8 bits, without which a rotation gains nothing."""
        has_overrides = self.tensor_types or self.output_tensor_type or self.token_embedding_type
        return bool(has_overrides) or self.chosen_preset.base.bits < 8

    @property
    def unused_without_fit(self) -> list[str]:
        """The names of the given options that only --fit reads, if --fit is absent."""
        if self.fit is not None:
            return []
        return [name for name in _OF_FIT if getattr(self, name) not in (None, False)]


@dataclass
class Target(TargetOptions):
    """What a file is made to. It checks its options, reads any recipe, and finds the memory for `auto`."""

    def __post_init__(self) -> None:
        self._overrides = Overrides(
            [TypeOverride.parse(rule) for rule in one_or_many(self.tensor_types)],
            block_type(self.token_embedding_type) if self.token_embedding_type else None,
            block_type(self.output_tensor_type) if self.output_tensor_type else None,
            self.leave_output_tensor,
            self.pure,
        )
        given = self._given_flags()
        if len(given) > 1:
            raise OptionError(f"{' and '.join(given)} exclude each other", "Give one.")
        target_flag = given[0] if given else "--type"
        if self.pure and target_flag != "--type":
            raise OptionError(f"--pure takes a preset's base type, and {target_flag} has none", "Drop one.")
        if unused := self.unused_without_fit:
            flag = f"--{unused[0].replace('_', '-')}"
            raise OptionError(f"{flag} says what --fit leaves room for", "Give --fit too, or drop it.")
        self._cache_type = _CACHE_TYPES[choose("cache_type", self.cache_type or "f16", *_CACHE_TYPES)]
        if self.bpw is not None and not 0 < self.bpw < math.inf:
            raise OptionError(f"--bpw is {self.bpw}, but must be a positive number", "Try 4.5.")
        require_at_least(1, context=self.context)

        self._preset = self.chosen_preset
        self.types = self.types and choose("types", self.types, MEASURED, PRESET)
        if self.has_measured_types:
            self.types = MEASURED
        if self.has_measured_types and self.pure:
            raise OptionError("--types measured and --pure exclude each other", "Give one.")
        if self.has_measured_types and self._preset.base == NVFP4:
            raise OptionError("measured types never choose NVFP4", "Drop --types, or name another preset.")
        if self.types and not self.pure and not self.takes_types:
            raise OptionError(
                f"--types {self.types} is for a preset, and {target_flag} has none", "Drop one."
            )
        self.is_default = not (given or self.types or self.pure)
        self.must_measure = self.is_budget or (self.has_measured_types and self._preset.base.bits < 8)

        self._recipe = None if self.recipe is None else read_recipe(as_path(self.recipe))
        self._bytes = 0 if self.size is None else parse_size(self.size)
        self._memories = () if self.fit is None else self._device_memories(self.fit)
        self._ram = None if self.ram is None else host_memory(self.ram, "--ram")

    def _device_memories(self, fit: int | str) -> tuple[int, ...]:
        if not self.unified:
            return device_memories(fit, "--fit", needs_gpu=self.ram is not None)
        if self.ram is not None or listed_sizes(fit)[1:] or is_auto(fit):
            raise OptionError(
                "--unified says that --fit is one size, which a Mac's GPU and its host share",
                "Give just that, as in --fit 32GiB --unified. On the Mac itself, --fit auto is enough.",
            )
        return (gpu_share(parse_size(fit)),)

    def _given_flags(self) -> list[str]:
        """The given flags among the five that exclude each other."""
        values = {
            "--type": self.preset,
            "--recipe": self.recipe,
            "--size": self.size,
            "--bpw": self.bpw,
            "--fit": self.fit,
        }
        return [flag for flag, value in values.items() if value is not None]

    def _overrides_for(self, source: WeightSource) -> Overrides:
        return replace(self._overrides, carried=() if self.allow_requantize else carried_tensors(source))

    def plan(self, source: WeightSource, *, has_imatrix: bool) -> Plan:
        """The type of each tensor. For a budget, only the overridden types are final."""
        listed = _recipe_types(self._recipe, source) if self._recipe else None
        if self.is_budget:
            unseen = mtp_tensors(source)  # which cannot be measured, so take the default's types
            listed = {
                name: min(x.type, Q8_0, key=lambda type: type.bits) if is_unmeasurable(name) else x.type
                for name, x in source.tensors.items()
                if name not in unseen
            }
        overrides = self._overrides_for(source)
        plan = make_plan(
            source, self._preset, overrides, has_imatrix=has_imatrix, strict=self.strict, listed=listed
        )
        plan = replace(plan, types=self._recipe.origin if self._recipe else PRESET)
        if not self._recipe:
            return plan
        name = self._recipe.preset
        if isinstance(name, str):
            return _named(plan, find_preset(name))
        numbered = next((preset for preset in PRESETS.values() if preset.file_type == name), None)
        return _named(plan, numbered or nearest_preset(source, sum(x.bytes for x in plan.tensors.values())))

    def free_tensors(self, source: WeightSource) -> list[str]:
        return not_overridden(source, self._overrides_for(source))

    def fitting(self, source: WeightSource, projector: int) -> Fit | None:
        """What --fit must hold, if it is given. `projector` is the size of a projector that is loaded too."""
        if self.fit is None:
            return None
        fit = Fit.of(source, self._memories, self.context)
        fit = replace(fit, cache_type=self._cache_type, ram=self._ram, projector=projector)
        return replace(fit, in_bus_order=is_auto(self.fit))

    def allocator(
        self, source: WeightSource, plan: Plan, header: int, size: int, fit: Fit | None
    ) -> Allocator:
        """The allocator of measured types, for a file that has `header` bytes besides its tensors.

        `size` is the file's size with the plan's own types.
        """
        if not self.is_budget:
            spare = OTHER_METADATA if size >= _SPARED_FROM else 0
            budgets = [Budget(f"the size of {self._preset.name}", size - spare, preset=self._preset)]
        elif fit:
            budgets = fit.budgets()
            for budget in budgets:
                log.info(f"{budget.text} leaves {format_size(budget.limit)} for weights")
        else:
            budgets = [bits_budget(source, self.bpw) if self.bpw else Budget("--size", self._bytes)]
        return Allocator(source, plan, self.free_tensors(source), budgets, header)


def _named(plan: Plan, preset: Preset) -> Plan:
    return replace(plan, preset=preset.name, file_type=preset.file_type)


def _recipe_types(recipe: Recipe, source: WeightSource) -> Mapping[str, BlockType]:
    """A recipe's types, by the names of the source's tensors.

    One of the two models may have tied its embedding and head where the other has not.
    """
    types = dict(recipe.types)
    head = Role.OUTPUT.tensor()
    embedding = Role.EMBEDDING.tensor()
    wanted = [name for name, tensor in source.tensors.items() if is_quantizable(name, tensor.shape)]
    for name in [name for name in types if name not in source.tensors]:
        # One of the two models may have joined tensors that the other keeps apart. The finer type serves.
        if counterparts := [twin for twin in twins(name) if twin in wanted]:
            type = types.pop(name)
            for twin in counterparts:
                types[twin] = max(type, types.get(twin, type), key=lambda each: each.bits)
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
