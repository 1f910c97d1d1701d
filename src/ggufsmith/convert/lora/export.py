"""An adapter as a GGUF of its own, for llama.cpp's --lora."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import numpy as np

from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.base.errors import UnsupportedError, listing
from ggufsmith.convert.lora.adapter import Adapter, Factors
from ggufsmith.convert.lora.factors import MERGE_INSTEAD, Tracer
from ggufsmith.convert.mapping import Mapper, end_names
from ggufsmith.convert.stored import Array, CheckpointTensor, computed, held
from ggufsmith.convert.tensor_names import short_name
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.roles import Role, model_order
from ggufsmith.formats.source import LazyTensor
from ggufsmith.kernels.codec import transcode

# llama.cpp loads an update of any tensor. These it then ignores without a word or, in GLM, may abort on.
_NEVER_APPLIED = {
    *(Role.POSITIONS, Role.TOKEN_TYPES, Role.LAYER_EMBEDDING, Role.LAYER_PROJECTION),
    *(Role.LATENT_Q_DOWN, Role.LATENT_Q_UP, Role.LATENT_DOWN, Role.LATENT_K, Role.LATENT_V),
    *(Role.EXPERT_LATENT_DOWN, Role.EXPERT_LATENT_UP),
    *(role for role in Role if role.startswith(("indexer", "altup"))),
}
_NOT_APPLIED_IN = {
    "deepseek2": {Role.ATTN_Q, Role.OUTPUT},
    "mistral4": {Role.ATTN_Q, Role.OUTPUT},
    "deepseek32": {Role.OUTPUT},
    "deepseek41": {Role.ATTN_OUTPUT_DOWN, Role.OUTPUT},
    "glm5-next": {role for role in Role if role.startswith(("attn_", "ssm_", "hc_", "output"))},
    "kimi-linear": {role for role in Role if role.startswith(("attn_", "ssm_", "output"))},
    "glm4": {Role.ATTN_OUTPUT, Role.FFN_DOWN},
    "glm4moe": {Role.ATTN_OUTPUT, Role.FFN_DOWN, Role.SHARED_DOWN},
}


Base = Callable[[], Mapping[str, CheckpointTensor]]


def _is_copy(saved: CheckpointTensor, name: str, own: CheckpointTensor | None) -> bool:
    """Whether a saved tensor equals the base's, compared in the base's type, since a trainer may have upcast
    it.
    """
    if own is None or own.shape != saved.shape:
        return False
    tensor = own.tensor(name)
    copy = saved.tensor(name)
    narrowest = min(tensor.type, copy.type, key=lambda type: type.bytes)
    for tile in tensor.tiles():
        ours, theirs = (transcode(x.read(*tile), x.type, narrowest)[0] for x in (tensor, copy))
        if not np.array_equal(ours, theirs):
            return False
    return True


def _refuse_whole_tensors(adapter: Adapter, family: Family, config: Config, base: Base) -> None:
    if any(update.magnitudes for update in adapter.updates.values()):
        raise UnsupportedError(f"{adapter.label} uses DoRA, which a GGUF adapter cannot hold", MERGE_INSTEAD)
    # PEFT stores the frozen embedding and head beside an update of either.
    ends = set(end_names(family, config, adapter.names))
    frozen = {
        name
        for name in ends & adapter.saved.keys()
        if ends & adapter.updates.keys() and adapter.saved[name].shape[:1] == (config.count("vocab_size"),)
    }
    whole = {*adapter.saved, *adapter.trained, *adapter.shifts, *adapter.rows} - (
        frozen - adapter.trained.keys()
    )
    if frozen and not whole:
        own = {short_name(name): tensor for name, tensor in base().items()}
        twins = dict(
            zip(end_names(family, config, adapter.names), end_names(family, config, own), strict=True)
        )
        embedding = own.get(end_names(family, config, own)[0])  # which a tied head is
        whole = {n for n in frozen if not _is_copy(adapter.saved[n], n, own.get(twins[n], embedding))}
    if whole:
        raise UnsupportedError(
            f"{adapter.label} changes whole tensors, which a GGUF adapter cannot: {listing(sorted(whole))}",
            MERGE_INSTEAD,
        )


def _pair(name: str, factors: Callable[[], Factors | None], *, embeds: bool) -> dict[str, LazyTensor]:
    def sides() -> dict[str, Array]:
        left, right = cast(Factors, factors())
        return {"a": left, "b": right.T} if embeds else {"a": right, "b": left}

    def values(side: str, matrix: int, start: int, stop: int) -> Array:
        x: Array = held(sides)[side]
        return np.asarray(x.reshape(-1, *x.shape[-2:])[matrix, start:stop])

    return {
        f"{name}.lora_{side}": computed(name, x.shape, F32, partial(values, side)).tensor(name)
        for side, x in sides().items()
    }


def adapter_tensors(
    adapter: Adapter, family: Family, config: Config, mapper: Mapper, blueprint: Blueprint, base: Base
) -> dict[str, LazyTensor]:
    """The tensors of a GGUF adapter, with each update's scale folded in."""
    _refuse_whole_tensors(adapter, family, config, base)
    tensors: dict[str, LazyTensor] = {}
    tracer = Tracer(adapter.updates)
    refused = []
    applied = set(Role) - _NEVER_APPLIED - _NOT_APPLIED_IN.get(family.name, set())
    tied = config.flag("tie_word_embeddings") or blueprint.stream.head == "tied"
    ends = set(end_names(family, config, adapter.names)) & adapter.updates.keys()
    if tied and ends:
        raise UnsupportedError(
            f"{adapter.label} updates {listing(sorted(ends))}, but the base ties its head to its embedding",
            MERGE_INSTEAD,
        )
    for name, rule, request in mapper.requests(blueprint):
        factors = partial(tracer.factors, rule, request)
        if factors():
            role = blueprint.slots[name][0].role
            refused += [] if role in applied else [rule.first_name(request).removeprefix(request.prefix)]
            tensors |= _pair(name, factors, embeds=role == Role.EMBEDDING)
    if unmet := {update.name: update for name, update in adapter.updates.items() if name not in tracer.met}:
        raise adapter.unmet(unmet)
    if refused:
        raise UnsupportedError(
            f"llama.cpp does not apply updates of {listing(sorted(set(refused)), 8)} in {family.name}",
            MERGE_INSTEAD,
        )
    return {name: tensors[name] for name in sorted(tensors, key=model_order)}
