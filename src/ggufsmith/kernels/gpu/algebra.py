"""GPTQ's algebra on a GPU. A whole stack takes as many launches as one matrix."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Algebra, CpuAlgebra, Offsets
from ggufsmith.kernels.gpu.encoder import GpuEncoder
from ggufsmith.kernels.gpu.ops import GpuOps

_BAND = 2048  # rows of a product at a time


class GpuAlgebra(Algebra):
    """On Metal, the CPU factors and rounds."""

    def __init__(self, ops: GpuOps, threads: int) -> None:
        self._ops, self._cpu = ops, CpuAlgebra(threads)
        self._encoder = GpuEncoder(ops) if ops.name == "cuda" else None
        self._like = ops.place(torch.zeros(1))

    def place(self, x: NDArray[Any]) -> Tensor:
        return self._ops.place(super().place(x))

    def zeros(self, *shape: int) -> Tensor:
        return self._like.new_zeros(shape)

    def add_products(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False) -> None:
        for start in range(0, c.shape[1] if a.numel() and c.numel() else 0, _BAND):
            rows, columns = slice(start, start + _BAND), slice(start if upper else 0, None)
            c[:, rows, columns].add_(a[:, :, rows].mT @ b[:, :, columns], alpha=factor)

    def _padded(self, x: Tensor, offsets: Offsets) -> tuple[Tensor, Tensor]:
        """Each matrix's rows, with zeros up to the most that any has; and where the rows went in that."""
        counts = np.diff(offsets)
        places = self.place(np.flatnonzero(np.arange(counts.max()) < counts[:, None]))
        padded = x.new_zeros((len(counts), int(counts.max()), x.shape[1]))
        padded.view(-1, x.shape[1]).index_copy_(0, places, x)
        return padded, places

    def add_grouped(self, c: Tensor, a: Tensor, b: Tensor, offsets: Offsets, upper: bool = False) -> None:
        left = self._padded(a, offsets)[0]
        self.add_products(c, left, left if b is a else self._padded(b, offsets)[0], upper=upper)

    def grouped_product(self, x: Tensor, matrices: Tensor, offsets: Offsets) -> Tensor:
        padded, places = self._padded(x, offsets)
        return (padded @ matrices).flatten(0, 1).index_select(0, places)

    def factor_blocks(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self._encoder:
            r, lower, sound = map(self._ops.place, self._cpu.factor_blocks(h.cpu()))
            return r, lower, sound
        r, faults = torch.linalg.cholesky_ex(h.triu() + h.triu(1).mT, upper=True)
        identity = self._ops.diagonal(h.new_ones(h.shape[:2]))
        lower = torch.linalg.solve_triangular(r.mT, identity, upper=False).contiguous()
        return r, lower, (faults == 0) & lower.isfinite().flatten(1).all(1)

    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        """The CPU takes over a type in which the GPU has differed from it."""
        if self._encoder and self._encoder.trusts(type):
            rounded = values.clone()
            blocks = self._encoder.encode_with_feedback(type, rounded, *tables)
            if not check or self._agrees(type, values, tables, blocks):
                values.copy_(rounded)
                return blocks
            self._encoder.distrust(type)
        on_host = values.cpu()
        blocks = self._cpu.round_span(type, on_host, *(table.cpu() for table in tables))
        values.copy_(self._ops.place(on_host))
        return self._ops.place(blocks)

    def _agrees(self, type: BlockType, values: Tensor, tables: tuple[Tensor, ...], blocks: Tensor) -> bool:
        """On the first and last rows of the first and last matrices."""
        ends = [0, -1]
        sample = values[ends][:, :, ends].cpu().contiguous()
        expected = self._cpu.round_span(type, sample, *(table[ends].cpu() for table in tables))
        return torch.equal(blocks[ends][:, ends].cpu(), expected)
