"""Typed reads of a checkpoint's config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.formats.metadata import Plain, Value

MOST_LAYERS = 4096
MOST_SIZE = 1 << 21  # of a width, or a number of heads, experts or tokens
_MOST_REAL = 3.4e38

# What a config becomes: metadata, without the architecture's prefix.
Keys = Mapping[str, Plain | Value]


@dataclass(frozen=True)
class Config:
    """A null value counts as an absent one. Without a default, a key is required. Keys have Llama's names,
    and `spellings` gives the file's own for messages."""

    label: str
    values: Mapping[str, Any]
    spellings: Mapping[str, str] = field(default_factory=dict)

    def plus(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values={**self.values, **values})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, default: object) -> Any:
        if not self.has(key) and default is None:
            spelling = self.spellings.get(key, key)
            raise InputError(f"{self.label} lacks {spelling}", "Restore the model's original config.")
        return self.values[key] if self.has(key) else default

    def stated(self, key: str) -> str:
        return f"{self.label} has {self.spellings.get(key, key)} = {self.values.get(key)!r}"

    def invalid(self, key: str, expected: str) -> InputError:
        return InputError(f"{self.stated(key)}, which is not {expected}", "Correct it there.")

    def unsupported(self, key: str, hint: str) -> UnsupportedError:
        return UnsupportedError(f"{self.stated(key)}, which is not supported", hint)

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**31 or value != int(value):
            raise self.invalid(key, "a positive whole number")
        if value > MOST_SIZE and key.endswith(("_size", "_dim", "_rank", "_heads", "_experts")):
            raise self.invalid(key, f"at most {MOST_SIZE:,}")
        return int(value)

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.values.get(key) else 0

    def counts(self, key: str, default: int | None = None) -> int | list[int]:
        """One count, or the tuple with one for each layer that a family has derived."""
        value = self.values.get(key)
        return list(value) if isinstance(value, tuple) else self.count(key, default)

    def real(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < _MOST_REAL:
            raise self.invalid(key, "a positive number that float32 can hold")
        return float(value)

    def real_or_zero(self, key: str) -> float:
        return self.real(key) if self.values.get(key) else 0.0

    def flag(self, key: str) -> bool:
        value = self._get(key, False)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def one_of(self, key: str, *supported: Any) -> Any:
        """The value of a key, which must be a supported one. The first supported value is the default."""
        value = self.values[key] if self.has(key) else supported[0]
        if value not in supported:
            raise self.unsupported(key, f"Supported values: {', '.join(map(str, supported))}.")
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return value

    def numbers(self, key: str, default: list[Any] | None = None) -> list[Any]:
        value = self._get(key, default)
        if not isinstance(value, list) or not all(type(x) in (int, float) and 0 <= x < 2**31 for x in value):
            raise self.invalid(key, "a list of numbers")
        return value

    @property
    def layers(self) -> int:
        layers = self.count("num_hidden_layers")
        if layers > MOST_LAYERS:
            raise self.invalid("num_hidden_layers", f"at most {MOST_LAYERS}")
        return layers

    def layer_types(self, *supported: str, key: str = "layer_types") -> list[str]:
        types = self._get(key, None)
        if not isinstance(types, list) or len(types) != self.layers:
            raise self.invalid(key, "a list with an entry for each layer")
        if not all(type in supported for type in types):
            raise self.unsupported(key, f"Supported entries: {', '.join(supported)}.")
        return types

    def require_layers(self, present: bool, kind: str) -> None:
        if not present:
            raise UnsupportedError(
                f"{self.label} describes a model without {kind} layers, which is not supported",
                "llama.cpp needs at least one in this family.",
            )

    def period(self, usual: str, default: int) -> int:
        """Every how many layers there is one of full attention, the others being of the `usual` type."""
        if not self.has("layer_types"):
            return default
        types = self.layer_types(usual, "full_attention")
        period = types.index("full_attention") + 1 if "full_attention" in types else len(types) + 1
        if any((type == usual) != bool((layer + 1) % period) for layer, type in enumerate(types)):
            raise self.unsupported("layer_types", "llama.cpp needs full attention at even intervals.")
        return period

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.count("num_key_value_heads", self.heads)

    @property
    def head_dim(self) -> int:
        return self.count("head_dim", self.count("hidden_size") // self.heads)
