"""The compiled CPU core's overrides of the backend. They give the same bits on every CPU."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.memory import UNLIMITED, MemoryBudget
from ggufsmith.formats.blocks import F32, BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels import _core
from ggufsmith.kernels.buffers import Buffers
from ggufsmith.kernels.codec import instruction_set, readable
from ggufsmith.kernels.cpu_algebra import CpuAlgebra
from ggufsmith.kernels.operands import (
    Activation,
    AttentionParams,
    Cache,
    Recurrence,
    Route,
    SlotStarts,
    Weight,
)
from ggufsmith.kernels.ops import Ops, dequantize_on_host, override

_BYTES_IN_CACHE = 1 << 19  # of a tile that one thread takes
_LEAST_SHARED_ROWS = 64  # below which torch adds sooner than the threads would


def _array(x: Tensor) -> NDArray[Any]:
    return x.contiguous().numpy()


def _optional(x: Tensor | None) -> NDArray[Any] | None:
    return None if x is None else _array(x)


def _aligned(size: int) -> Bytes:
    """Bytes at a multiple of 64. They are from numpy and not torch, since numpy asks for huge pages."""
    spare = np.empty(size + 63, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]


@dataclass(frozen=True)
class _CoreWeight(Weight):
    """A weight with the core's arguments, which are too slow to make again for each token."""

    tables: _core.Type
    array: Bytes
    height: int
    packed: bool


class CpuOps(Ops):
    def __init__(self, threads: int, round_activations: bool, memory: MemoryBudget = UNLIMITED) -> None:
        super().__init__(round_activations=round_activations, threads=threads, memory=memory)
        self.algebra = CpuAlgebra(threads)
        self._core = _core.Core(instruction_set(), threads)
        self._empty = Buffers(memory.spare_buffers).empty

    def for_autograd(self) -> "CpuOps":
        from ggufsmith.kernels.cpu_autograd import CpuAutogradOps

        return CpuAutogradOps(self)

    @override
    def dequantize(self, blocks: Tensor, type: BlockType) -> Tensor:
        rows = blocks.flatten(0, -2).contiguous().numpy()
        columns = rows.shape[1] // type.bytes * type.size
        out = self._empty(len(rows), columns)

        def decode_tile(bounds: tuple[int, int]) -> None:
            tile = slice(*bounds)
            self._core.decode(readable(type), rows[tile], out[tile])

        self.algebra.map(decode_tile, Layout(out.shape, type).tiles() if len(rows) else [])
        return torch.from_numpy(out).view(*blocks.shape[:-1], columns)

    @override
    def amax(self, blocks: Tensor, type: BlockType) -> Tensor:
        columns = blocks.shape[1] // type.bytes * type.size
        return torch.tensor(self._core.amax(readable(type), blocks.numpy(), columns))

    @override
    def squared_norms(self, blocks: Tensor, type: BlockType) -> Tensor:
        def of_tile(rows: Tensor) -> Tensor:
            if type == F32:  # activations, which need no decoding
                return rows.view(torch.float32).square().sum(1)
            return dequantize_on_host(rows, type).square_().sum(1)

        rows_in_cache = max(1, _BYTES_IN_CACHE // blocks.shape[1])
        return torch.cat(self.algebra.map(of_tile, torch.split(blocks, rows_in_cache)))

    def load(self, layout: Layout, rows: Bytes | Tensor, resident: bool = False) -> Weight:
        """Keeps the stored blocks, or packs those of a resident weight. Both give the same bits."""
        tables = readable(layout.type)
        array = np.asarray(rows).reshape(layout.matrices, -1, layout.row_bytes)
        height = array.shape[1]
        packs = (
            resident and not self.keeps_gradients and (self.round_activations or not layout.type.quantized)
        )
        if packs:
            packed = _aligned(self.resident_bytes(layout)).reshape(layout.matrices, 1, -1)
            self._core.pack(tables, array, layout.columns, packed)
            array = packed
        return _CoreWeight(layout.shape, layout.type, torch.from_numpy(array), tables, array, height, packs)

    def resident_bytes(self, layout: Layout) -> int:
        height = layout.rows // layout.matrices
        return layout.matrices * self._core.packed_bytes(readable(layout.type), height, layout.columns)

    @override
    def multiply(self, weight: Weight, x: Tensor, route: Route | None) -> Tensor:
        assert isinstance(weight, _CoreWeight)
        inputs = _array(x)
        offsets = _array(route.offsets) if route else None
        input_rows = _optional(route.input_rows) if route else None
        out = self._empty(len(inputs if input_rows is None else input_rows), weight.height)
        self._core.matmul(
            weight.tables,
            weight.array,
            weight.packed,
            inputs,
            offsets,
            input_rows,
            self.round_activations,
            out,
        )
        return torch.from_numpy(out)

    @override
    def rope(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.rope(_array(x), _array(cos_sin), out)
        return torch.from_numpy(out)

    @override
    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        if not cache.type.quantized:
            super().store(cache, x, start)
            return
        cells = torch.empty((*x.shape[:3], cache.data.shape[3]), dtype=torch.uint8)
        self._core.cache_blocks(cache.type.id, _array(x.flatten(0, 2)), cells.flatten(0, 2).numpy())
        cache.data[:, :, start : start + x.shape[1]] = cells.transpose(1, 2)

    @override
    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, params: AttentionParams) -> Tensor:
        return self._attend(q, None, None, keys, values, [(slot, start) for slot in range(len(q))], params)

    @override
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: Cache,
        values: Cache,
        starts: SlotStarts,
        params: AttentionParams,
    ) -> Tensor:
        return self._attend(q, k, v, keys, values, starts, params)

    def _attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        keys: Cache,
        values: Cache,
        starts: SlotStarts,
        params: AttentionParams,
    ) -> Tensor:
        """One call of the core stores any new keys and values, and attends, for all sequences."""
        out = self._empty(*q.shape[:3], values.size)
        self._core.attention(
            _array(q),
            _optional(k),
            _optional(v),
            keys.data.numpy(),
            values.data.numpy(),
            keys.type.id,
            starts,
            params.scale,
            params.causal,
            params.window,
            params.softcap,
            _optional(params.slopes),
            _optional(params.sinks),
            _optional(params.mask),
            out,
        )
        return torch.from_numpy(out)

    @override
    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        out = self._empty(*recurrence.values.shape)
        last_state = _array(state).copy()
        self._core.scan(
            _array(recurrence.queries),
            _array(recurrence.keys),
            _array(recurrence.values),
            _array(recurrence.dt),
            _optional(recurrence.beta),
            _optional(recurrence.g),
            _array(recurrence.A),
            last_state,
            out,
        )
        return torch.from_numpy(out), torch.from_numpy(last_state)

    @override
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape != y.shape or len(x) < _LEAST_SHARED_ROWS:
            return x + y
        out = self._empty(*x.shape)
        self._core.add(_array(x), _array(y), 1, out)
        return torch.from_numpy(out)

    @override
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = self._empty(*x.shape)
        self._core.rms_norm(_array(x), _array(weight), epsilon, out)
        return torch.from_numpy(out)

    @override
    def center(self, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.center(_array(x), out)
        return torch.from_numpy(out)

    @override
    def hadamard(self, x: Tensor, scales: Tensor, block_size: int) -> Tensor:
        out = self._empty(*x.shape)
        self._core.hadamard(_array(x), _array(scales), block_size, out)
        return torch.from_numpy(out)

    @override
    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.activate(activation, _array(x), out)
        return torch.from_numpy(out)

    @override
    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = self._empty(*gate.shape)
        self._core.swiglu(_array(gate), _array(up), out)
        return torch.from_numpy(out)

    @override
    def softmax(self, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.softmax(_array(x), out)
        return torch.from_numpy(out)

    @override
    def softmax_statistics(self, logits: Tensor, others: Tensor | None) -> Tensor:
        out = self._empty(len(logits), 4)
        self._core.softmax_statistics(_array(logits), _optional(others), out)
        return torch.from_numpy(out)

    @override
    def gather_sum(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        out = self._empty(len(indices), x.shape[1])
        self._core.mix(_array(x), _array(indices), _array(weights), out)
        return torch.from_numpy(out)

    @override
    def add_squares(self, sums: Tensor, x: Tensor, route: Route | None = None) -> None:
        offsets = route.offsets.tolist() if route else [0, len(x)]
        for total, (start, stop) in zip(sums, pairwise(offsets), strict=True):
            if route and route.input_rows is not None:
                self._core.add_squares(_array(x), _array(route.input_rows[start:stop]), total.numpy())
            else:
                self._core.add_squares(_array(x[start:stop]), None, total.numpy())
