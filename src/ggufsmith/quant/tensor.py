"""What a method of rounding returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType

if TYPE_CHECKING:  # rounding to nearest needs no torch
    from torch import Tensor

    from ggufsmith.kernels.ops import Ops


@dataclass(frozen=True)
class QuantizedTensor:
    """The same rows of each matrix in a stack, as a file's bytes. rows: [matrices, rows, row_bytes]."""

    type: BlockType
    rows: Bytes

    def dequantize(self, ops: Ops) -> Tensor:
        """[matrices, rows, columns], as floats on the device."""
        import torch

        return ops.dequantize(torch.from_numpy(self.rows), self.type)
