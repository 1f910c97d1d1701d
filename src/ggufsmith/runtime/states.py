"""The hidden states of a long text, batch by batch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedRandom

import torch
from torch import Tensor

from ggufsmith.base.machine import cache_folder
from ggufsmith.base.outputs import writing
from ggufsmith.kernels.ops import Ops


class States:
    """Keeps an eighth of `memory` on a GPU that has room for it, one of its `parts` on the host, and the
    rest in a nameless file in the cache. A batch may be replaced."""

    def __init__(self, ops: Ops, memory: int, parts: int = 8) -> None:
        self._ops, self._room = ops, memory // parts
        self._device_room = min(memory, ops.free_memory() or 0) // 8
        self._on_device = 0
        self._batches: list[Tensor | tuple[int, torch.Size]] = []
        self._file: BufferedRandom | None = None
        self._end = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    @contextmanager
    def _spill(self, offset: int) -> Iterator[BufferedRandom]:
        folder = cache_folder("states")
        with writing(folder):
            self._file = self._file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._file.seek(offset)
            yield self._file
            self._file.flush()

    def append(self, x: Tensor) -> None:
        self._device_room -= x.nbytes
        if self._device_room >= 0:
            self._on_device += 1
            self._batches.append(x)
            return
        self._room -= x.nbytes
        if self._room >= 0:
            self._batches.append(x.cpu())
        else:
            self._batches.append((self._end, x.shape))
            self._end += x.nbytes
            self[len(self) - 1] = x

    def __setitem__(self, index: int, x: Tensor) -> None:
        place = self._batches[index]
        if isinstance(place, Tensor):
            self._batches[index] = x if index < self._on_device else x.cpu()
        else:
            grown = x.numel() > place[1].numel()
            offset, self._end = self._end if grown else place[0], self._end + x.nbytes * grown
            self._batches[index] = offset, x.shape
            with self._spill(offset) as file:
                file.write(x.cpu().contiguous().numpy().data)

    def __getitem__(self, index: int) -> Tensor:
        place = self._batches[index]
        if isinstance(place, Tensor):
            return self._ops.place(place)
        x = torch.empty(place[1])
        with self._spill(place[0]) as file:
            file.readinto(x.numpy().data)
        return self._ops.place(x)
