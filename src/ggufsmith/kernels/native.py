"""The operations on the compiled CPU core."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import F16, BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels import _core
from ggufsmith.kernels.buffers import Buffers
from ggufsmith.kernels.codec import decode, instruction_set, readable
from ggufsmith.kernels.ops import Activation, Cache, Places, Recurrence, Route, Scoring, Weight
from ggufsmith.kernels.paging import Paged, paged_matmul


def _array(x: Tensor) -> NDArray[Any]:
    return x.contiguous().numpy()


def _optional(x: Tensor | None) -> NDArray[Any] | None:
    return None if x is None else _array(x)


def _aligned(size: int) -> Bytes:
    """From numpy and not torch, since numpy asks for huge pages."""
    spare = np.empty(size + 63, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]


@dataclass(frozen=True)
class _Weight(Weight):
    """With the core's arguments, which are too slow to make again for each token."""

    tables: _core.Type
    array: Bytes
    height: int
    packed: bool


class CpuOps:
    """With `round_activations`, a quantized weight meets int8 activations, as in llama.cpp."""

    name = "cpu"

    def __init__(self, threads: int, round_activations: bool, memory: float = math.inf) -> None:
        self._core = _core.Core(instruction_set(), threads)
        self.round_activations = round_activations
        self._empty = Buffers(memory / 32).empty

    def place(self, x: Tensor) -> Tensor:
        return x

    def free_memory(self) -> int | None:
        return None

    def load(self, layout: Layout, rows: Bytes, resident: bool = False) -> Weight:
        tables, array = readable(layout.type), rows.reshape(layout.matrices, -1, layout.row_bytes)
        height, packed = array.shape[1], resident and (self.round_activations or not layout.type.quantized)
        if packed:
            stored, array = array, _aligned(self.resident_bytes(layout)).reshape(layout.matrices, 1, -1)
            self._core.pack(tables, stored, layout.columns, array)
        return _Weight(layout.shape, layout.type, torch.from_numpy(array), tables, array, height, packed)

    def resident_bytes(self, layout: Layout) -> int:
        height = layout.rows // layout.matrices
        return layout.matrices * self._core.packed_bytes(readable(layout.type), height, layout.columns)

    def dequantize(self, weight: Weight, picks: Tensor | None = None) -> Tensor:
        assert isinstance(weight, _Weight)
        if weight.packed:
            raise ValueError("a resident weight serves only matmul")
        rows = weight.data.flatten(0, 1)
        return torch.from_numpy(decode(_array(rows if picks is None else rows[picks]), weight.type))

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        if isinstance(weight, Paged):
            return paged_matmul(self, weight, x, route)
        assert isinstance(weight, _Weight)
        inputs = _array(x)
        offsets, tokens = (None, None) if route is None else (_array(route.offsets), _optional(route.tokens))
        out = self._empty(len(inputs if tokens is None else tokens), weight.height)
        self._core.matmul(
            weight.tables, weight.array, weight.packed, inputs, offsets, tokens, self.round_activations, out
        )
        return torch.from_numpy(out)

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        out = self._empty(*x.shape)
        self._core.rms_norm(_array(x), _array(gain), epsilon, out)
        return torch.from_numpy(out)

    def center(self, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.center(_array(x), out)
        return torch.from_numpy(out)

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.activate(activation, _array(x), out)
        return torch.from_numpy(out)

    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        r, out, last = recurrence, self._empty(*recurrence.values.shape), _array(state).copy()
        q, k, v, steps = map(_array, (r.queries, r.keys, r.values, r.steps))
        self._core.scan(
            q, k, v, steps, _optional(r.strengths), _optional(r.paces), _array(r.rates), last, out
        )
        return torch.from_numpy(out), torch.from_numpy(last)

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.rope(_array(x), _array(turns), out)
        return torch.from_numpy(out)

    def new_cache(self, type: BlockType, sequences: int, heads: int, capacity: int, size: int) -> Cache:
        shape = sequences, heads, capacity, type.row_bytes(size)
        return Cache(type, size, torch.empty(shape, dtype=torch.uint8))

    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        if cache.type.quantized:
            stored = torch.empty((*x.shape[:3], cache.data.shape[3]), dtype=torch.uint8)
            self._core.cache_blocks(cache.type.id, _array(x.flatten(0, 2)), stored.flatten(0, 2).numpy())
        else:
            stored = (x.half() if cache.type == F16 else x).contiguous().view(torch.uint8)
        cache.data[:, :, start : start + x.shape[1]] = stored.transpose(1, 2)

    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, scoring: Scoring) -> Tensor:
        return self.attend(q, None, None, keys, values, [(slot, start) for slot in range(len(q))], scoring)

    def attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        keys: Cache,
        values: Cache,
        places: Places,
        scoring: Scoring,
    ) -> Tensor:
        out = self._empty(*q.shape[:3], values.size)
        self._core.attention(
            _array(q),
            _optional(k),
            _optional(v),
            keys.data.numpy(),
            values.data.numpy(),
            keys.type.id,
            places,
            scoring.scale,
            scoring.causal,
            scoring.window,
            scoring.softcap,
            _optional(scoring.slopes),
            _optional(scoring.sinks),
            _optional(scoring.mask),
            out,
        )
        return torch.from_numpy(out)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = self._empty(*gate.shape)
        self._core.swiglu(_array(gate), _array(up), out)
        return torch.from_numpy(out)

    def softmax(self, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._core.softmax(_array(x), out)
        return torch.from_numpy(out)

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        out = self._empty(len(picks), x.shape[1])
        self._core.mix(_array(x), _array(picks), _array(shares), out)
        return torch.from_numpy(out)

    def cumsum(self, x: Tensor) -> Tensor:
        return x.cumsum(1)

    def diagonal(self, x: Tensor) -> Tensor:
        return x.diag_embed()

    def add_squares(self, sums: Tensor, x: Tensor, route: Route | None = None) -> None:
        for total, (start, stop) in zip(
            sums, pairwise(route.offsets.tolist() if route else [0, len(x)]), strict=True
        ):
            if route and route.tokens is not None:
                self._core.add_squares(_array(x), _array(route.tokens[start:stop]), total.numpy())
            else:
                self._core.add_squares(_array(x[start:stop]), None, total.numpy())
