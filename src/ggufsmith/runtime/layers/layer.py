"""A layer, built from its family's parts. All is written once, over the Ops protocol."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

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
from ggufsmith.arch.parts import wiring
from ggufsmith.arch.parts.base import Part
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.layers import (
    attention,
    compressed_attention,
    depth,
    feed_forward,
    hyper_connections,
    mla,
    mtp,
    ngrams,
    relative_attention,
    ssm,
)
from ggufsmith.runtime.layers.context import Block, ForwardContext, LayerCache
from ggufsmith.runtime.layers.functional import times
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import optional_norm


class Sum:
    def __init__(self, part: wiring.Sum, load: Loader) -> None:
        self.blocks = [_build(inner, load) for inner in part.parts]

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        first, *rest = (block(x, context) for block in self.blocks)
        return sum(rest, first)


class Normed(Sum):
    def __init__(self, part: wiring.Normed, load: Loader) -> None:
        super().__init__(part, load)
        self.before, self.after = (
            optional_norm(load, part.before),
            optional_norm(load, part.after, part.after_epsilon),
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.after(super().__call__(self.before(x), context))


def _deepstack(part: wiring.Deepstack, load: Loader) -> Block:
    def gained(x: Tensor, context: ForwardContext) -> Tensor:
        batch = context.batch
        return load.images(batch, 1 + load.settings.layer) if batch.has_images else x.new_zeros(1)

    return gained


def _around(block: Callable[[Any, Loader, Block], Block]) -> Callable[[Any, Loader], Block]:
    """For one that is given its part's inner parts."""
    return lambda part, load: block(part, load, Sum(part, load))


_BLOCKS: dict[type, Callable[[Any, Loader], Block]] = {
    wiring.Sum: Sum,
    wiring.Normed: Normed,
    wiring.Deepstack: _deepstack,
    hyper_parts.Branching: hyper_connections.branching,
    hyper_parts.GatedStreams: _around(hyper_connections.GatedStreams),
    hyper_parts.MixedStreams: _around(hyper_connections.MixedStreams),
    depth_parts.NextIteration: depth.next_lap,
    depth_parts.OverDepth: _around(depth.OverDepth),
    relative_parts.Convolved: _around(relative_attention.convolved),
    relative_parts.RelativeAttention: relative_attention.RelativeAttention,
    mtp_parts.NextToken: mtp.NextToken,
    mtp_parts.DraftHead: mtp.draft_head,
    ngram_parts.NgramInput: ngrams.NgramInput,
    compressed_parts.CompressedAttention: compressed_attention.CompressedAttention,
    attention_parts.Attention: attention.Attention,
    latent_parts.LatentAttention: mla.LatentAttention,
    recurrent_parts.ShortConvolution: ssm.ShortConvolution,
    recurrent_parts.Mamba: ssm.Mamba,
    recurrent_parts.Mamba2: ssm.Mamba2,
    recurrent_parts.DeltaNet: ssm.DeltaNet,
    recurrent_parts.KimiDelta: ssm.KimiDelta,
    feed_forward_parts.FeedForward: feed_forward.FeedForward,
    feed_forward_parts.SharedExpert: feed_forward.SharedExpert,
    feed_forward_parts.Experts: feed_forward.Experts,
    feed_forward_parts.HashedExperts: feed_forward.HashedExperts,
    feed_forward_parts.LayerInput: feed_forward.LayerInput,
}


def _build(part: Part, load: Loader) -> Block:
    return next(_BLOCKS[kind] for kind in type(part).__mro__ if kind in _BLOCKS)(part, load)


class Sublayer:
    """Adds to the stream. That is [tokens, hidden], followed by any columns that are passed on."""

    def __init__(self, part: wiring.Sublayer, load: Loader) -> None:
        self.change = Sum(part, load) if part.parts else None
        self.hidden, self.scale = load.settings.hidden, load.stream.residual_scale
        self.norm, self.gain = optional_norm(load, part.norm), load.floats(part.scale) if part.scale else None

    def __call__(self, stream: Tensor, batch: TokenBatch, cache: LayerCache | None = None) -> Tensor:
        x, context = stream[:, : self.hidden], ForwardContext(batch, cache, stream[:, self.hidden :])
        x = self.norm(x + times(self.change(x, context), self.scale) if self.change else x)
        x = x if self.gain is None else x * self.gain
        return torch.cat([x, context.carried], 1) if context.carried.shape[1] else x

    def normed_input(self, stream: Tensor) -> Tensor | None:
        """The stream after the sublayer's first norm, if the sublayer begins with one."""
        first = self.change.blocks[0] if self.change else None
        return first.before(stream[:, : self.hidden]) if isinstance(first, Normed) else None


class Rewrite:
    def __init__(self, part: wiring.Rewrite, load: Loader) -> None:
        self.block = Sum(part, load)

    def __call__(self, stream: Tensor, batch: TokenBatch, cache: LayerCache | None = None) -> Tensor:
        return self.block(stream, ForwardContext(batch, cache, stream[:, :0]))

    def normed_input(self, stream: Tensor) -> Tensor | None:
        return None


class Layer:
    def __init__(self, sublayers: Sequence[wiring.Sublayer], load: Loader) -> None:
        self.sublayers = [
            Rewrite(x, load) if isinstance(x, wiring.Rewrite) else Sublayer(x, load) for x in sublayers
        ]

    def __call__(self, x: Tensor, batch: TokenBatch, cache: LayerCache | None = None) -> Tensor:
        for sublayer in self.sublayers:
            x = sublayer(x, batch, cache)
        return x
