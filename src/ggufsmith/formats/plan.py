"""The type of every tensor of an output, and why."""

from collections.abc import Mapping
from dataclasses import dataclass

from ggufsmith.formats.source import Layout, WeightSource

MEASURED, PRESET, RECIPE = ORIGINS = "measured", "preset", "recipe"
TYPES_KEY = "ggufsmith.types"


@dataclass(frozen=True)
class Choice(Layout):
    reason: str
    needs_imatrix: bool = False
    runs: bool = True  # in calibration


@dataclass(frozen=True)
class Rotation:
    """The matrices whose inputs get a Hadamard transform, in blocks of that many columns."""

    block_size: int
    names: frozenset[str]


@dataclass(frozen=True)
class Plan:
    """Tensors in file order. `preset` and `file_type` are what other programs call the file. `types` says
    how a quantized file's were chosen: one of `ORIGINS`. The `rotation` of a draft has every matrix that
    may be rotated."""

    preset: str
    file_type: int
    tensors: Mapping[str, Choice]
    types: str | None = None
    rotation: Rotation | None = None

    def rotates(self, name: str) -> bool:
        return self.rotation is not None and name in self.rotation.names


def is_rounded(source: WeightSource, plan: Plan, name: str) -> bool:
    """Whether a tensor gets a quantized type that it does not have yet."""
    type = plan.tensors[name].type
    return type.quantized and type != source.tensors[name].type


def bits_per_weight(tensors: Mapping[str, Layout]) -> float:
    weights = sum(tensor.weights for tensor in tensors.values())
    return 8 * sum(tensor.bytes for tensor in tensors.values()) / weights if weights else 0.0
