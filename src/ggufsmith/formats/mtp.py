"""Multi-token prediction (MTP) layers. They follow a model's layers, and do not change its results.

A drafter is a file that only proposes tokens for another model, its target: MTP layers alone, Gemma 4's
assistant, or a DFlash model.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from ggufsmith.base.errors import OptionError
from ggufsmith.formats.keys import BY_LAYER, HADAMARD
from ggufsmith.formats.metadata import Kind, Metadata, Value
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import LazyTensor, WeightSource

ASSISTANT = "gemma4-assistant"
DFLASH = "dflash"
OWN_COPIES = Role.MTP_EMBEDDING.tensor(), Role.MTP_HEAD.tensor()  # of the model's, in an MTP layer
# The tensors outside the layers, and the keys, that no MTP layer reads: n-gram tables and the last mixer.
_TRUNK_TENSORS = "per_layer_token_embd", "output_hc_"
_TRUNK_KEYS = re.compile(r"\.ple\.|per_layer_input")


def _key(source: WeightSource, name: str = "nextn_predict_layers") -> str:
    return f"{source.metadata.architecture}.{name}"


def _layers(source: WeightSource) -> int:
    return source.metadata.read(_key(source, "block_count"), int) - source.metadata.read(_key(source), int)


def mtp_count(source: WeightSource) -> int:
    """The number of MTP layers that the keys state. The assistant has that key for all of its own layers."""
    return 0 if source.metadata.architecture == ASSISTANT else source.metadata.find(_key(source), int) or 0


def mtp_tensors(source: WeightSource) -> set[str]:
    if not mtp_count(source):
        return set()
    layers = _layers(source)
    return {name for name in source.tensors if (layer_of(name) or 0) >= layers}


def holds_only_mtp(source: WeightSource) -> bool:
    """Whether this is a separate file of MTP layers, such as mtp-*.gguf. It has no other layer."""
    in_layers = {name for name in source.tensors if layer_of(name) is not None}
    return bool(in_layers) and in_layers == mtp_tensors(source)


def is_drafter(source: WeightSource) -> bool:
    return source.metadata.architecture in (ASSISTANT, DFLASH) or holds_only_mtp(source)


def as_drafter(source: WeightSource) -> str:
    """How a message about a drafter begins."""
    return f"{source.label} {'holds only MTP layers' if holds_only_mtp(source) else 'is a drafter'}"


def add_mtp_layers(metadata: Metadata, count: int) -> None:
    """Adds MTP layers to the metadata.

    Where layers differ, MTP layers get the largest attention and feed-forward block.
    """
    blocks = f"{metadata.architecture}.block_count"
    layers = metadata.read(blocks, int)
    for key, value in metadata.items():
        if BY_LAYER.search(key) and isinstance(value.data, list):
            metadata[key] = Value(value.kind, value.data + [max(value.data)] * count)
    metadata.put(blocks, layers + count)
    metadata.put(f"{metadata.architecture}.nextn_predict_layers", count)


def metadata_without_mtp(source: WeightSource) -> Metadata:
    """The model's keys as they would be if it had no MTP layers."""
    if not mtp_count(source):
        return source.metadata
    metadata = Metadata({key: value for key, value in source.metadata.items() if key != _key(source)})
    blocks = metadata.read(_key(source, "block_count"), int)
    for key, value in metadata.items():
        if BY_LAYER.search(key) and isinstance(value.data, list) and len(value.data) == blocks:
            metadata[key] = Value(value.kind, value.data[: _layers(source)])
    metadata.put(_key(source, "block_count"), _layers(source))
    return metadata


def without_mtp(source: WeightSource) -> WeightSource:
    dropped = mtp_tensors(source)
    if not dropped:
        return source
    if holds_only_mtp(source):
        raise OptionError(f"{source.label} holds only MTP layers, so nothing would be left", "Drop --no-mtp.")
    tensors = {name: tensor for name, tensor in source.tensors.items() if name not in dropped}
    metadata = metadata_without_mtp(source)
    if rotated := metadata.find(HADAMARD + "weight_names", list):
        kept = [name for name in rotated if name not in dropped]
        metadata[HADAMARD + "weight_names"] = Value(Kind.STRING, kept)
    return replace(source, metadata=metadata, tensors=tensors)


def only_mtp(source: WeightSource) -> WeightSource:
    """A model's MTP layers, with the embedding, the final norm and the head that they share with it."""
    drafting = mtp_tensors(source)

    def kept(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        outside = {name for name in tensors if layer_of(name) is None and not name.startswith(_TRUNK_TENSORS)}
        return {name: tensor for name, tensor in tensors.items() if name in drafting or name in outside}

    repacked = source.repacked
    return replace(
        source,
        metadata=Metadata({key: x for key, x in source.metadata.items() if not _TRUNK_KEYS.search(key)}),
        tensors=kept(source.tensors),
        projector=None,
        repacked=(lambda type: kept(repacked(type))) if repacked else None,
    )
