"""Encodes blocks on a CUDA device, to the same bytes as the CPU."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.base.progress import log
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels import codec
from ggufsmith.kernels.codebooks import warp_search_table
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.device import KernelDevice

GPU_TILE = 1 << 25  # weights


class GpuEncoder:
    """`dequantize` is the backend's, for the rows that are to be encoded."""

    def __init__(self, device: KernelDevice, dequantize: Callable[[Tensor, BlockType], Tensor]) -> None:
        self.device = device
        self._dequantize = dequantize
        self._searches: dict[BlockType, Tensor | None] = {}
        self._distrusted: set[BlockType] = set()

    def trusts(self, type: BlockType) -> bool:
        return type not in self._distrusted

    def confirm(self, type: BlockType, on_gpu: Bytes, on_cpu: Bytes) -> bool:
        """Whether the GPU has made the CPU's blocks. If not, the CPU takes that type over."""
        agrees = np.array_equal(on_gpu, on_cpu)
        if not agrees and self.trusts(type):
            self._distrusted.add(type)
            log.warning(f"the GPU rounded {type} differently from the CPU, which now rounds that type")
        return agrees

    def _tables(self, type: BlockType) -> tuple[Tensor, Tensor | None]:
        """A type's codebook, and the table by which a warp searches it."""
        if type not in self._searches:
            search = torch.from_numpy(warp_search_table(type))
            self._searches[type] = self.device.to_device(search) if len(search) else None
        return self.device.codebook(type), self._searches[type]

    def encode_with_feedback(self, type: BlockType, values: Tensor, *tables: Tensor) -> Tensor:
        """As `Algebra.round_span`."""
        matrices, columns, rows = values.shape
        out = values.new_empty((matrices, rows, type.row_bytes(columns)), dtype=torch.uint8)
        arguments = values, *self._tables(type), *tables, out, columns, rows
        self.device.launch(programs.feedback(type), "feedback", (rows, matrices, 1), *arguments)
        return out

    def encode(self, values: Tensor, type: BlockType, importance: Tensor | None) -> Tensor:
        """Floats [rows, columns] as blocks [rows, row_bytes], both on the device."""
        program = programs.encode(type)
        blocks = values.numel() // type.size
        columns = values.shape[1]
        out = values.new_empty((len(values), type.row_bytes(columns)), dtype=torch.uint8)
        self.device.launch(
            program,
            "encode",
            (cdiv(blocks, program["BLOCKS"]), 1, 1),
            *(values, *self._tables(type), importance, out),
            *(blocks, columns, int(importance is not None)),
        )
        return out

    def round_trip(self, values: Tensor, type: BlockType, importance: Tensor) -> Tensor:
        """Floats [rows, columns] as they are after rounding to nearest."""
        blocks = self.encode(values, type, importance)
        # With a row for each block, the whole GPU takes part even if the values are one long row.
        return self._dequantize(blocks.view(-1, type.bytes), type).view(values.shape)

    def transcode(
        self, rows: Bytes, source: BlockType, target: BlockType, importance: Floats | None = None
    ) -> tuple[Bytes, float]:
        """As `codec.transcode`.

        A wrong block would go unnoticed until someone used the file. So the CPU rounds the first and last
        rows too, and takes over a type in which they differ.
        """
        if not target.quantized or not self.trusts(target):
            return codec.transcode(rows, source, target, importance)
        values = self._dequantize(torch.from_numpy(rows), source)
        importance_there = None if importance is None else self.device.to_device(torch.tensor(importance))
        blocks = self.device.download(self.encode(values, target, importance_there))
        amax = float(self.device.download(values.abs().amax()).result())
        rounded = blocks.array()
        if not math.isfinite(amax):
            return rounded, amax
        ends = [0, len(rows) - 1]
        expected, _ = codec.transcode(rows[ends], source, target, importance)
        if self.confirm(target, rounded[ends], expected):
            return rounded, amax
        return codec.transcode(rows, source, target, importance)
