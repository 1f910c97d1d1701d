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
    """A temporary file without a name, which is closed when nothing refers to it any more."""

    def __init__(self, folder: Path) -> None:
        with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self._folder = folder
        self._end = 0

    def write(self, offset: int, x: Tensor) -> "Spilled":
        with writing(self._folder), open(self.descriptor, "wb", closefd=False) as file:
            file.seek(offset)
            file.write(x.cpu().contiguous().numpy().data)
        self._end = max(self._end, offset + x.nbytes)
        return Spilled(self, offset, x.shape, x.dtype)

    def append(self, x: Tensor) -> "Spilled":
        return self.write(self._end, x)


@dataclass(frozen=True)
class Spilled:
    """A tensor in a scratch file."""

    file: _File
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def rows(self, start: int, stop: int) -> "Spilled":
        row_bytes = self.shape[1:].numel() * self.dtype.itemsize
        shape = torch.Size([stop - start, *self.shape[1:]])
        return replace(self, offset=self.offset + start * row_bytes, shape=shape)

    def read(self) -> Tensor:
        x = torch.empty(self.shape, dtype=self.dtype)
        with open(self.file.descriptor, "rb", closefd=False) as file:
            file.seek(self.offset)
            file.readinto(x.numpy().data)
        return x


class Scratch:
    """Space for tensors in the cache's folder or, once writing there fails, in the system's temporary one."""

    def __init__(self) -> None:
        self._file: _File | None = None

    def spill(self, x: Tensor, over: Spilled | None = None) -> Spilled:
        """Writes x to disk. It overwrites the tensor `over`, if it fits there."""
        if over and x.numel() <= over.shape.numel():
            return over.file.write(over.offset, x)
        try:
            self._file = self._file or _File(cache_folder("states"))
            return self._file.append(x)
        except OutputError:
            self._file = _File(Path(tempfile.gettempdir()))
            return self._file.append(x)
