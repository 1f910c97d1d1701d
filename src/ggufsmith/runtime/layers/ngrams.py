"""Hashed n-gram embeddings. Only the rows that a batch needs are read from their table."""

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts import ngrams as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.convolution import Convolution
from ggufsmith.runtime.layers.functional import root
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm


class NgramInput:
    def __init__(self, part: parts.NgramInput, load: Loader) -> None:
        self.part, self.load, self.hidden = part, load, load.settings.hidden
        self.keys, self.values = Linear(load, Role.NGRAM_KEY), Linear(load, Role.NGRAM_VALUE)
        roles = Role.NGRAM_NORM_KEY, Role.NGRAM_NORM_QUERY, Role.NGRAM_NORM_CONV
        self.k_norm, self.q_norm, self.norm = (Norm(load, role, run=self.hidden) for role in roles)
        self.convolve = Convolution(load, Role.NGRAM_CONV1D, "ngram history", len(part.multipliers))

    def _rows(self, context: ForwardContext) -> Tensor:
        """[sequences, tokens, heads]."""
        part, tokens, place = self.part, context.batch.tokens, self.load.ops.to_device
        reach, count = len(part.multipliers) - 1, tokens.shape[1]
        earlier = context.recall("ngram ids", place(torch.full((len(tokens), reach), part.end))).cpu()
        ids = torch.cat([earlier, tokens.where(tokens >= 0, part.image)], 1)
        context.remember("ngram ids", place(ids[:, count:]))
        first, *others = np.array(part.multipliers, np.uint64)
        known, hashes = ids.numpy().astype(np.uint64), []
        mixed, ended = known[:, reach:] * first, np.zeros(tokens.shape, bool)
        for back, multiplier in enumerate(others, 1):
            ended |= (before := known[:, reach - back : -back]) == part.end
            hashes.append(mixed := mixed ^ np.where(ended, np.uint64(part.end), before) * multiplier)
        by_head = np.stack(hashes, 2).repeat(len(part.sizes) // reach, 2)
        return torch.from_numpy((by_head % np.array(part.sizes, np.uint64)).astype(np.int64) + part.offsets)

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        ops, tokens = self.load.ops, len(streams)
        embeddings = self.load.look_up(Role.LAYER_EMBEDDING, self._rows(context)).view(tokens, -1)
        keys, values = self.k_norm(self.keys(embeddings)), self.values(embeddings)
        products = (keys * self.q_norm(streams)).view(-1, self.hidden)
        scores = ops.cumsum(products)[:, -1].view(tokens, -1) * self.hidden**-0.5
        gates = ops.activate(Activation.SIGMOID, scores.sign() * root(scores.abs().clamp(min=1e-6)))
        gained = (gates[..., None] * values[:, None]).flatten(1)
        return streams + (gained + ops.activate(Activation.SILU, self.convolve(self.norm(gained), context)))
