"""DeepSeek V4.1's attention, whose layers pass on compressed KV and choices in the carried columns.

A token carries its entry and that entry's key, both without RoPE, then its choices, and then its candidates.
The entry of a block is that of its last token. Choices and candidates have no columns while all are chosen.
Each layer caches the entries again, after its own KV, so that it needs no other layer's cache.
"""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import shared_compression as parts
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.roles import Role
from ggufsmith.runtime.batch import Positions
from ggufsmith.runtime.layers.compressed_attention import WindowAndBlocks
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.functional import additive_mask, ordered_sum, stable_topk
from ggufsmith.runtime.layers.indexer import index_scores, padded_choices, topk_mask, visible_blocks
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm
from ggufsmith.runtime.layers.rope import RotaryEmbedding


class _Compressor:
    """Makes each token's entry and its key. A pair of tokens is pooled by a softmax for each channel."""

    def __init__(self, part: parts.SharedCompression, load: Loader) -> None:
        self.part = part
        self.ops = load.ops
        self.kv_proj = Linear(load, Role("attn_compressor_kv"))
        self.gate_proj = Linear(load, Role("attn_compressor_gate")) if part.block > 1 else None
        self.norm = load_norm(load, Role("attn_compressor_norm"))
        self.k_proj = Linear(load, Role.INDEXER_K)
        self.k_norm = load_norm(load, Role.INDEXER_K_NORM)

    def _entries(self, x: Tensor, context: ForwardContext) -> Tensor:
        """The entries [tokens, head_dim]."""
        kv = self.kv_proj(x)
        if not self.gate_proj:
            return self.norm(kv)
        own = torch.cat([kv, self.gate_proj(x)], 1)
        length = context.batch.shape[1]
        first_of_pair = []
        for cached in context.update_indexer_cache(own, self.part.size + self.part.entry_width):
            cells = torch.arange(len(cached) - length, len(cached)) // 2 * 2
            first_of_pair.append(cached.index_select(0, self.ops.to_device(cells)))
        values, gates = torch.stack([torch.cat(first_of_pair), own], 2).chunk(2, 1)
        weights = self.ops.softmax(gates.reshape(-1, 2)).view(values.shape)
        return self.norm(ordered_sum(weights * values, 2))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        entries = self._entries(x, context)
        return torch.cat([entries, self.k_norm(self.k_proj(entries)).detach()], 1)


class SharedCompression(WindowAndBlocks):
    def __init__(self, part: parts.SharedCompression, load: Loader) -> None:
        super().__init__(part, load)
        self.part = part
        self.compressor = _Compressor(part, load) if part.compresses else None
        self.indexer_rope = RotaryEmbedding(load, part.rope, part.key_size - part.rope.size)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        batch = context.batch
        length = batch.shape[1]
        kv = self.kv_norm(self.kv_proj(x))
        weights = self.indexer_weights_proj(x) if part.indexer else None
        q_latent = self.q_a_norm(self.q_a_proj(x))
        entries = self.compressor(x, context) if self.compressor else context.carried[:, : part.entry_width]
        q = self.rope(batch.split(self.q_b_proj(q_latent), part.heads, -1), batch)
        cached = context.update_indexer_cache(torch.cat([kv, entries], 1))

        most = max(map(len, cached)) // part.block if part.block else 0
        top_k = part.top_k if most > part.top_k else 0
        _, choices, candidates = context.carried.tensor_split([part.entry_width, part.entry_width + top_k], 1)
        if weights is not None:
            indexer_q = batch.split(self.indexer_q_proj(q_latent), weights.shape[1], -1)
            choices = candidates[:, :0]
            if not part.candidates or part.candidates.picks:
                candidates = choices
            if top_k:
                choices, candidates = self._choose(indexer_q, weights, cached, candidates, context)
            context.carried = torch.cat([entries, choices, candidates], 1)

        outputs = []
        for i, cursor in enumerate(batch.cursors):
            positions = cursor.positions(length)
            own = choices[i * length : (i + 1) * length]
            blocks = self._blocks(cached[i], own, positions, batch.context)
            outputs.append(self._attend(q[i], cached[i][:, : part.size], blocks, positions, batch.context))
        return self._project(outputs)

    def _of_blocks(self, rows: Tensor, rope: RotaryEmbedding, positions: Positions, context: int) -> Tensor:
        """The row of each whole block's last token, with RoPE at the block's first position."""
        block = self.part.block
        last = rows[block - 1 :: block]
        return rope.at(last[None, :, None], positions[::block][: len(last)], context)[0, :, 0]

    def _blocks(
        self, cached: Tensor, choices: Tensor, positions: Positions, context: int
    ) -> tuple[Tensor, Tensor] | None:
        """One sequence's compressed KV, and the mask of its last tokens."""
        part = self.part
        if not 0 < part.block <= len(cached):
            return None
        compressed = self._of_blocks(cached[:, part.size : 2 * part.size], self.rope, positions, context)
        visible = visible_blocks(len(cached), len(choices), part.block)
        mask = additive_mask(self.ops, np.arange(len(compressed)) >= visible[:, None])
        return compressed, mask + topk_mask(choices.long(), len(compressed)) if choices.shape[1] else mask

    @torch.no_grad()
    def _choose(
        self, q: Tensor, weights: Tensor, cached: list[Tensor], candidates: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Each token's choices, and the candidates for later layers, as floats."""
        part = self.part
        batch = context.batch
        length = batch.shape[1]
        rule = part.candidates
        picks = rule and rule.picks and max(map(len, cached)) // part.block > rule.count * rule.length
        q = self.indexer_rope(q, batch)
        choices = []
        picked = []
        for i, cursor in enumerate(batch.cursors):
            own = slice(i * length, (i + 1) * length)
            keys = cached[i][:, 2 * part.size :]
            if len(keys) < part.block:  # a key that no token sees keeps the shapes
                k = keys.new_zeros((1, part.key_size))
            else:
                k = self._of_blocks(keys, self.indexer_rope, cursor.positions(length), batch.context)
            visible = visible_blocks(len(keys), length, part.block)
            for tokens, scores in index_scores(self.ops, q[i], weights[own], k, visible):
                if rule and picks:
                    picked.append(self._best_runs(scores, visible[tokens], rule))
                allowed = scores
                if rule and candidates.shape[1]:
                    runs = topk_mask(candidates[own][tokens].long(), cdiv(len(k), rule.length))
                    allowed = scores + runs.repeat_interleave(rule.length, 1)[:, : len(k)]
                choices.append(padded_choices(stable_topk(allowed, part.top_k), part.top_k))
        return torch.cat(choices).float(), torch.cat(picked).float() if picks else candidates

    def _best_runs(self, scores: Tensor, visible: Positions, rule: parts.Candidates) -> Tensor:
        """The runs with the highest scores in them. The run of a token's newest entry is always one."""
        padding = scores.new_full((len(scores), -scores.shape[1] % rule.length), -torch.inf)
        best = torch.cat([scores, padding], 1).view(len(scores), -1, rule.length).amax(2)
        newest = torch.from_numpy(np.maximum(visible - 1, 0)[:, None] // rule.length)
        best = best.scatter(1, self.ops.to_device(newest), torch.inf)
        return padded_choices(stable_topk(best, rule.count), rule.count)
