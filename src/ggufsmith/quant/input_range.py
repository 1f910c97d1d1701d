"""The range of inputs that llama.cpp can multiply by a matrix of each type.

llama.cpp first converts a matrix's inputs to a type that suits the matrix. Where that type has a
half-precision field, large inputs make it infinite. Our runtime computes in float32, and would not show it.
"""

import math

from ggufsmith.formats.blocks import F16, Q4_1, Q5_1, BlockType

INPUT_BLOCK = 32  # inputs that share a scale, for the types of 32 or 64 weights in a block

LARGEST_HALF = 65504
_LARGEST_INT8 = 127
_HEADROOM = 4  # ranges are measured on a sample, and other inputs go further


def largest_input(type: BlockType) -> float:
    """The largest input that stays finite for a matrix of this type."""
    if type in (F16, Q4_1, Q5_1):  # the last two meet Q8_1, which has each block's sum in half precision
        return LARGEST_HALF
    if 1 < type.size < 256:  # these meet Q8_0, whose scale is in half precision
        return LARGEST_HALF * _LARGEST_INT8
    return math.inf


def overflows(type: BlockType, amax: float) -> bool:
    """Whether a matrix of this type is unsafe for inputs that were measured to reach `amax`."""
    return amax * _HEADROOM > largest_input(type)
