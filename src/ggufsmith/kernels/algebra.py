"""What GPTQ asks of a backend, and the CPU's answer. Tensors are float32 stacks, [matrices, ...]. No matrix
of a stack changes another's result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import instruction_set, writable

_ROWS_IN_CACHE = 16

# Rows offsets[m] to offsets[m + 1] belong to matrix m of a stack.
Offsets = Sequence[int]


class Algebra(ABC):
    SPAN = 256  # the most columns that are rounded in one call

    def place(self, x: NDArray[Any]) -> Tensor:
        return torch.from_numpy(x)

    @abstractmethod
    def zeros(self, *shape: int) -> Tensor: ...

    def transposed(self, x: Tensor) -> Tensor:
        """A contiguous copy."""
        return x.mT.clone(memory_format=torch.contiguous_format)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """a' b"""
        c = self.zeros(len(a), a.shape[2], b.shape[2])
        self.add_products(c, a, b)
        return c

    @abstractmethod
    def add_products(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False) -> None:
        """c += factor * a' b. With `upper`, only c's upper triangle need be right afterwards."""

    @abstractmethod
    def add_grouped(self, c: Tensor, a: Tensor, b: Tensor, offsets: Offsets, upper: bool = False) -> None:
        """The same for a and b of [rows, columns], where each matrix of c takes its own rows."""

    def add_moments(self, c: Tensor, x: Tensor, offsets: Offsets) -> None:
        """The upper triangle of x' x, where x may be rounded as far as a damped Hessian allows."""
        self.add_grouped(c, x, x, offsets, upper=True)

    @abstractmethod
    def grouped_product(self, x: Tensor, matrices: Tensor, offsets: Offsets) -> Tensor:
        """Each row of x times its own matrix."""

    @abstractmethod
    def factor_blocks(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The upper triangular R whose R' R has h's upper triangle, the inverse of R', and for each matrix
        whether there is such an R."""

    @abstractmethod
    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        """Rounds values [matrices, places, rows] in place, and gives each row's blocks. The tables are those
        of encoders/feedback.h. With `check`, a GPU's result is compared with the CPU's."""


class CpuAlgebra(Algebra):
    def __init__(self, threads: int) -> None:
        self._core = _core.Core(instruction_set(), threads)

    def zeros(self, *shape: int) -> Tensor:
        return torch.from_numpy(np.zeros(shape, np.float32))  # numpy asks for huge pages, and torch does not

    def transposed(self, x: Tensor) -> Tensor:
        out = self.zeros(*x.mT.shape)
        for start in range(0, x.shape[1], _ROWS_IN_CACHE):
            out[:, :, start : start + _ROWS_IN_CACHE] = x[:, start : start + _ROWS_IN_CACHE].mT
        return out

    def add_products(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False) -> None:
        b = b if b.stride(2) == 1 else b.contiguous()
        for out, left, right in zip(c.numpy(), a.numpy(), b.numpy(), strict=True):
            self._core.add_products(left, right, factor, upper, out)

    def add_grouped(self, c: Tensor, a: Tensor, b: Tensor, offsets: Offsets, upper: bool = False) -> None:
        for out, (start, stop) in zip(c.numpy(), pairwise(offsets), strict=True):
            self._core.add_products(a.numpy()[start:stop], b.numpy()[start:stop], 1, upper, out)

    def add_moments(self, c: Tensor, x: Tensor, offsets: Offsets) -> None:
        for out, (start, stop) in zip(c.numpy(), pairwise(offsets), strict=True):
            self._core.add_moments(x[start:stop].contiguous().numpy(), out)

    def grouped_product(self, x: Tensor, matrices: Tensor, offsets: Offsets) -> Tensor:
        out = self.zeros(len(x), matrices.shape[2])
        for matrix, (start, stop) in zip(matrices.numpy(), pairwise(offsets), strict=True):
            self._core.add_products(x.numpy()[start:stop].T, matrix, 1, False, out.numpy()[start:stop])
        return out

    def factor_blocks(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        r, lower = h.clone(memory_format=torch.contiguous_format), torch.empty(h.shape)
        return r, lower, torch.tensor([*map(self._core.factor_block, r.numpy(), lower.numpy())])

    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        matrices, places, rows = values.shape
        out = torch.empty((matrices, rows, type.row_bytes(places)), dtype=torch.uint8)
        for arrays in zip(*(x.numpy() for x in (values, *tables, out)), strict=True):
            self._core.round_span(writable(type), *arrays)
        return out
