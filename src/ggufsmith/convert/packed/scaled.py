"""Codes with a scale for each tensor, row, group or block: FP8 and compressed-tensors."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.convert.packed.weights import Weights, fields
from ggufsmith.convert.stored import FLOATS, Array, Stored, held

Block = tuple[int, int]

_OF_ACTIVATIONS = re.compile(
    r".*(\.(input|output|[qkv]|kv|prob)_(scale|scale_ub|zero_point)|[._]activation_scale|\.qscale_act)"
)
_FORMATS = "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"


def _e4m3() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = _e4m3()


def _grid(
    weights: Weights, name: str, scales: Stored, shape: Sequence[int], stated: Sequence[Block]
) -> Block:
    """The rows and columns that share a scale."""
    *stack, rows, columns = shape
    given = list(scales.shape)
    own = [*given[len(stack) :], 1, 1][:2]
    if given[: len(stack)] == stack and len(given) <= len(shape):
        for blocks in (stated, [(rows, columns), (1, columns), (rows, 1)]):
            fitting = {
                (min(height, rows), min(width, columns))
                for height, width in blocks
                if [-(-rows // height), -(-columns // width)] == own
            }
            if len(fitting) == 1:
                return fitting.pop()
    raise weights.misfit(name, scales)


def _put(
    weights: Weights,
    name: str,
    shape: tuple[int, ...],
    bits: int,
    codes: Callable[[int, int], Array],
    blocks: Sequence[Block],
) -> None:
    spellings = f"{name}_scale_inv", name.removesuffix("weight") + "qscale_weight"
    scale_name = next((known for known in spellings if known in weights.tensors), f"{name}_scale")
    scales, (rows, columns) = weights.take(scale_name, *FLOATS), shape[-2:]
    height, width = _grid(weights, scale_name, scales, shape, blocks)
    down, across = -(-rows // height), -(-columns // width)
    zeros = order = None
    if (zero := weights.tensors.get(f"{name}_zero_point")) and zero.dtype == "I32":
        zeros = weights.take(f"{name}_zero_point", "I32", shape=(-(-down * bits // 32), across))
    elif zero:
        zeros = weights.take(f"{name}_zero_point", "I8", "F8_E4M3", shape=scales.shape)
    if f"{name}_g_idx" in weights.tensors:
        order = weights.take(f"{name}_g_idx", "I32", shape=(columns,))

    def load() -> tuple[Array, Array | None, Array]:
        points = zeros.array() if zeros else None
        if zeros and points is not None:
            if zeros.dtype == "I32":  # packed down the rows
                points = fields(points.T, bits).T[:down] - np.float32(2 ** (bits - 1))
            points = (_E4M3[points] if zeros.dtype == "F8_E4M3" else points).reshape(-1, down, across)
        groups = weights.groups(f"{name}_g_idx", order.array(), across) if order else None
        in_order = np.arange(columns) // width
        return scales.array().reshape(-1, down, across), points, in_order if groups is None else groups

    def values(matrix: int, start: int, stop: int) -> Array:
        steps, points, groups = held(load)
        bands = np.arange(start, stop) // height
        x = codes(matrix * rows + start, matrix * rows + stop).astype(np.float32)
        if points is not None:
            x -= points[matrix, bands].take(groups, 1)
        x *= steps[matrix, bands].take(groups, 1)
        return x

    weights.put(name, shape, bits, values)


def _bytes(weights: Weights, name: str, blocks: Sequence[Block], bits: int = 8) -> None:
    codes = weights.take(name, "F8_E4M3", "I8")
    if len(codes.shape) < 2:
        raise weights.misfit(name, codes)
    read = codes.rows if codes.dtype == "I8" else lambda start, stop: _E4M3[codes.rows(start, stop)]
    _put(weights, name, codes.shape, bits, read, blocks)


def _words(weights: Weights, name: str, blocks: Sequence[Block], sizes: set[int]) -> None:
    words = weights.take(f"{name}_packed", "I32", shape=(None, None))
    stated, bits = weights.take(f"{name}_shape", "I64", "I32", shape=(2,)), min(sizes)
    rows, count = words.shape
    if len(sizes) > 1:  # only then is a tensor read this early
        width = int(stated.array()[1])
        bits = next((size for size in sizes if -(-width * size // 32) == count), bits)

    def read(start: int, stop: int) -> Array:
        return fields(words.rows(start, stop), bits) - np.float32(2 ** (bits - 1))

    _put(weights, name, (rows, count * 32 // bits), bits, read, blocks)


def _drop_activation_scales(weights: Weights) -> None:
    weights.tensors = {name: x for name, x in weights.tensors.items() if not _OF_ACTIVATIONS.fullmatch(name)}


def _block(config: Config, key: str) -> Block:
    sizes = config.numbers(key, [128, 128])
    if len(sizes) != 2 or min(sizes) < 1:
        raise config.invalid(key, "two sizes")
    return math.ceil(sizes[0]), math.ceil(sizes[1])


def fp8(weights: Weights, config: Config) -> None:
    _drop_activation_scales(weights)
    for name in [name for name, tensor in weights.tensors.items() if tensor.dtype == "F8_E4M3"]:
        _bytes(weights, name, [_block(config, "weight_block_size")])


def compressed_tensors(weights: Weights, config: Config) -> None:
    config.one_of("format", *_FORMATS, "mixed-precision")
    if config.section("transform_config"):
        raise config.unsupported("transform_config", "Its rotations have no place in a GGUF.")
    Config(config.label, config.section("sparsity_config"), {"format": "sparse format"}).one_of(
        "format", "dense"
    )
    blocks, sizes = [], set()
    groups = Config(config.label, config.section("config_groups"))
    for group in (Config(config.label, groups.section(key)) for key in groups.values):
        if not (scheme := Config(config.label, group.section("weights"))).values:
            continue
        group.one_of("format", *_FORMATS)
        bits = scheme.one_of(
            "num_bits", *((8, 4, 2) if scheme.one_of("type", "int", "float") == "int" else (8,))
        )
        sizes.add(int(bits))
        match scheme.one_of("strategy", "tensor", "channel", "group", "block"):
            case "group":
                blocks.append((1, scheme.count("group_size")))
            case "block":
                blocks.append(_block(scheme, "block_structure"))
    if not sizes:
        raise config.invalid("config_groups", "a scheme for weights")
    _drop_activation_scales(weights)
    for name in weights.stems("_packed"):
        _words(weights, name, blocks, sizes)
    for name in [name for name, tensor in weights.tensors.items() if tensor.dtype in ("F8_E4M3", "I8")]:
        if not name.endswith("_zero_point"):
            _bytes(weights, name, blocks, max(sizes))
