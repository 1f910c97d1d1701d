"""The operations on a GPU. Weights and caches stay in their stored types there."""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codebooks import codebook
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.attention import attention
from ggufsmith.kernels.gpu.device import Argument, Device
from ggufsmith.kernels.gpu.matmul import matmul
from ggufsmith.kernels.ops import (
    Activation,
    Cache,
    Recurrence,
    Route,
    Scoring,
    Weight,
    activation_run,
    attend_in_turn,
)
from ggufsmith.kernels.paging import Paged, paged_matmul


def _require(holds: bool) -> None:
    """The kernels check no size, and a GPU does not always notice an overrun."""
    if not holds:
        raise ValueError("shapes disagree")


class GpuOps:
    """With `round_activations`, a quantized weight meets int8 activations, as on the CPU."""

    def __init__(self, device: Device, round_activations: bool) -> None:
        self.device, self.name = device, device.name
        self.round_activations = round_activations
        self._books: dict[BlockType, Tensor] = {}
        self._like = device.place(torch.zeros(1, dtype=torch.uint8))

    def place(self, x: Tensor) -> Tensor:
        return self.device.place(x)

    def free_memory(self) -> int | None:
        return self.device.free_memory()

    def book(self, type: BlockType) -> Tensor:
        if type not in self._books:
            self._books[type] = (
                self.place(torch.from_numpy(codebook(type))) if codebook(type).size else self._like
            )
        return self._books[type]

    def load(self, layout: Layout, rows: Bytes, resident: bool = False) -> Weight:
        if short := -layout.columns % 32:
            rows = np.pad(rows, ((0, 0), (0, layout.type.row_bytes(short))))
        data = torch.from_numpy(rows).view(layout.matrices, -1, rows.shape[1])
        return Weight(layout.shape, layout.type, self.place(data))

    def resident_bytes(self, layout: Layout) -> int:
        return layout.bytes

    def dequantize(self, weight: Weight, picks: Tensor | None = None) -> Tensor:
        count, columns = weight.rows if picks is None else len(picks), programs.padded(weight.columns, 32)
        out = self._like.new_empty((count, columns), dtype=torch.float32)
        picks = None if picks is None else picks.contiguous()
        arguments = weight.data, self.book(weight.type), picks, out, columns, int(picks is not None)
        self.device.launch(programs.dequantize(weight.type), "dequantize", (count, 1, 1), *arguments)
        return out[:, : weight.columns].contiguous()

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        if isinstance(weight, Paged):
            return paged_matmul(self, weight, x, route)
        _require(x.shape[1] == weight.columns and weight.matrices == (len(route.offsets) - 1 if route else 1))
        run = activation_run(weight.type) if self.round_activations else 0
        return matmul(self.device, weight, self.book(weight.type), x.contiguous(), route, run)

    def new_cache(self, type: BlockType, sequences: int, heads: int, capacity: int, size: int) -> Cache:
        return Cache(type, size, self._like.new_empty((sequences, heads, capacity, type.row_bytes(size))))

    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        sequences, tokens, heads, size = x.shape
        _require(cache.holds(sequences, heads, start + tokens) and size == cache.size)
        arguments = x.contiguous(), cache.data, tokens, heads, size, cache.data.shape[2], start
        self.device.launch(programs.store(cache.type), "store", (sequences * tokens, 1, 1), *arguments)

    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, scoring: Scoring) -> Tensor:
        sequences, tokens, heads, size = q.shape
        kv_heads, mask = keys.data.shape[1], scoring.mask
        _require(
            keys.holds(sequences, kv_heads, start + tokens) and size == keys.size and heads % kv_heads == 0
        )
        _require(values.data.shape[:3] == keys.data.shape[:3] and values.type == keys.type)
        _require(all(x is None or len(x) == heads for x in (scoring.slopes, scoring.sinks)))
        _require(mask is None or (len(mask) in (1, sequences) and mask.shape[1:] == (tokens, start + tokens)))
        return attention(self.device, q.contiguous(), keys, values, start, scoring)

    def _by_rows(self, kernel: str, rows: int, columns: int, inputs: list[Tensor], *rest: Argument) -> Tensor:
        out, buffers = inputs[0].new_empty((rows, columns)), [x.contiguous() for x in inputs]
        self.device.launch(programs.ROWS, kernel, (rows, 1, 1), *buffers, out, columns, *rest)
        return out

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        _require(len(gain) == x.shape[1])
        return self._by_rows("rms_norm", len(x), x.shape[1], [x, gain], float(epsilon))

    def center(self, x: Tensor) -> Tensor:
        return self._by_rows("center", len(x), x.shape[1], [x])

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        return self._by_rows("activate", len(x), x.shape[1], [x], int(activation))

    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        r = recurrence
        (sequences, tokens, heads, head_dim), (groups, size) = r.values.shape, r.keys.shape[2:]
        _require(r.queries.shape == r.keys.shape == (sequences, tokens, groups, size) and heads % groups == 0)
        _require(all(x is None or x.shape == r.values.shape[:3] for x in (r.steps, r.strengths)))
        _require(r.paces is None or r.paces.shape == r.keys.shape)
        _require(r.rates.shape in ((heads, 1), (heads, size)) and state.shape == r.state_shape)
        out, last = state.new_empty(r.values.shape), state.contiguous().clone()
        given = r.queries, r.keys, r.values, r.steps, r.strengths, r.paces, r.rates
        self.device.launch(
            programs.SCAN,
            "scan",
            (programs.pieces(heads * head_dim, programs.SCAN.threads), sequences, 1),
            *(x if x is None else x.contiguous() for x in given),
            *(last, out, tokens, groups, heads, head_dim, size, r.rates.shape[1]),
            *(int(x is not None) for x in (r.strengths, r.paces)),
        )
        return out, last

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        sequences, tokens, heads, size = x.shape
        _require(turns.shape == (tokens, size / 2, 2))
        return self._by_rows("rope", sequences * tokens, heads * size, [x, turns], tokens, size).view(x.shape)

    attend = attend_in_turn

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        _require(gate.shape == up.shape)
        return self._by_rows("swiglu", len(gate), gate.shape[1], [gate, up])

    def softmax(self, x: Tensor) -> Tensor:
        return self._by_rows("softmax", len(x), x.shape[1], [x])

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        _require(picks.shape == shares.shape)
        return self._by_rows("mix", len(picks), x.shape[1], [x, picks, shares], picks.shape[1])

    def cumsum(self, x: Tensor) -> Tensor:
        return self._by_rows("cumsum", len(x), x.shape[1], [x])

    def diagonal(self, x: Tensor) -> Tensor:
        return self._by_rows("diagonal", x.numel(), x.shape[1], [x]).view(*x.shape, -1)

    def add_squares(self, sums: Tensor, x: Tensor, route: Route | None = None) -> None:
        offsets, sources = (route.offsets, route.tokens) if route else (None, None)
        _require(sums.is_contiguous() and sums.shape == (len(route.offsets) - 1 if route else 1, x.shape[1]))
        self.device.launch(
            programs.ROWS,
            "add_squares",
            (programs.pieces(x.shape[1], 32), len(sums), 1),
            *(x.contiguous(), offsets, None if sources is None else sources.contiguous(), sums),
            *(x.shape[1], len(x), len(sums) if route else 0, int(sources is not None)),
        )
