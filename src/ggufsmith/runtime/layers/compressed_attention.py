"""Attention over a sliding window and over compressed KV, as in DeepSeek V4.

The layer has no KV cache. Its indexer cache holds each token's KV and the compressors' inputs, and every step
builds both the window and the compressed KV from those rows.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import compressed as parts
from ggufsmith.arch.parts.base import Cells
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import KEY_TILE, AttentionParams
from ggufsmith.runtime.batch import Positions
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.functional import additive_mask, row_sums
from ggufsmith.runtime.layers.indexer import topk_keys, topk_mask, visible_blocks
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm, plain_norm
from ggufsmith.runtime.layers.rope import RotaryEmbedding

_MASKED_SCORE = -1e30


class _IndexerQuery(NamedTuple):
    q: Tensor  # [tokens, heads, head_dim]
    weights: Tensor  # [tokens, heads]


class _Compressor:
    """Pools each block of tokens into one KV, with a softmax over the block for each channel."""

    def __init__(self, part: parts.Compressor, load: Loader, rope: RotaryEmbedding) -> None:
        self.part = part
        self.ops = load.ops
        self.rope = rope
        self.kv_proj = Linear(load, part.role("kv"))
        self.gate_proj = Linear(load, part.role("gate"))
        self.position_bias = load.floats(part.role("ape"))
        self.norm = load_norm(load, part.role("norm"))

    def __call__(self, cached: Tensor, positions: Positions, context: int) -> Tensor:
        """The compressed KV [whole blocks, head_dim], each with RoPE at its block's first position."""
        ratio = self.part.block
        blocks = len(cached) // ratio
        kv, gate = cached[: blocks * ratio].reshape(blocks, ratio, -1).chunk(2, 2)
        weights = self.ops.softmax(self._by_channel(gate + self.position_bias, _MASKED_SCORE))
        pooled = row_sums(self.ops, weights * self._by_channel(kv, 0))
        compressed = self.norm(pooled.reshape(1, blocks, 1, self.part.size))
        return self.rope.at(compressed, positions[::ratio][:blocks], context)[0, :, 0]

    def _by_channel(self, x: Tensor, padding: float) -> Tensor:
        """From [blocks, ratio, width] to [blocks * head_dim, the tokens that a block pools].

        Where blocks overlap, a block also pools the first half of the channels of the block before it.
        """
        head_dim = self.part.size
        if self.part.width > head_dim:
            previous = torch.cat([torch.full_like(x[:1], padding), x[:-1]])
            x = torch.cat([previous[..., :head_dim], x[..., head_dim:]], 1)
        return x.mT.reshape(len(x) * head_dim, -1)


class WindowAndBlocks:
    """What V4 and V4.1 have in common. All heads share one KV, which is both key and value."""

    def __init__(self, part: parts.CompressedAttention, load: Loader) -> None:
        self.load = load
        self.ops = load.ops
        self.head_dim = part.size
        self.window = part.window
        self.groups = part.groups
        self.kv_proj = Linear(load, Role.SHARED_KV)
        self.q_a_proj = Linear(load, Role.LATENT_Q_DOWN)
        self.q_b_proj = Linear(load, Role.LATENT_Q_UP)
        self.o_a_proj = Linear(load, Role.ATTN_OUTPUT_DOWN)
        self.o_b_proj = Linear(load, Role.ATTN_OUTPUT_UP)
        self.kv_norm = load_norm(load, Role.LATENT_NORM)
        self.q_a_norm = load_norm(load, Role.LATENT_Q_NORM)
        self.sinks = load.floats(Role.ATTN_SINKS)
        self.rope = RotaryEmbedding(load, part.rope, part.size - part.rope.size)
        if part.indexer:
            self.indexer_q_proj = Linear(load, Role.INDEXER_Q_UP)
            self.indexer_weights_proj = Linear(load, Role.INDEXER_WEIGHTS)

    def _attend(
        self, q: Tensor, kv: Tensor, blocks: tuple[Tensor, Tensor] | None, positions: Positions, context: int
    ) -> Tensor:
        """Attention for one sequence's last tokens. `blocks` has the compressed KV and its mask.

        The compressed KV precedes the window, and both start at a tile.
        """
        length = len(q)
        head_dim = self.head_dim
        first_in_window = int(np.argmax(positions > positions[-length] - self.window))
        start = first_in_window // KEY_TILE * KEY_TILE
        kv = self.rope.at(kv[None, start:, None], positions[start:], context)[0, :, 0]
        mask = additive_mask(self.ops, positions[-length:, None] - positions[start:] >= self.window)
        if blocks:
            compressed, compressed_mask = blocks
            padding = -len(compressed) % KEY_TILE
            kv = torch.cat([compressed, kv.new_zeros((padding, head_dim)), kv])
            mask = torch.cat([compressed_mask, mask.new_full((length, padding), -torch.inf), mask], 1)

        cache, _ = self.load.keys_and_values(Cells(1, head_dim, head_dim, None), 1, len(kv))
        self.ops.store(cache, kv[None, :, None], 0)
        params = AttentionParams(head_dim**-0.5, sinks=self.sinks, mask=mask[None])
        output = self.ops.attention(q[None], cache, cache, len(kv) - length, params)
        return self.rope.at(output, -positions[-length:], context)  # the values had RoPE too

    def _project(self, outputs: list[Tensor]) -> Tensor:
        """From each sequence's [1, tokens, heads, head_dim] to [tokens, hidden]."""
        grouped = torch.cat(outputs).view(len(outputs), outputs[0].shape[1], self.groups, -1)
        return self.o_b_proj(self.o_a_proj.per_head(grouped).flatten(0, 1).flatten(1))


class CompressedAttention(WindowAndBlocks):
    """A layer with compressors of its own. The second makes the indexer's keys."""

    def __init__(self, part: parts.CompressedAttention, load: Loader) -> None:
        super().__init__(part, load)
        self.part = part
        self.q_norm = plain_norm(load, part.size)
        self.compressors = [
            _Compressor(each, load, RotaryEmbedding(load, part.rope, each.size - part.rope.size))
            for each in part.compressors
        ]

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        batch = context.batch
        new = [self.kv_norm(self.kv_proj(x))]
        for compressor in self.compressors:
            new += [compressor.kv_proj(x), compressor.gate_proj(x)]
        weights = batch.split(self.indexer_weights_proj(x), -1) if part.indexer else None
        q_latent = self.q_a_norm(self.q_a_proj(x))
        q = batch.split(self.q_norm(self.q_b_proj(q_latent)), part.heads, -1)
        q = self.rope(q, batch)  # [sequences, tokens, heads, head_dim]
        if weights is not None:
            indexer_q = batch.split(self.indexer_q_proj(q_latent), weights.shape[2], -1)
            indexer_q = self.compressors[1].rope(indexer_q, batch)

        outputs = []
        for i, cached in enumerate(context.update_indexer_cache(torch.cat(new, 1))):
            query = None if weights is None else _IndexerQuery(indexer_q[i], weights[i])
            positions = batch.cursors[i].positions(q.shape[1])
            kv, inputs = cached.tensor_split([part.size], 1)
            blocks = None
            if self.compressors and len(cached) >= part.compressors[0].block:
                blocks = self._compress(inputs, positions, q.shape[1], query, batch.context)
            outputs.append(self._attend(q[i], kv, blocks, positions, batch.context))
        return self._project(outputs)

    def _compress(
        self, cached: Tensor, positions: Positions, length: int, query: _IndexerQuery | None, context: int
    ) -> tuple[Tensor, Tensor]:
        """The compressed KV [blocks, head_dim], and its mask [length, blocks] for the last tokens."""
        part = self.part
        inputs = cached.split_with_sizes([2 * each.width for each in part.compressors], 1)
        compressed = self.compressors[0](inputs[0], positions, context)
        visible = visible_blocks(len(cached), length, part.compressors[0].block)
        mask = additive_mask(self.ops, np.arange(len(compressed)) >= visible[:, None])
        if query and part.indexer and len(compressed) > part.indexer.count:
            k = self.compressors[1](inputs[1], positions, context)
            topk_ids = topk_keys(self.ops, query.q, query.weights, k, visible, part.indexer.count)
            mask = mask + topk_mask(topk_ids, len(k))
        return compressed, mask
