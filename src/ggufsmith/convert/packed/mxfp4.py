"""The experts of gpt-oss, repacked without loss."""

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN
from ggufsmith.convert.packed.weights import Weights, fields
from ggufsmith.convert.stored import Stored, as_stored
from ggufsmith.formats.blocks import MXFP4
from ggufsmith.formats.source import Tensor


def _repacked(weights: Weights, stem: str) -> Stored:
    """The checkpoint has neighbours in a byte. A GGUF block is its scale, then codes k and k + 16 in each."""
    blocks = weights.take(f"{stem}_blocks", "U8", shape=(None, None, None, 16))
    scales = weights.take(f"{stem}_scales", "U8", shape=blocks.shape[:3])
    experts, rows, count = scales.shape

    def read(start: int, stop: int) -> Bytes:
        exponents = scales.rows(start, stop).reshape(-1, 1)
        if exponents.max() == 255:
            raise InputError(f"{stem}_scales in {weights.label} has scales that are NaN", DOWNLOAD_AGAIN)
        codes = fields(blocks.rows(start * count, stop * count), 4)
        return np.hstack([exponents, codes[:, :16] | codes[:, 16:] << 4]).reshape(stop - start, -1)

    return as_stored(Tensor((experts, rows, 32 * count), MXFP4, read))


def mxfp4(weights: Weights, config: Config) -> None:
    for stem in weights.stems("_blocks"):
        weights.tensors[f"{stem}_blocks"] = _repacked(weights, stem)
