"""The hidden states of a long text, batch by batch."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ggufsmith.base.errors import OutputError, writing
from ggufsmith.base.machine import cache_folder
from ggufsmith.kernels.ops import Ops


class _Scratch:
    """A nameless file in that folder."""

    def __init__(self, folder: Path) -> None:
        with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._folder, self.end = folder, 0

    def write(self, offset: int, x: Tensor) -> None:
        with writing(self._folder), open(self._descriptor, "wb", closefd=False) as file:
            file.seek(offset)
            file.write(x.cpu().contiguous().numpy().data)
        self.end = max(self.end, offset + x.nbytes)

    def read(self, offset: int, shape: torch.Size) -> Tensor:
        x = torch.empty(shape)
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            file.readinto(x.numpy().data)
        return x


@dataclass(frozen=True)
class _Spilled:
    file: _Scratch
    offset: int
    shape: torch.Size


class States:
    """Keeps an eighth of `memory` on a GPU that has room for it, one of its `parts` on the host, and the
    rest on disk: in the cache or, once that fails, in the system's temporary folder. A batch may be
    replaced."""

    def __init__(self, ops: Ops, memory: int, parts: int = 8) -> None:
        self._ops, self._room = ops, memory // parts
        self._device_room = min(memory, ops.free_memory() or 0) // 8
        self._on_device = 0
        self._batches: list[Tensor | _Spilled] = []
        self._file: _Scratch | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def _spill(self, x: Tensor) -> _Spilled:
        try:
            self._file = self._file or _Scratch(cache_folder("states"))
            self._file.write(offset := self._file.end, x)
        except OutputError:
            self._file = _Scratch(Path(tempfile.gettempdir()))
            self._file.write(offset := 0, x)
        return _Spilled(self._file, offset, x.shape)

    def append(self, x: Tensor) -> None:
        self._device_room -= x.nbytes
        if self._device_room >= 0:
            self._on_device += 1
            self._batches.append(x)
            return
        self._room -= x.nbytes
        self._batches.append(x.cpu() if self._room >= 0 else self._spill(x))

    def __setitem__(self, index: int, x: Tensor) -> None:
        place = self._batches[index]
        if isinstance(place, Tensor):
            self._batches[index] = x if index < self._on_device else x.cpu()
        elif x.numel() > place.shape.numel():
            self._batches[index] = self._spill(x)
        else:
            place.file.write(place.offset, x)
            self._batches[index] = replace(place, shape=x.shape)

    def __getitem__(self, index: int) -> Tensor:
        place = self._batches[index]
        return self._ops.place(
            place if isinstance(place, Tensor) else place.file.read(place.offset, place.shape)
        )
