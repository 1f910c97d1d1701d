"""The input and the output of a layer for multi-token prediction. DeepSeek-AI, arXiv 2412.19437."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import mtp as parts
from ggufsmith.formats.roles import Role
from ggufsmith.runtime.layers.context import ForwardContext, Module
from ggufsmith.runtime.layers.functional import identity
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm, optional_norm


class NextToken:
    """Joins each token's hidden state with the embedding of a later token.

    A sequence's last tokens have no later ones, and take its first tokens instead.
    """

    def __init__(self, part: parts.NextToken, load: Loader) -> None:
        self.part = part
        self.load = load
        self.eh_proj = Linear(load, Role.MTP_PROJECTION)
        self.final_norm = optional_norm(load, load.stream.final_norm if part.ahead == 1 else None)
        self.enorm = load_norm(load, Role.MTP_TOKEN_NORM)
        self.hnorm = load_norm(load, Role.MTP_STATE_NORM, group_size=load.settings.hidden)

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        hidden = self.load.settings.hidden
        streams = self.part.streams
        table = Role.MTP_EMBEDDING if self.load.has(Role.MTP_EMBEDDING) else Role.EMBEDDING
        later_tokens = context.batch.tokens.roll(-self.part.ahead, 1)
        e = self.enorm(self.load.look_up(table, later_tokens))
        h = stream[:, -streams * hidden :] if streams else self.final_norm(stream[:, :hidden])
        h = self.hnorm(h)
        joined = torch.cat([e.repeat_interleave(streams or 1, 0), h.view(-1, hidden)], 1)
        return self.eh_proj(joined).view(len(stream), -1)


def draft_head(part: parts.DraftHead, load: Loader) -> Module:
    """The norm before an MTP layer's head. Hooks are shown the head's input, but no logits are computed."""
    role = Role.MTP_HEAD_NORM if load.has(Role.MTP_HEAD_NORM) else load.stream.final_norm
    norm = load_norm(load, role, centered=load.stream.centered_drafts) if role else identity

    def normed(stream: Tensor, context: ForwardContext) -> Tensor:
        x, carried = stream.tensor_split([load.settings.hidden], 1)
        x = norm(x)
        if load.hooks.matmul and load.has(Role.MTP_HEAD):
            load.hooks.matmul(load.name(Role.MTP_HEAD), x, None, None)
        return torch.cat([x, carried], 1)

    return normed
