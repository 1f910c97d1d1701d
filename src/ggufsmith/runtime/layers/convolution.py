"""The short, causal, depthwise convolution over tokens."""

import torch
from torch import Tensor

from ggufsmith.formats.roles import Role
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.loader import Loader


class CausalConv1d:
    """Convolves each channel over a token and a few before it. Those are kept as the state `state_name`."""

    def __init__(self, load: Loader, role: Role, state_name: str = "history", dilation: int = 1) -> None:
        self.weight = load.floats(role).flatten(0, -2).T.contiguous()  # [kernel_size, channels]
        self.bias = load.bias(role)
        self.kernel_size = len(self.weight)
        self.state_name = state_name
        self.dilation = dilation

    def __call__(self, x: Tensor, context: ForwardContext, dynamic_weight: Tensor | None = None) -> Tensor:
        """x: [tokens, channels]. A `dynamic_weight` [tokens, heads, kernel_size] is added to the kernel, and
        has the latest tap first."""
        new = context.batch.split(x, -1)
        sequences, length, channels = new.shape
        reach = (self.kernel_size - 1) * self.dilation
        history = context.get_state(self.state_name, x.new_zeros((sequences, reach, channels)))
        inputs = torch.cat([history, new], 1)
        context.set_state(self.state_name, inputs[:, length:])

        def term(tap: int) -> Tensor:
            weight = self.weight[tap]
            if dynamic_weight is not None:
                by_head = weight.view(dynamic_weight.shape[1], -1)
                weight = (by_head + dynamic_weight[..., -1 - tap, None]).view(new.shape)
            start = tap * self.dilation
            return inputs[:, start : start + length] * weight

        y = term(0)
        for tap in range(1, self.kernel_size):
            y += term(tap)
        if self.bias is not None:
            y = y + self.bias
        return y.view(x.shape)
