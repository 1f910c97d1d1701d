"""CUDA's override of the linear algebra: GPTQ's blocks are encoded on the GPU."""

import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.gpu.encoder import GpuEncoder


class CudaAlgebra(Algebra):
    def __init__(self, encoder: GpuEncoder, threads: int) -> None:
        super().__init__(encoder.device, threads)
        self._encoder = encoder

    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        """The CPU takes over a type in which the GPU has differed from it."""
        if self._encoder.trusts(type):
            rounded = values.clone()
            blocks = self._encoder.encode_with_feedback(type, rounded, *tables)
            if not check or self._agrees(type, values, tables, blocks):
                values.copy_(rounded)
                return blocks
            self._encoder.distrust(type)
        return super().round_span(type, values, *tables)

    def _agrees(self, type: BlockType, values: Tensor, tables: tuple[Tensor, ...], blocks: Tensor) -> bool:
        """Whether the CPU gives the same blocks for the outer rows of the first and last matrices."""
        ends = [0, -1]
        sample = values[ends][:, :, ends].cpu().contiguous()
        expected = self._round_on_host(type, sample, *(table[ends].cpu() for table in tables))
        return torch.equal(blocks[ends][:, ends].cpu(), expected)
