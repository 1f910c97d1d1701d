"""A layer, built from its family's parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ggufsmith.arch.parts import altup as altup_parts
from ggufsmith.arch.parts import attention as attention_parts
from ggufsmith.arch.parts import compressed as compressed_parts
from ggufsmith.arch.parts import depth as depth_parts
from ggufsmith.arch.parts import feed_forward as feed_forward_parts
from ggufsmith.arch.parts import hyper as hyper_parts
from ggufsmith.arch.parts import latent as latent_parts
from ggufsmith.arch.parts import mtp as mtp_parts
from ggufsmith.arch.parts import ngrams as ngram_parts
from ggufsmith.arch.parts import recurrent as recurrent_parts
from ggufsmith.arch.parts import relative as relative_parts
from ggufsmith.arch.parts import shared_compression as shared_parts
from ggufsmith.arch.parts import wiring
from ggufsmith.arch.parts.base import Part
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.layers import (
    altup,
    attention,
    compressed_attention,
    depth,
    feed_forward,
    hyper_connections,
    mla,
    moe,
    mtp,
    ngrams,
    relative_attention,
    shared_compression,
    ssm,
)
from ggufsmith.runtime.layers.context import ForwardContext, LayerCache, Module
from ggufsmith.runtime.layers.functional import scaled
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import optional_norm


class Sum:
    """The sum of modules that take the same input."""

    def __init__(self, part: wiring.Sum, load: Loader) -> None:
        self.modules = [_build(inner, load) for inner in part.parts]

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        first, *rest = (module(x, context) for module in self.modules)
        return sum(rest, first)


class Normed(Sum):
    """A sum of modules between two optional norms."""

    def __init__(self, part: wiring.Normed, load: Loader) -> None:
        super().__init__(part, load)
        self.pre_norm = optional_norm(load, part.before)
        self.post_norm = optional_norm(load, part.after, part.after_epsilon)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.post_norm(super().__call__(self.pre_norm(x), context))


def _deepstack(part: wiring.Deepstack, load: Loader) -> Module:
    """Gives image tokens the features of the vision tower's branch for this layer."""

    def features(x: Tensor, context: ForwardContext) -> Tensor:
        if not context.batch.has_images:
            return x.new_zeros(1)
        return load.images(context.batch, branch=1 + load.settings.layer)

    return features


def _around(wrapper: Callable[[Any, Loader, Module], Module]) -> Callable[[Any, Loader], Module]:
    """The builder of a module that wraps the sum of its part's inner parts."""
    return lambda part, load: wrapper(part, load, Sum(part, load))


_BUILDERS: dict[type, Callable[[Any, Loader], Module]] = {
    wiring.Sum: Sum,
    wiring.Normed: Normed,
    wiring.Deepstack: _deepstack,
    hyper_parts.Branching: hyper_connections.branching,
    hyper_parts.Averaging: hyper_connections.averaging,
    altup_parts.Widening: altup.Widening,
    altup_parts.Prediction: altup.Prediction,
    altup_parts.Correction: _around(altup.Correction),
    altup_parts.Narrowing: altup.Narrowing,
    altup_parts.Laurel: altup.Laurel,
    hyper_parts.GatedStreams: _around(hyper_connections.GatedStreams),
    hyper_parts.MixedStreams: _around(hyper_connections.MixedStreams),
    hyper_parts.LaggedStreams: _around(hyper_connections.lagged_streams),
    depth_parts.NextIteration: depth.next_iteration,
    depth_parts.OverDepth: _around(depth.OverDepth),
    relative_parts.Convolved: _around(relative_attention.convolved),
    relative_parts.RelativeAttention: relative_attention.RelativeAttention,
    mtp_parts.NextToken: mtp.NextToken,
    mtp_parts.DraftHead: mtp.draft_head,
    ngram_parts.NgramInput: ngrams.NgramInput,
    ngram_parts.Engram: ngrams.Engram,
    shared_parts.SharedCompression: shared_compression.SharedCompression,
    compressed_parts.CompressedAttention: compressed_attention.CompressedAttention,
    attention_parts.Attention: attention.Attention,
    latent_parts.LatentAttention: mla.LatentAttention,
    recurrent_parts.ShortConvolution: ssm.ShortConvolution,
    recurrent_parts.Mamba: ssm.Mamba,
    recurrent_parts.Mamba2: ssm.Mamba2,
    recurrent_parts.DeltaNet: ssm.DeltaNet,
    recurrent_parts.KimiDelta: ssm.KimiDelta,
    feed_forward_parts.FeedForward: feed_forward.feed_forward,
    feed_forward_parts.LayerInput: feed_forward.LayerInput,
    feed_forward_parts.SharedExpert: moe.SharedExpert,
    feed_forward_parts.Experts: moe.Experts,
    feed_forward_parts.HashedExperts: moe.HashedExperts,
}


def _build(part: Part, load: Loader) -> Module:
    """The module for a part, by the nearest of its classes that has a builder."""
    builder = next(_BUILDERS[kind] for kind in type(part).__mro__ if kind in _BUILDERS)
    return builder(part, load)


class Sublayer:
    """Adds a residual branch to the stream, which is [tokens, hidden] followed by any carried columns."""

    def __init__(self, part: wiring.Sublayer, load: Loader) -> None:
        self.ops = load.ops
        self.hidden = load.settings.hidden
        self.branch = Sum(part, load) if part.parts else None
        self.residual_scale = load.stream.residual_scale
        self.norm = optional_norm(load, part.norm)
        self.factor = part.factor
        self.output_scale = load.floats(part.scale) if part.scale else None

    def __call__(self, stream: Tensor, batch: TokenBatch, cache: LayerCache | None = None) -> Tensor:
        x = stream[:, : self.hidden]
        context = ForwardContext(batch, cache, carried=stream[:, self.hidden :])
        if self.branch:
            x = self.ops.add(x, scaled(self.branch(x, context), self.residual_scale))
        x = scaled(self.norm(x), self.factor)
        if self.output_scale is not None:
            x = x * self.output_scale
        return torch.cat([x, context.carried], 1) if context.carried.shape[1] else x

    def normed_input(self, stream: Tensor) -> Tensor | None:
        """The stream after the sublayer's first norm, if the sublayer begins with one."""
        first = self.branch.modules[0] if self.branch else None
        return first.pre_norm(stream[:, : self.hidden]) if isinstance(first, Normed) else None


class Rewrite:
    """A sublayer whose module takes the whole stream, and replaces it."""

    def __init__(self, part: wiring.Rewrite, load: Loader) -> None:
        self.module = Sum(part, load)

    def __call__(self, stream: Tensor, batch: TokenBatch, cache: LayerCache | None = None) -> Tensor:
        return self.module(stream, ForwardContext(batch, cache, carried=stream[:, :0]))

    def normed_input(self, stream: Tensor) -> Tensor | None:
        return None


class Layer:
    """Sublayers that run one after another."""

    def __init__(self, sublayers: Sequence[wiring.Sublayer], load: Loader) -> None:
        self.sublayers = [
            Rewrite(part, load) if isinstance(part, wiring.Rewrite) else Sublayer(part, load)
            for part in sublayers
        ]

    def __call__(self, x: Tensor, batch: TokenBatch, cache: LayerCache | None = None) -> Tensor:
        for sublayer in self.sublayers:
            x = sublayer(x, batch, cache)
        return x
