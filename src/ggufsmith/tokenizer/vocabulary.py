"""A tokenizer as GGUF metadata holds it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.formats.metadata import Kind, Metadata, Value

SENTENCEPIECE = "llama"
BYTE_LEVEL = "gpt2"
SPACE = "▁"

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPECIAL_NAMES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask")  # sic
_DEFAULT_IDS = {SENTENCEPIECE: {"bos": 1, "eos": 2, "unknown": 0}, BYTE_LEVEL: {"bos": 11, "eos": 11}}


@dataclass(frozen=True)
class Vocabulary:
    """`scores` order SentencePiece's merges. `merges` and `split_rule` belong to byte-level BPE."""

    model: str
    tokens: Sequence[str]
    types: Sequence[int]
    scores: Sequence[float]
    merges: Sequence[str]
    split_rule: str
    special_ids: Mapping[str, int]
    add_bos: bool | None
    add_eos: bool
    add_space_prefix: bool
    templates: Mapping[str, str]

    def to_metadata(self) -> Metadata:
        metadata = Metadata()
        metadata.put(_KEY + "model", self.model)
        metadata.put(_KEY + "pre", self.split_rule)
        metadata[_KEY + "tokens"] = Value(Kind.STRING, list(self.tokens))
        metadata[_KEY + "token_type"] = Value(Kind.INT32, [int(type) for type in self.types])
        if self.model == SENTENCEPIECE:
            metadata[_KEY + "scores"] = Value(Kind.FLOAT32, list(self.scores))
        else:
            metadata[_KEY + "merges"] = Value(Kind.STRING, list(self.merges))
        for name, token in self.special_ids.items():
            metadata.put(f"{_KEY}{name}_token_id", token)
        metadata.put(_KEY + "add_bos_token", bool(self.add_bos))
        metadata.put(_KEY + "add_eos_token", self.add_eos)
        metadata.put(_KEY + "add_space_prefix", self.add_space_prefix)
        for name, template in self.templates.items():
            metadata.put(_TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}", template)
        if named := [name for name in self.templates if name != "default"]:
            metadata[f"{_TEMPLATE}s"] = Value(Kind.STRING, named)
        return metadata

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> "Vocabulary":
        """Absent keys take llama.cpp's defaults. That of `add_bos` depends on the split rule."""
        model, tokens = metadata.read(_KEY + "model", str), metadata.read(_KEY + "tokens", list)
        types = metadata.read(_KEY + "token_type", list, [TokenType.NORMAL] * len(tokens))
        scores = metadata.read(_KEY + "scores", list, [0.0] * len(tokens))
        if not len(tokens) == len(types) == len(scores):
            raise InputError(
                f"the tokenizer has {len(tokens)} tokens, {len(types)} types and {len(scores)} scores",
                "Convert the model again.",
            )
        refuse_duplicates(tokens)
        ids = dict(_DEFAULT_IDS.get(model, {}))
        for name in _SPECIAL_NAMES:
            token = metadata.find(f"{_KEY}{name}_token_id", int)
            if token is not None and 0 <= token < len(tokens):
                ids[name] = token
        template = metadata.find(_TEMPLATE, str)
        return cls(
            model=model,
            tokens=tokens,
            types=types,
            scores=scores,
            merges=metadata.read(_KEY + "merges", list) if model == BYTE_LEVEL else [],
            split_rule=metadata.read(_KEY + "pre", str, "") or "default",
            special_ids=ids,
            add_bos=metadata.find(_KEY + "add_bos_token", bool),
            add_eos=metadata.read(_KEY + "add_eos_token", bool, False),
            add_space_prefix=metadata.read(_KEY + "add_space_prefix", bool, model == SENTENCEPIECE),
            templates={"default": template} if template else {},
        )


def refuse_duplicates(tokens: Sequence[str]) -> None:
    if len(set(tokens)) < len(tokens):
        for token, count in Counter(filter(None, tokens)).most_common(1):
            if count > 1:
                raise InputError(
                    f"the token {token!r} occurs {count} times, and llama.cpp needs each once",
                    "Correct the tokenizer, and convert the model again.",
                )
