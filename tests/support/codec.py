"""Shorthands for tests of the block types."""

import gguf
import numpy as np
import pytest

from ggufsmith.formats.blocks import F32, TYPES
from ggufsmith.kernels.codec import decode, transcode

every_type = pytest.mark.parametrize("type", TYPES.values(), ids=str)


def encode(values, type, importance=None):
    return transcode(np.ascontiguousarray(values, np.float32).view(np.uint8), F32, type, importance)[0]


def oracle_decode(rows, type):
    """The gguf package has no Q1_0; that type is judged through llama.cpp, in interop/."""
    if type.name == "Q1_0":
        blocks = rows.reshape(-1, 18)
        signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) * 2 - 1
        return (blocks[:, :2].copy().view(np.float16).astype(np.float32) * signs).reshape(len(rows), -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType(type.id))


def round_trip(values, type, importance=None):
    return decode(encode(values, type, importance), type)
