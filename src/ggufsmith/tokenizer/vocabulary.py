"""A tokenizer as GGUF metadata holds it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any

from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.formats.metadata import Kind, Metadata, Value

SENTENCEPIECE = "llama"
BYTE_LEVEL = "gpt2"
GEMMA4 = "gemma4"
WORDPIECE = "bert"
UNIGRAM = "t5"

MOST_TOKENS = 1 << 21

SPACE = "▁"
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))

# In a model whose name matches, llama.cpp's special tokens swallow the whitespace after them, all but
# the three. It refuses to load such a model without those and </s>.
PHI3_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE | re.ASCII)
# llama.cpp's mask token swallows the whitespace before it under these split rules, whatever the kind of
# tokenizer, and in a model with such a name.
_JINA_RULE = re.compile("jina-v2-(de|es|code)")
_MODERN_BERT_NAME = re.compile("modern-bert", re.IGNORECASE | re.ASCII)

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
# GGUF's name for each special token, and transformers'.
SPECIAL_TOKENS = {
    "bos": "bos",
    "eos": "eos",
    "unknown": "unk",
    "seperator": "sep",
    "padding": "pad",
    "mask": "mask",
}
_SPECIAL_NAMES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask")  # sic
DEFAULT_IDS = {
    SENTENCEPIECE: {"bos": 1, "eos": 2, "unknown": 0},
    BYTE_LEVEL: {"bos": 11, "eos": 11},
    WORDPIECE: {"bos": 101, "seperator": 102, "unknown": 100},
    UNIGRAM: {"eos": 1, "unknown": 2},
}
_INVISIBLE = {byte: 256 + index for index, byte in enumerate([*range(33), *range(127, 161), 173])}


def names_phi3(name: str) -> bool:
    return bool(_PHI3_NAME.search(name))


def _token_that_strips_before(split_rule: str, model_name: str) -> str:
    """The special token that swallows the whitespace before it in llama.cpp, or an empty string."""
    if _JINA_RULE.search(split_rule):
        return "<mask>"
    if _MODERN_BERT_NAME.search(model_name) and not names_phi3(model_name):
        return "[MASK]"
    return ""


def in_byte_alphabet(data: bytes) -> str:
    """Bytes as byte-level BPE spells them: one visible character for each byte."""
    return data.decode("latin-1").translate(_INVISIBLE)


def _array(
    metadata: Metadata, name: str, item: type | UnionType, default: list[Any] | None = None
) -> list[Any]:
    items = metadata.read(_KEY + name, list, default)
    if items and not isinstance(items[0], item):
        raise InputError(
            f"the metadata key {_KEY}{name} is an array of {type(items[0]).__name__}",
            "Convert the model again.",
        )
    return items


@dataclass(frozen=True)
class Vocabulary:
    """A GGUF's tokens, and the settings of its tokenizer.

    `scores` belong to SentencePiece and Unigram, `merges` to the other kinds of BPE, `split_rule` to the
    byte-level one, `squeeze_spaces` and `charsmap` to Unigram, and `lowercase` and `strip_accents` to
    WordPiece. `segments` is the number of an encoder's token types. A `suppressed` token is never sampled.
    """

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
    strips_after_special: bool = False
    strips_before: str = ""  # the special token that swallows the whitespace before it
    squeeze_spaces: bool = False
    charsmap: bytes = b""
    segments: int = 0
    lowercase: bool = True
    strip_accents: bool = True
    suppressed: Sequence[int] = ()
    add_sep: bool | None = None  # between a reranker's two texts

    def special_id(self, name: str) -> int:
        if self.special_ids.get(name, len(self.tokens)) >= len(self.tokens):
            raise InputError(
                f"the tokenizer needs a {name} token, and names none",
                "Name it in tokenizer_config.json, and convert the model again.",
            )
        return self.special_ids[name]

    def first(self, count: int) -> "Vocabulary":
        """The vocabulary without the tokens from `count` on, and without any mention of their ids."""
        return replace(
            self,
            tokens=self.tokens[:count],
            types=self.types[:count],
            scores=self.scores[:count],
            special_ids={name: index for name, index in self.special_ids.items() if index < count},
            suppressed=[index for index in self.suppressed if index < count],
        )

    def fitting_name(self, name: str) -> str:
        """The nearest `general.name` under which llama.cpp treats whitespace as this tokenizer does."""
        if not self.strips_after_special:
            return _PHI3_NAME.sub(r"\1 3", name)
        return name if names_phi3(name) else f"{name} Phi-3".lstrip()

    def to_metadata(self, model_name: str = "") -> Metadata:
        metadata = Metadata()
        if model_name := self.fitting_name(model_name):
            metadata.put("general.name", model_name)
        metadata.put(_KEY + "model", self.model)
        if self.model != GEMMA4:
            metadata.put(_KEY + "pre", self.split_rule)
        metadata[_KEY + "tokens"] = Value(Kind.STRING, list(self.tokens))
        metadata[_KEY + "token_type"] = Value(Kind.INT32, [int(type) for type in self.types])
        if self.model in (SENTENCEPIECE, UNIGRAM):
            metadata[_KEY + "scores"] = Value(Kind.FLOAT32, list(self.scores))
        elif self.model != WORDPIECE:
            metadata[_KEY + "merges"] = Value(Kind.STRING, list(self.merges))
        if self.model == UNIGRAM:
            metadata.put(_KEY + "remove_extra_whitespaces", self.squeeze_spaces)
            if self.charsmap:
                metadata[_KEY + "precompiled_charsmap"] = Value(Kind.UINT8, list(self.charsmap))
        if self.model == WORDPIECE:
            metadata.put(_KEY + "normalizer.lowercase", self.lowercase)
            metadata.put(_KEY + "normalizer.strip_accents", self.strip_accents)
        if self.suppressed:
            metadata.put(_KEY + "suppress_tokens", [*self.suppressed])
        if self.segments:
            metadata.put(_KEY + "token_type_count", self.segments)
        for name, token in self.special_ids.items():
            metadata.put(f"{_KEY}{name}_token_id", token)
        metadata.put(_KEY + "add_bos_token", bool(self.add_bos))
        metadata.put(_KEY + "add_eos_token", self.add_eos)
        if self.add_sep is not None:
            metadata.put(_KEY + "add_sep_token", self.add_sep)
        metadata.put(_KEY + "add_space_prefix", self.add_space_prefix)
        for name, template in self.templates.items():
            metadata.put(_TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}", template)
        if named := [name for name in self.templates if name != "default"]:
            metadata[f"{_TEMPLATE}s"] = Value(Kind.STRING, named)
        return metadata

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> "Vocabulary":
        """Absent keys take llama.cpp's defaults. That of `add_bos` depends on the split rule."""
        model = metadata.read(_KEY + "model", str)
        tokens = _array(metadata, "tokens", str)
        types = _array(metadata, "token_type", int, [TokenType.NORMAL] * len(tokens))
        scores = _array(metadata, "scores", int | float, [0.0] * len(tokens))
        if not len(tokens) == len(types) == len(scores):
            raise InputError(
                f"the tokenizer has {len(tokens)} tokens, {len(types)} types and {len(scores)} scores",
                "Convert the model again.",
            )
        refuse_duplicates(tokens)
        ids = dict(DEFAULT_IDS.get(model, {}))
        for name in _SPECIAL_NAMES:
            token = metadata.find(f"{_KEY}{name}_token_id", int)
            if token is not None and 0 <= token < len(tokens):
                ids[name] = token
        keys = {name: f"{_TEMPLATE}.{name}" for name in metadata.read(f"{_TEMPLATE}s", list, [])}
        templates = {name: metadata.find(key, str) for name, key in (keys | {"default": _TEMPLATE}).items()}
        lowercase = metadata.read(_KEY + "normalizer.lowercase", bool, True)
        split_rule = metadata.read(_KEY + "pre", str, "") or "default"
        model_name = metadata.read("general.name", str, "")
        return cls(
            model=model,
            tokens=tokens,
            types=types,
            scores=scores,
            merges=_array(metadata, "merges", str) if model in (BYTE_LEVEL, GEMMA4) else [],
            split_rule=split_rule,
            special_ids=ids,
            add_bos=metadata.find(_KEY + "add_bos_token", bool),
            add_eos=metadata.read(_KEY + "add_eos_token", bool, model == UNIGRAM),
            add_sep=metadata.find(_KEY + "add_sep_token", bool),
            add_space_prefix=metadata.read(_KEY + "add_space_prefix", bool, model == SENTENCEPIECE),
            templates={name: text for name, text in templates.items() if text},
            strips_after_special=names_phi3(model_name) and not _JINA_RULE.search(split_rule),
            strips_before=_token_that_strips_before(split_rule, model_name),
            squeeze_spaces=metadata.read(_KEY + "remove_extra_whitespaces", bool, False),
            charsmap=bytes(byte % 256 for byte in _array(metadata, "precompiled_charsmap", int, [])),
            segments=metadata.read(_KEY + "token_type_count", int, 0),
            lowercase=lowercase,
            strip_accents=metadata.read(_KEY + "normalizer.strip_accents", bool, lowercase),
            suppressed=[id for id in _array(metadata, "suppress_tokens", int, []) if 0 <= id < len(tokens)],
        )


def require_few_tokens(count: int, place: Path) -> None:
    if count > MOST_TOKENS:
        raise InputError(
            f"{place} calls for {count:,} tokens, and the limit is {MOST_TOKENS:,}",
            "Check vocab_size in config.json, and the ids in the tokenizer's files.",
        )


def refuse_duplicates(tokens: Sequence[str]) -> None:
    if len(set(tokens)) < len(tokens):
        for token, count in Counter(filter(None, tokens)).most_common(1):
            if count > 1:
                raise InputError(
                    f"the token {token!r} occurs {count} times, and llama.cpp needs each once",
                    "Correct the tokenizer, and convert the model again.",
                )
