"""Rounds weights on a CUDA device, to the same bytes as the CPU."""

import math

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.base.progress import log
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels import codec
from ggufsmith.kernels.codebooks import search_program
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.ops import GpuOps

GPU_TILE = 1 << 25  # weights: a thread rounds 256 of them, and a large card has 100,000 threads


class GpuEncoder:
    def __init__(self, ops: GpuOps) -> None:
        self._ops = ops
        self._searches: dict[BlockType, Tensor | None] = {}
        self._distrusted: set[BlockType] = set()

    def trusts(self, type: BlockType) -> bool:
        return type not in self._distrusted

    def distrust(self, type: BlockType) -> None:
        self._distrusted.add(type)
        log.warning(f"the GPU rounded {type} differently from the CPU, which now rounds that type")

    def _tables(self, type: BlockType) -> tuple[Tensor, Tensor | None]:
        if type not in self._searches:
            search = torch.from_numpy(search_program(type))
            self._searches[type] = self._ops.place(search) if len(search) else None
        return self._ops.book(type), self._searches[type]

    def encode_with_feedback(self, type: BlockType, values: Tensor, *tables: Tensor) -> Tensor:
        """As Algebra.round_span."""
        (matrices, places, rows), program = values.shape, programs.feedback(type)
        out = values.new_empty((matrices, rows, type.row_bytes(places)), dtype=torch.uint8)
        grid = rows, matrices, 1
        self._ops.device.launch(
            program, "feedback", grid, values, *self._tables(type), *tables, out, places, rows
        )
        return out

    def encode(self, values: Tensor, type: BlockType, importance: Tensor | None) -> Tensor:
        """[rows, columns] of floats on the device, to rows of a quantized type there."""
        ops, program = self._ops, programs.encode(type)
        blocks, columns = values.numel() // type.size, values.shape[1]
        out = values.new_empty((len(values), type.row_bytes(columns)), dtype=torch.uint8)
        ops.device.launch(
            program,
            "encode",
            (programs.pieces(blocks, program.threads), 1, 1),
            *(values, *self._tables(type), importance, out),
            *(blocks, columns, int(importance is not None)),
        )
        return out

    def transcode(
        self, rows: Bytes, source: BlockType, target: BlockType, importance: Floats | None = None
    ) -> tuple[Bytes, float]:
        """As codec.transcode. A wrong block would go unnoticed until someone used the file, so the CPU
        rounds the first and last rows too, and takes over a type in which they differ."""
        if not target.quantized or not self.trusts(target):
            return codec.transcode(rows, source, target, importance)
        ops, layout = self._ops, Layout((len(rows), rows.shape[1] // source.bytes * source.size), source)
        values = ops.dequantize(ops.load(layout, rows))
        weights = None if importance is None else ops.place(torch.tensor(importance))
        rounded, peak = self.encode(values, target, weights).cpu().numpy(), float(values.abs().max())
        ends = [0, len(rows) - 1]
        if not math.isfinite(peak) or np.array_equal(
            rounded[ends], codec.transcode(rows[ends], source, target, importance)[0]
        ):
            return rounded, peak
        self.distrust(target)
        return codec.transcode(rows, source, target, importance)
