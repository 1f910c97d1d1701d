"""GPTQ and AWQ. Both store a matrix with its inputs first, so one is read whole, still packed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.sizes import cdiv
from ggufsmith.convert.packed.weights import Weights, fields
from ggufsmith.convert.stored import FLOATS, Array, held

_AWQ_ORDER = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # of eight outputs, in their word


def _zero_points(words: Array, bits: int, *, lowered: bool) -> Array:
    """Where fields fill their words, a zero point of 0 that was lowered has borrowed from the next field."""
    if not lowered:
        return fields(words, bits)
    if 32 % bits:
        return np.asarray((fields(words, bits) + 1) % 2**bits)
    return fields(words.view(np.uint32) + np.uint32((2**32 - 1) // (2**bits - 1)), bits)


def _group_size(schemes: Sequence[Config], columns: int, groups: int) -> int | None:
    """The one size, among those of the schemes, that cuts so many columns into so many groups."""
    if groups == 1:
        return columns
    sizes = {each.count("group_size") for each in schemes if each.values.get("group_size") != -1}
    fitting = [size for size in sizes if cdiv(columns, size) == groups]
    return fitting[0] if len(fitting) == 1 else None


def gptq_matrix(weights: Weights, module: str, schemes: Sequence[Config], *, lowered: bool) -> None:
    """Reads a module that has one of the `schemes`, of which the first is the whole model's.

    The first version of the format stores its zero points `lowered` by 1.
    """
    words = weights.take(f"{module}.qweight", "I32", shape=(None, None))
    count, rows = words.shape
    scales = weights.take(f"{module}.scales", *FLOATS, shape=(None, rows))
    zeros = weights.take(f"{module}.qzeros", "I32", shape=(scales.shape[0], None))
    bits, rest = divmod(32 * zeros.shape[1], rows)  # a config may give some modules sizes of their own
    if rest or not 2 <= bits <= 8 or count * 32 % bits:
        raise weights.misfit(f"{module}.qzeros", zeros)
    columns = count * 32 // bits
    index = f"{module}.g_idx"
    order = weights.take(index, "I32", shape=(columns,)) if index in weights.tensors else None
    size = columns if order else _group_size(schemes, columns, scales.shape[0])
    if not size or (not order and schemes[0].flag("desc_act")):
        raise weights.lack(index)

    def load() -> tuple[Array, ...]:
        points = _zero_points(zeros.array(), bits, lowered=lowered)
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
    config.one_of("bits", 4, 8, 2, 3)
    config.one_of("is_marlin_format", False)
    config.one_of("pack_dtype", "int32")
    version = config.one_of(
        "checkpoint_format" if config.has("checkpoint_format") else "format", "gptq", "gptq_v2"
    )
    for module in weights.stems(".qweight"):
        gptq_matrix(weights, module, [config], lowered=version == "gptq")


def awq_matrix(weights: Weights, module: str) -> None:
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
        awq_matrix(weights, module)
