"""Grouped-query attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ggufsmith.arch.parts import attention as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, AttentionParams
from ggufsmith.runtime.layers.attention_core import CachedAttention, tempered
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.functional import identity, scaled
from ggufsmith.runtime.layers.indexer import BlockIndexer
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import optional_norm, plain_norm
from ggufsmith.runtime.layers.rope import RotaryEmbedding, alibi_slopes, no_rope


def _input_roles(part: parts.Attention) -> list[Role]:
    if part.fused:
        return [Role.ATTN_QKV]
    if part.takes is not None:
        return [Role.ATTN_Q]
    if part.keys_as_values:
        return [Role.ATTN_Q, Role.ATTN_K]
    return [Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V]


class Attention:
    """Grouped-query attention (Ainslie et al., arXiv 2305.13245), with all that families add to it."""

    def __init__(self, part: parts.Attention, load: Loader) -> None:
        self.part = part
        self.ops = load.ops
        # Calibration takes a fused matrix for heads of one size.
        self.hook = None if part.fused and part.value_size != part.head_dim else load.hooks.attention
        self.qkv_projs = [Linear(load, role) for role in _input_roles(part)]
        self.o_proj = Linear(load, Role.ATTN_OUTPUT)
        self.gate_proj = Linear(load, Role.ATTN_GATE) if part.output_gate else None

        has_own_keys = part.takes is None
        self.q_norm = optional_norm(load, Role.ATTN_Q_NORM if part.qk_norm else None)
        self.k_norm = optional_norm(load, Role.ATTN_K_NORM if part.qk_norm and has_own_keys else None)
        if part.plain_qk_norm:
            self.q_norm = self.k_norm = plain_norm(load, part.head_dim)
        self.v_norm = plain_norm(load, part.head_dim) if part.value_norm else identity

        self.rope = RotaryEmbedding(load, part.rope) if part.rope else no_rope
        self.indexer = BlockIndexer(part.indexer, load, part.rope) if part.indexer and part.rope else None
        params = AttentionParams(
            scale=part.scale,
            causal=part.causal,
            window=part.reach,
            softcap=part.softcap or 0,
            slopes=load.ops.to_device(alibi_slopes(part.heads, part.alibi)) if part.alibi else None,
            sinks=load.floats(Role.ATTN_SINKS) if part.sinks else None,
        )
        self.attend = CachedAttention(load, part.cells, params, part.whole_images, part.chunk)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """x and the result: [tokens, hidden]."""
        part = self.part
        batch = context.batch
        q_and_gate, *kv = self._project(x)
        q_and_gate = batch.split(q_and_gate, part.heads, -1)
        q = q_and_gate[..., : part.head_dim]  # [sequences, tokens, heads, head_dim]
        q = self.rope(self.q_norm(q), batch)
        gate = self.gate_proj(x) if self.gate_proj else q_and_gate[..., part.head_dim :]
        if part.temperature:
            q = tempered(self.ops, q, batch, part.temperature, *part.temperature_steps)
        k, v = self._own_kv(kv, context) if part.takes is None else self._shared_kv(part.takes, context)
        if self.hook:
            self.hook(self, q, k, batch)

        masks = self.indexer(x, context) if self.indexer else []
        output = self.attend(q, k, v, context, masks).reshape(len(x), -1)
        if part.gated or part.output_gate:
            output = self._apply_gate(output, gate)
        return scaled(self.o_proj(output), part.output_scale)

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        """The queries, followed by the keys and values that this layer computes itself."""
        part = self.part
        projected = [linear(x) for linear in self.qkv_projs]
        if part.clamp:
            projected = [y.clamp(-part.clamp, part.clamp) for y in projected]
        return projected[0].split_with_sizes(part.widths, 1) if part.fused else projected

    def _own_kv(self, projected: list[Tensor], context: ForwardContext) -> tuple[Tensor, Tensor]:
        """k and v [sequences, tokens, kv_heads, head_dim], from two projections or from one for both."""
        part = self.part
        batch = context.batch
        k = batch.split(self.k_norm(projected[0]), part.kv_heads, part.head_dim)
        k = self.rope(k, batch)
        v = self.v_norm(projected[-1])
        if part.gives:
            tokens = len(context.carried)
            context.carried = torch.cat([context.carried, k.reshape(tokens, -1), v.reshape(tokens, -1)], 1)
        return k, batch.split(v, part.kv_heads, part.value_size)

    def _shared_kv(self, start: int, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """An earlier layer's k and v, which are carried from that column on."""
        shape = self.part.kv_heads, self.part.head_dim
        k, v = context.carried[:, start : start + 2 * math.prod(shape)].chunk(2, 1)
        return context.batch.split(k, *shape), context.batch.split(v, *shape)

    def _apply_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        """Gates output [tokens, heads * head_dim], with one gate for each value or for each head."""
        part = self.part
        tokens = len(output)
        activation = part.output_gate.activation if part.output_gate else "sigmoid"
        gate = self.ops.activate(Activation[activation.upper()], gate.reshape(tokens, -1))
        gate = gate.view(tokens, part.heads, -1)
        return (output.view(tokens, part.heads, -1) * gate).view(tokens, -1)
