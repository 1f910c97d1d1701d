"""The Hessian of attention's scores by the outputs of the query and key matrices, a block for each head.

A query's error counts only along the keys that it meets, and a key's only along the queries. Both lie mostly
in a few directions. Each token is paired with one before it, and the partner is turned back by the token's
own position, to where the matrix's outputs are. Softmax ignores what all keys share, so they are taken
relative to the first, which is the attention sink.
"""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.kernels.algebra import Algebra
from ggufsmith.runtime.batch import Positions, TokenBatch
from ggufsmith.runtime.layers.attention import Attention
from ggufsmith.runtime.layers.norm import Norm
from ggufsmith.runtime.layers.rope import Rotation

_DISTANCES = np.array([0, 0, 0, 1, 3, 8, 24, 70])  # to the partner, in turn: most attention stays near


def score_hessians(
    algebra: Algebra, attention: Attention, q: Tensor, k: Tensor, batch: TokenBatch
) -> dict[str, Tensor]:
    """For turned queries and keys of [sequences, tokens, heads, size], each matrix's [blocks, size, size].
    A block is zero where the rows are not of queries or keys."""
    part, later = attention.part, np.arange(1, q.shape[1], 2)
    earlier = np.maximum(later - np.resize(_DISTANCES, len(later)), 1)

    def hessian(partners: Tensor, positions: Positions, norm: object, heads: int) -> Tensor:
        if isinstance(attention.rotate, Rotation):
            partners = attention.rotate.move(partners, -positions, batch.context)
        x = partners.reshape(-1, part.kv_heads, partners.shape[2] // part.kv_heads, part.head_dim)
        x = x.transpose(0, 1).flatten(1, 2)  # [key heads, tokens and their query heads, size]
        blocks = algebra.product(x, x).repeat_interleave(heads // part.kv_heads, 0)
        if not isinstance(norm, Norm):
            return blocks
        gains = (norm.gain if norm.gains is None else norm.gains).view(-1, part.head_dim)
        return blocks * gains[:, :, None] * gains[:, None, :]

    keys = k.index_select(1, algebra.from_numpy(earlier)) - k[:, :1]
    of_queries = hessian(keys, later, attention.q_norm, part.heads)
    of_keys = hessian(q.index_select(1, algebra.from_numpy(later)), earlier, attention.k_norm, part.kv_heads)
    if part.gated:
        of_queries = torch.stack([of_queries, torch.zeros_like(of_queries)], 1).flatten(0, 1)
    names = [linear.name for linear in attention.inputs]
    if part.fused:
        return {names[0]: torch.cat([of_queries, of_keys, torch.zeros_like(of_keys)])}
    return {names[0]: of_queries, names[1]: of_keys} if len(names) == 3 else {names[0]: of_queries}
