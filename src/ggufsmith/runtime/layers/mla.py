"""Multi-head latent attention."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import latent as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import AttentionParams
from ggufsmith.runtime.layers.attention_core import Attending, by_head
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.indexer import TokenIndexer
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm
from ggufsmith.runtime.layers.rope import Rotation


class LatentAttention:
    def __init__(self, part: parts.LatentAttention, load: Loader) -> None:
        self.part = part
        if part.query_rank:
            self.narrow, self.q_norm = (
                Linear(load, Role.LATENT_Q_DOWN),
                Norm(load, Role.LATENT_Q_NORM, part.epsilon),
            )
        self.queries = Linear(load, Role.LATENT_Q_UP if part.query_rank else Role.ATTN_Q)
        roles = Role.LATENT_DOWN, Role.LATENT_K, Role.LATENT_V, Role.ATTN_OUTPUT
        self.down, self.inward, self.outward, self.output = (Linear(load, role) for role in roles)
        self.norm = Norm(load, Role.LATENT_NORM, part.epsilon)
        self.rotate = Rotation(load, part.rope) if part.rotated else lambda x, batch: x
        self.indexer = TokenIndexer(part.indexer, load, part.rope) if part.indexer else None
        self.attend = Attending(load, part.cells, AttentionParams(part.scale, part.causal))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, batch = self.part, context.batch
        latent = batch.split(self.down(x), 1, -1)
        narrow = self.q_norm(self.narrow(x)) if part.query_rank else x
        q, values = batch.split(self.queries(narrow), part.heads, -1), self.norm(latent[..., : part.rank])
        masks = self.indexer(x, narrow, context) if self.indexer else []
        keys = torch.cat([values, self.rotate(latent[..., part.rank :], batch)], 3)
        inside = by_head(self.inward, q[..., : part.plain_size])
        q = torch.cat([inside, self.rotate(q[..., part.plain_size :], batch)], 3)
        mixed = self.attend(q, keys, values, context, masks)
        return self.output(by_head(self.outward, mixed).reshape(len(x), -1))
