"""The linear algebra of Hessians and GPTQ, in torch. cpu_algebra.py and gpu/algebra.py override parts of it.

Tensors are float32 stacks, [matrices, ...]. No matrix of a stack changes another's result, and a whole stack
takes as many launches as one matrix.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import instruction_set, writable
from ggufsmith.kernels.devices import Device

SPAN = 256  # the most columns that are rounded in one call
_BAND = 2048  # rows of a product that are computed at a time

# Rows offsets[m] to offsets[m + 1] belong to matrix m of a stack.
Offsets = Sequence[int]


class Algebra:
    """Blocks are encoded on the CPU, with that many `threads`."""

    def __init__(self, device: Device, threads: int) -> None:
        self._device = device
        self._core = _core.Core(instruction_set(), threads)
        self._on_device = device.to_device(torch.zeros(1))

    def from_numpy(self, x: NDArray[Any]) -> Tensor:
        """An array as a tensor on the device."""
        return self._device.to_device(torch.from_numpy(x))

    def zeros(self, *shape: int) -> Tensor:
        return self._on_device.new_zeros(shape)

    def transposed(self, x: Tensor) -> Tensor:
        """A contiguous copy of each matrix's transpose."""
        return x.mT.clone(memory_format=torch.contiguous_format)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """a' b"""
        c = self.zeros(len(a), a.shape[2], b.shape[2])
        self.add_products(c, a, b)
        return c

    def add_products(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False) -> None:
        """c += factor * a' b. With `upper`, only c's upper triangle need be right afterwards."""
        if not (a.numel() and c.numel()):
            return
        for start in range(0, c.shape[1], _BAND):
            rows = slice(start, start + _BAND)
            columns = slice(start if upper else 0, None)
            c[:, rows, columns].add_(a[:, :, rows].mT @ b[:, :, columns], alpha=factor)

    def _padded(self, x: Tensor, offsets: Offsets) -> tuple[Tensor, Tensor]:
        """x's rows as [matrices, most rows, columns], padded with zeros, and each row's index there."""
        counts = np.diff(offsets)
        indices = self.from_numpy(np.flatnonzero(np.arange(counts.max()) < counts[:, None]))
        padded = x.new_zeros((len(counts), int(counts.max()), x.shape[1]))
        padded.view(-1, x.shape[1]).index_copy_(0, indices, x)
        return padded, indices

    def add_grouped(self, c: Tensor, a: Tensor, b: Tensor, offsets: Offsets, upper: bool = False) -> None:
        """c += a' b for a and b of [rows, columns], where each matrix of c takes its own rows."""
        left, _ = self._padded(a, offsets)
        right = left if b is a else self._padded(b, offsets)[0]
        self.add_products(c, left, right, upper=upper)

    def add_moments(self, c: Tensor, x: Tensor, offsets: Offsets) -> None:
        """Adds the upper triangle of x' x, where x may be rounded as far as a damped Hessian allows."""
        self.add_grouped(c, x, x, offsets, upper=True)

    def grouped_product(self, x: Tensor, matrices: Tensor, offsets: Offsets) -> Tensor:
        """Each row of x [rows, inputs] times its own of matrices [matrices, inputs, outputs]."""
        padded, indices = self._padded(x, offsets)
        return (padded @ matrices).flatten(0, 1).index_select(0, indices)

    def factor_blocks(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The Cholesky factors of h [matrices, size, size], of which only the upper triangles are read.

        Gives the upper triangular R whose R' R is h, the inverse of R', and whether each matrix has such an
        R.
        """
        if self._device.name == "mps":  # whose Cholesky factorization cannot report a failure
            r, lower, is_definite = map(self._device.to_device, self._factor_on_host(h.cpu()))
            return r, lower, is_definite
        r, faults = torch.linalg.cholesky_ex(h.triu() + h.triu(1).mT, upper=True)
        identity = h.new_ones(h.shape[:2]).diag_embed()
        lower = torch.linalg.solve_triangular(r.mT, identity, upper=False).contiguous()
        return r, lower, (faults == 0) & lower.isfinite().flatten(1).all(1)

    def _factor_on_host(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        r = h.clone(memory_format=torch.contiguous_format)
        lower = torch.empty(h.shape)
        is_definite = torch.tensor([*map(self._core.factor_block, r.numpy(), lower.numpy())])
        return r, lower, is_definite

    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        """Rounds values [matrices, columns, rows] in place, and gives the blocks [matrices, rows, row_bytes].

        The tables are those of encoders/feedback.h. With `check`, a GPU's kernel is compared with the CPU's.
        """
        on_host = values.cpu()
        blocks = self._round_on_host(type, on_host, *(table.cpu() for table in tables))
        if on_host is not values:
            values.copy_(self._device.to_device(on_host))
        return self._device.to_device(blocks)

    def _round_on_host(self, type: BlockType, values: Tensor, *tables: Tensor) -> Tensor:
        matrices, columns, rows = values.shape
        blocks = torch.empty((matrices, rows, type.row_bytes(columns)), dtype=torch.uint8)
        for arrays in zip(*(x.numpy() for x in (values, *tables, blocks)), strict=True):
            self._core.round_span(writable(type), *arrays)
        return blocks
