"""Gemma 3n's AltUp (Baykal et al., arXiv 2301.13310) and LAuReL (Menghani et al., arXiv 2411.07501).

AltUp keeps several residual streams, and only the first passes through a layer's blocks. The others are
predicted before the blocks, and corrected after them. llama.cpp reads no key for the sizes here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufsmith.arch.parts.attention import Attention, sharing_kv
from ggufsmith.arch.parts.base import Footprint, Part, Slot
from ggufsmith.arch.parts.feed_forward import LayerInput
from ggufsmith.arch.parts.wiring import FIRST_LAYER, LAST_LAYER, Either, Normed, Rewrite, Sublayer, Sum
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.roles import Role

STREAMS = 4
LAUREL_RANK = 64
LAYERS_WITH_KV = 20
SPARSE_LAYERS = 10


@dataclass(frozen=True)
class Widening(Part):
    """The start of the streams: the embedding, and projections of it."""

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.ALTUP_PROJECTION, (STREAMS - 1, s.hidden, s.hidden))


@dataclass(frozen=True)
class Narrowing(Part):
    """The end of the streams: the mean of the first one and of projections of the others."""

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.ALTUP_UNEMBEDDING, (STREAMS - 1, s.hidden, s.hidden))


@dataclass(frozen=True)
class Prediction(Part):
    """Predicts each stream as a mixture of all. The predictions are then carried beside the first of them."""

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.ALTUP_ROUTER_NORM, (s.hidden,))
        yield Slot(Role.ALTUP_ROUTER, (STREAMS, s.hidden))
        yield Slot(Role.ALTUP_PREDICTION, (STREAMS**2, STREAMS))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(working=3 * STREAMS * s.hidden)


@dataclass(frozen=True)
class Correction(Sum):
    """Corrects each prediction by the first one's error. Its parts add to all streams but the first."""

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.ALTUP_CORRECTION, (STREAMS, STREAMS))
        yield Slot(Role.ALTUP_SCALE, (s.hidden,))
        yield from super().slots(s)


@dataclass(frozen=True)
class Laurel(Part):
    """Its input, plus a normed low-rank map of that."""

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.LAUREL_DOWN, (LAUREL_RANK, s.hidden))
        yield Slot(Role.LAUREL_UP, (s.hidden, LAUREL_RANK))
        yield Slot(Role.LAUREL_NORM, (s.hidden,))

    @property
    def direct(self) -> bool:
        return False


@dataclass(frozen=True)
class AltUpAttention(Attention):
    """Attention with normed values and unscaled scores. The later layers share keys and values."""

    def _alone(self, s: Settings) -> Attention:
        return replace(super().sized(s), scale=1, value_norm=True)

    def sized(self, s: Settings) -> Attention:
        return sharing_kv(self._alone, s, LAYERS_WITH_KV, start=STREAMS * s.hidden)

    def _unread(self, slot: Slot) -> Slot:
        """llama.cpp wants these tensors all the same."""
        return replace(slot, same_input_as=None)


def with_altup(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    attention = Normed((mixer,), after=Role.ATTN_POST_NORM)
    return (
        Rewrite((Either(FIRST_LAYER, Widening()),)),
        Rewrite((Prediction(),)),
        Sublayer((Normed((attention, Laurel()), Role.ATTN_NORM),), factor=0.5**0.5),
        Sublayer((Normed((ffn,), Role.FFN_NORM, Role.FFN_POST_NORM),)),
        Rewrite((Correction((LayerInput(),)),)),
        Rewrite((Either(LAST_LAYER, Narrowing()),)),
    )
