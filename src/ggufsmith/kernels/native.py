"""The operations on the compiled CPU core."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.inputs import Bytes
from ggufsmith.formats.blocks import F16, F32
from ggufsmith.formats.source import Layout
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import instruction_set, readable
from ggufsmith.kernels.ops import Route, Weight


def _array(x: Tensor) -> NDArray[Any]:
    return x.contiguous().numpy()


def _empty(*shape: int) -> NDArray[np.float32]:
    return np.empty(shape, np.float32)


class CpuOps:
    """With `round_activations`, a quantized weight meets int8 activations, as in llama.cpp."""

    def __init__(self, threads: int, round_activations: bool) -> None:
        self._core = _core.Core(instruction_set(), threads)
        self._round_activations = round_activations

    def load(self, layout: Layout, rows: Bytes) -> Weight:
        return Weight(
            layout.shape, layout.type, torch.from_numpy(rows).view(layout.matrices, -1, layout.row_bytes)
        )

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        offsets = np.array([0, len(x)]) if route is None else _array(route.offsets)
        tokens = None if route is None or route.tokens is None else _array(route.tokens)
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

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        out = _empty(*x.shape)
        self._core.rope(_array(x), _array(turns), out)
        return torch.from_numpy(out)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, start: int, scale: float) -> Tensor:
        out = _empty(*q.shape[:3], v.shape[3])
        type = F16 if k.dtype == torch.float16 else F32
        self._core.attention(
            _array(q), _array(k).view(np.uint8), _array(v).view(np.uint8), type.id, start, scale, out
        )
        return torch.from_numpy(out)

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

    def add_squares(self, sums: Tensor, x: Tensor, rows: Tensor | None = None) -> None:
        self._core.add_squares(_array(x), None if rows is None else _array(rows), sums.numpy())
