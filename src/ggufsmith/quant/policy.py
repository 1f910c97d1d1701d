"""The terms in which a preset's rules are written."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout


class Category(Enum):
    """The tensors that rules tell apart, by a part of their names. The first match counts."""

    EMBEDDING = ("token_embd.weight",)
    VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight")
    KEYS = ("attn_k.weight",)
    QUERIES = ("attn_q.weight",)
    ATTENTION_OUTPUT = ("attn_output.weight",)
    GATE_OR_UP = ("ffn_gate", "ffn_up")
    DOWN = ("ffn_down",)
    OTHER = ("",)
    HEAD = ("output.weight",)  # last, since only the whole name counts


@dataclass(frozen=True)
class ModelFacts:
    architecture: str
    layers: int
    query_ratio: int
    experts: int
    has_imatrix: bool


@dataclass(frozen=True)
class Facts:
    """What the rules know of one tensor."""

    model: ModelFacts
    layout: Layout
    category: Category
    index: int  # its position along the model, usually its layer
    count: int  # of such positions
    rank: int  # among the tensors of its category


@dataclass(frozen=True)
class When:
    """A condition, and the words that the plan prints for it."""

    text: str
    holds: Callable[[Facts], bool]

    def __and__(self, other: "When") -> "When":
        text = " and ".join(filter(None, (self.text, other.text)))
        return When(text, lambda facts: self.holds(facts) and other.holds(facts))

    def __or__(self, other: "When") -> "When":
        return When(f"{self.text} or {other.text}", lambda facts: self.holds(facts) or other.holds(facts))


ALWAYS = When("", lambda facts: True)


@dataclass(frozen=True)
class TypeRule:
    """A type for the tensors of a category that meet a condition.

    A `type` of None is the preset's base type. A `category` of None is any tensor.
    """

    category: Category | None
    type: BlockType | None
    when: When = ALWAYS

    def applies(self, facts: Facts) -> bool:
        return self.category in (None, facts.category) and self.when.holds(facts)

    @property
    def reason(self) -> str:
        subject = self.category.name.lower().replace("_", " ") if self.category else ""
        return ", ".join(filter(None, (subject, self.when.text)))


@dataclass(frozen=True)
class Preset:
    """A named mix of types. The first rule that applies gives a tensor's type.

    A `measured` preset gives only a size, within which types are measured.
    """

    name: str
    file_type: int
    base: BlockType
    rules: tuple[TypeRule, ...] = ()
    measured: bool = False

    def choose(self, facts: Facts) -> tuple[BlockType, str]:
        for rule in self.rules:
            if rule.applies(facts):
                return rule.type or self.base, rule.reason
        return self.base, "base type"
