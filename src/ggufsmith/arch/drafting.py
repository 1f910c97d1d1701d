"""Finds a drafter's family, and whether a drafter fits a target."""

from dataclasses import replace

from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.config import Config
from ggufsmith.arch.families.drafters import DRAFTERS
from ggufsmith.arch.family import Family
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.drafting import AssistantStream, DFlashStream
from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.base.errors import OptionError
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.mtp import ASSISTANT, is_drafter
from ggufsmith.formats.source import WeightSource

# llama.cpp wants all of an assistant's layers counted as MTP layers.
ASSISTANT_LAYERS = f"{ASSISTANT}.nextn_predict_layers"
_CLUSTERS = "masked_embd"  # an assistant's, which other converters write and llama.cpp does not use


def drafter_of_config(config: Config) -> Family | None:
    """The family of a drafter's checkpoint, or None for any other."""
    classes = config.values.get("architectures")
    for family in DRAFTERS:
        has_class = isinstance(classes, list) and family.hf_class in classes
        if has_class or (family.model_type and family.model_type == config.values.get("model_type")):
            return family
    return None


def blueprint_of(source: WeightSource) -> Blueprint:
    """The blueprint of a drafter or of a model, whose keys and tensors must fit it."""
    metadata = Metadata({key: value for key, value in source.metadata.items() if key != ASSISTANT_LAYERS})
    tensors = {name: tensor for name, tensor in source.tensors.items() if not name.startswith(_CLUSTERS)}
    family = next((family for family in DRAFTERS if family.name == metadata.architecture), None)
    return (family or family_of_gguf(metadata)).check(replace(source, metadata=metadata, tensors=tensors))


def attention_at(blueprint: Blueprint, depth: int) -> Attention:
    return next(part for part in blueprint.parts[depth] if isinstance(part, Attention))


def _assistant_misfit(drafter: Blueprint, target: Blueprint) -> str | None:
    """llama.cpp gives sliding layers the cache of the target's last layer but one, and others the last's."""
    if target.settings.metadata.architecture != "gemma4" or target.depth < 2:
        return "it needs a Gemma 4 model"
    for depth in range(drafter.depth):
        own = attention_at(drafter, depth)
        shared = attention_at(target, target.depth - (2 if own.reach else 1))
        if (bool(own.reach), own.kv_heads, own.head_dim) != (
            bool(shared.reach),
            shared.kv_heads,
            shared.head_dim,
        ):
            return f"its layer {depth} does not match the model's last keys and values"
    return None


def _dflash_misfit(stream: DFlashStream, target: Blueprint) -> str | None:
    deepest = max(stream.feature_layers)
    if deepest >= target.depth:
        return f"it reads the input of layer {deepest}, and the model has {target.depth} layers"
    if target.stream.loop or target.settings.states("hyper_connection.count"):
        return "the model has loops or parallel streams, from which no features are taken"
    return None


def _misfit(drafter: Blueprint, target: Blueprint) -> str | None:
    stream = drafter.stream
    width = stream.target_width if isinstance(stream, AssistantStream) else drafter.settings.hidden
    if width != target.settings.hidden:
        return f"it takes states of width {width}, and not {target.settings.hidden}"
    if drafter.settings.vocabulary != target.settings.vocabulary:
        return f"it has {drafter.settings.vocabulary} tokens, and not {target.settings.vocabulary}"
    if isinstance(stream, AssistantStream):
        return _assistant_misfit(drafter, target)
    if isinstance(stream, DFlashStream):
        return _dflash_misfit(stream, target)
    architecture = drafter.settings.metadata.architecture
    return (
        None if architecture == target.settings.metadata.architecture else f"it needs a {architecture} model"
    )


def require_fit(drafter: WeightSource, target: WeightSource) -> None:
    """Refuses a target that the drafter cannot have been trained for."""
    if is_drafter(target) or is_encoder(target):
        misfit: str | None = "that is no model that writes text"
    else:
        misfit = _misfit(blueprint_of(drafter), blueprint_of(target))
    if misfit:
        raise OptionError(
            f"{drafter.label} cannot draft for {target.label}: {misfit}",
            "Give the model that the drafter was trained for, or a fine-tune of it.",
        )
