"""The hidden states of a long text, batch by batch."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.scratch import Scratch, Spilled


class States:
    """Keeps an eighth of `memory` on a GPU that has room for it, one of its `parts` on the host, and the
    rest on disk. A batch may be replaced."""

    def __init__(self, ops: Ops, memory: int, parts: int = 8) -> None:
        self._ops, self._room = ops, memory // parts
        self._device_room = min(memory, ops.free_memory() or 0) // 8
        self._on_device = 0
        self._batches: list[Tensor | Spilled] = []
        self._scratch = Scratch()

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    @property
    def width(self) -> int:
        return self._batches[0].shape[1]

    def append(self, x: Tensor) -> None:
        self._device_room -= x.nbytes
        if self._device_room >= 0:
            self._on_device += 1
            self._batches.append(x)
            return
        self._room -= x.nbytes
        self._batches.append(x.cpu() if self._room >= 0 else self._scratch.spill(x))

    def __setitem__(self, index: int, x: Tensor) -> None:
        place = self._batches[index]
        if isinstance(place, Tensor):
            self._batches[index] = x if index < self._on_device else x.cpu()
        else:
            self._batches[index] = self._scratch.spill(x, place)

    def __getitem__(self, index: int) -> Tensor:
        place = self._batches[index]
        return self._ops.place(place if isinstance(place, Tensor) else place.read())

    def rows(self, index: int, rows: NDArray[np.int64]) -> Tensor:
        """Of one batch. Little more than those is read from disk, or sent to a GPU."""
        place, picks = self._batches[index], torch.from_numpy(rows)
        if isinstance(place, Spilled):
            first, last = (int(rows.min()), int(rows.max())) if len(rows) else (0, 0)
            place, picks = place.rows(first, last + 1).read(), picks - first
        if index < self._on_device:
            return place.index_select(0, self._ops.place(picks))
        return self._ops.place(place.index_select(0, picks))

    def save(self) -> Iterator[Floats]:
        return (x.cpu().numpy() for x in self)

    def restore(self, batches: Iterable[Floats]) -> None:
        """Into one that is empty."""
        for x in batches:
            self.append(self._ops.place(torch.from_numpy(x)))
