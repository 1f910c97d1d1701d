"""The CPU's backend under autograd. torch derives the gradients, a few rows at a time on every thread.

torch's own threads would make a result depend on their number, and would spin on the core's processors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any, cast

import torch
from torch import Tensor

from ggufsmith.kernels import torch_attention
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.autograd import backpropagate
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.operands import Activation, AttentionParams, Cache, SlotStarts, Weight
from ggufsmith.kernels.ops import Ops, dequantize_on_host, with_gradients

_BAND = 256  # columns of a weight that one thread takes, which is a whole number of blocks
_LEAST_FOR_BF16 = 1 << 18  # weights in a matrix


def _multiplies_in_bf16() -> bool:
    """Whether torch has AVX512-BF16 or AMX, which multiply BF16 at least twice as fast as float32."""
    return torch.cpu._is_avx512_bf16_supported()


class _ByRows(torch.autograd.Function):
    """A torch function that takes each row by itself. The backward pass computes each row's result again."""

    @staticmethod
    def forward(context: Any, algebra: Algebra, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        context.operands = algebra, function
        context.save_for_backward(*inputs)
        [result] = algebra.by_rows(lambda *rows: [function(*rows)], *inputs)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        algebra, function = context.operands

        def input_gradients(gradient: Tensor, *rows: Tensor) -> Sequence[Tensor]:
            with with_gradients():
                leaves = [x.detach().requires_grad_() for x in rows]
                backpropagate(function(*leaves), gradient)
            return [cast(Tensor, leaf.grad) for leaf in leaves]

        return None, None, *algebra.by_rows(input_gradients, gradients[0], *context.saved_tensors)


class CpuAutogradOps(CpuOps):
    """It shares the threads and the buffers of the backend that it is made from."""

    def __init__(self, ops: CpuOps) -> None:
        vars(self).update(vars(ops))
        self.keeps_gradients = True

    def _by_rows(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return cast(Tensor, _ByRows.apply(self.algebra, function, *inputs))  # type: ignore[no-untyped-call]

    def add_input_gradient(
        self, result: Tensor, gradient: Tensor, weight: Weight, offsets: list[int]
    ) -> None:
        """Gradients only rank tensors, so large matrices may be multiplied in BF16 where that is faster."""
        if weight.weights // weight.matrices < _LEAST_FOR_BF16 or not _multiplies_in_bf16():
            super().add_input_gradient(result, gradient, weight, offsets)
            return
        [halves] = self.algebra.by_rows(lambda rows: [rows.bfloat16()], gradient)
        spans = [slice(start, stop) for start, stop in pairwise(offsets)]

        def add_band(task: tuple[int, int]) -> None:
            matrix, left = task
            right = min(left + _BAND, weight.columns)
            blocks = weight.data[matrix, :, weight.type.row_bytes(left) : weight.type.row_bytes(right)]
            band = dequantize_on_host(blocks, weight.type).bfloat16()
            result[spans[matrix], left:right] += halves[spans[matrix]] @ band

        used = [matrix for matrix, span in enumerate(spans) if span.start < span.stop]
        self.algebra.map(add_band, product(used, range(0, weight.columns, _BAND)))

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
        """Whole sequences need no cache, so each is a row. Under autograd, no later batch reads one."""
        if params.mask is not None or any(start for _, start in starts):
            return super().attend(q, k, v, keys, values, starts, params)

        def attention(*qkv: Tensor) -> Tensor:
            by_head = [x.transpose(1, 2) for x in qkv]
            return torch_attention.attention(by_head[0], by_head[1], by_head[2], params, q.dtype).transpose(
                1, 2
            )

        return self._by_rows(attention, q, k, v)

    def rope(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        return self._by_rows(partial(Ops.rope, self, cos_sin=cos_sin), x)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._by_rows(partial(Ops.rms_norm, self, weight=weight, epsilon=epsilon), x)

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        return self._by_rows(partial(Ops.activate, self, activation), x)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._by_rows(partial(Ops.swiglu, self), gate, up)
