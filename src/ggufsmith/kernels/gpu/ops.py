"""Our CUDA and Metal kernels, as overrides of the backend.

Quantized weights and stacks of experts stay as they are stored. Other float weights go to the vendor's BLAS.
So does a quantized matrix, and attention goes to SDPA, from the token counts at which those are faster.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.memory import UNLIMITED, MemoryBudget
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.checks import NO_CROSSOVERS, Crossovers
from ggufsmith.kernels.codec import Encoder
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.algebra import CudaAlgebra
from ggufsmith.kernels.gpu.attention import attention, store, suits_sdpa
from ggufsmith.kernels.gpu.device import Argument, KernelDevice
from ggufsmith.kernels.gpu.encoder import GPU_TILE, GpuEncoder
from ggufsmith.kernels.gpu.matmul import blas_matmul, dequantize, matmul
from ggufsmith.kernels.operands import (
    Activation,
    AttentionParams,
    Cache,
    DeviceStarts,
    FloatWeight,
    Recurrence,
    Route,
    SlotStarts,
    Weight,
    activation_block,
    advance_together,
)
from ggufsmith.kernels.ops import Ops, override

_MOST_FEEDING_THREADS = 3  # that read tiles for the GPU's encoder, each with one in the GPU's memory


def _require(holds: bool) -> None:
    """The kernels check no size, and a GPU does not always notice an overrun."""
    if not holds:
        raise ValueError("shapes disagree")


def _require_attention(q: Tensor, keys: Cache, values: Cache, params: AttentionParams) -> None:
    heads, size = q.shape[2:]
    _require(size == keys.size and heads % keys.data.shape[1] == 0)
    _require(values.data.shape[:3] == keys.data.shape[:3] and values.type == keys.type)
    _require(all(x is None or len(x) == heads for x in (params.slopes, params.sinks)))


def _reaches(tokens: int, crossover: int | None) -> bool:
    return crossover is not None and tokens >= crossover


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


class GpuOps(Ops):
    """On CUDA, blocks are encoded on the GPU too, unless "encode" or "feedback" is `disabled`."""

    device: KernelDevice

    def __init__(
        self,
        device: KernelDevice,
        round_activations: bool,
        *,
        threads: int = 1,
        memory: MemoryBudget = UNLIMITED,
        disabled: Collection[str] = (),
        crossovers: Crossovers = NO_CROSSOVERS,
    ) -> None:
        super().__init__(
            device,
            round_activations=round_activations,
            half=device.half,
            threads=threads,
            memory=memory,
            disabled=disabled,
        )
        self.crossovers = crossovers
        if device.name != "cuda":
            return
        encoder = GpuEncoder(device, self.dequantize)
        if "encode" not in disabled:
            self.encoder = Encoder(min(threads, _MOST_FEEDING_THREADS), encoder.transcode, GPU_TILE)
        if "feedback" not in disabled:
            self.algebra = CudaAlgebra(encoder, threads, rounds_to_nearest="encode" not in disabled)

    @property
    def identity(self) -> str:
        return f"{super().identity} {self.crossovers}"

    @property
    def can_capture(self) -> bool:
        """Whether a decoding step can be a graph. torch's forms of these operations need the host."""
        return self.device.has_graphs and not self.disabled & {"dequantize", "multiply", "store", "attention"}

    @override
    def dequantize(self, blocks: Tensor, type: BlockType) -> Tensor:
        if not type.quantized:
            return super().dequantize(blocks, type)
        return dequantize(self.device, self.to_device(blocks).contiguous(), type, torch.float32)

    def _keeps_blocks(self, layout: Layout) -> bool:
        """Whether our matmul takes a weight as it is stored.

        One float matrix goes to the vendor's BLAS. A stack does not, since that takes a launch per expert,
        unless its width is not a multiple of the 32 values that our kernels read at a time.
        """
        is_even_stack = layout.matrices > 1 and layout.columns % 32 == 0
        return (layout.type.quantized or is_even_stack) and "multiply" not in self.disabled

    def reads_on_device(self, type: BlockType) -> bool:
        return super().reads_on_device(type) or (type.quantized and "dequantize" not in self.disabled)

    def load(self, layout: Layout, rows: Bytes | Tensor, resident: bool = False) -> Weight:
        if not self._keeps_blocks(layout):
            return super().load(layout, rows)
        blocks = torch.as_tensor(rows).view(layout.matrices, -1, layout.row_bytes)
        return Weight(layout.shape, layout.type, self.to_device(blocks))

    def resident_bytes(self, layout: Layout) -> int:
        return layout.bytes if self._keeps_blocks(layout) else super().resident_bytes(layout)

    @override
    def multiply(self, weight: Weight, x: Tensor, route: Route | None) -> Tensor:
        if isinstance(weight, FloatWeight):
            if route:
                self.device.refuse_in_capture("reads its experts' token counts")
            return super().multiply(weight, x, route)
        _require(x.shape[1] == weight.columns)
        _require(weight.matrices == (len(route.offsets) - 1 if route else 1))
        block = activation_block(weight.type) if self.round_activations else 0
        # A stack stays with our kernel, since the host would have to wait for each expert's count of tokens.
        if route is None and weight.type.quantized and _reaches(len(x), self.crossovers.blas):
            return blas_matmul(self.device, weight, x.contiguous(), block, self.memory.dequantized_weights)
        return matmul(self.device, weight, x.contiguous(), route, block)

    @override
    def rope(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        sequences, tokens, heads, size = x.shape
        _require(cos_sin.shape == (tokens, size / 2, 2))
        rotated = self._by_slices("rope", sequences * tokens, heads * size, [x, cos_sin], tokens, size)
        return rotated.view(x.shape)

    @override
    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        sequences, tokens, heads, size = x.shape
        _require(cache.holds(sequences, heads, start + tokens) and size == cache.size)
        store(self.device, cache, x.contiguous(), start)

    @override
    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, params: AttentionParams) -> Tensor:
        sequences, tokens = q.shape[:2]
        _require_attention(q, keys, values, params)
        _require(keys.holds(sequences, keys.data.shape[1], start + tokens))
        if params.mask is not None:
            _require(len(params.mask) in (1, sequences) and params.mask.shape[1:] == (tokens, start + tokens))
        is_long_prompt = start == 0 and _reaches(tokens, self.crossovers.sdpa)
        if is_long_prompt and suits_sdpa(self.device, q, keys, values, params):
            return super().attention(q, keys, values, start, params)
        return attention(self.device, q.contiguous(), keys, values, start, params)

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
        if advance_together(starts) or params.mask is not None or self.disabled & {"store", "attention"}:
            return super().attend(q, k, v, keys, values, starts, params)
        _require(all(0 <= slot < len(keys.data) and start >= 0 for slot, start in starts))
        table = self.to_device(torch.tensor(starts).T.contiguous())
        longest = max(start for _, start in starts) + q.shape[1]
        return self.attend_at(q, k, v, keys, values, DeviceStarts(table[0], table[1], longest), params)

    def attend_at(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: Cache,
        values: Cache,
        starts: DeviceStarts,
        params: AttentionParams,
    ) -> Tensor:
        """`attend` without a mask, by launches that each serve all sequences."""
        _require_attention(q, keys, values, params)
        _require(len(starts.slots) == len(starts.starts) == len(q))
        _require(starts.longest <= keys.data.shape[2] and params.mask is None)
        for cache, x in ((keys, k), (values, v)):
            _require(x.shape == (*q.shape[:2], cache.data.shape[1], cache.size))
            store(self.device, cache, x.contiguous(), starts)
        return attention(self.device, q.contiguous(), keys, values, starts, params)

    @override
    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        sequences, tokens, heads, head_dim = recurrence.values.shape
        groups, d_state = recurrence.keys.shape[2:]
        by_group = recurrence.queries, recurrence.keys, recurrence.g
        _require(all(x is None or x.shape == (sequences, tokens, groups, d_state) for x in by_group))
        _require(
            all(x is None or x.shape == (sequences, tokens, heads) for x in (recurrence.dt, recurrence.beta))
        )
        _require(heads % groups == 0 and recurrence.A.shape in ((heads, 1), (heads, d_state)))
        _require(state.shape == recurrence.state_shape)
        out = state.new_empty(recurrence.values.shape)
        last_state = state.contiguous().clone()
        self.device.launch(
            programs.SCAN,
            "scan",
            (cdiv(heads * head_dim, programs.SCAN.threads), sequences, 1),
            *map(_contiguous, (recurrence.queries, recurrence.keys, recurrence.values)),
            *map(_contiguous, (recurrence.dt, recurrence.beta, recurrence.g, recurrence.A)),
            *(last_state, out, tokens, groups, heads, head_dim, d_state, recurrence.A.shape[1]),
            int(recurrence.beta is not None),
            int(recurrence.g is not None),
        )
        return out, last_state

    def _by_rows(self, kernel: str, x: Tensor, *rest: Tensor, scalars: tuple[Argument, ...] = ()) -> Tensor:
        """Launches a kernel of bodies/rows.h that has a block of threads for each row of x."""
        rows, columns = x.shape
        out = x.new_empty((rows, columns))
        inputs = map(_contiguous, (x, *rest))
        self.device.launch(
            programs.whole_rows(columns), kernel, (rows, 1, 1), *inputs, out, columns, *scalars
        )
        return out

    def _by_slices(
        self, kernel: str, rows: int, columns: int, inputs: list[Tensor], *rest: Argument
    ) -> Tensor:
        """Launches a kernel of bodies/rows.h that has a block for each slice of each row of the result."""
        out = inputs[0].new_empty((rows, columns))
        grid = rows, cdiv(columns, programs.ROWS["SLICE"]), 1
        self.device.launch(programs.ROWS, kernel, grid, *map(_contiguous, inputs), out, columns, *rest)
        return out

    @override
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        _require(len(weight) == x.shape[1])
        return self._by_rows("rms_norm", x, weight, scalars=(float(epsilon),))

    @override
    def center(self, x: Tensor) -> Tensor:
        return self._by_rows("center", x)

    @override
    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        return self._by_slices("activate", len(x), x.shape[1], [x], int(activation))

    @override
    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        _require(gate.shape == up.shape)
        return self._by_slices("swiglu", len(gate), gate.shape[1], [gate, up])

    @override
    def softmax(self, x: Tensor) -> Tensor:
        return self._by_rows("softmax", x)

    @override
    def cumsum(self, x: Tensor) -> Tensor:
        return self._by_rows("cumsum", x)

    @override
    def gather_sum(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        _require(indices.shape == weights.shape)
        return self._by_slices("mix", len(indices), x.shape[1], [x, indices, weights], indices.shape[1])

    @override
    def add_squares(self, sums: Tensor, x: Tensor, route: Route | None = None) -> None:
        offsets = route.offsets if route else None
        input_rows = _contiguous(route.input_rows) if route else None
        _require(sums.is_contiguous() and sums.shape == (len(route.offsets) - 1 if route else 1, x.shape[1]))
        self.device.launch(
            programs.ROWS,
            "add_squares",
            (cdiv(x.shape[1], 32), len(sums), 1),
            *(x.contiguous(), offsets, input_rows, sums),
            *(x.shape[1], len(x), len(sums) if route else 0, int(input_rows is not None)),
        )
