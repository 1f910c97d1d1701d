"""Shorthands for tests of the block types."""

import numpy as np
import pytest

from ggufsmith.formats.blocks import F32, TYPES
from ggufsmith.kernels.codec import decode, transcode

every_type = pytest.mark.parametrize("type", TYPES.values(), ids=str)


def encode(values, type, importance=None):
    return transcode(np.ascontiguousarray(values, np.float32).view(np.uint8), F32, type, importance)[0]


def round_trip(values, type, importance=None):
    return decode(encode(values, type, importance), type)
