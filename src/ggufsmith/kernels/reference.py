"""The operations in plain, differentiable torch: what the kernels are tested against."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import gguf
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.ops import Activation, Cache, Recurrence, Route, Scoring, Weight, attend_in_turn


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, steps: Tensor, strengths: Tensor | None, rates: Tensor
) -> tuple[Tensor, Tensor]:
    """Heads come before tokens here. `state` is [sequences, heads, state size, head size], and `steps` end in
    1 or the state size."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    seen = v.new_ones((v.shape[2], v.shape[2])).tril()
    # The sum of the steps after token j, up to token i. A difference of running sums would cancel.
    between = (steps[:, :, :, None] * seen.tril(-1)[..., None]).cumsum(2)
    kept = (between * rates[:, None, None]).exp() * seen[..., None]
    of_state = (steps.cumsum(2) * rates[:, None]).exp()

    def against_keys(x: Tensor) -> Tensor:
        if kept.shape[-1] == 1:
            return x @ k.mT * kept[..., 0]
        return (x[:, :, :, None] * k[:, :, None] * kept).sum(-1)

    if strengths is not None:  # what each token writes depends on what those before it wrote
        recalled, news = against_keys(k).tril(-1), v - (k * of_state) @ state
        v = torch.linalg.solve_triangular(
            strengths[..., None] * recalled, strengths[..., None] * news, upper=False, unitriangular=True
        )
    y = (q * of_state) @ state + against_keys(q) @ v
    return y, state * of_state[:, :, -1, :, None] + (k * kept[:, :, -1]).mT @ v


def scan_in_chunks(r: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
    """A backward pass computes each chunk again, so its intermediate values are not kept."""
    steps = r.steps[..., None]
    if r.paces is not None:
        steps = steps * r.paces.repeat_interleave(steps.shape[2] // r.paces.shape[2], 2)
    size, results = 64 if r.rates.shape[1] == steps.shape[3] == 1 else 8, []
    state = state.view(*state.shape[:2], *r.values.shape[2:]).transpose(1, 2)
    for start in range(0, r.values.shape[1], size):
        given = r.queries, r.keys, r.values, steps, r.strengths
        inputs = [x if x is None else x[:, start : start + size].transpose(1, 2) for x in given]
        y, state = checkpoint(_chunk, state, *inputs, r.rates, use_reentrant=False, preserve_rng_state=False)
        results.append(y.transpose(1, 2))
    return torch.cat(results, 1), state.transpose(1, 2).flatten(2)


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SIGMOID: torch.sigmoid,
    Activation.SILU: torch.nn.functional.silu,
    Activation.GELU: partial(torch.nn.functional.gelu, approximate="tanh"),
    Activation.TANH: torch.tanh,
    Activation.SOFTPLUS: torch.nn.functional.softplus,
}


def _by_expert(x: Tensor, route: Route | None) -> list[Tensor]:
    if route is None:
        return [x]
    x = x if route.tokens is None else x[route.tokens]
    return [x[start:stop] for start, stop in pairwise(route.offsets.tolist())]


class ReferenceOps:
    """Computes in the precision of its inputs, and never rounds activations."""

    name = "reference"
    round_activations = False

    def place(self, x: Tensor) -> Tensor:
        return x

    def free_memory(self) -> int | None:
        return None

    def load(self, layout: Layout, rows: Bytes, resident: bool = False) -> Weight:
        values = torch.from_numpy(decode(rows, layout.type))
        return Weight(layout.shape, layout.type, values.view(layout.matrices, -1, layout.columns))

    def resident_bytes(self, layout: Layout) -> int:
        return layout.bytes

    def dequantize(self, weight: Weight, picks: Tensor | None = None) -> Tensor:
        rows = weight.data.flatten(0, 1)
        return rows if picks is None else rows[picks]

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        pairs = zip(_by_expert(x, route), weight.data.to(x.dtype), strict=True)
        return torch.cat([rows @ matrix.T for rows, matrix in pairs])

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * gain

    def center(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        return scan_in_chunks(recurrence, state)

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        even, odd = x[..., 0::2], x[..., 1::2]
        cos, sin = turns[:, None].unbind(-1)
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    def new_cache(self, type: BlockType, sequences: int, heads: int, capacity: int, size: int) -> Cache:
        return Cache(type, size, torch.zeros(sequences, heads, capacity, size))

    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        """The gguf package rounds the values, and gradients pass straight through."""
        x, kind = x.float(), gguf.GGMLQuantizationType(cache.type.id)
        rounded = torch.from_numpy(
            gguf.dequantize(gguf.quantize(x.detach().contiguous().numpy(), kind), kind)
        )
        cache.data[:, :, start : start + x.shape[1]] = (x - x.detach() + rounded).transpose(1, 2)

    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, scoring: Scoring) -> Tensor:
        end, group = start + q.shape[1], q.shape[2] // keys.data.shape[1]
        k, v = (cache.data[:, :, :end].to(q.dtype).repeat_interleave(group, 1) for cache in (keys, values))
        scores = torch.einsum("sthd,shkd->shtk", q, k) * scoring.scale
        distance = self.place(torch.arange(start, end)[:, None] - torch.arange(end))
        if scoring.softcap:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        if scoring.slopes is not None:
            scores = scores - scoring.slopes[:, None, None] * distance.abs()
        if scoring.mask is not None:
            scores = scores + scoring.mask[:, None]
        hidden = (distance.abs() >= (scoring.window or end)) | ((distance < 0) & scoring.causal)
        # The last column is the sink. Without one it takes all of a query that sees no key.
        sinks = q.new_full(q.shape[2:3], -1e30) if scoring.sinks is None else scoring.sinks
        last = sinks[:, None, None].expand(*scores.shape[:3], 1)
        shares = torch.cat([scores.masked_fill(hidden, -torch.inf), last], -1).softmax(-1)
        return torch.einsum("shtk,shkd->sthd", shares[..., :-1], v)

    attend = attend_in_turn

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.silu(gate) * up

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        return (x[picks] * shares[..., None]).sum(1)

    def cumsum(self, x: Tensor) -> Tensor:
        return x.cumsum(1)

    def diagonal(self, x: Tensor) -> Tensor:
        return x[:, :, None] * torch.eye(x.shape[1])

    def add_squares(self, sums: Tensor, x: Tensor, route: Route | None = None) -> None:
        sums += torch.stack([rows.square().sum(0) for rows in _by_expert(x, route)])
