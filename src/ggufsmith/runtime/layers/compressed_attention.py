"""Attention over a window and over summaries. The cache has only notes, from which each step makes both."""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import compressed as parts
from ggufsmith.arch.parts.base import Cells
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import KEY_TILE, AttentionParams
from ggufsmith.runtime.batch import Positions
from ggufsmith.runtime.layers.attention_core import by_head, mask_of
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.indexer import choose, only
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm, plain_norm
from ggufsmith.runtime.layers.rope import Rotation

_UNSEEN = -1e30


class _Compressor:
    def __init__(self, part: parts.Compressor, load: Loader, rotate: Rotation) -> None:
        self.part, self.ops, self.rotate = part, load.ops, rotate
        self.inputs = [Linear(load, part.role(name)) for name in ("kv", "gate")]
        self.bias, self.norm = load.floats(part.role("ape")), Norm(load, part.role("norm"))

    def __call__(self, notes: Tensor, positions: Positions, context: int) -> Tensor:
        """[whole blocks, size], each turned by its first position."""
        block, size, blocks = self.part.block, self.part.size, len(notes) // self.part.block
        values, gates = notes[: blocks * block].reshape(blocks, block, -1).chunk(2, 2)

        def by_value(x: Tensor, before_all: float) -> Tensor:
            if self.part.width > size:
                before = torch.cat([torch.full_like(x[:1], before_all), x[:-1]])
                x = torch.cat([before[..., :size], x[..., size:]], 1)
            return x.mT.reshape(blocks * size, -1)

        weighted = self.ops.softmax(by_value(gates + self.bias, _UNSEEN)) * by_value(values, 0)
        summaries = self.norm(self.ops.cumsum(weighted)[:, -1].reshape(1, blocks, 1, size))
        return self.rotate.at(summaries, positions[::block][:blocks], context)[0, :, 0]


class CompressedAttention:
    def __init__(self, part: parts.CompressedAttention, load: Loader) -> None:
        self.part, self.load, self.ops = part, load, load.ops
        roles = (
            Role.SHARED_KV,
            Role.LATENT_Q_DOWN,
            Role.LATENT_Q_UP,
            Role.ATTN_OUTPUT_DOWN,
            Role.ATTN_OUTPUT_UP,
        )
        self.keys, self.narrow, self.queries, self.grouped, self.output = (Linear(load, x) for x in roles)
        self.k_norm, self.q_norm = Norm(load, Role.LATENT_NORM), Norm(load, Role.LATENT_Q_NORM)
        self.head_norm, self.sinks = plain_norm(load, part.size), load.floats(Role.ATTN_SINKS)
        self.rotate = Rotation(load, part.rope, part.size - part.rope.size)
        self.compressors = [
            _Compressor(each, load, Rotation(load, part.rope, each.size - part.rope.size))
            for each in part.compressors
        ]
        if part.indexer:
            self.index_queries, self.index_weights = (
                Linear(load, Role.INDEXER_Q_UP),
                Linear(load, Role.INDEXER_WEIGHTS),
            )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, batch = self.part, context.batch
        new = [self.k_norm(self.keys(x)), *(linear(x) for each in self.compressors for linear in each.inputs)]
        weights = batch.split(self.index_weights(x), -1) if part.indexer else None
        narrow = self.q_norm(self.narrow(x))
        q = self.rotate(batch.split(self.head_norm(self.queries(narrow)), part.heads, -1), batch)
        if weights is not None:
            index_q = batch.split(self.index_queries(narrow), weights.shape[2], -1)
            index_q = self.compressors[1].rotate(index_q, batch)
        results = []
        for i, notes in enumerate(context.noted(torch.cat(new, 1))):
            choosing = None if weights is None else (index_q[i], weights[i])
            results.append(
                self._attend(q[i], notes, batch.cursors[i].positions(q.shape[1]), choosing, batch.context)
            )
        mixed = torch.cat(results).view(*q.shape[:2], part.groups, -1)
        return self.output(by_head(self.grouped, mixed).reshape(len(x), -1))

    def _summaries(
        self,
        notes: Tensor,
        positions: Positions,
        count: int,
        choosing: tuple[Tensor, Tensor] | None,
        context: int,
    ) -> tuple[Tensor, Tensor]:
        """With the mask of the last `count` tokens for them."""
        own = notes.split_with_sizes([2 * each.width for each in self.part.compressors], 1)
        summaries, indexer = self.compressors[0](own[0], positions, context), self.part.indexer
        seen = (len(notes) - count + 1 + np.arange(count)) // self.part.compressors[0].block
        mask = mask_of(self.ops, np.arange(len(summaries)) >= seen[:, None])
        if choosing and indexer and len(summaries) > indexer.count:
            keys = self.compressors[1](own[1], positions, context)
            mask = mask + only(choose(self.ops, *choosing, keys, seen, indexer.count), len(keys))
        return summaries, mask

    def _attend(
        self,
        q: Tensor,
        notes: Tensor,
        positions: Positions,
        choosing: tuple[Tensor, Tensor] | None,
        context: int,
    ) -> Tensor:
        """For one sequence. The summaries come first, and both they and the window start at a tile."""
        part, ops, count = self.part, self.ops, len(q)
        start = int(np.argmax(positions > positions[-count] - part.window)) // KEY_TILE * KEY_TILE
        keys = self.rotate.at(notes[None, start:, None, : part.size], positions[start:], context)[0, :, 0]
        mask = mask_of(ops, positions[-count:, None] - positions[start:] >= part.window)
        if self.compressors and len(notes) >= part.compressors[0].block:
            summaries, of_summaries = self._summaries(
                notes[:, part.size :], positions, count, choosing, context
            )
            gap = -len(summaries) % KEY_TILE
            keys = torch.cat([summaries, keys.new_zeros((gap, part.size)), keys])
            mask = torch.cat([of_summaries, mask.new_full((count, gap), -torch.inf), mask], 1)
        cache = self.load.keys_and_values(Cells(1, part.size, part.size, None), 1, len(keys))[0]
        ops.store(cache, keys[None, :, None], 0)
        scoring = AttentionParams(part.size**-0.5, sinks=self.sinks, mask=mask[None])
        mixed = ops.attention(q[None], cache, cache, len(keys) - count, scoring)
        return self.rotate.at(mixed, -positions[-count:], context)
