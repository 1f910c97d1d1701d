"""The operations with gradients for their activations. Weights stay in their stored types."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.ops import Cache, Ops, Route, Scoring, Weight
from ggufsmith.kernels.paging import pages
from ggufsmith.kernels.reference import ReferenceOps

_WEIGHTS_AT_ONCE = 1 << 22  # or what fills an eighth of a GPU


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        context.back = backward
        return forward(x.detach())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradients[0].contiguous()), None, None


class _Mix(torch.autograd.Function):
    """Each row of x is picked once. It goes by one pick of every token at a time, and so copies no whole
    x."""

    @staticmethod
    def forward(context: Any, x: Tensor, picks: Tensor, shares: Tensor, ops: Ops) -> Tensor:
        context.save_for_backward(x, picks, shares)
        return ops.mix(x.detach(), picks, shares.detach())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor, None]:
        (x, picks, shares), [gradient] = context.saved_tensors, gradients
        of_x, of_shares = torch.empty_like(x), []
        for rows, share in zip(picks.unbind(1), shares.unbind(1), strict=True):
            of_x.index_copy_(0, rows, gradient * share[:, None])
            of_shares.append((x.index_select(0, rows) * gradient).sum(1))
        return of_x, None, torch.stack(of_shares, 1), None


class GradientOps(ReferenceOps):
    """Matmuls go to a backend, and the rest to torch on that backend's device. `on_gradient` is called
    with the gradient of the next matmul's result, once that is known."""

    def __init__(self, ops: Ops, algebra: Algebra) -> None:
        self._ops, self._algebra, self.name = ops, algebra, ops.name
        self.on_gradient: Callable[[Tensor], None] | None = None

    def place(self, x: Tensor) -> Tensor:
        return self._ops.place(x)

    def load(self, layout: Layout, rows: Bytes, resident: bool = False) -> Weight:
        return self._ops.load(layout, rows)

    def dequantize(self, weight: Weight, picks: Tensor | None = None) -> Tensor:
        return self._ops.dequantize(weight, picks)

    def new_cache(self, type: BlockType, sequences: int, heads: int, capacity: int, size: int) -> Cache:
        return Cache(type, size, self.place(torch.zeros(sequences, heads, capacity, size)))

    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        cache.data[:, :, start : start + x.shape[1]] = x.transpose(1, 2)

    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, scoring: Scoring) -> Tensor:
        extras = scoring.slopes, scoring.sinks, scoring.mask
        if start or scoring.softcap or 0 < scoring.window < q.shape[1] or any(x is not None for x in extras):
            return super().attention(q, keys, values, start, scoring)
        fused = torch.nn.functional.scaled_dot_product_attention  # which keeps no matrix of scores
        mixed = fused(
            q.transpose(1, 2),
            keys.data,
            values.data,
            is_causal=scoring.causal,
            scale=scoring.scale,
            enable_gqa=True,
        )
        return mixed.transpose(1, 2)

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        report, self.on_gradient = self.on_gradient, None
        offsets, tokens = (route.offsets.tolist(), route.tokens) if route else ([0, len(x)], None)
        inputs = len(x)

        def backward(gradient: Tensor) -> Tensor:
            if report:
                report(gradient)
            result = gradient.new_zeros((len(gradient), weight.columns))
            for first, page in pages(weight):
                self._add_back(result, gradient, page, offsets[first : first + page.matrices + 1])
            if tokens is None:
                return result
            # Each token has equally many rows. A GPU's scattered sums would come in any order.
            mixed = tokens.argsort(stable=True).view(inputs, -1)
            return self._ops.mix(result, mixed, result.new_ones(mixed.shape))

        y: Tensor = _Matmul.apply(x, lambda x: self._ops.matmul(weight, x, route), backward)  # type: ignore[no-untyped-call]
        return y

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        mixed: Tensor = _Mix.apply(x, picks, shares, self._ops)  # type: ignore[no-untyped-call]
        return mixed

    def _add_back(self, result: Tensor, gradient: Tensor, weight: Weight, offsets: list[int]) -> None:
        """result += gradient times the weight, which is decoded a part at a time."""
        at_once = max(_WEIGHTS_AT_ONCE, (self._ops.free_memory() or 0) // 32)
        height, rows_at_once = weight.rows // weight.matrices, max(1, at_once // weight.columns)
        stack = (
            max(1, rows_at_once // height) if self._ops.free_memory() else 1
        )  # a CPU gains nothing by more
        for first, top in product(range(0, weight.matrices, stack), range(0, height, rows_at_once)):
            own, bottom = offsets[first : first + stack + 1], min(top + rows_at_once, height)
            picks = torch.arange(first, first + len(own) - 1)[:, None] * height + torch.arange(top, bottom)
            values = self.dequantize(weight, self.place(picks.flatten())).view(*picks.shape, -1)
            result[own[0] : own[-1]] += self._algebra.grouped_product(
                gradient[own[0] : own[-1], top:bottom], values, [offset - own[0] for offset in own]
            )
