"""Arrays for the CPU core's results."""

import math
import weakref
from collections import deque

import numpy as np

from ggufsmith.base.arrays import Floats

_LARGE = 1 << 17  # values
_SPARES = 12


class Buffers:
    """Large ones are used again once they are dropped. The system would clear every page of a new one, which
    takes a tenth of the time of a model with experts. Only the latest few are kept, within `room` bytes."""

    def __init__(self, room: float) -> None:
        self._room, self._spares = room, deque[Floats](maxlen=_SPARES)

    def empty(self, *shape: int) -> Floats:
        """Keep the array itself, or a tensor made from it: a numpy view of it does not keep it."""
        if (size := math.prod(shape)) < _LARGE:
            return np.empty(shape, np.float32)
        memory, room = None, self._room
        for spare in [self._spares.pop() for _ in range(len(self._spares))]:
            if memory is None and len(spare) == size:
                memory = spare
            elif (room := room - spare.nbytes) >= 0:
                self._spares.appendleft(spare)
        memory = np.empty(size, np.float32) if memory is None else memory
        weakref.finalize(array := memory.reshape(shape), self._keep, memory)
        return array

    def _keep(self, memory: Floats) -> None:
        if memory.nbytes <= self._room:
            self._spares.append(memory)
