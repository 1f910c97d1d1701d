"""Codes with a scale for each tensor, row, group or block: FP8, NVFP4, MXFP4 and compressed-tensors."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.arrays import Bytes
from ggufsmith.base.sizes import cdiv
from ggufsmith.convert.packed.mxfp4 import fp4_expert
from ggufsmith.convert.packed.weights import Weights, fields
from ggufsmith.convert.stored import FLOATS, Array, CheckpointTensor, held
from ggufsmith.formats.blocks import F8_E4M3, NVFP4
from ggufsmith.formats.minifloats import E2M1, E4M3, E8M0

BlockShape = tuple[int, int]

_OF_ACTIVATIONS = re.compile(
    r".*(\.(input|output|[qkv]|kv|prob)_(scale|global_scale|scale_ub|zero_point)|[._]activation_scale|\.qscale_act)"
)
_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_SCALE_CODES = {"F8_E4M3": E4M3, "F8_E8M0": E8M0, "U8": E8M0}


def _grid(
    weights: Weights, name: str, scales: CheckpointTensor, shape: Sequence[int], stated: Sequence[BlockShape]
) -> BlockShape:
    """The rows and columns that share a scale."""
    *stack, rows, columns = shape
    given = list(scales.shape)
    own = [*given[len(stack) :], 1, 1][:2]
    if given[: len(stack)] == stack and len(given) <= len(shape):
        for blocks in (stated, [(rows, columns), (1, columns), (rows, 1)]):
            fitting = {
                (min(height, rows), min(width, columns))
                for height, width in blocks
                if [cdiv(rows, height), cdiv(columns, width)] == own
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
    blocks: Sequence[BlockShape],
) -> CheckpointTensor:
    """Gives the scales."""
    spellings = f"{name}_scale_inv", *(name.removesuffix("weight") + x for x in ("qscale_weight", "scale"))
    scale_name = next((known for known in spellings if known in weights.tensors), f"{name}_scale")
    scales = weights.take(scale_name, *FLOATS, *_SCALE_CODES)
    rows, columns = shape[-2:]
    height, width = _grid(weights, scale_name, scales, shape, blocks)
    down = cdiv(rows, height)
    across = cdiv(columns, width)
    zeros = order = None
    zero = weights.tensors.get(f"{name}_zero_point")
    if zero and zero.dtype == "I32":
        zeros = weights.take(f"{name}_zero_point", "I32", shape=(cdiv(down * bits, 32), across))
    elif zero:
        zeros = weights.take(f"{name}_zero_point", "I8", "F8_E4M3", shape=scales.shape)
    if f"{name}_g_idx" in weights.tensors:
        order = weights.take(f"{name}_g_idx", "I32", shape=(columns,))

    def load() -> tuple[Array, Array | None, Array]:
        points = zeros.array() if zeros else None
        if zeros and points is not None:
            if zeros.dtype == "I32":  # packed down the rows
                points = fields(points.T, bits).T[:down] - np.float32(2 ** (bits - 1))
            points = (E4M3[points] if zeros.dtype == "F8_E4M3" else points).reshape(-1, down, across)
        groups = weights.groups(f"{name}_g_idx", order.array(), across) if order else None
        in_order = np.arange(columns) // width
        factors = (
            _SCALE_CODES[scales.dtype][scales.array()] if scales.dtype in _SCALE_CODES else scales.array()
        )
        return factors.reshape(-1, down, across), points, in_order if groups is None else groups

    def values(matrix: int, start: int, stop: int) -> Array:
        factors, points, groups = held(load)
        bands = np.arange(start, stop) // height
        x = codes(matrix * rows + start, matrix * rows + stop).astype(np.float32)
        if points is not None:
            x -= points[matrix, bands].take(groups, 1)
        x *= factors[matrix, bands].take(groups, 1)
        return x

    weights.put(name, shape, bits, values)
    return scales


def _bytes(weights: Weights, name: str, blocks: Sequence[BlockShape], bits: int = 8) -> None:
    codes = weights.take(name, "F8_E4M3", "I8")
    if len(codes.shape) < 2:
        raise weights.misfit(name, codes)
    read = codes.rows if codes.dtype == "I8" else lambda start, stop: E4M3[codes.rows(start, stop)]
    is_plain = codes.dtype == "F8_E4M3" and f"{name}_zero_point" not in weights.tensors
    scales = _put(weights, name, codes.shape, bits, read, blocks)
    if is_plain and scales.dtype in FLOATS and math.prod(scales.shape) == math.prod(codes.shape[:-2]):
        weights.keep_codes(name, F8_E4M3, codes.rows, lambda: scales.array().ravel())


def _words(weights: Weights, name: str, blocks: Sequence[BlockShape], sizes: set[int]) -> None:
    words = weights.take(f"{name}_packed", "I32", shape=(None, None))
    stated = weights.take(f"{name}_shape", "I64", "I32", shape=(2,))
    bits = min(sizes)
    rows, count = words.shape
    if len(sizes) > 1:  # only then is a tensor read this early
        width = int(stated.array()[1])
        bits = next((size for size in sizes if cdiv(width * size, 32) == count), bits)

    def read(start: int, stop: int) -> Array:
        return fields(words.rows(start, stop), bits) - np.float32(2 ** (bits - 1))

    _put(weights, name, (rows, count * 32 // bits), bits, read, blocks)


def _nvfp4(weights: Weights, name: str, codes: CheckpointTensor, powers: Mapping[str, int]) -> None:
    """Besides the scale of each 16 weights, a matrix has overall ones, by their suffixes. Each multiplies or
    divides."""
    if len(codes.shape) < 2:
        raise weights.misfit(name, codes)
    factors = {end: weights.take(name + end, *FLOATS) for end in powers}
    (*stack, rows, half) = codes.shape
    for end, factor in factors.items():
        if math.prod(factor.shape) not in (1, math.prod(stack)):
            raise weights.misfit(name + end, factor)

    def overall() -> Array:
        return np.asarray(
            math.prod(x.array().ravel() ** np.float32(powers[end]) for end, x in factors.items())
        )

    def read(start: int, stop: int) -> Array:
        each = held(overall)
        return np.asarray(E2M1[fields(codes.rows(start, stop), 4)] * each[start // rows % len(each)])

    scales = _put(weights, name, (*stack, rows, 2 * half), 4, read, [(1, 16)])

    def blocks(start: int, stop: int) -> Bytes:
        """Rows as NVFP4 blocks: four scales, and then codes k and k + 8 of a group in each byte."""
        own = scales.rows(start, stop).reshape(-1, 4)
        groups = fields(codes.rows(start, stop), 4).reshape(-1, 4, 16)
        groups ^= own[..., None] >> 7 << 3  # a GGUF's scales have no sign
        pairs = (groups[..., :8] | groups[..., 8:] << 4).reshape(-1, 32)
        return np.hstack([own & 127, pairs]).reshape(stop - start, -1)

    if scales.dtype == "F8_E4M3" and scales.shape == (*stack, rows, half // 8):
        weights.keep_codes(name, NVFP4, blocks, overall)


def _mxfp4(weights: Weights, name: str, codes: CheckpointTensor) -> None:
    """Each 32 weights have an exponent for their scale."""
    rows, pairs = codes.shape
    scales = weights.tensors.get(f"{name}_scale")
    if scales and (scales.dtype not in ("U8", "F8_E8M0") or scales.shape != (rows, cdiv(pairs, 16))):
        raise weights.misfit(f"{name}_scale", scales)

    def read(start: int, stop: int) -> Array:
        return np.asarray(E2M1[fields(codes.rows(start, stop), 4)])

    _put(weights, name, (rows, 2 * pairs), 4, read, [(1, 32)])


def _drop_activation_scales(weights: Weights) -> None:
    weights.tensors = {name: x for name, x in weights.tensors.items() if not _OF_ACTIVATIONS.fullmatch(name)}


def fp4_matrices(weights: Weights) -> None:
    """Reads NVFP4 and MXFP4 under compressed-tensors' names. Only NVFP4 has scales in E4M3."""
    _drop_activation_scales(weights)
    for name in weights.stems("_packed"):
        if weights.tensors[f"{name}_packed"].dtype != "U8":
            continue
        codes = weights.take(f"{name}_packed", "U8", shape=(None, None))
        scales = weights.tensors.get(f"{name}_scale")
        if f"{name}_global_scale" in weights.tensors or (scales and scales.dtype == "F8_E4M3"):
            _nvfp4(weights, name, codes, {"_global_scale": -1})
        else:
            _mxfp4(weights, name, codes)


def _block(config: Config, key: str) -> BlockShape:
    sizes = config.numbers(key, [128, 128])
    if len(sizes) != 2 or min(sizes) < 1:
        raise config.invalid(key, "two sizes")
    return math.ceil(sizes[0]), math.ceil(sizes[1])


def _engram_table(weights: Weights, name: str) -> None:
    """Each 32 values of a row have an exponent. Those take gigabytes, and so are read by rows."""
    codes = weights.take(name, "F8_E4M3", shape=(None, None))
    rows, columns = codes.shape
    scales = weights.take(name.removesuffix("weight") + "scale", "F8_E8M0", "U8", shape=(rows, columns // 32))

    def values(matrix: int, start: int, stop: int) -> Array:
        return np.asarray(E4M3[codes.rows(start, stop)] * E8M0[scales.rows(start, stop)].repeat(32, 1))

    weights.put(name, codes.shape, 8, values)


def fp8(weights: Weights, config: Config) -> None:
    _drop_activation_scales(weights)
    for name in [name for name, x in weights.tensors.items() if x.dtype == "I8" and ".experts." in name]:
        fp4_expert(weights, name)
    for name in [name for name, tensor in weights.tensors.items() if tensor.dtype == "F8_E4M3"]:
        if name.endswith(".engram.embed.weight"):
            _engram_table(weights, name)
        else:
            _bytes(weights, name, [_block(config, "weight_block_size")])


def modelopt(weights: Weights, config: Config) -> None:
    """Reads ModelOpt's weights, of which each tensor tells its own kind."""
    config.one_of(
        "quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"
    )
    for name in weights.stems("_scale_2"):
        _nvfp4(weights, name, weights.take(name, "U8"), {"_scale_2": 1})
    for name in weights.stems(divisor := "_outer_scale_denominator"):  # as Inkling has it
        _nvfp4(weights, name, weights.take(name, "U8"), {"_amax": 1, divisor: -1})
    fp8(weights, config.plus({"weight_block_size": [1, 32]}))


def compressed_tensors(weights: Weights, config: Config) -> None:
    config.one_of("format", *_FORMATS, "mixed-precision")
    Config(config.label, config.section("sparsity_config"), {"format": "sparse format"}).one_of(
        "format", "dense"
    )
    blocks = []
    sizes = set()
    groups = Config(config.label, config.section("config_groups"))
    for group in (Config(config.label, groups.section(key)) for key in groups.values):
        scheme = Config(config.label, group.section("weights"))
        if not scheme.values:
            continue
        group.one_of("format", *_FORMATS)
        bits = scheme.one_of(
            "num_bits", *((8, 4, 2) if scheme.one_of("type", "int", "float") == "int" else (8, 4))
        )
        if (bits, scheme.values.get("type")) == (4, "float"):
            is_nvfp4 = scheme.one_of("group_size", 16, 32) == 16
            scheme.one_of("strategy", *(["tensor_group"] if is_nvfp4 else ["group", "tensor_group"]))
            continue
        sizes.add(int(bits))
        match scheme.one_of("strategy", "tensor", "channel", "group", "block"):
            case "group":
                blocks.append((1, scheme.count("group_size")))
            case "block":
                blocks.append(_block(scheme, "block_structure"))
    fp4_matrices(weights)
    if not sizes:
        if not weights.bits:
            raise config.invalid("config_groups", "a scheme for its weights")
        return
    for name in weights.stems("_packed"):
        _words(weights, name, blocks, sizes)
    for name in [name for name, tensor in weights.tensors.items() if tensor.dtype in ("F8_E4M3", "I8")]:
        if not name.endswith("_zero_point"):
            _bytes(weights, name, blocks, max(sizes))
