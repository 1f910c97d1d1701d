"""GPTQ's algebra on a GPU. torch multiplies, and the CPU factors the small diagonal blocks."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Algebra, CpuAlgebra
from ggufsmith.kernels.gpu.encoder import GpuEncoder
from ggufsmith.kernels.gpu.ops import GpuOps

_BAND = 2048  # rows of a product at a time


class GpuAlgebra(Algebra):
    def __init__(self, ops: GpuOps, threads: int) -> None:
        self._ops, self._cpu = ops, CpuAlgebra(threads)
        self._encoder = GpuEncoder(ops) if ops.name == "cuda" else None

    def place(self, x: NDArray[Any]) -> Tensor:
        return self._ops.place(super().place(x))

    def add_products(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False) -> None:
        for start in range(0, len(c) if a.numel() and c.numel() else 0, _BAND):
            rows, columns = slice(start, start + _BAND), slice(start if upper else 0, None)
            c[rows, columns].add_(a[:, rows].T @ b[:, columns], alpha=factor)

    def factor_block(self, h: Tensor) -> tuple[Tensor, Tensor] | None:
        return self._cpu.factor_block(h.cpu())

    def round_span(
        self, type: BlockType, values: Tensor, column: Tensor, importance: Tensor, push: Tensor
    ) -> Tensor:
        """On Metal, and for a type in which the GPU has differed from it, the CPU rounds."""
        tables = [table.cpu() for table in (column, importance, push)]
        if self._encoder and self._encoder.trusts(type):
            rounded = values.clone()
            blocks = self._encoder.encode_with_feedback(type, rounded, column, importance, push).cpu()
            ends = [0, values.shape[1] - 1]
            if torch.equal(
                blocks[ends], self._cpu.round_span(type, values[:, ends].cpu().contiguous(), *tables)
            ):
                values.copy_(rounded)
                return blocks
            self._encoder.distrust(type)
        on_host = values.cpu()
        blocks = self._cpu.round_span(type, on_host, *tables)
        values.copy_(self._ops.place(on_host))
        return blocks
