"""The rotation of the inputs of a rotated matrix, and of rows of weights."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.base.arrays import Floats

Array = TypeVar("Array", bound=Any)  # of numpy or of torch


class HadamardTransform(Generic[Array]):
    """H D, of each row of [rows, width].

    `from_numpy` and `hadamard` are for the kind of array that it is given. The second is as `Ops.hadamard`.
    """

    def __init__(
        self,
        rotation: Hadamard,
        from_numpy: Callable[[Floats], Array],
        hadamard: Callable[[Array, Array, int], Array],
    ) -> None:
        self._block_size = rotation.block_size
        self._value_heads = rotation.value_heads
        self._scaled_signs = from_numpy(np.array(rotation.signs, np.float32) * rotation.block_size**-0.5)
        self._ones = from_numpy(np.ones(len(rotation.signs), np.float32))
        self._hadamard = hadamard

    def __call__(self, x: Array) -> Array:
        if self._value_heads:
            per_group, groups = self._value_heads
            x = x.reshape(len(x), per_group, groups, -1).swapaxes(1, 2).reshape(x.shape)
        return self._hadamard(x, self._scaled_signs, self._block_size)

    def inverse(self, x: Array) -> Array:
        x = self._hadamard(x, self._ones, self._block_size) * self._scaled_signs
        if self._value_heads:
            per_group, groups = self._value_heads
            x = x.reshape(len(x), groups, per_group, -1).swapaxes(1, 2).reshape(x.shape)
        return x
