"""Typed GGUF metadata. llama.cpp checks each key's exact type, so values keep theirs."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from gguf import GGUFValueType as Kind

from ggufsmith.base.errors import InputError

__all__ = ["DTYPES", "Kind", "Metadata", "Plain", "Value"]

T = TypeVar("T")
Plain = bool | int | float | str | list[int] | list[bool] | list[float] | list[str]

DTYPES: dict[Kind, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in Kind
    if kind not in (Kind.STRING, Kind.ARRAY)
}

_USUAL_KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}


def encode_string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return len(data).to_bytes(8, "little") + data


@dataclass(frozen=True)
class Value:
    """A Python scalar of that kind, or a list of them that is never changed."""

    kind: Kind
    data: Any

    @cached_property
    def encoded(self) -> bytes:
        """The value's bytes in a header.

        They are cached, since encoding a vocabulary would dominate planning a file.
        """
        if isinstance(self.data, list):
            items = self.data
            prefix = struct.pack("<IIQ", Kind.ARRAY, self.kind, len(self.data))
        else:
            items = [self.data]
            prefix = struct.pack("<I", self.kind)
        if self.kind == Kind.STRING:
            return prefix + b"".join(map(encode_string, items))
        return prefix + np.array(items, DTYPES[self.kind]).tobytes()


class Metadata(dict[str, Value]):
    def put(self, key: str, data: Plain | Value) -> None:
        """Stores a plain value as the kind that llama.cpp expects of counts, reals, flags and texts."""
        if isinstance(data, Value):
            self[key] = data
        elif isinstance(data, list):
            kind = Kind.INT32 if type(data[0]) is int else _USUAL_KINDS[type(data[0])]
            self[key] = Value(kind, np.array(data, np.float32).tolist() if kind == Kind.FLOAT32 else data)
        else:
            rounded = float(np.float32(data)) if type(data) is float else data
            self[key] = Value(_USUAL_KINDS[type(data)], rounded)

    def find(self, key: str, expected: type[T]) -> T | None:
        if key not in self:
            return None
        data = self[key].data
        if not isinstance(data, expected):
            raise InputError(
                f"the metadata key {key} is of type {type(data).__name__}, not {expected.__name__}",
                "Convert the model again.",
            )
        return data

    def read(self, key: str, expected: type[T], default: T | None = None) -> T:
        """The value of a key, of the expected type. Without a default, the key is required."""
        data = self.find(key, expected)
        if data is not None:
            return data
        if default is None:
            raise InputError(f"the metadata lacks the key {key}", "Convert the model again.")
        return default

    @property
    def architecture(self) -> str:
        return self.read("general.architecture", str)
