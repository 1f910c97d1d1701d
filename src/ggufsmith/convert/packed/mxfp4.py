"""The experts of gpt-oss and DeepSeek V4, repacked without loss."""

import math

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN
from ggufsmith.convert.packed.weights import Weights, fields
from ggufsmith.convert.stored import CheckpointTensor, as_stored
from ggufsmith.formats.blocks import MXFP4
from ggufsmith.formats.source import LazyTensor


def _repacked(label: str, packed: CheckpointTensor, scales: CheckpointTensor) -> CheckpointTensor:
    """MXFP4 weights as GGUF blocks.

    The checkpoint has adjacent codes in a byte. A GGUF block is its scale, then codes k and k + 16 in each
    byte.
    """
    each = math.prod(packed.shape[:-1]) // math.prod(scales.shape[:-1])  # stored rows for one of weights

    def read(start: int, stop: int) -> Bytes:
        exponents = scales.rows(start, stop).reshape(-1, 1)
        if exponents.max() == 255:
            raise InputError(f"{label} has scales that are NaN", DOWNLOAD_AGAIN)
        codes = fields(packed.rows(start * each, stop * each), 4).reshape(-1, 32)
        return np.hstack([exponents, codes[:, :16] | codes[:, 16:] << 4]).reshape(stop - start, -1)

    return as_stored(LazyTensor((*scales.shape[:-1], 32 * scales.shape[-1]), MXFP4, read))


def mxfp4(weights: Weights, config: Config) -> None:
    for stem in weights.stems("_blocks"):
        blocks = weights.take(f"{stem}_blocks", "U8", shape=(None, None, None, 16))
        scales = weights.take(f"{stem}_scales", "U8", shape=blocks.shape[:3])
        weights.tensors[f"{stem}_blocks"] = _repacked(f"{stem}_scales in {weights.label}", blocks, scales)


def fp4_expert(weights: Weights, name: str) -> None:
    """Reads one FP4 matrix, in a checkpoint whose other matrices are in FP8."""
    packed = weights.take(name, "I8", shape=(None, None))
    rows, pairs = packed.shape
    if pairs % 16:
        raise weights.misfit(name, packed)
    own = name.removesuffix("weight") + "scale"
    scales = weights.take(own, "F8_E8M0", "U8", shape=(rows, pairs // 16))
    weights.tensors[name] = _repacked(f"{own} in {weights.label}", packed, scales)
