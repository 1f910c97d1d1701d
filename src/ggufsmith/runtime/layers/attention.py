"""Grouped-query attention."""

import math

import torch
from torch import Tensor

from ggufsmith.arch.parts import attention as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, AttentionParams
from ggufsmith.runtime.layers.attention_core import Attending
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.indexer import BlockIndexer
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import optional_norm, plain_norm
from ggufsmith.runtime.layers.rope import Rotation, alibi_slopes


class Attention:
    def __init__(self, part: parts.Attention, load: Loader) -> None:
        self.part, self.ops = part, load.ops
        own = 1 if part.takes is not None else 2 if part.keys_as_values else 3
        roles = (Role.ATTN_QKV,) if part.fused else (Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V)[:own]
        self.inputs, self.output = [Linear(load, role) for role in roles], Linear(load, Role.ATTN_OUTPUT)
        self.q_norm = optional_norm(load, Role.ATTN_Q_NORM if part.qk_norm else None)
        self.k_norm = optional_norm(load, Role.ATTN_K_NORM if part.qk_norm and own > 1 else None)
        if part.plain_qk_norm:
            self.q_norm = self.k_norm = plain_norm(load, part.head_dim)
        self.v_norm = plain_norm(load, part.head_dim) if part.value_norm else lambda x: x
        self.indexer = BlockIndexer(part.indexer, load, part.rope) if part.indexer and part.rope else None
        self.gate = Linear(load, Role.ATTN_GATE) if part.output_gate else None
        self.rotate = Rotation(load, part.rope) if part.rope else lambda x, batch: x
        slopes = load.ops.to_device(alibi_slopes(part.heads, part.alibi)) if part.alibi else None
        sinks = load.floats(Role.ATTN_SINKS) if part.sinks else None
        scoring = AttentionParams(part.scale, part.causal, part.reach, part.softcap or 0, slopes, sinks)
        self.attend, self.observer = (
            Attending(load, part.cells, scoring, part.whole_images, part.chunk),
            load.hooks.attention,
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, batch = self.part, context.batch
        projected = [linear(x) for linear in self.inputs]
        projected = [y.clamp(-part.clamp, part.clamp) for y in projected] if part.clamp else projected
        q, *rest = projected[0].split_with_sizes(part.widths, 1) if part.fused else projected
        q = batch.split(q, part.heads, -1)
        q, gates = self.rotate(self.q_norm(q[..., : part.head_dim]), batch), q[..., part.head_dim :]
        gates = self.gate(x) if self.gate else gates
        if part.temperature:
            span, sooner = part.temperature_steps
            passed = ((batch.positions + sooner) // span).tolist()
            factors = torch.tensor([[1 + part.temperature * math.log1p(n) for n in row] for row in passed])
            q = q * self.ops.to_device(factors)[..., None, None]
        k, v = self._keys_and_values(rest, context)
        if self.observer:
            self.observer(self, q, k, batch)
        masks = self.indexer(x, context) if self.indexer else []
        mixed = self.attend(q, k, v, context, masks).reshape(len(x), -1)
        if part.gated or part.output_gate:
            activation = Activation[part.output_gate.activation.upper() if part.output_gate else "SIGMOID"]
            gates = self.ops.activate(activation, gates.reshape(len(x), -1)).view(len(x), part.heads, -1)
            mixed = (mixed.view(len(x), part.heads, -1) * gates).view(len(x), -1)
        return self.output(mixed)

    def _keys_and_values(self, projected: list[Tensor], context: ForwardContext) -> tuple[Tensor, Tensor]:
        part, heads = self.part, (self.part.kv_heads, self.part.head_dim)
        if part.takes is not None:
            k, v = context.carried[:, part.takes :][:, : 2 * part.widths[1]].chunk(2, 1)
            return context.batch.split(k, *heads), context.batch.split(v, *heads)
        k = self.rotate(context.batch.split(self.k_norm(projected[0]), *heads), context.batch)
        v = self.v_norm(projected[-1])
        if part.gives:
            context.carried = torch.cat(
                [context.carried, *(y.reshape(len(context.carried), -1) for y in (k, v))], 1
            )
        return k, context.batch.split(v, *heads)
