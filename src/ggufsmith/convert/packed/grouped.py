"""GPTQ and AWQ. Both store a matrix with its inputs first, so one is read whole, still packed."""

from dataclasses import replace

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.sizes import cdiv
from ggufsmith.convert.packed.weights import Weights, fields
from ggufsmith.convert.stored import FLOATS, Array, held

_AWQ_ORDER = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # of eight outputs, in their word


def _gptq(weights: Weights, module: str, config: Config, *, lowered: bool) -> None:
    """The first version of the format stores its zero points `lowered` by 1."""
    words = weights.take(f"{module}.qweight", "I32", shape=(None, None))
    count, rows = words.shape
    scales = weights.take(f"{module}.scales", *FLOATS, shape=(None, rows))
    zeros = weights.take(f"{module}.qzeros", "I32", shape=(scales.shape[0], None))
    bits, rest = divmod(32 * zeros.shape[1], rows)  # a config may give some modules sizes of their own
    if rest or bits not in (2, 4, 8):
        raise weights.misfit(f"{module}.qzeros", zeros)
    columns = count * 32 // bits
    index = f"{module}.g_idx"
    order = weights.take(index, "I32", shape=(columns,)) if index in weights.tensors else None
    size = columns if order or scales.shape[0] == 1 else config.count("group_size")
    if not order and (config.flag("desc_act") or cdiv(columns, size) != scales.shape[0]):
        weights.take(index)
    ones = np.uint32(lowered * (2**32 - 1) // (2**bits - 1))

    def load() -> tuple[Array, ...]:
        points = fields(zeros.array().view(np.uint32) + ones, bits)
        groups = weights.groups(index, order.array() if order else np.arange(columns) // size, len(points))
        return words.array().T, points.T.astype(np.float32), scales.array().T, groups

    def values(matrix: int, start: int, stop: int) -> Array:
        codes, points, group_scales, groups = held(load)
        x: Array = fields(codes[start:stop], bits) - points[start:stop].take(groups, 1)
        x *= group_scales[start:stop].take(groups, 1)
        return x

    weights.put(f"{module}.weight", (rows, columns), bits, values)
    if bias := weights.tensors.get(f"{module}.bias"):  # AutoGPTQ gave one to every matrix
        weights.tensors[f"{module}.bias"] = replace(bias, spare=True)


def gptq(weights: Weights, config: Config) -> None:
    config.one_of("bits", 4, 8, 2)
    config.one_of("is_marlin_format", False)
    config.one_of("pack_dtype", "int32")
    version = config.one_of(
        "checkpoint_format" if config.has("checkpoint_format") else "format", "gptq", "gptq_v2"
    )
    for module in weights.stems(".qweight"):
        _gptq(weights, module, config, lowered=version == "gptq")


def _awq(weights: Weights, module: str) -> None:
    words = weights.take(f"{module}.qweight", "I32", shape=(None, None))
    columns, count = words.shape
    scales = weights.take(f"{module}.scales", *FLOATS, shape=(None, 8 * count))
    zeros = weights.take(f"{module}.qzeros", "I32", shape=(scales.shape[0], count))
    size, rest = divmod(columns, scales.shape[0])
    if rest:
        raise weights.misfit(f"{module}.scales", scales)

    def load() -> list[Array]:
        return [part.array() for part in (words, zeros, scales)]

    def values(matrix: int, start: int, stop: int) -> Array:
        *packed, group_scales = held(load)
        wanted = np.arange(start, stop)
        indices = (wanted // 8 - start // 8) * 8 + _AWQ_ORDER[wanted % 8]
        codes, points = (fields(x[:, start // 8 : cdiv(stop, 8)], 4).take(indices, 1) for x in packed)
        x: Array = codes.reshape(len(points), size, -1) - points[:, None].astype(np.float32)
        x *= group_scales[:, None, start:stop]
        return x.reshape(columns, -1).T

    weights.put(f"{module}.weight", (8 * count, columns), 4, values)


def awq(weights: Weights, config: Config) -> None:
    config.one_of("bits", 4)
    config.one_of("zero_point", True)
    if config.values.get("backend") == "llm-awq":
        raise config.unsupported("backend", "Only AutoAWQ's layout is read.")
    for key in ("version", "format", "checkpoint_format"):
        config.one_of(key, "gemm", "GEMM")
    for module in weights.stems(".qweight"):
        _awq(weights, module)
