"""The backend: every operation that layers are written over, in torch, on any device, with gradients.

The compiled CPU core (cpu_ops.py) and our GPU kernels (gpu/ops.py) override single operations of it.
Activations are float32 between operations, and are on the backend's device.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.memory import UNLIMITED, MemoryBudget
from ggufsmith.formats.blocks import BF16, F16, F32, BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels import autograd, torch_attention, torch_matmul
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.codec import Encoder, decode
from ggufsmith.kernels.devices import HOST, Device, Download
from ggufsmith.kernels.operands import (
    Activation,
    AttentionParams,
    Cache,
    FloatWeight,
    PagedWeight,
    Recurrence,
    Route,
    SlotStarts,
    Weight,
    advance_together,
    pages,
)
from ggufsmith.kernels.torch_scan import scan_in_chunks

_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SIGMOID: torch.sigmoid,
    Activation.SILU: functional.silu,
    Activation.GELU: partial(functional.gelu, approximate="tanh"),
    Activation.TANH: torch.tanh,
    Activation.SOFTPLUS: functional.softplus,
}
_SYLVESTER_SIZE = 32
# These overrides serve under autograd too. kernels/autograd.py has their gradients, or they need none.
_WITH_GRADIENTS = "dequantize", "amax", "squared_norms", "multiply", "gather_sum"

Method = TypeVar("Method", bound=Callable[..., Any])


class Ops:
    """The torch backend: every operation of a model, on any torch device.

    With `round_activations`, a quantized weight meets int8 activations, as in llama.cpp. With a `half` type,
    matmul and attention multiply in that type, unless their weights or cache are F32. Otherwise they compute
    in the precision of their inputs.

    A subclass overrides operations, and leaves those that are `disabled` to torch.
    """

    def __init__(
        self,
        device: Device = HOST,
        *,
        round_activations: bool = False,
        half: torch.dtype | None = None,
        threads: int = 1,
        memory: MemoryBudget = UNLIMITED,
        disabled: Collection[str] = (),
    ) -> None:
        self.device = device
        self.name = device.name
        self.round_activations = round_activations
        self.half = half
        self.threads = threads
        self.memory = memory
        self.disabled = frozenset(disabled)
        self.keeps_gradients = False
        self.algebra = Algebra(device, threads)
        self.encoder = Encoder(threads)

    @property
    def identity(self) -> str:
        """What the last bits of its results depend on."""
        return f"{self.name} {type(self).__name__} {self.half} {sorted(self.disabled)}"

    def for_autograd(self) -> "Ops":
        """The same backend for a pass that goes backward too. Its KV cache is not rounded."""
        ops = copy.copy(self)
        ops.keeps_gradients = True
        return ops

    def to_device(self, x: Tensor) -> Tensor:
        """From the host to the backend's device."""
        return self.device.to_device(x)

    def download(self, x: Tensor) -> Download:
        """Begins to bring a tensor back to the host, without waiting for the device."""
        return self.device.download(x)

    # Weights

    def dequantize(self, blocks: Tensor, type: BlockType) -> Tensor:
        """Exact float32 values [..., columns] on the device, from bytes [..., row_bytes] there or on the
        host.
        """
        if type in _DTYPES:
            return self.to_device(blocks).view(_DTYPES[type]).to(torch.float32, copy=True)
        return self.to_device(dequantize_on_host(blocks, type))

    def reads_on_device(self, type: BlockType) -> bool:
        """Whether stored rows of that type are of use on a GPU, or must pass through the host's decoders."""
        return type in _DTYPES

    def amax(self, blocks: Tensor, type: BlockType) -> Tensor:
        """The largest magnitude in bytes [rows, row_bytes]: a scalar, not finite if a value is not."""
        if type in _DTYPES:
            values = self.to_device(blocks).view(_DTYPES[type])
        else:
            values = self.dequantize(blocks, type)
        lowest, highest = values.aminmax()
        return highest.maximum(-lowest).float()

    def squared_norms(self, blocks: Tensor, type: BlockType) -> Tensor:
        """The squared norm of each row, from bytes [rows, row_bytes]."""
        return self.dequantize(blocks, type).square_().sum(1)

    def load(self, layout: Layout, rows: Bytes | Tensor, resident: bool = False) -> Weight:
        """Loads stored rows for `matmul`. They are on the host, or on the device if it `reads_on_device`.

        A backend may rearrange a `resident` weight, which is used many times.
        """
        blocks = torch.as_tensor(rows).view(layout.matrices, -1, layout.row_bytes)
        if layout.type in _DTYPES:
            values = self.to_device(blocks).view(_DTYPES[layout.type])
        else:
            values = self.dequantize(blocks, layout.type)
        return torch_matmul.float_weight(layout, values, self._dtype_for(layout.type))

    def _dtype_for(self, type: BlockType) -> torch.dtype:
        return self.half if self.half and type != F32 else torch.float32

    def resident_bytes(self, layout: Layout) -> int:
        """The most bytes that `load` keeps of a resident weight."""
        return layout.weights * self._dtype_for(layout.type).itemsize

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        """x [tokens, columns] times the weight's transpose: [tokens, rows]. A stack needs a route."""
        if x.requires_grad:
            return cast(Tensor, autograd.Matmul.apply(x, self, weight, route))  # type: ignore[no-untyped-call]
        if isinstance(weight, PagedWeight):
            return self._paged_matmul(weight, x, route)
        return self.multiply(weight, x, route)

    def _paged_matmul(self, weight: PagedWeight, x: Tensor, route: Route | None) -> Tensor:
        assert route, "a stack needs a route"
        offsets = route.host_offsets
        results = []
        for first, page in pages(weight):
            start = offsets[first]
            stop = offsets[first + page.matrices]
            if start == stop:
                continue
            own_offsets = route.offsets[first : first + page.matrices + 1] - start
            if route.input_rows is None:
                results.append(self.multiply(page, x[start:stop], Route(own_offsets)))
            else:
                results.append(self.multiply(page, x, Route(own_offsets, route.input_rows[start:stop])))
        return torch.cat(results)

    def multiply(self, weight: Weight, x: Tensor, route: Route | None) -> Tensor:
        """`matmul` by a weight that is in memory, without gradients."""
        assert isinstance(weight, FloatWeight)
        if self.round_activations:
            x = torch_matmul.round_to_int8(x, weight.type)
        rows, offsets = torch_matmul.routed_rows(x, route)
        return torch_matmul.product(rows, weight.data.mT, weight.scale, offsets)

    def add_input_gradient(
        self, result: Tensor, gradient: Tensor, weight: Weight, offsets: list[int]
    ) -> None:
        """The backward pass of `multiply`, as kernels/autograd.py describes it."""
        autograd.add_input_gradient(self, result, gradient, weight, offsets)

    # Attention and recurrence

    def rope(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        """Rotates interleaved pairs.

        x: [sequences, tokens, heads, size]. cos_sin: [tokens, size / 2, 2].
        """
        even = x[..., 0::2]
        odd = x[..., 1::2]
        cos, sin = cos_sin[:, None].unbind(-1)
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    def new_cache(self, type: BlockType, sequences: int, heads: int, capacity: int, size: int) -> Cache:
        if self.keeps_gradients:
            return Cache(type, size, self.algebra.zeros(sequences, heads, capacity, size))
        shape = sequences, heads, capacity, type.row_bytes(size)
        return Cache(type, size, self.algebra.zeros(1).new_empty(shape, dtype=torch.uint8))

    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        """Rounds x [sequences, tokens, kv_heads, size] into the cache's cells from `start` on."""
        cells = x if self.keeps_gradients else torch_attention.encode_cells(x, cache.type)
        cache.data[:, :, start : start + x.shape[1]] = cells.transpose(1, 2)

    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, params: AttentionParams) -> Tensor:
        """Attention of q [sequences, tokens, heads, size], whose first token is in the cell `start`.

        It reads the cells up to the last token's. Those must be finite, even where they are hidden.
        """
        stop = start + q.shape[1]
        k = torch_attention.decode_cells(keys, stop)
        v = torch_attention.decode_cells(values, stop)
        dtype = self.half if self.half and keys.type != F32 and not self.keeps_gradients else q.dtype
        return torch_attention.attention(q.transpose(1, 2), k, v, params, dtype).transpose(1, 2)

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
        """Stores k and v, and then attends, for sequences that each have their own slot and start.

        Sequences that advance together take one call of `attention`, and others one each.
        """
        together = advance_together(starts)
        count = len(starts) if together else 1
        results = []
        for index in range(0, len(starts), count):
            slot, start = starts[index]
            sequences = slice(index, index + count)
            own_keys = keys.slots(slot, count)
            own_values = values.slots(slot, count)
            self.store(own_keys, k[sequences], start)
            self.store(own_values, v[sequences], start)
            results.append(self.attention(q[sequences], own_keys, own_values, start, params))
        return results[0] if together else torch.cat(results)

    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        """The results, shaped as the values, and the last state. The given state is left as it is."""
        return scan_in_chunks(recurrence, state)

    # Operations on each row of [rows, columns]

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight

    def center(self, x: Tensor) -> Tensor:
        """Each row less its mean."""
        return x - x.mean(-1, keepdim=True)

    def hadamard(self, x: Tensor, scales: Tensor, block_size: int) -> Tensor:
        """Multiplies x by scales [columns], and then each block of a row by Sylvester's matrix of ±1.

        That matrix is a Kronecker product of smaller ones, and each of those takes one matmul.
        """
        x = x * scales
        apart = 1
        while apart < block_size:
            size = min(_SYLVESTER_SIZE, block_size // apart)
            factor = self._sylvester[:size, :size].to(x.dtype)
            x = (x.reshape(-1, size, apart).mT @ factor).mT.reshape(x.shape)
            apart *= size
        return x

    @cached_property
    def _sylvester(self) -> Tensor:
        indices = range(_SYLVESTER_SIZE)
        signs = [[(-1.0) ** (row & column).bit_count() for column in indices] for row in indices]
        with torch.inference_mode(False):  # so that a backward pass can keep it
            return self.to_device(torch.tensor(signs))

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def softmax_statistics(self, logits: Tensor, others: Tensor | None) -> Tensor:
        """Four figures for each row of logits: [rows, 4].

        They are the maximum; its first index; the sum of exp(logit - maximum), which is NaN if any logit is
        not finite; and the sum of exp(logit - maximum) * (logit - other), or 0 without `others`.
        """
        largest, index = logits.max(1)
        exps = (logits - largest[:, None]).clamp_(min=-80).exp_()
        total = exps.sum(1) + 0 * logits.amin(1)
        weighted = torch.zeros_like(total) if others is None else exps.mul_(logits - others).sum(1)
        return torch.stack([largest, index.to(logits.dtype), total, weighted], 1)

    def cumsum(self, x: Tensor) -> Tensor:
        return x.cumsum(1)

    def mix(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """Row t of the result is the sum over k of weights[t, k] * x[indices[t, k]]."""
        if x.requires_grad or weights.requires_grad:
            return cast(Tensor, autograd.Mix.apply(x, self, indices, weights))  # type: ignore[no-untyped-call]
        return self.gather_sum(x, indices, weights)

    def gather_sum(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """`mix`, without gradients."""
        return (x[indices] * weights[..., None]).sum(1)

    def add_squares(self, sums: Tensor, x: Tensor, route: Route | None = None) -> None:
        """Adds the squares of the rows that each matrix would meet to sums [matrices, columns]."""
        rows, offsets = torch_matmul.routed_rows(x, route)
        sums += torch.stack([rows[start:stop].square().sum(0) for start, stop in pairwise(offsets)])


def dequantize_on_host(blocks: Tensor, type: BlockType) -> Tensor:
    """Values [..., columns] from bytes [..., row_bytes], by the compiled core."""
    rows = blocks.cpu().flatten(0, -2).contiguous().numpy()
    return torch.from_numpy(decode(rows, type)).view(*blocks.shape[:-1], -1)


def float_bytes(x: Tensor) -> Tensor:
    """Activations [rows, columns] as the bytes of F32 rows, for the operations that take any stored type."""
    return x.detach().contiguous().view(torch.uint8)


def override(kernel: Method) -> Method:
    """Marks a method that replaces torch's operation of the same name.

    torch's serves where the override is disabled, and under autograd if it has no gradient.
    """
    name = kernel.__name__
    fallback = getattr(Ops, name)
    has_gradient = name in _WITH_GRADIENTS

    @wraps(kernel)
    def dispatch(ops: Ops, *arguments: Any) -> Any:
        if name in ops.disabled or (ops.keeps_gradients and not has_gradient):
            return fallback(ops, *arguments)
        return kernel(ops, *arguments)

    return cast(Method, dispatch)


@contextmanager
def with_gradients() -> Iterator[None]:
    """Turns autograd on, within the inference mode that commands run in."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
