"""llama.cpp's LoRA adapters, read against the model that they are for."""

from dataclasses import replace
from pathlib import Path

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.joined import twins
from ggufsmith.formats.keys import HADAMARD
from ggufsmith.formats.migration import migrated_adapter
from ggufsmith.formats.roles import Role, is_quantizable
from ggufsmith.formats.source import LowRank, WeightSource

_OTHER_MODEL = "It was made for another model. Give the one that it was trained on."


def with_adapter(source: WeightSource, path: Path, scale: float) -> WeightSource:
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a GGUF adapter", "Make one with `convert --adapter-only`.")
    adapter = migrated_adapter(read_gguf(path), source.metadata)
    metadata = adapter.metadata
    adapters = dict(source.adapters)
    if metadata.find("adapter.type", str) != "lora":
        raise InputError(f"{path} is not a LoRA adapter", "Make one with `convert --adapter-only`.")
    if "adapter.alora.invocation_tokens" in metadata:
        raise UnsupportedError(f"{path} is an activated LoRA, which applies only after certain tokens")
    theirs = metadata.architecture
    if theirs != source.metadata.architecture:
        raise InputError(
            f"{path} is for {theirs}, and the model is {source.metadata.architecture}", _OTHER_MODEL
        )
    alpha = metadata.read("adapter.lora.alpha", float, 0.0)
    for name in dict.fromkeys(
        name.removesuffix(".lora_a").removesuffix(".lora_b") for name in adapter.tensors
    ):
        if name.endswith("_norm.weight") and name in adapter.tensors:
            continue  # as llama.cpp does
        a, b = (adapter.tensors.get(f"{name}.lora_{half}") for half in "ab")
        if not (a and b):
            raise InputError(f"{path} lacks one of the two factors of {name}", "Convert the adapter again.")
        if name not in source.tensors and (others := source.tensors.keys() & twins(name)):
            raise UnsupportedError(
                f"{path} changes {name}, and {source.label} holds those weights as {min(others)}, "
                "to which llama.cpp does not apply it",
                "Convert the model and the adapter with one converter, or merge the adapter.",
            )
        if name in source.metadata.read(HADAMARD + "inverse_weight_names", list, []):
            raise UnsupportedError(
                f"{path} changes {name}, which {source.label} stores rotated, and llama.cpp refuses that",
                "Use a file of the model that is not rotated.",
            )
        weight = source.tensors.get(name)
        if weight is None:
            raise InputError(f"{path} changes {name}, which {source.label} lacks", _OTHER_MODEL)
        rank = b.columns
        is_embedding = name == Role.EMBEDDING.tensor()
        height = weight.rows // weight.matrices
        fitting = (
            ((height, rank), (weight.columns, rank))
            if is_embedding
            else ((*weight.shape[:-2], rank, weight.columns), (*weight.shape[:-2], height, rank))
        )
        if (a.shape, b.shape) != fitting:
            raise InputError(
                f"the factors of {name} in {path} are {list(a.shape)} and {list(b.shape)}, "
                f"which do not fit its shape {list(weight.shape)}",
                _OTHER_MODEL,
            )
        if is_embedding and Role.OUTPUT.tensor() not in source.tensors:
            raise UnsupportedError(
                f"{path} changes an embedding that is also the head", "Merge the adapter instead."
            )
        if (
            not (is_quantizable(name, weight.shape) or Role.ROUTER in name)
            or name == Role.LAYER_EMBEDDING.tensor()
        ):
            raise UnsupportedError(
                f"{path} changes {name}, which takes no adapter", "Merge the adapter instead."
            )
        adapters[name] = *adapters.get(name, ()), LowRank(a, b, scale * (alpha / rank if alpha else 1))
    return replace(source, adapters=adapters, files=(*source.files, *adapter.files))
