"""Multi-head latent attention."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import latent as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import AttentionParams
from ggufsmith.runtime.layers.attention_core import CachedAttention, tempered
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.indexer import latent_indexer
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm
from ggufsmith.runtime.layers.rope import RotaryEmbedding, no_rope


class LatentAttention:
    """MLA in its absorbed form, where all heads attend to one latent. DeepSeek-AI, arXiv 2405.04434."""

    def __init__(self, part: parts.LatentAttention, load: Loader) -> None:
        self.part = part
        self.ops = load.ops
        if part.query_rank:
            self.q_a_proj = Linear(load, Role.LATENT_Q_DOWN)
            self.q_a_norm = load_norm(load, Role.LATENT_Q_NORM, part.epsilon)
        self.q_b_proj = Linear(load, Role.LATENT_Q_UP if part.query_rank else Role.ATTN_Q)
        self.kv_a_proj = Linear(load, Role.LATENT_DOWN)
        self.k_b_proj = Linear(load, Role.LATENT_K)
        self.v_b_proj = Linear(load, Role.LATENT_V)
        self.o_proj = Linear(load, Role.ATTN_OUTPUT)
        self.kv_a_norm = load_norm(load, Role.LATENT_NORM, part.epsilon)
        self.rope = RotaryEmbedding(load, part.rope) if part.rotated else no_rope
        self.indexer = latent_indexer(part.indexer, load, part.rope) if part.indexer else None
        self.attend = CachedAttention(load, part.cells, AttentionParams(part.scale, part.causal))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        batch = context.batch
        kv = batch.split(self.kv_a_proj(x), 1, -1)  # [sequences, tokens, 1, kv_lora_rank + rope_dim]
        q_latent = self.q_a_norm(self.q_a_proj(x)) if part.query_rank else x
        q = batch.split(self.q_b_proj(q_latent), part.heads, -1)  # [..., heads, nope_dim + rope_dim]
        kv_latent = self.kv_a_norm(kv[..., : part.rank])
        masks = self.indexer(x, q_latent, context) if self.indexer else []

        k_pe = self.rope(kv[..., part.rank :], batch)
        k = torch.cat([kv_latent, k_pe], 3)
        q_nope = self.k_b_proj.per_head(q[..., : part.plain_size])  # [..., heads, kv_lora_rank]
        q_pe = self.rope(q[..., part.plain_size :], batch)
        q = torch.cat([q_nope, q_pe], 3)
        if part.temperature:
            q = tempered(self.ops, q, batch, part.temperature, part.temperature_interval)

        output = self.attend(q, k, kv_latent, context, masks)
        output = self.v_b_proj.per_head(output)  # [sequences, tokens, heads, v_head_dim]
        return self.o_proj(output.reshape(len(x), -1))
