"""The compiled core's overrides of the linear algebra.

Unlike a BLAS, they give the same bits on every CPU.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ggufsmith.kernels.algebra import Algebra, Offsets
from ggufsmith.kernels.devices import HOST

_ROWS_IN_CACHE = 16


class CpuAlgebra(Algebra):
    def __init__(self, threads: int) -> None:
        super().__init__(HOST, threads)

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
        return self._factor_on_host(h)
