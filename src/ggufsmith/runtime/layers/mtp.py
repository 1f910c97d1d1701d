"""Into a layer for multi-token prediction, and out of it."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import mtp as parts
from ggufsmith.formats.roles import Role
from ggufsmith.runtime.layers.context import Block, ForwardContext
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm, optional_norm


class NextToken:
    """A sequence's last tokens have none ahead, and take its first."""

    def __init__(self, part: parts.NextToken, load: Loader) -> None:
        self.part, self.load, self.projection = part, load, Linear(load, Role.MTP_PROJECTION)
        self.final_norm = optional_norm(load, load.stream.final_norm if part.ahead == 1 else None)
        self.token_norm = Norm(load, Role.MTP_TOKEN_NORM)
        self.state_norm = Norm(load, Role.MTP_STATE_NORM, run=load.settings.hidden)

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        load, hidden, streams = self.load, self.load.settings.hidden, self.part.streams
        table = Role.MTP_EMBEDDING if load.has(Role.MTP_EMBEDDING) else Role.EMBEDDING
        tokens = self.token_norm(load.look_up(table, context.batch.tokens.roll(-self.part.ahead, 1)))
        states = self.state_norm(
            stream[:, -streams * hidden :] if streams else self.final_norm(stream[:, :hidden])
        )
        joined = torch.cat([tokens.repeat_interleave(streams or 1, 0), states.view(-1, hidden)], 1)
        return self.projection(joined).view(len(stream), -1)


def draft_head(part: parts.DraftHead, load: Loader) -> Block:
    role = Role.MTP_HEAD_NORM if load.has(Role.MTP_HEAD_NORM) else load.stream.final_norm
    norm = role and Norm(load, role, centered=load.stream.centered_drafts)

    def normed(stream: Tensor, context: ForwardContext) -> Tensor:
        x, rest = stream.tensor_split([load.settings.hidden], 1)
        x = norm(x) if norm else x
        if load.hooks.matmul and load.has(Role.MTP_HEAD):
            load.hooks.matmul(load.name(Role.MTP_HEAD), x, None, None)
        return torch.cat([x, rest], 1)

    return normed
