"""How far a tensor is from its original, and whether rounding explains that."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.formats.blocks import F32, MXFP4, NVFP4, OPAQUE, BlockType
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.kernels.codec import decode, transcode
from ggufsmith.quant.tensor_scales import scales_for

_SAMPLE = 1 << 13  # weights of a tile that are rounded to see what its type gives
_SLACK = 3  # for weighted rounding and GPTQ, which spend error where it does least harm
_FLOOR = 2**-8  # for a pass through BF16 on the way


@dataclass(frozen=True)
class _WidenedTensor(LazyTensor):
    rounded_to: BlockType


def with_rounded_types(widened: WeightSource, stored: WeightSource) -> WeightSource:
    """The widened model, in which the tensors that are `stored` in NVFP4 may have that type's errors."""
    rounded = {
        name: _WidenedTensor(tensor.shape, tensor.type, tensor.read, NVFP4)
        for name, tensor in widened.tensors.items()
        if stored.tensors[name].type == NVFP4
    }
    return replace(widened, tensors={**widened.tensors, **rounded})


def rounded_type(tensor: LazyTensor) -> BlockType:
    """The type whose rounding explains a tensor's errors."""
    return tensor.rounded_to if isinstance(tensor, _WidenedTensor) else tensor.type


@dataclass(frozen=True)
class TileErrors:
    """Sums of squares: of the original's values, of the errors, and of those that plain rounding gives."""

    start: int
    stop: int
    finite: bool
    zero: bool
    original: float = 0.0
    errors: float = 0.0
    expected: float = 0.0

    @property
    def explained(self) -> bool:
        """However coarse the type, rows must be nearer to their originals than unrelated ones are."""
        error = relative(self.errors, self.original)
        expected = relative(self.expected, self.original)
        return error <= min(_SLACK * expected + _FLOOR, max(0.9, 1.5 * expected))


def relative(squares: float, original: float) -> float:
    if original:
        return math.sqrt(squares / original)
    return math.inf if squares else 0.0


def _squares(values: Floats) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _rounding(values: Floats, type: BlockType) -> float:
    """The relative error of plain rounding to a type."""
    if type == NVFP4:
        values = values / scales_for(np.abs(values).max())
    rounded = transcode(np.ascontiguousarray(values).view(np.uint8), F32, type)[0]
    return relative(_squares(decode(rounded, type) - values), _squares(values))


def measure_tile(tensor: LazyTensor, reference: LazyTensor | None, start: int, stop: int) -> TileErrors:
    rows = tensor.read(start, stop)
    if tensor.type in OPAQUE:
        is_copy = reference is None or np.array_equal(rows, reference.read(start, stop))
        return TileErrors(start, stop, True, False, 1, float(not is_copy))
    values = decode(rows, tensor.type)
    finite = bool(np.isfinite(values).all())
    if tensor.type == MXFP4:  # its scale is a bare exponent, whose last value means NaN
        finite &= not (rows[:, :: MXFP4.bytes] == 255).any()
    zero = not values.any()
    if reference is None or not finite:
        return TileErrors(start, stop, finite, zero)
    original = decode(reference.read(start, stop), reference.type)
    size = _squares(original)
    errors = _squares(values - original)
    for step in (max(1, values.size // _SAMPLE), 1):  # a sample may clear a tile, but not condemn it
        expected = _rounding(original[::step], rounded_type(tensor))
        if reference.type.quantized:
            expected = math.hypot(expected, _rounding(values[::step], reference.type))
        tile = TileErrors(start, stop, finite, zero, size, errors, expected**2 * size)
        if tile.explained:
            break
    return tile
