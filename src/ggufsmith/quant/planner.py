"""From a preset and the user's overrides to a plan. No weight is read."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from ggufsmith.arch.tensor_scales import ARCHITECTURES
from ggufsmith.base.errors import OptionError, listing
from ggufsmith.base.progress import log
from ggufsmith.formats import blocks as t
from ggufsmith.formats.blocks import BlockType, block_type
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.mtp import mtp_tensors
from ggufsmith.formats.plan import Choice, Plan
from ggufsmith.formats.roles import (
    AFTER_POOLING,
    Role,
    is_quantizable,
    is_unmeasurable,
    layer_of,
    model_order,
)
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.quant.exceptions import is_left_alone, least_type
from ggufsmith.quant.policy import Category, Facts, ModelFacts, Preset
from ggufsmith.quant.presets import PRESETS
from ggufsmith.quant.tensor_scales import scalable_tensors


@dataclass(frozen=True)
class TypeOverride:
    text: str
    pattern: re.Pattern[str]
    type: BlockType

    @classmethod
    def parse(cls, text: str) -> "TypeOverride":
        regex, _, name = text.rpartition("=")
        hint = "Write it as REGEX=TYPE, such as attn_v=Q8_0."
        if not regex.strip():
            raise OptionError(f"cannot read the tensor type {text!r}", hint)
        try:
            return cls(text, re.compile(regex.strip(), re.IGNORECASE), block_type(name))
        except re.error as error:
            raise OptionError(f"{regex!r} is not a regular expression: {error}", hint) from error


@dataclass(frozen=True)
class Overrides:
    """The types that the user set, in order of precedence. The first matching `tensor_types` wins."""

    tensor_types: Sequence[TypeOverride] = ()
    embedding_type: BlockType | None = None
    output_type: BlockType | None = None
    leave_output: bool = False
    pure: bool = False
    carried: Container[str] = ()  # these keep the blocks that they have


def _model_facts(metadata: Metadata, has_imatrix: bool) -> ModelFacts:
    def count(key: str, default: int) -> int:
        value = metadata.get(f"{metadata.architecture}.{key}")
        data = default if value is None else value.data
        return int(data[0] if isinstance(data, list) else data)  # of the first layer, if they differ

    heads = count("attention.head_count", 0)
    kv_heads = count("attention.head_count_kv", heads)
    ratio = heads // kv_heads if kv_heads else 0
    repeated = (count("loop.count", 1) - 1) * (count("loop.end", 0) - count("loop.start", 0))
    return ModelFacts(
        metadata.architecture,
        count("block_count", 0) + repeated,
        ratio,
        count("expert_count", 0),
        has_imatrix,
    )


def _tensor_facts(source: WeightSource, has_imatrix: bool) -> dict[str, Facts]:
    model = _model_facts(source.metadata, has_imatrix)
    tied = Role.OUTPUT.tensor() not in source.tensors

    def category_of(name: str) -> Category:
        category = next(category for category in Category if any(part in name for part in category.value))
        is_head = name == Role.OUTPUT.tensor() or (tied and category == Category.EMBEDDING)
        return Category.HEAD if is_head else category

    matrices = (
        name
        for name, x in source.tensors.items()
        if is_quantizable(name, x.shape) and not is_left_alone(model.architecture, name)
    )
    names = sorted((name for name in matrices if source.tensors[name].type not in t.OPAQUE), key=model_order)
    categories = {name: category_of(name) for name in names}
    totals = Counter(categories.values())
    seen = Counter[Category]()
    seen_of_role = Counter[str]()
    facts = {}
    for name, category in categories.items():
        index = layer_of(name) or 0
        count = model.layers
        if category == Category.VALUES:  # not every layer has attention, so these are counted by themselves
            index = seen[category]
            count = totals[category]
        elif category in (Category.DOWN, Category.GATE_OR_UP) and model.experts <= 1:
            role = name.split(".", 2)[-1]  # llama-quantize counts them, and layers may lack one
            index = seen_of_role[role]
            seen_of_role[role] += 1
        facts[name] = Facts(model, source.tensors[name], category, index, count, seen[category])
        seen[category] += 1
    return facts


def _overridden(name: str, facts: Facts, overrides: Overrides) -> tuple[BlockType, str] | None:
    for override in overrides.tensor_types:
        if override.pattern.search(name):
            return override.type, f"--tensor-type {override.text}"
    if overrides.embedding_type and name.endswith(Role.EMBEDDING.tensor()):
        return overrides.embedding_type, "--token-embedding-type"
    if overrides.output_type and facts.category == Category.HEAD:
        return overrides.output_type, "--output-tensor-type"
    if overrides.leave_output and name == Role.OUTPUT.tensor():
        return facts.layout.type, "--leave-output-tensor"
    if name in overrides.carried:
        return facts.layout.type, "carried over as published"
    return None


def _by_rules(preset: Preset, name: str, facts: Facts) -> tuple[BlockType, str]:
    least = least_type(facts.model.architecture, name) if preset.base.quantized else None
    return (least, "kept precise in this architecture") if least else preset.choose(facts)


def _needs_imatrix(type: BlockType, preset: Preset) -> bool:
    return type.needs_imatrix or (type == t.Q2_K and preset.name == "Q2_K_S")


def _holding(type: BlockType, columns: int) -> BlockType:
    """The type, or its substitute for a width that it cannot hold."""
    if columns % type.size == 0:
        return type
    return t.TYPES[type.substitute] if columns % 32 == 0 else t.F16


def _nvfp4_substitutes(
    source: WeightSource, choices: Mapping[str, Choice], *, strict: bool
) -> dict[str, Choice]:
    """Other choices for the matrices that are to be NVFP4, and whose scales llama.cpp would not apply."""
    wanted = [name for name, choice in choices.items() if choice.type == t.NVFP4]
    if not wanted:
        return {}
    scalable = scalable_tensors(source)
    unscalable = [name for name in wanted if name not in scalable]
    architecture = source.metadata.architecture
    if architecture not in ARCHITECTURES:
        raise OptionError(
            f"NVFP4 needs a scale beside each matrix, which llama.cpp may ignore in {architecture}",
            f"Take Q4_K_S or IQ4_NL, of about the same size. NVFP4 is for {', '.join(ARCHITECTURES)}.",
        )
    if unscalable == wanted or (unscalable and strict):
        raise OptionError(
            f"NVFP4 needs a scale beside each matrix, and llama.cpp takes none for {listing(unscalable)}",
            "Give them another type, such as IQ4_NL, of the same size.",
        )
    substitute = t.TYPES[t.NVFP4.substitute]
    if unscalable:
        log.info(f"llama.cpp takes no scale for {len(unscalable)} tensors, so they are {substitute}")
    return {
        name: replace(choices[name], type=substitute, reason=f"{choices[name].reason}; NVFP4 needs a scale")
        for name in unscalable
    }


def not_overridden(source: WeightSource, overrides: Overrides) -> list[str]:
    """The tensors whose types a budget chooses."""
    unseen = mtp_tensors(source)
    return [
        name
        for name, facts in _tensor_facts(source, True).items()
        if not _overridden(name, facts, overrides) and name not in unseen and not is_unmeasurable(name)
    ]


def nearest_preset(source: WeightSource, data: int) -> Preset:
    """The preset whose tensors come closest to `data` bytes.

    Sizes are counted as if every width held its types, since a name would otherwise say fewer bits than the
    file has. Presets for special models are left out, since they would mislead too.
    """
    facts = _tensor_facts(source, True)
    data -= sum(tensor.bytes for name, tensor in source.tensors.items() if name not in facts)

    regular = {
        name: replace(f, layout=Layout((*f.layout.shape[:-1], t.Q6_K.size), f.layout.type))
        for name, f in facts.items()
    }

    def distance(preset: Preset) -> int:
        bits = sum(facts[name].layout.weights * preset.choose(f)[0].bits for name, f in regular.items())
        return abs(round(bits / 8) - data)

    stored = {f.layout.type for f in facts.values()}
    ordinary = [p for p in PRESETS.values() if p.base.ordinary]
    return min(
        ordinary, key=lambda preset: (distance(preset), preset.base not in stored, "_K" not in preset.name)
    )


def make_plan(
    source: WeightSource,
    preset: Preset,
    overrides: Overrides,
    *,
    has_imatrix: bool,
    strict: bool = False,
    listed: Mapping[str, BlockType] | None = None,
) -> Plan:
    """The type of each tensor, by the overrides and then by the preset's rules.

    The `listed` types of a recipe take the place of the rules. With `strict`, a width that its type cannot
    hold is refused, and no type is substituted.
    """
    all_facts = _tensor_facts(source, has_imatrix)
    for override in overrides.tensor_types:
        if not any(map(override.pattern.search, all_facts)):
            roles = sorted({re.sub(r"^blk\.\d+\.|\.weight$", "", name) for name in all_facts})
            raise OptionError(
                f"--tensor-type {override.text} matches no tensor that can be quantized",
                f"It is looked for in GGUF names, which here have {', '.join(roles)}.",
            )
    if overrides.leave_output and Role.OUTPUT.tensor() not in source.tensors:
        raise OptionError(
            f"--leave-output-tensor is for output.weight, and {source.label} has none",
            "A tied embedding is also the head. Give it a type with --token-embedding-type.",
        )

    choices = {}
    misfits = []
    unseen = mtp_tensors(source) | AFTER_POOLING
    for name in sorted(source.tensors, key=model_order):
        tensor = source.tensors[name]
        facts = all_facts.get(name)
        if facts is None:
            choices[name] = Choice(tensor.shape, tensor.type, "never quantized")
            continue
        if overridden := _overridden(name, facts, overrides):
            type, reason = overridden
        elif listed and name in listed:
            type = listed[name]
            reason = "recipe"
        elif overrides.pure:
            type = preset.base
            reason = "--pure"
        else:
            type, reason = _by_rules(preset, name, facts)
        if name in unseen and _needs_imatrix(type, preset):
            reason = f"an imatrix may lack it, and {type} needs one"
            type = t.Q4_K
        if tensor.columns % type.size:
            misfits.append(name)
            reason += f"; {type} cannot hold {tensor.columns} columns"
            type = _holding(type, tensor.columns)
        needs_imatrix = _needs_imatrix(type, preset) and facts.category not in (
            Category.HEAD,
            Category.EMBEDDING,
        )
        choices[name] = Choice(
            tensor.shape, type, reason, needs_imatrix and type != tensor.type, name not in unseen
        )
    if misfits and strict:
        raise OptionError(
            f"the widths of {listing(misfits)} do not fit their types",
            "Drop --strict to substitute types, or choose a preset with 32-weight blocks, such as Q5_0.",
        )
    if misfits:
        log.info(f"{len(misfits)} tensors have widths that their types cannot hold, and take larger ones")
    choices.update(_nvfp4_substitutes(source, choices, strict=strict))
    return Plan(preset.name, preset.file_type, choices)
