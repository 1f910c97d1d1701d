"""KEY=VALUE and KEY=TYPE:VALUE, as --set and --override-kv take them."""

import math

import numpy as np

from ggufsmith.base.errors import OptionError, nearest
from ggufsmith.formats.keys import required_kind, standard_kinds
from ggufsmith.formats.metadata import DTYPES, Kind, Metadata, Value

_KINDS = {"int": Kind.UINT32, "float": Kind.FLOAT32, "str": Kind.STRING} | {
    kind.name.lower(): kind for kind in DTYPES
}
_FORM = "Write it as KEY=TYPE:VALUE, where TYPE is int, float, bool or str."


def _parsed(text: str, kind: Kind) -> bool | int | float | str:
    if kind == Kind.STRING:
        return text
    if kind == Kind.BOOL:
        return bool(("false", "true").index(text.strip().lower()))
    dtype = DTYPES[kind]
    with np.errstate(over="ignore"):
        value: int | float = dtype.type(float(text) if dtype.kind == "f" else int(text)).item()
    if not math.isfinite(value):
        raise ValueError
    return value


def assignment(metadata: Metadata, rule: str, option: str) -> tuple[str, Value]:
    """A key that the model has keeps its kind, unless llama.cpp needs another. Only a key that is neither
    there nor standard needs a TYPE."""
    key, equals, text = rule.partition("=")
    key, (type, colon, rest) = key.strip(), text.partition(":")
    if not (key and equals):
        raise OptionError(f"cannot read {option} {rule}", _FORM)
    stated, old = _KINDS.get(type.strip().lower()) if colon else None, metadata.get(key)
    if old and isinstance(old.data, list):
        raise OptionError(f"{option} cannot change {key}, which is an array", "Change single values.")
    architecture = metadata.read("general.architecture", str, "unknown")
    standard = standard_kinds(architecture)
    kinds = required_kind(architecture, key), old.kind if old else None, standard.get(key), stated
    if (kind := next((kind for kind in kinds if kind is not None), None)) is None:
        close = nearest(key, [*metadata, *standard])[:200]
        raise OptionError(f"the model has no key {key}", f"{close} To add it: {_FORM}")
    try:
        return key, Value(kind, _parsed(rest if stated is not None else text, kind))
    except (ValueError, OverflowError):
        raise OptionError(f"{option} {rule} is no {kind.name.lower()}, as {key} must be", _FORM) from None
