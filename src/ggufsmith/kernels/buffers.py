"""Arrays for the CPU core's results."""

import math
import weakref
from collections import deque

import numpy as np

from ggufsmith.base.arrays import Floats

_LARGE = 1 << 17  # values
_SPARES = 12


class Buffers:
    """A pool of large arrays, which are used again once they are dropped.

    The system would clear every page of a new array, which takes a tenth of the time of a model with experts.
    Only the latest few are kept, within `room` bytes.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._spares = deque[Floats](maxlen=_SPARES)

    def empty(self, *shape: int) -> Floats:
        """An array to fill. Keep the array itself or a tensor made from it: a numpy view does not keep it."""
        size = math.prod(shape)
        if size < _LARGE:
            return np.empty(shape, np.float32)
        memory = None
        room = self._room
        latest_first = [self._spares.pop() for _ in range(len(self._spares))]
        for spare in latest_first:
            if memory is None and len(spare) == size:
                memory = spare
                continue
            room -= spare.nbytes
            if room >= 0:
                self._spares.appendleft(spare)
        if memory is None:
            memory = np.empty(size, np.float32)
        array = memory.reshape(shape)
        weakref.finalize(array, self._keep, memory)
        return array

    def _keep(self, memory: Floats) -> None:
        if memory.nbytes <= self._room:
            self._spares.append(memory)
