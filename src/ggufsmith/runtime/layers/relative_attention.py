"""Attention with a bias for each head and distance. The biases and each token's sinks go into a mask."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import relative as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, AttentionParams, Cache
from ggufsmith.runtime.batch import Cursor
from ggufsmith.runtime.layers.attention_core import mask_of
from ggufsmith.runtime.layers.context import Block, ForwardContext
from ggufsmith.runtime.layers.convolution import Convolution
from ggufsmith.runtime.layers.functional import root
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import NO_HOOKS, Loader
from ggufsmith.runtime.layers.norm import plain_norm


def _smoothed(
    convolve: Convolution, x: Tensor, context: ForwardContext, more: Tensor | None = None
) -> Tensor:
    terms = 1 + len(convolve.taps) * (1 if more is None else 2)
    return (x + convolve(x, context, more)) * float(terms**-0.5)


def convolved(part: parts.Convolved, load: Loader, inner: Block) -> Block:
    convolve = Convolution(load, part.role, part.role)
    return lambda x, context: _smoothed(convolve, inner(x, context), context)


class _KeysOrValues:
    def __init__(self, part: parts.RelativeAttention, load: Loader, role: Role) -> None:
        self.heads, self.linear = part.kv_heads, Linear(load, role)
        self.convolve = Convolution(load, Role(f"{role}_conv"), role)
        self.taps = None if part.reach else Linear(load, Role(f"{role}_conv_proj"))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        y, more = self.linear(x), self.taps(x).view(len(x), self.heads, -1) if self.taps else None
        return context.batch.split(_smoothed(self.convolve, y, context, more), self.heads, -1)


class RelativeAttention:
    def __init__(self, part: parts.RelativeAttention, load: Loader) -> None:
        self.part, self.load, self.ops = part, load, load.ops
        self.inputs = [
            Linear(load, x) for x in (Role.ATTN_Q, Role.ATTN_REL, Role.ATTN_SINK_PROJ, Role.ATTN_GATE)
        ]
        self.keys, self.values = (_KeysOrValues(part, load, role) for role in (Role.ATTN_K, Role.ATTN_V))
        self.gains = load.floats(Role.ATTN_Q_CLIP), load.floats(Role.ATTN_REL_CLIP)
        self.biases, self.output = (
            Linear(replace(load, hooks=NO_HOOKS), Role.ATTN_REL_BIAS),
            Linear(load, Role.ATTN_OUTPUT),
        )
        self.v_norm = plain_norm(load, part.head_dim)
        self.scoring = AttentionParams(part.head_dim**-0.5, sinks=load.constant(1, 0))

    def _clipped(self, x: Tensor, longest: float) -> Tensor:
        squares = self.ops.cumsum((x * x).reshape(-1, x.shape[-1]))[:, -1].view(*x.shape[:-1], 1)
        return x * (longest / (root(squares.clamp(min=1e-30)) + 1e-6)).clamp(max=1)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, ops, batch = self.part, self.ops, context.batch
        inputs = x.chunk(x.shape[1] // self.load.settings.hidden, 1)
        *queries, sinks, gates = (linear(inputs[0]) for linear in self.inputs)
        k = self._clipped(self.keys(inputs[len(inputs) // 2], context), part.clips[0])
        v = self.v_norm(self.values(inputs[-1], context))
        growth = 1 + part.growth[1] * np.log(((batch.positions + 1) / part.growth[0]).clip(1))
        q, relative = (
            self._clipped(batch.split(y, part.heads, -1) * gains, longest)
            * ops.to_device(torch.from_numpy(growth).float())[..., None, None]
            for y, gains, longest in zip(queries, self.gains, part.clips, strict=True)
        )
        kept, results = context.cache and context.cache.keys_and_values, []
        for i, cursor in enumerate(batch.cursors):
            both = kept or self.load.keys_and_values(part.cells, 1, q.shape[1])
            keys, values = (cache.slots(cursor.slot if kept else 0, 1) for cache in both)
            ops.store(keys, k[i, None], cursor.cell)
            ops.store(values, v[i, None], cursor.cell)
            results.append(self._attend(q[i], relative[i], batch.split(sinks, -1)[i], keys, values, cursor))
        return self.output(torch.cat(results) * ops.activate(Activation.SIGMOID, gates))

    def _attend(
        self, q: Tensor, relative: Tensor, sinks: Tensor, keys: Cache, values: Cache, cursor: Cursor
    ) -> Tensor:
        """For one sequence. A mask serves all heads of a sequence, so each key head stands for a sequence,
        and meets its queries' heads in turn."""
        part, ops, count = self.part, self.ops, len(q)
        keys, values = (replace(cache, data=cache.data.transpose(0, 1)) for cache in (keys, values))
        distances = (positions := cursor.positions(count))[-count:, None] - positions
        places = ops.to_device(
            torch.from_numpy(np.where(distances < 0, part.extent, distances.clip(max=part.extent)))
        )
        hidden, results = mask_of(ops, distances >= (part.reach or np.inf)), []
        for member in range(group := part.heads // part.kv_heads):
            own, second, sink = (y[:, member::group].transpose(0, 1) for y in (q, relative, sinks))
            table = self.biases(second.reshape(-1, part.relative_size)).view(part.kv_heads, count, -1)
            biases = torch.nn.functional.pad(table, (0, 1)).gather(2, places.expand(part.kv_heads, -1, -1))
            scoring = replace(self.scoring, mask=biases - sink[..., None] + hidden)
            results.append(ops.attention(own[:, :, None].contiguous(), keys, values, cursor.cell, scoring))
        return torch.cat(results, 2).transpose(0, 1).reshape(count, -1)
