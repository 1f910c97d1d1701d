"""The operations on the compiled CPU core."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.inputs import Bytes
from ggufsmith.formats.blocks import F16, BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import decode, instruction_set, readable
from ggufsmith.kernels.ops import Cache, Curve, Recurrence, Route, Scoring, Weight, attend_in_turn


def _array(x: Tensor) -> NDArray[Any]:
    return x.contiguous().numpy()


def _optional(x: Tensor | None) -> NDArray[Any] | None:
    return None if x is None else _array(x)


def _empty(*shape: int) -> NDArray[np.float32]:
    return np.empty(shape, np.float32)


class CpuOps:
    """With `round_activations`, a quantized weight meets int8 activations, as in llama.cpp."""

    name = "cpu"

    def __init__(self, threads: int, round_activations: bool) -> None:
        self._core = _core.Core(instruction_set(), threads)
        self._round_activations = round_activations

    def place(self, x: Tensor) -> Tensor:
        return x

    def free_memory(self) -> int | None:
        return None

    def load(self, layout: Layout, rows: Bytes) -> Weight:
        return Weight(
            layout.shape, layout.type, torch.from_numpy(rows).view(layout.matrices, -1, layout.row_bytes)
        )

    def dequantize(self, weight: Weight, picks: Tensor | None = None) -> Tensor:
        rows = weight.data.flatten(0, 1)
        return torch.from_numpy(decode(_array(rows if picks is None else rows[picks]), weight.type))

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        offsets = np.array([0, len(x)]) if route is None else _array(route.offsets)
        tokens = None if route is None else _optional(route.tokens)
        out = _empty(offsets[-1], weight.data.shape[1])
        self._core.matmul(
            readable(weight.type),
            weight.data.numpy(),
            _array(x),
            offsets,
            tokens,
            self._round_activations,
            out,
        )
        return torch.from_numpy(out)

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        out = _empty(*x.shape)
        self._core.rms_norm(_array(x), _array(gain), epsilon, out)
        return torch.from_numpy(out)

    def center(self, x: Tensor) -> Tensor:
        out = _empty(*x.shape)
        self._core.center(_array(x), out)
        return torch.from_numpy(out)

    def curve(self, curve: Curve, x: Tensor) -> Tensor:
        out = _empty(*x.shape)
        self._core.curve(curve, _array(x), out)
        return torch.from_numpy(out)

    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        r, out, last = recurrence, _empty(*recurrence.values.shape), _array(state).copy()
        q, k, v, steps = map(_array, (r.queries, r.keys, r.values, r.steps))
        self._core.scan(q, k, v, steps, _optional(r.strengths), _array(r.rates), last, out)
        return torch.from_numpy(out), torch.from_numpy(last)

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        out = _empty(*x.shape)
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
        out = _empty(*q.shape[:3], values.size)
        self._core.attention(
            _array(q),
            keys.data.numpy(),
            values.data.numpy(),
            keys.type.id,
            start,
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

    attend = attend_in_turn

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = _empty(*gate.shape)
        self._core.swiglu(_array(gate), _array(up), out)
        return torch.from_numpy(out)

    def softmax(self, x: Tensor) -> Tensor:
        out = _empty(*x.shape)
        self._core.softmax(_array(x), out)
        return torch.from_numpy(out)

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        out = _empty(len(picks), x.shape[1])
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
