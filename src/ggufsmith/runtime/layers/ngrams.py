"""Hashed n-gram embeddings. Only the rows that a batch needs are read from their table."""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import ngrams as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.convolution import CausalConv1d
from ggufsmith.runtime.layers.functional import row_sums, sqrt
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm, plain_norm


def _with_history(
    part: parts.HashedNgrams, ops: Ops, context: ForwardContext, new: Tensor, padding: int
) -> Tensor:
    """Ids [sequences, tokens] on the host, preceded by those that their first n-grams reach back to."""
    initial = ops.to_device(torch.full((len(new), len(part.multipliers) - 1), padding))
    ids = torch.cat([context.get_state("ngram ids", initial).cpu(), new], 1)
    context.set_state("ngram ids", ops.to_device(ids[:, new.shape[1] :]))
    return ids


def _table_rows(part: parts.HashedNgrams, with_history: Tensor, end: int | None = None) -> Tensor:
    """Each hash head's row of the table: [sequences, tokens, heads]. An `end` token cuts an n-gram."""
    reach = len(part.multipliers) - 1
    ids = with_history.numpy().astype(np.uint64)
    multipliers = np.array(part.multipliers, np.uint64)
    running_hash = ids[:, reach:] * multipliers[0]
    past_end = np.zeros(running_hash.shape, bool)
    hashes = []  # of 2-grams, 3-grams and so on
    for distance in range(1, reach + 1):
        earlier = ids[:, reach - distance : -distance]
        if end is not None:
            past_end |= earlier == end
            earlier = np.where(past_end, np.uint64(end), earlier)
        running_hash = running_hash ^ (earlier * multipliers[distance])
        hashes.append(running_hash)
    by_head = np.stack(hashes, 2).repeat(len(part.sizes) // reach, 2)
    rows = (by_head % np.array(part.sizes, np.uint64)).astype(np.int64)
    return torch.from_numpy(rows + part.offsets)


def _gated(ops: Ops, products: Tensor, v: Tensor) -> Tensor:
    """v [tokens, hidden] for each stream, gated by the products [tokens, streams * hidden] of q and k."""
    tokens, hidden = v.shape
    scores = row_sums(ops, products.reshape(-1, hidden)).view(tokens, -1) * hidden**-0.5
    gates = ops.activate(Activation.SIGMOID, scores.sign() * sqrt(scores.abs().clamp(min=1e-6)))
    return (gates[..., None] * v[:, None]).flatten(1)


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
        part = self.part
        tokens = context.batch.tokens
        ids = _with_history(part, ops, context, tokens.where(tokens >= 0, part.image), part.end)
        rows = _table_rows(part, ids, part.end)
        embeddings = self.load.look_up(Role.LAYER_EMBEDDING, rows).view(len(streams), -1)
        k = self.k_norm(self.k_proj(embeddings))  # [tokens, streams * hidden]
        gated = _gated(ops, k * self.q_norm(streams), self.v_proj(embeddings))
        convolved = ops.activate(Activation.SILU, self.conv(self.conv_norm(gated), context))
        return streams + (gated + convolved)


class Engram:
    """DeepSeek's form. One matrix gives a key for each stream, and then the value."""

    def __init__(self, part: parts.Engram, load: Loader) -> None:
        self.part = part
        self.load = load
        self.hidden = load.settings.hidden
        self.classes = torch.tensor(part.classes)
        self.kv_proj = Linear(load, Role.ENGRAM_KV)
        self.norm = plain_norm(load, self.hidden)
        self.channel_weights = load.floats(Role.ENGRAM_GATE).flatten()

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        ops = self.load.ops
        width = part.streams * self.hidden
        streams, rest = stream.tensor_split([width], 1)
        ids = _with_history(part, ops, context, self.classes[context.batch.tokens], part.padding)
        embeddings = self.load.look_up(Role.LAYER_EMBEDDING, _table_rows(part, ids)).view(len(stream), -1)
        k, v = self.kv_proj(embeddings).tensor_split([width], 1)
        gated = _gated(ops, self.norm(streams) * self.norm(k) * self.channel_weights, v)
        return torch.cat([streams + gated, rest], 1)
