"""bitsandbytes: NF4 and FP4, whose scales may be quantized in turn, and LLM.int8."""

import json
import math

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.sizes import cdiv
from ggufsmith.convert.packed.weights import DAMAGED, Weights
from ggufsmith.convert.stored import FLOATS, Array, held


def _state(weights: Weights, name: str) -> Config:
    try:
        return Config(name, dict(json.loads(weights.take(name, "U8").array().tobytes())))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} in {weights.label} is not a JSON object", DAMAGED) from error


def _four_bits(weights: Weights, name: str, state: Config) -> None:
    shape = tuple(map(int, state.numbers("shape")))
    if len(shape) != 2:
        raise state.unsupported("shape", "Only matrices are read.")
    columns = shape[1]
    size = state.count("blocksize")
    blocks = cdiv(math.prod(shape), size)
    packed = weights.take(name, "U8", *FLOATS)  # for sharded training, the bytes may be labelled as floats
    if packed.raw().bytes != cdiv(math.prod(shape), 2):
        raise weights.misfit(name, packed)
    levels = weights.take(f"{name}.quant_map", "F32", shape=(16,))
    nested = state.count_or_zero("nested_blocksize")
    amax = weights.take(f"{name}.absmax", "U8" if nested else "F32", shape=(blocks,))
    if nested:
        outer = weights.take(f"{name}.nested_absmax", "F32", shape=(cdiv(blocks, nested),))
        outer_levels = weights.take(f"{name}.nested_quant_map", "F32", shape=(256,))
        offset = np.float32(state.real_or_zero("nested_offset"))

    def load() -> tuple[Array, ...]:
        block_scales = amax.array()
        if nested:
            block_scales = outer_levels.array()[block_scales] * outer.array().repeat(nested)[:blocks] + offset
        pairs = levels.array()[np.stack(np.divmod(np.arange(256), 16), 1)]  # the high half comes first
        return packed.raw().read_all().ravel(), pairs, block_scales

    def values(matrix: int, start: int, stop: int) -> Array:
        data, pairs, block_scales = held(load)
        first = start * columns
        count = (stop - start) * columns
        x: Array = pairs[data[first // 2 : (first + count + 1) // 2]].ravel()[first % 2 :][:count]
        x *= block_scales[first // size : (first + count) // size + 1].repeat(size)[first % size :][:count]
        return x.reshape(-1, columns)

    weights.put(name, shape, 4, values)


def _eight_bits(weights: Weights, module: str) -> None:
    codes = weights.take(f"{module}.weight", "I8", shape=(None, None))
    amax = weights.take(f"{module}.SCB", *FLOATS, shape=codes.shape[:1])
    key = f"{module}.weight_format"
    order = weights.take(key, "U8") if key in weights.tensors else None

    def values(matrix: int, start: int, stop: int) -> Array:
        if order and order.array().any():
            raise UnsupportedError(f"{key} is a GPU's tiled order", "Save it with a newer bitsandbytes.")
        return np.asarray(codes.rows(start, stop) * (amax.array()[start:stop, None] / np.float32(127)))

    weights.put(f"{module}.weight", codes.shape, 8, values)


def bitsandbytes(weights: Weights, config: Config) -> None:
    for suffix in (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"):
        for name in weights.stems(suffix):
            _four_bits(weights, name, _state(weights, name + suffix))
    for module in weights.stems(".SCB"):
        _eight_bits(weights, module)
