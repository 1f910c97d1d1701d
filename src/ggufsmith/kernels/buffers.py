"""Arrays for the CPU core's results."""

import math
import weakref

import numpy as np

from ggufsmith.base.arrays import Floats

_LARGE = 1 << 17  # values
_SIZES = 6


class Buffers:
    """Large ones are used again once they are dropped. The system would clear every page of a new one, which
    takes a tenth of the time of a model with experts. Only the latest few sizes are kept."""

    def __init__(self) -> None:
        self._dropped: dict[int, list[Floats]] = {}

    def empty(self, *shape: int) -> Floats:
        """Keep the array itself, or a tensor made from it: a numpy view of it does not keep it."""
        if (size := math.prod(shape)) < _LARGE:
            return np.empty(shape, np.float32)
        spares = self._dropped[size] = self._dropped.pop(size, [])
        if len(self._dropped) > _SIZES:
            self._dropped.pop(next(iter(self._dropped))).clear()
        memory = spares.pop() if spares else np.empty(size, np.float32)
        weakref.finalize(array := memory.reshape(shape), _keep, spares, memory)
        return array


def _keep(spares: list[Floats], memory: Floats) -> None:
    if len(spares) < 3:  # gate, up and their product
        spares.append(memory)
