"""Tensors that wait on disk."""

import os
import tempfile
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ggufsmith.base.errors import OutputError, writing
from ggufsmith.base.machine import cache_folder


class _File:
    """A nameless one in that folder."""

    def __init__(self, folder: Path) -> None:
        with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self._folder, self.end = folder, 0

    def write(self, offset: int, x: Tensor) -> None:
        with writing(self._folder), open(self.descriptor, "wb", closefd=False) as file:
            file.seek(offset)
            file.write(x.cpu().contiguous().numpy().data)
        self.end = max(self.end, offset + x.nbytes)


@dataclass(frozen=True)
class Spilled:
    file: _File
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def rows(self, start: int, stop: int) -> "Spilled":
        row = self.shape[1:].numel() * self.dtype.itemsize
        return replace(
            self, offset=self.offset + start * row, shape=torch.Size([stop - start, *self.shape[1:]])
        )

    def read(self) -> Tensor:
        x = torch.empty(self.shape, dtype=self.dtype)
        with open(self.file.descriptor, "rb", closefd=False) as file:
            file.seek(self.offset)
            file.readinto(x.numpy().data)
        return x


class Scratch:
    """In the cache or, once that fails, in the system's temporary folder."""

    def __init__(self) -> None:
        self._file: _File | None = None

    def spill(self, x: Tensor, over: Spilled | None = None) -> Spilled:
        """It takes the place of the one that it is `over`, if it fits there."""
        if over and x.numel() <= over.shape.numel():
            over.file.write(over.offset, x)
            return replace(over, shape=x.shape)
        try:
            self._file = self._file or _File(cache_folder("states"))
            self._file.write(offset := self._file.end, x)
        except OutputError:
            self._file = _File(Path(tempfile.gettempdir()))
            self._file.write(offset := 0, x)
        return Spilled(self._file, offset, x.shape, x.dtype)
