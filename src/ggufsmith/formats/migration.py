"""Nemotron-H files that ggufsmith wrote before it took the layout of llama.cpp's converter. They have the
rows of queries and keys in transformers' order, and lack a key that llama.cpp now requires."""

from dataclasses import replace

import numpy as np

from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import LazyTensor, WeightSource

_EPSILON = "attention.layer_norm_epsilon"


def _paired(tensors: dict[str, LazyTensor], ends: tuple[str, ...], model: Metadata) -> dict[str, LazyTensor]:
    head_dim = model.read(f"{model.architecture}.attention.key_length", int)

    def pair(tensor: LazyTensor) -> LazyTensor:
        if head_dim < 2 or head_dim % 2 or tensor.rows % head_dim:
            return tensor  # its shape is refused later
        order = np.arange(tensor.rows).reshape(-1, 2, head_dim // 2).mT.ravel()
        return replace(tensor, read=lambda start, stop: tensor.read_all()[order[start:stop]])

    return {name: pair(tensor) if name.endswith(ends) else tensor for name, tensor in tensors.items()}


def lacked_key(metadata: Metadata) -> str | None:
    key = f"{metadata.architecture}.{_EPSILON}"
    return key if metadata.architecture.startswith("nemotron_h") and key not in metadata else None


def migrated_model(source: WeightSource) -> WeightSource:
    metadata = Metadata(source.metadata)
    key = lacked_key(metadata)
    if not key:
        return source
    metadata.put(key, metadata.read(key.replace("norm_", "norm_rms_"), float))
    tensors = _paired(dict(source.tensors), ("attn_q.weight", "attn_k.weight"), metadata)
    return replace(source, metadata=metadata, tensors=tensors)


def migrated_adapter(adapter: WeightSource, model: Metadata) -> WeightSource:
    """A Nemotron-H adapter in today's row order. The older adapters are the only ones without a name."""
    if "general.name" in adapter.metadata or not model.architecture.startswith("nemotron_h"):
        return adapter
    ends = "attn_q.weight.lora_b", "attn_k.weight.lora_b"
    return replace(adapter, tensors=_paired(dict(adapter.tensors), ends, model))
