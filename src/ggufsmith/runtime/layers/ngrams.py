"""Hashed n-gram embeddings. Only the rows that a batch needs are read from their table."""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import ngrams as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.convolution import CausalConv1d
from ggufsmith.runtime.layers.functional import row_sums, sqrt
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm


class NgramInput:
    """Adds the embeddings of the n-grams that end at each token, gated by their match with each stream."""

    def __init__(self, part: parts.NgramInput, load: Loader) -> None:
        self.part = part
        self.load = load
        self.ops = load.ops
        self.hidden = load.settings.hidden
        self.k_proj = Linear(load, Role.NGRAM_KEY)
        self.v_proj = Linear(load, Role.NGRAM_VALUE)
        self.k_norm = load_norm(load, Role.NGRAM_NORM_KEY, group_size=self.hidden)
        self.q_norm = load_norm(load, Role.NGRAM_NORM_QUERY, group_size=self.hidden)
        self.conv_norm = load_norm(load, Role.NGRAM_NORM_CONV, group_size=self.hidden)
        self.conv = CausalConv1d(load, Role.NGRAM_CONV1D, "ngram history", dilation=len(part.multipliers))

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        """`streams` and the result: [tokens, streams * hidden]."""
        ops = self.ops
        tokens = len(streams)
        embeddings = self.load.look_up(Role.LAYER_EMBEDDING, self._table_rows(context)).view(tokens, -1)
        k = self.k_norm(self.k_proj(embeddings))  # [tokens, streams * hidden]
        v = self.v_proj(embeddings)  # [tokens, hidden]
        q = self.q_norm(streams)
        scores = row_sums(ops, (k * q).view(-1, self.hidden)).view(tokens, -1) * self.hidden**-0.5
        gates = ops.activate(Activation.SIGMOID, scores.sign() * sqrt(scores.abs().clamp(min=1e-6)))
        gated = (gates[..., None] * v[:, None]).flatten(1)
        convolved = ops.activate(Activation.SILU, self.conv(self.conv_norm(gated), context))
        return streams + (gated + convolved)

    def _with_history(self, context: ForwardContext, reach: int) -> Tensor:
        """Token ids [sequences, reach + tokens] on the host, starting with those before the batch."""
        tokens = context.batch.tokens
        padding = self.ops.to_device(torch.full((len(tokens), reach), self.part.end))
        history = context.get_state("ngram ids", padding).cpu()
        ids = torch.cat([history, tokens.where(tokens >= 0, self.part.image)], 1)
        context.set_state("ngram ids", self.ops.to_device(ids[:, tokens.shape[1] :]))
        return ids

    def _table_rows(self, context: ForwardContext) -> Tensor:
        """Each hash head's row of the table: [sequences, tokens, heads]. An end token cuts an n-gram."""
        part = self.part
        reach = len(part.multipliers) - 1
        ids = self._with_history(context, reach).numpy().astype(np.uint64)
        multipliers = np.array(part.multipliers, np.uint64)
        running_hash = ids[:, reach:] * multipliers[0]
        past_end = np.zeros(running_hash.shape, bool)
        hashes = []  # of 2-grams, 3-grams and so on
        for distance in range(1, reach + 1):
            earlier = ids[:, reach - distance : -distance]
            past_end |= earlier == part.end
            earlier = np.where(past_end, np.uint64(part.end), earlier)
            running_hash = running_hash ^ (earlier * multipliers[distance])
            hashes.append(running_hash)
        by_head = np.stack(hashes, 2).repeat(len(part.sizes) // reach, 2)
        rows = (by_head % np.array(part.sizes, np.uint64)).astype(np.int64)
        return torch.from_numpy(rows + part.offsets)
