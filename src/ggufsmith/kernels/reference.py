"""The operations in plain, differentiable torch: what the kernels are tested against."""

from itertools import pairwise

import torch
from torch import Tensor

from ggufsmith.base.inputs import Bytes
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.ops import Route, Weight


class ReferenceOps:
    """Computes in the precision of its inputs, and never rounds activations."""

    def load(self, layout: Layout, rows: Bytes) -> Weight:
        values = torch.from_numpy(decode(rows, layout.type))
        return Weight(layout.shape, layout.type, values.view(layout.matrices, -1, layout.columns))

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        matrices = weight.data.to(x.dtype)
        if route is None:
            return x @ matrices[0].T
        x = x if route.tokens is None else x[route.tokens]
        spans = pairwise(route.offsets.tolist())
        return torch.cat(
            [x[start:stop] @ matrix.T for matrix, (start, stop) in zip(matrices, spans, strict=True)]
        )

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * gain

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        even, odd = x[..., 0::2], x[..., 1::2]
        cos, sin = turns[:, None].unbind(-1)
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, start: int, scale: float) -> Tensor:
        end = start + q.shape[1]
        k, v = (
            cache[:, :, :end].to(q.dtype).repeat_interleave(q.shape[2] // k.shape[1], 1) for cache in (k, v)
        )
        scores = torch.einsum("sthd,shkd->shtk", q, k) * scale
        future = torch.arange(end) > torch.arange(start, end)[:, None]
        return torch.einsum("shtk,shkd->sthd", scores.masked_fill(future, -torch.inf).softmax(-1), v)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.silu(gate) * up

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        return (x[picks] * shares[..., None]).sum(1)

    def add_squares(self, sums: Tensor, x: Tensor, rows: Tensor | None = None) -> None:
        sums += (x if rows is None else x[rows]).square().sum(0)
