"""Typed reads of a model's GGUF metadata, as llama.cpp makes them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ggufsmith.arch.config import MOST_LAYERS
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.formats.keys import BY_LAYER
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.roles import Role

# Whether a model has some tensor: always, never, or where the named config flag is set. A GGUF then tells by
# holding it.
Wanted = bool | str


def invalid(what: str) -> InputError:
    return InputError(f"the model's settings are invalid: {what}", "Check its config or metadata.")


@dataclass(frozen=True)
class Settings:
    """A model's metadata, as seen from one layer.

    Keys are without the architecture's prefix, and an array gives its entry for `layer`. `present` says
    whether a tensor is there, given its name, its config flag, and its rows or 0. `exact` holds the settings
    that no GGUF can state, for a checkpoint that runs as a reference.
    """

    metadata: Metadata
    vocabulary: int
    present: Callable[[str, str, int], bool]
    norm_bias: Wanted
    exact: Mapping[str, Any]
    layer: int = 0
    iteration: int = 0  # how often a looped model has been through that layer before

    def at(self, layer: int, iteration: int = 0) -> "Settings":
        return replace(self, layer=layer, iteration=iteration)

    def has(self, role: Role, wanted: Wanted = "", rows: int = 0) -> bool:
        """Whether this layer has a tensor.

        Without a flag, only a GGUF can have the tensor: it belongs to a layout that other converters write.
        """
        return wanted if isinstance(wanted, bool) else self.present(role.tensor(self.layer), wanted, rows)

    def name(self, key: str) -> str:
        return f"{self.metadata.architecture}.{key}"

    def states(self, key: str) -> bool:
        return self.name(key) in self.metadata

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        name = self.name(key)
        if name in self.metadata and isinstance(values := self.metadata[name].data, list):
            if BY_LAYER.search(name) and len(values) != self.blocks:
                raise invalid(f"{name} has {len(values)} entries, for {self.blocks} layers")
            if len(values) <= self.layer or not isinstance(value := values[self.layer], int):
                raise invalid(f"{name} has no whole number for layer {self.layer}")
        else:
            value = self.metadata.read(name, int, default)
        if value < least:
            raise invalid(f"{name} is {value}")
        return value

    def count_or_zero(self, key: str) -> int:
        return self.count(key, 0, least=0)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.metadata.read(self.name(key), float, default)
        if not math.isfinite(value):
            raise invalid(f"{self.name(key)} is {value}")
        return value

    def positive(self, key: str) -> float:
        values = self.metadata[self.name(key)].data if self.states(key) else None
        value = (
            values[self.layer] if isinstance(values, list) and self.layer < len(values) else self.real(key)
        )
        if not (isinstance(value, float) and 0 < value < math.inf):
            raise invalid(f"{self.name(key)} is {value}")
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self.metadata.read(self.name(key), bool, default)

    def refuse(self, key: str, unless: object) -> None:
        """Refuses any other value of a key that llama.cpp obeys here and ggufsmith does not."""
        if self.states(key) and self.metadata[self.name(key)].data != unless:
            raise self.unsupported(key)

    def unsupported(self, key: str) -> UnsupportedError:
        name = self.name(key)
        fault = f"{name} = {self.metadata[name].data!r}" if self.states(key) else f"a file without {name}"
        return UnsupportedError(f"{fault} is not supported")

    @cached_property
    def blocks(self) -> int:
        """The number of layers, MTP layers included."""
        blocks = self.count("block_count")
        if blocks > MOST_LAYERS:
            raise invalid(f"it has {blocks} layers")
        return blocks

    @cached_property
    def layers(self) -> int:
        layers = self.blocks - self.count_or_zero("nextn_predict_layers")
        if layers < 1:
            raise invalid("all of its layers are MTP layers")
        return layers

    @cached_property
    def context(self) -> int:
        return self.count("context_length")

    @cached_property
    def hidden(self) -> int:
        return self.count("embedding_length")
