"""Encoding and decoding rows of any type, on numpy arrays. Calls release the GIL."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.base.errors import OptionError, nearest
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import TILE
from ggufsmith.kernels import _core
from ggufsmith.kernels.codebooks import codebook, search_program


def instruction_sets() -> list[str]:
    """The builds of the kernels that this processor can run, slowest first."""
    return _core.instruction_sets()


def instruction_set() -> str:
    """The fastest, unless GGUFSMITH_ISA names another. All give the same bits."""
    usable = instruction_sets()
    name = os.environ.get("GGUFSMITH_ISA") or usable[-1]
    if name not in usable:
        raise OptionError(f"GGUFSMITH_ISA is {name!r}, which this processor lacks", nearest(name, usable))
    return name


@cache
def _single_threaded(name: str) -> _core.Core:
    return _core.Core(name, 1)


@cache
def readable(type: BlockType) -> _core.Type:
    return _core.Type(type.id, codebook(type).ravel(), np.empty(0, np.int16))


@cache
def writable(type: BlockType) -> _core.Type:
    return _core.Type(type.id, codebook(type).ravel(), search_program(type))


def _columns(rows: Bytes, type: BlockType) -> int:
    return int(rows.shape[1]) // type.bytes * type.size


def decode(rows: Bytes, type: BlockType) -> Floats:
    out = np.empty((len(rows), _columns(rows, type)), np.float32)
    _single_threaded(instruction_set()).decode(readable(type), rows, out)
    return out


def amax(rows: Bytes, type: BlockType) -> float:
    """The largest magnitude, which is not finite if a value is not."""
    return _single_threaded(instruction_set()).amax(readable(type), rows, _columns(rows, type))


def hadamard(x: Floats, scales: Floats, block_size: int) -> Floats:
    """`Ops.hadamard`, for those who have no backend."""
    out = np.empty(x.shape, np.float32)
    _single_threaded(instruction_set()).hadamard(np.ascontiguousarray(x), scales, block_size, out)
    return out


def transcode(
    rows: Bytes, source: BlockType, target: BlockType, importance: Floats | None = None
) -> tuple[Bytes, float]:
    """The rows in another type, and their largest magnitude, which is not finite if a value is not.

    Rounding errors in a column count in proportion to its importance. Values beyond the target's
    range saturate.
    """
    columns = _columns(rows, source)
    out = np.empty((len(rows), target.row_bytes(columns)), np.uint8)
    core = _single_threaded(instruction_set())
    return out, core.encode(readable(source), rows, columns, writable(target), importance, out)


@dataclass(frozen=True)
class Encoder:
    """Where a model is rounded: `threads` threads each pass tiles of about `tile` weights to `transcode`."""

    threads: int
    transcode: Callable[[Bytes, BlockType, BlockType, Floats | None], tuple[Bytes, float]] = transcode
    tile: int = TILE
