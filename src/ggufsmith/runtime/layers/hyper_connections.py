"""Hyper-connections, in which the residual stream is several: [tokens, streams * hidden].

Zhu et al., arXiv 2409.19606. A module without inner parts ends the streams, and puts their mixture first.
"""

import torch
from torch import Tensor

from ggufsmith.arch.parts import hyper as parts
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.context import ForwardContext, Module
from ggufsmith.runtime.layers.functional import ordered_sum
from ggufsmith.runtime.layers.linear import JoinableLinears, Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm, plain_norm


def branching(part: parts.Branching, load: Loader) -> Module:
    """Copies the hidden states into each stream."""
    return lambda x, context: x.repeat(1, part.count)


def averaging(part: parts.Averaging, load: Loader) -> Module:
    def mean(streams: Tensor, context: ForwardContext) -> Tensor:
        x = streams.view(len(streams), -1, load.settings.hidden)
        return ordered_sum(x, 1) / x.shape[1]

    return mean


class GatedStreams:
    """`inner` reads the mean of the gated streams, and each stream adds its output with a weight."""

    def __init__(self, part: parts.GatedStreams, load: Loader, inner: Module) -> None:
        self.count = part.count
        self.ops = load.ops
        self.inner = inner
        self.norm = load_norm(load, part.role("norm"), group_size=load.settings.hidden)
        self.down_proj = (
            JoinableLinears(load, part.role("down_inject"), (part.rank, part.count))
            if part.parts
            else Linear(load, part.role("down"))
        )
        self.up_proj = Linear(load, part.role("up"))

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        ops = self.ops
        normed = self.norm(streams)
        if isinstance(self.down_proj, Linear):
            low_rank = self.down_proj(normed)
            h_post = None
        else:
            low_rank, inject = self.down_proj(normed)
            h_post = ops.activate(Activation.SIGMOID, inject / self.count) * 2  # [tokens, streams]
        low_rank = ops.activate(Activation.SILU, low_rank / self.count)
        gated = normed * ops.activate(Activation.SIGMOID, self.up_proj(low_rank))
        mixture = ordered_sum(gated.view(len(streams), self.count, -1), 1) / self.count
        if h_post is None:
            return torch.cat([mixture, streams], 1)
        return streams + (h_post[..., None] * self.inner(mixture, context)[:, None]).flatten(1)


def _mixture(h_pre: Tensor, streams: Tensor) -> Tensor:
    return ordered_sum(h_pre[..., None] * streams.reshape(*h_pre.shape, -1), 1)


class MixedStreams:
    """mHC, which computes H_res x + H_post inner(H_pre x). Xie et al., arXiv 2512.24880."""

    def __init__(self, part: parts.MixedStreams, load: Loader, inner: Module) -> None:
        self.part = part
        self.ops = load.ops
        self.inner = inner
        self.hidden = load.settings.hidden
        self.norm = plain_norm(load, part.count * self.hidden)
        self.proj = Linear(load, part.role("fn"))
        self.bias = load.floats(part.role("base"))
        # H_pre, H_post and H_res have one scale each.
        scale_of_output = [i for i, width in enumerate(part.widths) for _ in range(width)]
        self.scales = load.floats(part.role("scale"))[scale_of_output]

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        h_pre, output_logits = self._weights(streams)
        mixture = _mixture(h_pre, streams)
        if not output_logits:
            return torch.cat([mixture, streams], 1)
        return self._update(streams, self.inner(mixture, context), *output_logits)

    def _weights(self, streams: Tensor) -> tuple[Tensor, list[Tensor]]:
        """H_pre [tokens, streams], and the logits of any H_post and H_res."""
        logits = self.proj(self.norm(streams)) * self.scales + self.bias
        pre_logits, *output_logits = logits.split_with_sizes(self.part.widths, 1)
        return self.ops.activate(Activation.SIGMOID, pre_logits) + self.part.epsilon, output_logits

    def _update(self, streams: Tensor, output: Tensor, post_logits: Tensor, res_logits: Tensor) -> Tensor:
        x = streams.reshape(len(streams), self.part.count, -1)
        h_post = self.ops.activate(Activation.SIGMOID, post_logits) * 2  # [tokens, streams]
        h_res = self._sinkhorn(res_logits)  # [tokens, from stream, to stream]
        y = h_post[..., None] * output[:, None]
        for source in range(self.part.count):
            y = y + h_res[:, source, :, None] * x[:, source, None]
        return y.flatten(1)

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        """Matrices [tokens, streams, streams] whose rows and columns each sum to about 1."""
        count = self.part.count
        epsilon = self.part.epsilon
        x = self.ops.softmax(logits.reshape(-1, count)).view(-1, count, count) + epsilon
        for dim in [1, *[2, 1] * (self.part.iterations - 1)]:
            x = x / (ordered_sum(x, dim).unsqueeze(dim) + epsilon)
        return x


class _LaggedStreams(MixedStreams):
    """The streams are followed by the last sublayer's H_pre, and then by any carried columns."""

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        width = self.part.count * self.hidden
        streams, earlier, context.carried = stream.tensor_split([width, width + self.part.count], 1)
        h_pre, output_logits = self._weights(streams)
        mixture = _mixture(earlier, streams) if earlier.shape[1] else streams[:, : self.hidden]
        streams = self._update(streams, self.inner(mixture, context), *output_logits)
        return torch.cat([streams, h_pre, context.carried], 1)


def lagged_streams(part: parts.LaggedStreams, load: Loader, inner: Module) -> Module:
    if part.parts:
        return _LaggedStreams(part, load, inner)
    width = part.count * load.settings.hidden
    return lambda stream, context: _mixture(stream[:, width : width + part.count], stream[:, :width])
