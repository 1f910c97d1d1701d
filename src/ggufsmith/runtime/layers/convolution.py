"""The short, causal convolution of each channel by itself."""

import torch
from torch import Tensor

from ggufsmith.formats.roles import Role
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.loader import Loader


class Convolution:
    """Over a token and a few before it, which lie `apart`. Those are the state of that `name`."""

    def __init__(self, load: Loader, role: Role, name: str = "history", apart: int = 1) -> None:
        self.taps, self.bias = load.floats(role).flatten(0, -2).T.contiguous(), load.bias(role)
        self.name, self.apart = name, apart

    def __call__(self, x: Tensor, context: ForwardContext, more: Tensor | None = None) -> Tensor:
        """`more` are each token's own additions to the taps, the latest first: [tokens, heads, taps]."""
        new, reach = context.batch.split(x, -1), (len(self.taps) - 1) * self.apart
        history = context.recall(self.name, x.new_zeros((len(new), reach, x.shape[1])))
        inputs, count = torch.cat([history, new], 1), new.shape[1]
        context.remember(self.name, inputs[:, count:])

        def term(tap: int) -> Tensor:
            taps = self.taps[tap]
            if more is not None:
                taps = (taps.view(more.shape[1], -1) + more[..., -1 - tap, None]).view(new.shape)
            return inputs[:, tap * self.apart :][:, :count] * taps

        y = term(0)
        for tap in range(1, len(self.taps)):
            y += term(tap)
        return (y if self.bias is None else y + self.bias).view(x.shape)
