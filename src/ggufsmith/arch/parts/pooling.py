"""The heads that map a text's pooled state to an embedding, or to a score."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Part, Slot
from ggufsmith.arch.settings import Settings, Wanted
from ggufsmith.formats.roles import Role

POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3}  # llama.cpp's numbers
RANK = 4

_LABELS, _POOLING, _ACTIVATION = (
    f"classifier.{key}" for key in ("output_labels", "pooling_type", "activation")
)


@dataclass(frozen=True)
class DenseModules(Part):
    """sentence-transformers' two linear maps, to a `width` and back."""

    width: int = 0

    def keys(self, config: Config) -> Keys:
        width = config.count_or_zero("dense_width")
        if not width:
            return {}
        outer = dict.fromkeys(("dense_2_feat_in", "dense_3_feat_out"), config.count("hidden_size"))
        return outer | dict.fromkeys(("dense_2_feat_out", "dense_3_feat_in"), width)

    def sized(self, s: Settings) -> Self | None:
        width = s.count_or_zero("dense_2_feat_out")
        return replace(self, width=width) if width else None

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.POOLED_UP, (self.width, s.hidden))
        yield Slot(Role.POOLED_DOWN, (s.hidden, self.width))


@dataclass(frozen=True)
class OutputProjection(Part):
    """A linear map from an encoder's states to embeddings of another `width`. It takes the head's name."""

    width: int = 0

    def keys(self, config: Config) -> Keys:
        return {"embedding_length_out": config.count("embedding_dim")}

    def sized(self, s: Settings) -> Self:
        return replace(self, width=s.count_or_zero("embedding_length_out") or s.hidden)

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.OUTPUT, (self.width, s.hidden))


@dataclass(frozen=True)
class Ranker(Part):
    """A reranker's head, which scores a query and a passage that are read as one text.

    The pooled state may pass a `dense` matrix with its activation, and a norm. With `answers`, the score is
    the probability of the first answer. If `stated`, the file says how to pool. A `separated` pair has two
    tokens between its texts, and in a `typed` pair the second text has a token type of its own.
    """

    pooling: str = "cls"
    dense: Wanted = "ranks"
    dense_bias: Wanted = "ranks"
    activation: Literal["tanh", "gelu"] = "tanh"
    norm: Wanted = False
    answers: tuple[str, ...] = ()
    stated: bool = False
    separated: bool = False
    typed: bool = False

    labels: int = 1

    def keys(self, config: Config) -> Keys:
        if not config.flag("ranks"):
            return {}
        if not self.stated:
            return {_LABELS: [*self.answers]} if self.answers else {}
        config.one_of("classifier_bias", False)
        return {
            _POOLING: POOLING_TYPES[config.one_of("classifier_pooling", "cls", "mean")],
            _ACTIVATION: config.one_of("classifier_activation", self.activation),
        }

    def sized(self, s: Settings) -> Self | None:
        if s.count_or_zero("pooling_type") != RANK:
            return None
        s.refuse(_ACTIVATION, unless=self.activation)
        names = {number: name for name, number in POOLING_TYPES.items()}
        pooling = s.count(_POOLING, POOLING_TYPES[self.pooling])
        if pooling not in names:
            raise s.unsupported(_POOLING)
        return replace(
            self,
            pooling=names[pooling],
            dense=s.has(Role.RANK_DENSE, self.dense),
            norm=s.has(Role.RANK_NORM, self.norm),
            labels=len(s.metadata.read(s.name(_LABELS), list, [])) or 1,
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        if self.dense:
            yield Slot(Role.RANK_DENSE, (s.hidden, s.hidden), self.dense_bias)
        if self.norm:
            yield Slot(Role.RANK_NORM, (s.hidden,))
        yield Slot(Role.RANK_OUTPUT, (self.labels, s.hidden), not self.answers and "ranks")


@dataclass(frozen=True)
class FoldedRanker(Ranker):
    """A language model's score where llama.cpp loads no head for it: the first value of the last state.

    convert/folded_head.py puts the score there. llama.cpp steps from one text's result to the next by the
    number of labels, so there is a label for each value of a state.
    """

    pooling: str = "last"
    answers: tuple[str, ...] = ("yes", "no")

    def keys(self, config: Config) -> Keys:
        if not config.flag("ranks"):
            return {}
        return {_LABELS: ["score", *["unused"] * (config.count("hidden_size") - 1)]}

    def sized(self, s: Settings) -> Self | None:
        labels = len(s.metadata.read(s.name(_LABELS), list, []))
        if s.count_or_zero("pooling_type") != RANK or labels != s.hidden:
            return None
        s.refuse("attention.causal", unless=True)  # llama.cpp would take the first token's state
        s.refuse(_POOLING, unless=POOLING_TYPES["last"])
        return replace(self, labels=labels)

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from ()
