"""The `inspect` command."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggufsmith.base.inputs import StrPath
from ggufsmith.convert.hub import HubModel
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.plan import bits_per_weight
from ggufsmith.pipeline.opening import locate, open_model
from ggufsmith.quant.presets import PRESETS

_LONGEST_LIST = 256


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int


@dataclass(frozen=True)
class Inspection:
    """`size` counts the tensors' bytes. In `metadata`, a list of over 256 items is {"items": count}."""

    architecture: str | None
    preset: str | None
    parameters: int
    size: int
    bpw: float
    metadata: Mapping[str, Any]
    tensors: tuple[StoredTensor, ...]


def inspect_model(model: StrPath, *, revision: str | None = None) -> Inspection:
    """What any GGUF file holds, or what a checkpoint converts to. No weight is read."""
    place = locate(model, revision)
    source = (
        open_model(model, revision) if isinstance(place, HubModel) or place.is_dir() else read_gguf(place)
    )
    metadata, tensors = source.metadata, source.tensors
    file_type = metadata.find("general.file_type", int)
    return Inspection(
        architecture=metadata.find("general.architecture", str),
        preset=next((preset.name for preset in PRESETS.values() if preset.file_type == file_type), None),
        parameters=sum(tensor.weights for tensor in tensors.values()),
        size=sum(tensor.bytes for tensor in tensors.values()),
        bpw=bits_per_weight(tensors),
        metadata={
            key: {"items": len(value.data)}
            if isinstance(value.data, list) and len(value.data) > _LONGEST_LIST
            else value.data
            for key, value in metadata.items()
        },
        tensors=tuple(
            StoredTensor(name, tensor.shape, tensor.type.name, tensor.bytes)
            for name, tensor in tensors.items()
        ),
    )
