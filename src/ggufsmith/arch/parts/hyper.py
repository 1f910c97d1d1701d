"""Hyper-connections: several residual streams side by side. Zhu et al., arXiv 2409.19606."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot, joinable_slots
from ggufsmith.arch.parts.wiring import FIRST_LAYER, LAST_LAYER, Either, Rewrite, Sublayer, Sum, Test
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.roles import Role

_MOST_STREAMS = 64
_MOST_ITERATIONS = 1000


def stream_count(s: Settings) -> int:
    count = s.count("hyper_connection.count", least=2)
    if count > _MOST_STREAMS:
        raise s.unsupported("hyper_connection.count")
    return count


@dataclass(frozen=True)
class Branching(Part):
    """The start of the streams, each of which is a copy of the embedding."""

    count: int = 0

    def keys(self, config: Config) -> Keys:
        return {"hyper_connection.count": config.count("hc_count")}

    def sized(self, s: Settings) -> Self:
        return replace(self, count=stream_count(s))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(working=4 * self.count * s.hidden)


@dataclass(frozen=True)
class Averaging(Part):
    """An end of the streams that has no weights: their mean."""


@dataclass(frozen=True)
class HyperConnection(Sum):
    """Parts that read a mixture of the streams, and whose result is added to each stream with a weight.

    Without parts, it ends the streams and returns the mixture, followed by the streams themselves for the
    sake of MTP layers. The names of its tensors have the `prefix`.
    """

    prefix: Literal["hc_attn", "hc_ffn", "output_hc", "nextn.hc_head"] = "output_hc"
    count: int = 0

    def role(self, name: str) -> Role:
        return Role(f"{self.prefix}_{name}")

    def sized(self, s: Settings) -> Self:
        return replace(super().sized(s), count=stream_count(s))


@dataclass(frozen=True)
class GatedStreams(HyperConnection):
    """A hyper-connection whose mixture is the mean of the normed streams, under gates of low `rank`."""

    rank: int = 0

    def keys(self, config: Config) -> Keys:
        return {**super().keys(config), "hyper_connection.low_rank": config.count("hc_lowrank")}

    def sized(self, s: Settings) -> Self:
        return replace(super().sized(s), rank=s.count("hyper_connection.low_rank"))

    def slots(self, s: Settings) -> Iterator[Slot]:
        width = self.count * s.hidden
        yield Slot(self.role("norm"), (width,))
        if self.parts:
            yield from joinable_slots(s, self.role("down_inject"), (self.rank, self.count), width)
        else:
            yield Slot(self.role("down"), (self.rank, width))
        yield Slot(self.role("up"), (width, self.rank))
        yield from super().slots(s)


@dataclass(frozen=True)
class MixedStreams(HyperConnection):
    """A hyper-connection in which one matrix gives all the weights. Xie et al., arXiv 2512.24880.

    Those are each stream's weight in the mixture, its weight for the result, and how the streams pass into
    each other. Sinkhorn's `iterations` make the last doubly stochastic.
    """

    iterations: int = 0
    epsilon: float = 0

    def keys(self, config: Config) -> Keys:
        return {
            **super().keys(config),
            "hyper_connection.sinkhorn_iterations": config.count("hc_sinkhorn_iters"),
            "hyper_connection.epsilon": config.real("hc_eps"),
        }

    def sized(self, s: Settings) -> Self:
        key = "hyper_connection.sinkhorn_iterations"
        iterations = s.count(key)
        if iterations > _MOST_ITERATIONS:
            raise s.unsupported(key)
        return replace(super().sized(s), iterations=iterations, epsilon=s.real("hyper_connection.epsilon"))

    @property
    def widths(self) -> list[int]:
        return [self.count, self.count, self.count**2] if self.parts else [self.count]

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(self.role("fn"), (sum(self.widths), self.count * s.hidden))
        yield Slot(self.role("base"), (sum(self.widths),))
        yield Slot(self.role("scale"), (len(self.widths),))
        yield from super().slots(s)


@dataclass(frozen=True)
class LaggedStreams(MixedStreams):
    """mHC in which the weights of each mixture come from the sublayer before, so that the end needs none."""

    def slots(self, s: Settings) -> Iterator[Slot]:
        return super().slots(s) if self.parts else iter(())


def hyper_connected(
    kind: type[HyperConnection], mixer: Part, ffn: Part, *first: Part, end: Part | None = None
) -> tuple[Sublayer, ...]:
    """The wiring of a layer with several streams. Any `first` parts rewrite them before the mixer."""
    drafting = Test(lambda s: s.layer >= s.layers and kind is GatedStreams)
    ending = Either(LAST_LAYER, end or kind(()), Either(drafting, kind((), "nextn.hc_head")))
    branching = Either(FIRST_LAYER, Branching())
    parts = branching, *first, kind((mixer,), "hc_attn"), kind((ffn,), "hc_ffn"), ending
    return tuple(Rewrite((part,)) for part in parts)
