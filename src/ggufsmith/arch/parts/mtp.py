"""What surrounds a multi-token prediction (MTP) layer, which only calibration runs.

DeepSeek-AI, arXiv 2412.19437.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.parts.base import Part, Slot, norm_slot
from ggufsmith.arch.parts.hyper import stream_count
from ggufsmith.arch.parts.wiring import Rewrite, Sublayer, Test
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.roles import Role

IS_MTP_LAYER = Test(lambda s: s.layer >= s.layers)


@dataclass(frozen=True)
class NextToken(Part):
    """The input of an MTP layer: a token's last state, joined to the embedding of the token so far `ahead`.

    With `streams`, each stream is joined separately.
    """

    ahead: int = 0
    streams: int = 0

    def sized(self, s: Settings) -> Self:
        streams = stream_count(s) if s.states("hyper_connection.count") else 0
        return replace(self, ahead=1 + s.layer - s.layers, streams=streams)

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.MTP_EMBEDDING, (s.vocabulary, s.hidden), need="optional")
        yield norm_slot(s, Role.MTP_TOKEN_NORM)
        yield norm_slot(
            s, Role.MTP_STATE_NORM, self.streams * s.hidden * s.states("hyper_connection.low_rank")
        )
        yield Slot(Role.MTP_PROJECTION, (s.hidden, 2 * s.hidden))


@dataclass(frozen=True)
class DraftHead(Part):
    """The end of an MTP layer, which gives the head's input.

    Without its own norm and head, it takes the model's.
    """

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.MTP_HEAD_NORM, (s.hidden,), need="optional")
        yield Slot(Role.MTP_HEAD, (s.vocabulary, s.hidden), need="optional")


def as_mtp_layer(sublayers: tuple[Sublayer, ...]) -> tuple[Sublayer, ...]:
    return Rewrite((NextToken(),)), *sublayers, Rewrite((DraftHead(),))
