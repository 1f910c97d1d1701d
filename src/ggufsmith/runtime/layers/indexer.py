"""Indexers, which choose the few keys that each token attends to. A choice has no gradient.

DeepSeek-AI, arXiv 2512.02556. An indexer's matrices are applied to every token, even where a text is too
short for a choice, so that calibration sees their inputs.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import indexer as parts
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.batch import Positions
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.functional import additive_mask, row_sums, stable_topk, weighted_sum
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm
from ggufsmith.runtime.layers.rope import RotaryEmbedding

_SCORES_AT_ONCE = 1 << 24
_EPSILON = 1e-6


@torch.no_grad()
def index_scores(
    ops: Ops, q: Tensor, weights: Tensor, k: Tensor, visible: Positions
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of tokens, each with its scores [tokens, keys]: the sum over heads of weight * relu(q . k).

    q: [tokens, heads, head_dim]; weights: [tokens, heads]; k: [keys, head_dim]. Token t gives -inf to all but
    the first visible[t] keys.
    """
    rows = k.detach().contiguous().cpu().numpy().view(np.uint8)
    matrix = ops.load(Layout(tuple(k.shape), F32), rows)
    tokens_at_once = max(1, _SCORES_AT_ONCE // (q.shape[1] * len(k)))
    for start in range(0, len(q), tokens_at_once):
        tokens = slice(start, start + tokens_at_once)
        head_scores = ops.matmul(matrix, q[tokens].flatten(0, 1)).relu()
        scores = weighted_sum(ops, head_scores, weights[tokens])
        yield tokens, scores + additive_mask(ops, np.arange(len(k)) >= visible[tokens, None])


def topk_keys(ops: Ops, q: Tensor, weights: Tensor, k: Tensor, visible: Positions, top_k: int) -> Tensor:
    """Each token's best keys [tokens, top_k or fewer], by `index_scores`."""
    return torch.cat([stable_topk(scores, top_k) for _, scores in index_scores(ops, q, weights, k, visible)])


def padded_choices(ids: Tensor, count: int) -> Tensor:
    """Choices [tokens, count], in which the first is repeated where there are too few."""
    return torch.cat([ids, ids[:, :1].expand(-1, count - ids.shape[1])], 1)


def topk_mask(topk_ids: Tensor, keys: int) -> Tensor:
    """The mask [tokens, keys] that hides all but the chosen keys."""
    mask = topk_ids.new_full((len(topk_ids), keys), -torch.inf, dtype=torch.float32)
    return mask.scatter(1, topk_ids, 0)


class TokenIndexer:
    """Chooses single tokens. The choices are carried to the later layers that make none of their own."""

    def __init__(self, part: parts.TokenIndexer, load: Loader, rope: Rope) -> None:
        self.part = part
        self.ops = load.ops
        self.rope = RotaryEmbedding(load, replace(rope, neox=part.neox))
        if part.chooses:
            self.q_proj = Linear(load, Role.INDEXER_Q_UP)
            self.k_proj = Linear(load, Role.INDEXER_K)
            self.weights_proj = Linear(load, Role.INDEXER_WEIGHTS)
            self.k_norm = load_norm(load, Role.INDEXER_K_NORM, _EPSILON, centered=True)

    def __call__(self, x: Tensor, q_latent: Tensor, context: ForwardContext) -> list[Tensor]:
        """Each sequence's mask [tokens, cells], or no masks if all keys are chosen."""
        if self.part.chooses:
            context.carried = self._topk_ids(x, q_latent, context)
        if not context.carried.shape[1]:
            return []
        topk_ids = context.batch.split(context.carried.long(), -1)
        return [
            topk_mask(ids, cursor.cell + len(ids))
            for cursor, ids in zip(context.batch.cursors, topk_ids, strict=True)
        ]

    @torch.no_grad()
    def _topk_ids(self, x: Tensor, q_latent: Tensor, context: ForwardContext) -> Tensor:
        """The chosen cells as floats: [tokens, top_k], or [tokens, 0] if all are chosen."""
        batch = context.batch
        top_k = self.part.count
        q = batch.split(self.q_proj(q_latent), self.part.heads, -1)
        cached_keys = context.update_indexer_cache(self.k_norm(self.k_proj(x)))
        weights = batch.split(self.weights_proj(x), -1)
        if max(map(len, cached_keys)) <= top_k:
            return x.new_zeros((len(x), 0))

        q = self.rope(q, batch)
        length = q.shape[1]
        topk_ids = []
        for i, cursor in enumerate(batch.cursors):
            k = self.rope.at(cached_keys[i][None, :, None], cursor.positions(length), batch.context)[0, :, 0]
            visible = cursor.cell + 1 + np.arange(length)
            ids = topk_keys(self.ops, q[i], weights[i], k, visible, top_k)
            topk_ids.append(padded_choices(ids, top_k))
        return torch.cat(topk_ids).float()


def visible_blocks(cells: int, length: int, block: int) -> Positions:
    """How many whole blocks each of a sequence's last `length` tokens sees."""
    return (cells - length + 1 + np.arange(length)) // block


def _block_mask(
    ops: Ops, q: Tensor, weights: Tensor, k: Tensor, cells: int, block_size: int, top_k: int
) -> Tensor:
    """The mask [tokens, cells] of a sequence's last tokens, given the key k of each whole block.

    A token sees the blocks that it chooses, of `top_k` tokens in all, and the tokens that fill no block yet.
    """
    visible = visible_blocks(cells, len(q), block_size)
    mask = additive_mask(ops, np.arange(cells) < block_size * visible[:, None])
    topk_ids = topk_keys(ops, q, weights, k, visible, top_k // block_size)
    chosen = topk_mask(topk_ids, len(k)).repeat_interleave(block_size, 1)
    end = len(k) * block_size
    mask[:, :end] = mask[:, :end].maximum(chosen)
    return mask


class PooledIndexer:
    """Chooses blocks of consecutive tokens. A token's row of the indexer cache is its key and its gates."""

    def __init__(self, part: parts.PooledIndexer, load: Loader) -> None:
        self.part = part
        self.ops = load.ops
        self.q_proj = Linear(load, Role.INDEXER_Q_UP)
        self.k_proj = Linear(load, Role.INDEXER_K)
        self.gate_proj = Linear(load, Role.INDEXER_COMPRESSOR_GATE)
        self.weights_proj = Linear(load, Role.INDEXER_WEIGHTS)
        self.k_norm = load_norm(load, Role.INDEXER_K_NORM, _EPSILON, centered=True)
        self.position_bias = load.floats(Role.INDEXER_COMPRESSOR_APE)

    @torch.no_grad()
    def __call__(self, x: Tensor, q_latent: Tensor, context: ForwardContext) -> list[Tensor]:
        """Each sequence's mask [tokens, cells], or no masks if all blocks are chosen."""
        part = self.part
        q = context.batch.split(self.q_proj(q_latent), part.heads, -1)
        cached = context.update_indexer_cache(torch.cat([self.k_norm(self.k_proj(x)), self.gate_proj(x)], 1))
        weights = context.batch.split(self.weights_proj(x), -1)
        if max(map(len, cached)) // part.block <= part.count // part.block:
            return []
        return [*map(self._mask, q, weights, cached)]

    def _mask(self, q: Tensor, weights: Tensor, cached: Tensor) -> Tensor:
        part = self.part
        blocks = len(cached) // part.block
        if not blocks:
            return q.new_zeros((len(q), len(cached)))
        keys, gates = cached[: blocks * part.block].reshape(blocks, part.block, -1).chunk(2, 2)
        pooling = self.ops.softmax((gates + self.position_bias).mT.reshape(-1, part.block))
        k = row_sums(self.ops, pooling * keys.mT.reshape(-1, part.block)).reshape(blocks, part.size)
        return _block_mask(self.ops, q, weights, k, len(cached), part.block, part.count)


def latent_indexer(
    part: parts.TokenIndexer | parts.PooledIndexer, load: Loader, rope: Rope
) -> TokenIndexer | PooledIndexer:
    return (
        TokenIndexer(part, load, rope) if isinstance(part, parts.TokenIndexer) else PooledIndexer(part, load)
    )


class BlockIndexer:
    """Chooses blocks of consecutive tokens, by the mean of their keys.

    A token's row of the indexer cache is its key, followed by how far its three M-RoPE positions lie before
    the position of its cell.
    """

    def __init__(self, part: parts.BlockIndexer, load: Loader, rope: Rope) -> None:
        self.part = part
        self.ops = load.ops
        self.rope = RotaryEmbedding(load, rope)
        self.q_proj = Linear(load, Role.BLOCK_INDEXER_Q)
        self.k_proj = Linear(load, Role.BLOCK_INDEXER_K)
        self.q_norm = load_norm(load, Role.INDEXER_Q_NORM)
        self.k_norm = load_norm(load, Role.INDEXER_K_NORM)

    @torch.no_grad()
    def __call__(self, x: Tensor, context: ForwardContext) -> list[Tensor]:
        """Each sequence's mask [tokens, cells], or no masks if all blocks are chosen."""
        part = self.part
        batch = context.batch
        grid = batch.grid_positions
        q = self.rope(batch.split(self.q_norm(self.q_proj(x)), part.heads, -1), batch)
        offsets = torch.from_numpy(grid.max(2, keepdims=True) - grid).float().flatten(0, 1)
        cached = context.update_indexer_cache(torch.cat([self.k_proj(x), self.ops.to_device(offsets)], 1))
        if max(map(len, cached)) // part.block <= part.count // part.block:
            return []
        masks = []
        for i, cursor in enumerate(batch.cursors):
            positions = np.concatenate([cursor.positions(0), grid[i].max(1)])
            masks.append(self._mask(q[i], cached[i], positions, batch.context))
        return masks

    def _mask(self, q: Tensor, cached: Tensor, positions: Positions, context: int) -> Tensor:
        ops = self.ops
        block_size = self.part.block
        head_dim = self.part.size
        blocks = len(cached) // block_size
        if not blocks:
            return q.new_zeros((len(q), len(cached)))

        end = blocks * block_size
        means = weighted_sum(ops, cached[:end, :head_dim], q.new_full((blocks, block_size), 1 / block_size))
        offsets = cached[:end:block_size, head_dim:].cpu().long().numpy()
        block_positions = positions[:end:block_size, None] - offsets
        k = self.rope.at(self.k_norm(means)[None, :, None], block_positions, context)[0, :, 0]
        return _block_mask(ops, q, q.new_ones(q.shape[:2]), k, len(cached), block_size, self.part.count)
