"""Typed reads of a checkpoint's config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggufsmith.base.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Config:
    """A null value counts as an absent one. Without a default, a key is required."""

    label: str
    values: Mapping[str, Any]

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise InputError(f"{self.label} lacks {key}", "Restore the model's original config.")
        return default if value is None else value

    def invalid(self, key: str, expected: str) -> InputError:
        return InputError(
            f"{self.label} has {key} = {self.values.get(key)!r}, which is not {expected}", "Correct it there."
        )

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**32 or value != int(value):
            raise self.invalid(key, "a positive whole number")
        return int(value)

    def real(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self._get(key, False)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def one_of(self, key: str, *supported: Any) -> Any:
        """The first supported value is the default."""
        value = self._get(key, supported[0])
        if value not in supported:
            raise UnsupportedError(
                f"{self.label} has {key} = {value!r}, which is not supported",
                f"Supported values: {', '.join(map(str, supported))}.",
            )
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return value
