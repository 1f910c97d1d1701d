"""Hyper-connections: several residual streams side by side. Zhu et al., arXiv 2409.19606."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot, joinable_slots
from ggufsmith.arch.parts.wiring import FIRST_LAYER, LAST_LAYER, Either, Rewrite, Sublayer, Sum, Test
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.roles import Role

_MOST_STREAMS, _MOST_ITERATIONS = 64, 1000


def stream_count(s: Settings) -> int:
    if (count := s.count("hyper_connection.count", least=2)) > _MOST_STREAMS:
        raise s.unsupported("hyper_connection.count")
    return count


@dataclass(frozen=True)
class Branching(Part):
    """Each stream starts as the embedding."""

    count: int = 0

    def keys(self, config: Config) -> Keys:
        return {"hyper_connection.count": config.count("hc_count")}

    def sized(self, s: Settings) -> Self:
        return replace(self, count=stream_count(s))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(working=4 * self.count * s.hidden)


@dataclass(frozen=True)
class HyperConnection(Sum):
    """Its parts read a mixture of the streams, and each stream gains a share of their result. One without
    parts ends the streams, and gives the mixture, which they follow for the sake of prediction layers. Its
    tensors' names have the `prefix`."""

    prefix: Literal["hc_attn", "hc_ffn", "output_hc", "nextn.hc_head"] = "output_hc"
    count: int = 0

    def role(self, name: str) -> Role:
        return Role(f"{self.prefix}_{name}")

    def sized(self, s: Settings) -> Self:
        return replace(super().sized(s), count=stream_count(s))


@dataclass(frozen=True)
class GatedStreams(HyperConnection):
    """The mixture is the mean of the normed streams, each value of which has a gate of low `rank`."""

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
    """One matrix gives each stream's weight in the mixture, its share of the result, and how the streams
    pass into each other. Sinkhorn's `iterations` make that doubly stochastic.
    Xie et al., arXiv 2512.24880."""

    iterations: int = 0
    epsilon: float = 0

    def keys(self, config: Config) -> Keys:
        return {
            **super().keys(config),
            "hyper_connection.sinkhorn_iterations": config.count("hc_sinkhorn_iters"),
            "hyper_connection.epsilon": config.real("hc_eps"),
        }

    def sized(self, s: Settings) -> Self:
        if (iterations := s.count(key := "hyper_connection.sinkhorn_iterations")) > _MOST_ITERATIONS:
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


def hyper_connected(
    kind: type[HyperConnection], mixer: Part, ffn: Part, *first: Part
) -> tuple[Sublayer, ...]:
    """Any `first` parts rewrite the streams before the mixer reads them."""
    drafting = Test(lambda s: s.layer >= s.layers and kind is GatedStreams)
    ending = Either(LAST_LAYER, kind(()), Either(drafting, kind((), "nextn.hc_head")))
    branching = Either(FIRST_LAYER, Branching())
    steps = branching, *first, kind((mixer,), "hc_attn"), kind((ffn,), "hc_ffn"), ending
    return tuple(Rewrite((step,)) for step in steps)
