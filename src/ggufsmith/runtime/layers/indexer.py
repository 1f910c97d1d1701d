"""Indexers, which choose the few keys that each token attends to. A choice has no gradient.

DeepSeek-AI, arXiv 2512.02556. Their matrices meet every token, even where a text is too short for a choice,
so that calibration sees their inputs.
"""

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
from ggufsmith.runtime.layers.attention_core import mask_of
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.functional import best, weighted_sum
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm
from ggufsmith.runtime.layers.rope import Rotation

_SCORES_AT_ONCE = 1 << 24
_EPSILON = 1e-6


@torch.no_grad()
def choose(ops: Ops, q: Tensor, weights: Tensor, keys: Tensor, seen: Positions, count: int) -> Tensor:
    """[tokens, count or fewer]: the keys whose rectified products with q [tokens, heads, size] have the
    largest weighted sums. A token prefers the first keys, as many as it has `seen`, to all others."""
    rows = keys.detach().contiguous().cpu().numpy().view(np.uint8)
    matrix, chosen = ops.load(Layout(tuple(keys.shape), F32), rows), []
    step = max(1, _SCORES_AT_ONCE // (q.shape[1] * len(keys)))
    for own in (slice(start, start + step) for start in range(0, len(q), step)):
        products = ops.matmul(matrix, q[own].flatten(0, 1)).relu()
        scores = weighted_sum(ops, products, weights[own])
        chosen.append(best(scores + mask_of(ops, np.arange(len(keys)) >= seen[own, None]), count))
    return torch.cat(chosen)


def only(chosen: Tensor, keys: int) -> Tensor:
    """The mask that hides all others."""
    return chosen.new_full((len(chosen), keys), -torch.inf, dtype=torch.float32).scatter(1, chosen, 0)


class TokenIndexer:
    """Its choices go along with the stream, for the layers that make none."""

    def __init__(self, part: parts.TokenIndexer, load: Loader, rope: Rope) -> None:
        self.part, self.ops, self.rotate = part, load.ops, Rotation(load, rope)
        if part.chooses:
            roles = Role.INDEXER_Q_UP, Role.INDEXER_K, Role.INDEXER_WEIGHTS
            self.queries, self.keys, self.weights = (Linear(load, role) for role in roles)
            self.norm = Norm(load, Role.INDEXER_K_NORM, _EPSILON, centered=True)

    @torch.no_grad()
    def _choices(self, x: Tensor, narrow: Tensor, context: ForwardContext) -> Tensor:
        part, batch = self.part, context.batch
        q, noted = batch.split(self.queries(narrow), part.heads, -1), context.noted(self.norm(self.keys(x)))
        weights, chosen = batch.split(self.weights(x), -1), []
        if max(map(len, noted)) <= part.count:
            return x.new_zeros((len(x), 0))
        for cursor, own, weight, keys in zip(
            batch.cursors, self.rotate(q, batch), weights, noted, strict=True
        ):
            turned = self.rotate.at(keys[None, :, None], cursor.positions(len(own)), batch.context)[0, :, 0]
            found = choose(self.ops, own, weight, turned, cursor.cell + 1 + np.arange(len(own)), part.count)
            chosen.append(torch.cat([found, found[:, :1].expand(-1, part.count - found.shape[1])], 1))
        return torch.cat(chosen).float()

    def __call__(self, x: Tensor, narrow: Tensor, context: ForwardContext) -> list[Tensor]:
        """Each sequence's mask, or none if all keys are chosen."""
        if self.part.chooses:
            context.carried = self._choices(x, narrow, context)
        if not context.carried.shape[1]:
            return []
        pairs = zip(context.batch.cursors, context.batch.split(context.carried.long(), -1), strict=True)
        return [only(chosen, cursor.cell + len(chosen)) for cursor, chosen in pairs]


class BlockIndexer:
    """A note is a token's key, and how far its three positions on a grid lie before that of its cell."""

    def __init__(self, part: parts.BlockIndexer, load: Loader, rope: Rope) -> None:
        self.part, self.ops, self.rotate = part, load.ops, Rotation(load, rope)
        self.queries, self.keys = Linear(load, Role.BLOCK_INDEXER_Q), Linear(load, Role.BLOCK_INDEXER_K)
        self.q_norm, self.k_norm = Norm(load, Role.INDEXER_Q_NORM), Norm(load, Role.INDEXER_K_NORM)

    @torch.no_grad()
    def __call__(self, x: Tensor, context: ForwardContext) -> list[Tensor]:
        part, batch, grid = self.part, context.batch, context.batch.grid_positions
        q = self.rotate(batch.split(self.q_norm(self.queries(x)), part.heads, -1), batch)
        before = self.ops.to_device(torch.from_numpy(grid.max(2, keepdims=True) - grid).float().flatten(0, 1))
        noted, masks = context.noted(torch.cat([self.keys(x), before], 1)), []
        if max(map(len, noted)) // part.block <= part.count // part.block:
            return []
        for cursor, own, notes, places in zip(batch.cursors, q, noted, grid, strict=True):
            cells = np.concatenate([cursor.positions(0), places.max(1)])
            masks.append(self._mask(own, notes, cells, batch.context))
        return masks

    def _mask(self, q: Tensor, notes: Tensor, cells: Positions, context: int) -> Tensor:
        """A token also sees those that are in no whole block yet."""
        part, ops, size = self.part, self.ops, self.part.block
        seen, blocks = (len(notes) - len(q) + 1 + np.arange(len(q))) // size, len(notes) // size
        mask = mask_of(ops, np.arange(len(notes)) < size * seen[:, None])
        if blocks:
            whole = notes[: blocks * size]
            means = weighted_sum(ops, whole[:, : part.size], q.new_full((blocks, size), 1 / size))
            firsts = cells[: len(whole) : size, None] - whole[::size, part.size :].cpu().long().numpy()
            keys = self.rotate.at(self.k_norm(means)[None, :, None], firsts, context)[0, :, 0]
            chosen = only(choose(ops, q, q.new_ones(q.shape[:2]), keys, seen, part.count // size), blocks)
            mask[:, : len(whole)] = mask[:, : len(whole)].maximum(chosen.repeat_interleave(size, 1))
        return mask
