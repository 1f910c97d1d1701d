"""Hyper-connections. The stream is [tokens, streams * hidden]."""

from collections.abc import Callable

import torch
from torch import Tensor

from ggufsmith.arch.parts import hyper as parts
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.context import Block, ForwardContext
from ggufsmith.runtime.layers.functional import total
from ggufsmith.runtime.layers.linear import JoinableLinears, Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm, plain_norm


def branching(part: parts.Branching, load: Loader) -> Block:
    return lambda x, context: x.repeat(1, part.count)


class GatedStreams:
    def __init__(self, part: parts.GatedStreams, load: Loader, inner: Block) -> None:
        self.count, self.ops, self.inner = part.count, load.ops, inner
        self.norm = Norm(load, part.role("norm"), run=load.settings.hidden)
        self.down = (
            JoinableLinears(load, part.role("down_inject"), (part.rank, part.count))
            if part.parts
            else Linear(load, part.role("down"))
        )
        self.up = Linear(load, part.role("up"))

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        activate, count, normed = self.ops.activate, self.count, self.norm(streams)
        if isinstance(self.down, Linear):
            low = self.down(normed)
            shares = None
        else:
            low, inject = self.down(normed)
            shares = activate(Activation.SIGMOID, inject / count) * 2
        low = activate(Activation.SILU, low / count)
        gated = normed * activate(Activation.SIGMOID, self.up(low))
        mixture = total(gated.view(len(streams), count, -1), 1) / count
        if shares is None:
            return torch.cat([mixture, streams], 1)
        return streams + (shares[..., None] * self.inner(mixture, context)[:, None]).flatten(1)


class MixedStreams:
    def __init__(self, part: parts.MixedStreams, load: Loader, inner: Block) -> None:
        self.part, self.ops, self.inner = part, load.ops, inner
        self.norm: Callable[[Tensor], Tensor] = plain_norm(load, part.count * load.settings.hidden)
        self.controls, self.base = Linear(load, part.role("fn")), load.floats(part.role("base"))
        self.scales = load.floats(part.role("scale"))[
            [i for i, n in enumerate(part.widths) for _ in range(n)]
        ]

    def _passing(self, logits: Tensor) -> Tensor:
        """[tokens, from, to], whose rows and columns each sum to about 1."""
        count, epsilon = self.part.count, self.part.epsilon
        x = self.ops.softmax(logits.reshape(-1, count)).view(-1, count, count) + epsilon
        for axis in [1, *[2, 1] * (self.part.iterations - 1)]:
            x = x / (total(x, axis).unsqueeze(axis) + epsilon)
        return x

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        part, activate, each = self.part, self.ops.activate, streams.view(len(streams), self.part.count, -1)
        controls = self.controls(self.norm(streams)) * self.scales + self.base
        weights, *writing = controls.split_with_sizes(part.widths, 1)
        mixture = total((activate(Activation.SIGMOID, weights) + part.epsilon)[..., None] * each, 1)
        if not writing:
            return torch.cat([mixture, streams], 1)
        shares, passing = activate(Activation.SIGMOID, writing[0]) * 2, self._passing(writing[1])
        written = shares[..., None] * self.inner(mixture, context)[:, None]
        passed = (passing[:, i, :, None] * each[:, i, None] for i in range(part.count))
        return sum(passed, written).flatten(1)
