"""Checks of the arguments that several public functions share."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from ggufsmith.base.errors import OptionError, nearest, require_at_least
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.machine import memory_budget, thread_count

CONTEXT = 512
CALIBRATION_CHUNKS = 32
VALIDATION_CHUNKS = 8
EFFORTS = "fast", "balanced", "best"
DEVICES = "auto", "cpu", "cuda", "mps"
OWN_TEXT = "model-written text"
_GIVEN_TEXT = "user-supplied text"

Paths = StrPath | Sequence[StrPath]
Count = int | str | None  # of chunks, or "all"


@overload
def one_or_many(given: Sequence[str]) -> Sequence[str]: ...
@overload
def one_or_many(given: Paths) -> Sequence[StrPath]: ...
def one_or_many(given: Paths) -> Sequence[StrPath]:
    return [given] if isinstance(given, str | os.PathLike) else given


def as_paths(paths: Paths | None) -> list[Path]:
    return [] if paths is None else [as_path(path) for path in one_or_many(paths)]


def chunk_count(chunks: Count) -> int | None:
    """None for "all", and where none is given."""
    if chunks is None or str(chunks).strip().lower() == "all":
        return None
    if not re.fullmatch(r"-?\d{1,18}", str(chunks).strip()):
        raise OptionError(f"chunks cannot be {chunks!r}", "Give a number, or `all`.")
    require_at_least(1, chunks=int(chunks))
    return int(chunks)


def dataset_names(paths: Sequence[Path]) -> tuple[str, ...]:
    """What a result calls its texts."""
    return tuple("folder of texts" if path.is_dir() else path.name for path in paths) or (OWN_TEXT,)


def public_name(names: Sequence[str]) -> str:
    """What a file or a card calls them. Those get published, and a text's name may be private."""
    return OWN_TEXT if set(names) == {OWN_TEXT} else _GIVEN_TEXT


def choose(option: str, value: str, *choices: str) -> str:
    if value.lower() not in choices:
        raise OptionError(f"{option} cannot be {value!r}", nearest(value, choices))
    return value.lower()


@dataclass(frozen=True)
class Resources:
    threads: int
    device: str
    memory: int
    activations: str

    @classmethod
    def of(
        cls, threads: int | None, device: str, memory: int | str | None, activations: str = "int8"
    ) -> "Resources":
        if (device := choose("device", device, *DEVICES)) == "auto":
            device = choose("GGUFSMITH_DEVICE", os.environ.get("GGUFSMITH_DEVICE") or "auto", *DEVICES)
        return cls(
            thread_count(threads),
            device,
            memory_budget(memory),
            choose("activations", activations, "int8", "float"),
        )
