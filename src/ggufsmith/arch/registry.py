"""Finds the family of a config or of a GGUF."""

import difflib
import re

from ggufsmith.arch.config import Config
from ggufsmith.arch.families import (
    deepseek4,
    encoders,
    falcon_h1,
    gated,
    gemma,
    gemma3n,
    gpt,
    hybrid,
    inkling,
    latent,
    llama,
    mixtures,
    older,
    qwen,
    qwen4,
    routed,
    sliding,
)
from ggufsmith.arch.family import Family
from ggufsmith.arch.parts.pooling import RANK
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import WeightSource

_GROUPS = (
    llama,
    qwen,
    qwen4,
    gemma,
    gemma3n,
    sliding,
    routed,
    latent,
    deepseek4,
    mixtures,
    hybrid,
    falcon_h1,
    gated,
    inkling,
    gpt,
    encoders,
    older,
)
FAMILIES: tuple[Family, ...] = tuple(family for group in _GROUPS for family in group.FAMILIES)


def _stem(name: str) -> str:
    return re.sub("(For[A-Z].*|LMHeadModel|Model)$", "", name).lower()


def is_known_class(name: str) -> bool:
    """Trainers put words of their own before it."""
    return _stem(name).endswith(tuple(_stem(family.hf_class) for family in FAMILIES))


def family_of_config(config: Config) -> Family:
    """Chosen by model_type, as transformers does, and by class where a config has none."""
    model_type = config.values.get("model_type")
    classes = config.values.get("architectures")
    model_type = "deepseek_v3" if model_type == "kimi_k2" else model_type  # which it is, under another name
    hf_class = str(classes[0]) if isinstance(classes, list) and classes else "no class"
    for family in FAMILIES:
        named = family.model_type == model_type if model_type else family.hf_class == hf_class
        if named and family.suits(config):
            return family
    known = {_stem(family.hf_class): family.hf_class for family in FAMILIES}
    nearest = difflib.get_close_matches(_stem(hf_class if classes else str(model_type)), known, cutoff=0)
    raise UnsupportedError(
        f"{config.label} describes an unsupported family: {hf_class} (model_type {model_type})",
        f"The nearest supported are {', '.join(known[stem] for stem in nearest)}. "
        "A GGUF of another family can be quantized with --imatrix and --no-validate.",
    )


def family_of_gguf(metadata: Metadata) -> Family:
    """The first family of an architecture runs the files of the others too."""
    name = metadata.architecture
    has_experts = bool(metadata.find(f"{name}.expert_count", int))
    for family in FAMILIES:
        if family.name == name and family.has_experts in (None, has_experts):
            return family
    raise UnsupportedError(
        f"ggufsmith cannot run the architecture {name!r}" + (" with experts" if has_experts else ""),
        f"It runs {', '.join(sorted({family.name for family in FAMILIES}))}.",
    )


def is_encoder(source: WeightSource) -> bool:
    """Whether it is for embedding or scoring texts: a decoder that pools, or that looks ahead, is too."""
    metadata = source.metadata
    name = source.metadata.architecture
    if metadata.find(f"{name}.pooling_type", int) or not metadata.read(
        f"{name}.attention.causal", bool, True
    ):
        return True
    return any(family.name == name and family.stream.head == "none" for family in FAMILIES)


def is_reranker(source: WeightSource) -> bool:
    return source.metadata.find(f"{source.metadata.architecture}.pooling_type", int) == RANK


def carried_tensors(source: WeightSource) -> set[str]:
    """The tensors that were published in blocks, and that would only lose by any other type."""
    types = {family.carried for family in FAMILIES if family.name == source.metadata.architecture}
    return {name for name, tensor in source.tensors.items() if tensor.type in types and tensor.matrices > 1}
