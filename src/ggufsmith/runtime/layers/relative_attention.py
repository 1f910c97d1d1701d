"""Attention with a bias for each head and distance. The biases and each token's sinks go into a mask."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import relative as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, AttentionParams, Cache
from ggufsmith.runtime.batch import Cursor, TokenBatch
from ggufsmith.runtime.layers.context import ForwardContext, Module
from ggufsmith.runtime.layers.convolution import CausalConv1d
from ggufsmith.runtime.layers.functional import additive_mask, row_sums, sqrt
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import NO_HOOKS, Loader
from ggufsmith.runtime.layers.norm import plain_norm


def _residual_conv(
    conv: CausalConv1d, x: Tensor, context: ForwardContext, dynamic_weight: Tensor | None = None
) -> Tensor:
    """x plus its convolution, over the square root of the number of terms."""
    kernels = 1 if dynamic_weight is None else 2
    terms = 1 + conv.kernel_size * kernels
    return (x + conv(x, context, dynamic_weight)) * float(terms**-0.5)


def convolved(part: parts.Convolved, load: Loader, inner: Module) -> Module:
    """Adds a short convolution of `inner`'s output to that output."""
    conv = CausalConv1d(load, part.role, state_name=part.role)
    return lambda x, context: _residual_conv(conv, inner(x, context), context)


class _ConvolvedProjection:
    """Makes keys or values [sequences, tokens, kv_heads, head_dim]. Without a window, the kernel of their
    convolution depends on the token."""

    def __init__(self, part: parts.RelativeAttention, load: Loader, role: Role) -> None:
        self.heads = part.kv_heads
        self.proj = Linear(load, role)
        self.conv = CausalConv1d(load, Role(f"{role}_conv"), state_name=role)
        self.kernel_proj = None if part.reach else Linear(load, Role(f"{role}_conv_proj"))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = self.proj(x)
        dynamic_weight = self.kernel_proj(x).view(len(x), self.heads, -1) if self.kernel_proj else None
        y = _residual_conv(self.conv, y, context, dynamic_weight)
        return context.batch.split(y, self.heads, -1)


class RelativeAttention:
    """Inkling's attention. A head's biases are the products of a second, short query r with a table."""

    def __init__(self, part: parts.RelativeAttention, load: Loader) -> None:
        self.part = part
        self.load = load
        self.ops = load.ops
        self.q_proj = Linear(load, Role.ATTN_Q)
        self.r_proj = Linear(load, Role.ATTN_REL)
        self.sink_proj = Linear(load, Role.ATTN_SINK_PROJ)
        self.gate_proj = Linear(load, Role.ATTN_GATE)
        self.k_proj = _ConvolvedProjection(part, load, Role.ATTN_K)
        self.v_proj = _ConvolvedProjection(part, load, Role.ATTN_V)
        self.q_weight = load.floats(Role.ATTN_Q_CLIP)
        self.r_weight = load.floats(Role.ATTN_REL_CLIP)
        self.bias_table = Linear(replace(load, hooks=NO_HOOKS), Role.ATTN_REL_BIAS)
        self.o_proj = Linear(load, Role.ATTN_OUTPUT)
        self.v_norm = plain_norm(load, part.head_dim)
        self.params = AttentionParams(part.head_dim**-0.5, sinks=load.constant(1, 0))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """x: [tokens, hidden], or the inputs of queries, keys and values side by side."""
        part = self.part
        batch = context.batch
        qk_limit, r_limit = part.clips
        inputs = x.chunk(x.shape[1] // self.load.settings.hidden, 1)
        q = self.q_proj(inputs[0])
        r = self.r_proj(inputs[0])
        sinks = self.sink_proj(inputs[0])
        gate = self.gate_proj(inputs[0])
        k = self._clip_norm(self.k_proj(inputs[len(inputs) // 2], context), qk_limit)
        v = self.v_norm(self.v_proj(inputs[-1], context))

        growth = self._growth(batch)[..., None, None]
        q = self._clip_norm(batch.split(q, part.heads, -1) * self.q_weight, qk_limit) * growth
        r = self._clip_norm(batch.split(r, part.heads, -1) * self.r_weight, r_limit) * growth
        sinks = batch.split(sinks, part.heads)

        outputs = []
        for i, cursor in enumerate(batch.cursors):
            keys, values = self._caches(context, cursor)
            self.ops.store(keys, k[i, None], cursor.cell)
            self.ops.store(values, v[i, None], cursor.cell)
            outputs.append(self._attend(q[i], r[i], sinks[i], keys, values, cursor))
        return self.o_proj(torch.cat(outputs) * self.ops.activate(Activation.SIGMOID, gate))

    def _clip_norm(self, x: Tensor, limit: float) -> Tensor:
        """Shortens each head of x whose L2 norm exceeds the limit."""
        squares = row_sums(self.ops, (x * x).reshape(-1, x.shape[-1])).view(*x.shape[:-1], 1)
        norms = sqrt(squares.clamp(min=1e-30))
        return x * (limit / (norms + 1e-6)).clamp(max=1)

    def _growth(self, batch: TokenBatch) -> Tensor:
        """The factors [sequences or 1, tokens] by which queries grow with the logarithm of their position."""
        start, rate = self.part.growth
        growth = 1 + rate * np.log(((batch.positions + 1) / start).clip(1))
        return self.ops.to_device(torch.from_numpy(growth).float())

    def _caches(self, context: ForwardContext, cursor: Cursor) -> tuple[Cache, Cache]:
        """One sequence's keys and values."""
        if context.keys_and_values is None:
            return self.load.keys_and_values(self.part.cells, 1, context.batch.tokens.shape[1])
        keys, values = context.keys_and_values
        return keys.slots(cursor.slot, 1), values.slots(cursor.slot, 1)

    def _attend(
        self, q: Tensor, r: Tensor, sinks: Tensor, keys: Cache, values: Cache, cursor: Cursor
    ) -> Tensor:
        """Attention for one sequence. q, r: [tokens, heads, size]; sinks: [tokens, heads].

        The backend has one mask for all heads of a sequence. So each KV head stands for a sequence, and meets
        its query heads one after another.
        """
        part = self.part
        ops = self.ops
        length = len(q)
        keys = replace(keys, data=keys.data.transpose(0, 1))
        values = replace(values, data=values.data.transpose(0, 1))
        positions = cursor.positions(length)
        distances = positions[-length:, None] - positions  # [tokens, cells]
        # Column `extent` of the padded table is zero. It serves all distances that have no bias.
        columns = np.where(distances < 0, part.extent, distances.clip(max=part.extent))
        bias_indices = ops.to_device(torch.from_numpy(columns)).expand(part.kv_heads, -1, -1)
        window_mask = additive_mask(ops, distances >= (part.reach or np.inf))

        group_size = part.heads // part.kv_heads
        outputs = []
        for member in range(group_size):
            member_q = q[:, member::group_size].transpose(0, 1)  # [kv_heads, tokens, head_dim]
            member_r = r[:, member::group_size].transpose(0, 1)
            member_sinks = sinks[:, member::group_size].transpose(0, 1)
            table = self.bias_table(member_r.reshape(-1, part.relative_size)).view(part.kv_heads, length, -1)
            biases = torch.nn.functional.pad(table, (0, 1)).gather(2, bias_indices)
            params = replace(self.params, mask=biases - member_sinks[..., None] + window_mask)
            outputs.append(
                ops.attention(member_q[:, :, None].contiguous(), keys, values, cursor.cell, params)
            )
        return torch.cat(outputs, 2).transpose(0, 1).reshape(length, -1)
