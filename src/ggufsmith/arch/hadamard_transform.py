"""The fast Walsh-Hadamard transform: of the inputs of a rotated matrix, and of rows of weights."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.formats.blocks import F32, BlockType
from ggufsmith.formats.source import LazyTensor

Array = TypeVar("Array", bound=Any)  # of numpy or of torch


class HadamardTransform(Generic[Array]):
    """H D, of each row of [rows, width]. It only adds and scales, so its bits are the same everywhere.
    `from_numpy` and `stack` are those of the arrays that it is given."""

    def __init__(
        self,
        rotation: Hadamard,
        from_numpy: Callable[[Floats], Array],
        stack: Callable[[list[Array], int], Array],
    ) -> None:
        self._block_size = rotation.block_size
        self._value_heads = rotation.value_heads
        self._scaled_signs = from_numpy(np.array(rotation.signs, np.float32) * rotation.block_size**-0.5)
        self._stack = stack

    def __call__(self, x: Array) -> Array:
        if self._value_heads:
            per_group, groups = self._value_heads
            x = x.reshape(len(x), per_group, groups, -1).swapaxes(1, 2).reshape(x.shape)
        return self._butterflies(x * self._scaled_signs)

    def inverse(self, x: Array) -> Array:
        x = self._butterflies(x) * self._scaled_signs
        if self._value_heads:
            per_group, groups = self._value_heads
            x = x.reshape(len(x), groups, per_group, -1).swapaxes(1, 2).reshape(x.shape)
        return x

    def _butterflies(self, x: Array) -> Array:
        """Sylvester's matrix of ones and minus ones, times each block."""
        for level in range(self._block_size.bit_length() - 1):
            pairs = x.reshape(-1, 2, 1 << level)
            first = pairs[:, 0]
            second = pairs[:, 1]
            x = self._stack([first + second, first - second], 1).reshape(x.shape)
        return x


def rotated_rows(
    tensor: LazyTensor,
    rotation: Hadamard,
    decode: Callable[[Bytes, BlockType], Floats],
    *,
    inverse: bool = False,
) -> LazyTensor:
    """A lazy view of a matrix in the rotated basis or, if `inverse`, of a rotated one in the plain basis."""
    transform = HadamardTransform[Floats](rotation, np.asarray, np.stack)

    def read(start: int, stop: int) -> Bytes:
        rows = decode(tensor.read(start, stop), tensor.type)
        return (transform.inverse(rows) if inverse else transform(rows)).view(np.uint8)

    return LazyTensor(tensor.shape, F32, read)
