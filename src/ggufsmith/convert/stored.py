"""A checkpoint's tensors under their own names: as they lie in a file, or computed from others."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.views import join_rows
from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.formats.blocks import F32, I32, TYPES, BlockType, refuse_clipping
from ggufsmith.formats.source import TILE, Layout, LazyTensor
from ggufsmith.kernels.codec import decode, transcode

Array = NDArray[Any]

FLOATS = "F32", "F16", "BF16"
MISMATCH = "The config and the weights disagree. Check that both are of one model, and complete."
_CODES = {"U8": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8", "F8_E4M3": "u1", "F8_E8M0": "u1"}


@dataclass(frozen=True)
class Codes:
    """A packed weight as it is published, in a GGUF type, and a scale for each of its matrices or for all."""

    tensor: LazyTensor
    scales: Callable[[], Array]


@dataclass(frozen=True)
class CheckpointTensor:
    """A tensor of any dtype.

    Only a tensor that is used as a weight must be of a GGUF type. A `spare` tensor may go unused if it is all
    zeros. A decoded tensor may still have its `codes`.
    """

    dtype: str
    shape: tuple[int, ...]
    open: Callable[[Layout], LazyTensor]
    spare: bool = False
    codes: Codes | None = None

    def tensor(self, name: str) -> LazyTensor:
        if self.dtype not in TYPES:
            raise UnsupportedError(
                f"{name} is stored as {self.dtype}", "Start from weights in float32, float16 or bfloat16."
            )
        return self.open(Layout(self.shape, TYPES[self.dtype]))

    def shaped(self, name: str, shape: tuple[int, ...], config: str) -> LazyTensor:
        """The tensor, which must have the shape that the named config implies."""
        tensor = self.tensor(name)
        if tensor.shape != shape:
            raise InputError(
                f"{name} has the shape {list(self.shape)}, but {config} implies {list(shape)}", MISMATCH
            )
        return tensor

    def integers(self, name: str, shape: tuple[int, ...], config: str) -> LazyTensor:
        if self.dtype not in ("I32", "I64") or self.shape != shape:
            raise InputError(
                f"{name} is not a table of {list(shape)} integers, as {config} implies", MISMATCH
            )
        return LazyTensor(
            shape, I32, lambda *rows: self.rows(*rows).clip(-1, 2**31 - 1).astype("<i4").view(np.uint8)
        )

    def raw(self) -> LazyTensor:
        type = TYPES.get(self.dtype) or BlockType(self.dtype, -1, 1, np.dtype(_CODES[self.dtype]).itemsize)
        return self.open(Layout(self.shape or (1,), type))

    def rows(self, start: int, stop: int) -> Array:
        """Floats as float32, and anything else as its codes."""
        tensor = self.raw()
        data = tensor.read(start, stop)
        return decode(data, tensor.type) if self.dtype in TYPES else data.view(_CODES[self.dtype])

    def array(self) -> Array:
        return self.rows(0, math.prod(self.shape[:-1])).reshape(self.shape)


_loading = RLock()


@lru_cache(maxsize=4)
def _held(load: Callable[[], Any]) -> Any:
    return load()


def held(load: Callable[[], Any]) -> Any:
    """What `load` gives, kept for a while so that the tiles of a matrix share one reading of it."""
    with _loading:
        return _held(load)


def computed(
    name: str, shape: tuple[int, ...], type: BlockType, values: Callable[[int, int, int], Array]
) -> CheckpointTensor:
    """A tensor that is computed on demand, and rounded to `type`.

    `values` gives a range of one matrix's rows.
    """
    height, columns = (1, *shape)[-2:]
    step = max(1, TILE // columns)

    def read(matrix: int, start: int, stop: int) -> Bytes:
        out = np.empty((stop - start, type.row_bytes(columns)), np.uint8)
        for top in range(start, stop, step):
            tile: Floats = np.ascontiguousarray(values(matrix, top, min(top + step, stop)), np.float32)
            out[top - start : top - start + step], amax = transcode(tile.view(np.uint8), F32, type)
            refuse_clipping(name, type, amax)
            if not math.isfinite(amax):
                raise InputError(
                    f"{name} has values that are NaN or infinite",
                    "The weights are damaged, or training diverged. Use another copy or an earlier one.",
                )
        return out

    parts = [
        LazyTensor((height, columns), type, partial(read, index)) for index in range(math.prod(shape[:-2]))
    ]
    return as_stored(join_rows(parts, shape))


def as_stored(tensor: LazyTensor) -> CheckpointTensor:
    return CheckpointTensor(tensor.type.name, tensor.shape, lambda layout: tensor)


def widened(stored: CheckpointTensor) -> CheckpointTensor:
    def open(layout: Layout) -> LazyTensor:
        return LazyTensor(layout.shape, F32, lambda start, stop: stored.rows(start, stop).view(np.uint8))

    return CheckpointTensor("F32", stored.shape, open, stored.spare) if stored.dtype in FLOATS else stored
