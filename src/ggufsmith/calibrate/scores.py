"""The Hessian of attention's scores by the outputs of the query and key matrices, a block for each head.

A query's error counts only along the keys that it meets, and a key's only along the queries. Both lie mostly
in a few directions. Each token is paired with an earlier one. The partner is rotated back by the token's own
position, to where the matrix's outputs are before RoPE. Softmax ignores what all keys share, so keys are
taken relative to the first, which is the attention sink.
"""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.kernels.algebra import Algebra
from ggufsmith.runtime.batch import Positions, TokenBatch
from ggufsmith.runtime.layers.attention import Attention
from ggufsmith.runtime.layers.norm import Norm
from ggufsmith.runtime.layers.rope import RotaryEmbedding

_DISTANCES = np.array([0, 0, 0, 1, 3, 8, 24, 70])  # to the partner, in turn: most attention stays near


def score_hessians(
    algebra: Algebra, attention: Attention, q: Tensor, k: Tensor, batch: TokenBatch
) -> dict[str, Tensor]:
    """Each matrix's Hessian blocks [heads, head_dim, head_dim], by its name.

    q, k: [sequences, tokens, heads, head_dim], after RoPE. The blocks of gates and values are zero.
    """
    part = attention.part

    def hessian(partners: Tensor, positions: Positions, norm: object, heads: int) -> Tensor:
        if isinstance(attention.rope, RotaryEmbedding):
            partners = attention.rope.shift(partners, -positions, batch.context)
        x = partners.reshape(-1, part.kv_heads, partners.shape[2] // part.kv_heads, part.head_dim)
        x = x.transpose(0, 1).flatten(1, 2)  # [kv_heads, tokens * heads in a group, head_dim]
        blocks = algebra.product(x, x).repeat_interleave(heads // part.kv_heads, 0)
        if not isinstance(norm, Norm):
            return blocks
        weight = norm.weight.view(-1, part.head_dim)
        return blocks * weight[:, :, None] * weight[:, None, :]

    query_positions = np.arange(1, q.shape[1], 2)
    key_positions = np.maximum(query_positions - np.resize(_DISTANCES, len(query_positions)), 1)
    keys = k.index_select(1, algebra.from_numpy(key_positions)) - k[:, :1]
    queries = q.index_select(1, algebra.from_numpy(query_positions))
    q_hessian = hessian(keys, query_positions, attention.q_norm, part.heads)
    k_hessian = hessian(queries, key_positions, attention.k_norm, part.kv_heads)
    if part.gated:
        q_hessian = torch.stack([q_hessian, torch.zeros_like(q_hessian)], 1).flatten(0, 1)

    names = [linear.name for linear in attention.qkv_projs]
    if part.fused:
        return {names[0]: torch.cat([q_hessian, k_hessian, torch.zeros_like(k_hessian)])}
    if len(names) < 3:  # the keys are another layer's, or serve as the values too
        return {names[0]: q_hessian}
    return {names[0]: q_hessian, names[1]: k_hessian}
