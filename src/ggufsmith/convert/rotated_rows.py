"""A matrix in another basis, as a lazy view."""

import numpy as np

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.arch.hadamard_transform import HadamardTransform
from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.source import LazyTensor
from ggufsmith.kernels.codec import decode, hadamard


def rotated_rows(tensor: LazyTensor, rotation: Hadamard, *, inverse: bool = False) -> LazyTensor:
    """A plain matrix in the rotated basis or, if `inverse`, a rotated one in the plain basis."""
    transform = HadamardTransform[Floats](rotation, np.asarray, hadamard)

    def read(start: int, stop: int) -> Bytes:
        rows = decode(tensor.read(start, stop), tensor.type)
        return (transform.inverse(rows) if inverse else transform(rows)).view(np.uint8)

    return LazyTensor(tensor.shape, F32, read)
