"""A tokenizer as one of a checkpoint's files holds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gguf import TokenType

from ggufsmith.tokenizer.merging import Encode
from ggufsmith.tokenizer.vocabulary import SENTENCEPIECE, UNIGRAM

NEVER_MERGED = -1e9


def spelling(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


@dataclass(frozen=True)
class Context:
    """What is known beside the file: tokenizer_config.json, the model's type and the user's rule."""

    options: Mapping[str, Any]
    model_type: str
    split_rule: str | None
    recent: bool = False  # only a llama.cpp newer than build 9222 loads the model

    def spelling(self, option: str) -> Any:
        return spelling(self.options.get(option))


class NamedToken(NamedTuple):
    """A token as a post-processor names it. The spelling and the id may disagree."""

    spelling: str
    id: int


@dataclass
class StoredTokenizer:
    """A tokenizer as it was read from a checkpoint's file.

    `original` loads the checkpoint's own encoder, which adds no BOS or EOS and knows the `added` records,
    held by id. `around` is the tokens put before and after a text, where the file says. `defaults` is what
    tokenizer_config.json may leave out. A `split_rule` of None is an unknown one.
    """

    model: str
    tokens: dict[int, str]
    original: Callable[[], Encode]
    split_rule: str | None = "default"
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    types: dict[int, TokenType] = field(default_factory=dict)
    added: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    around: tuple[list[NamedToken], list[NamedToken]] | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    add_space_prefix: bool = False
    squeeze_spaces: bool = False
    charsmap: bytes = b""
    whole_words: bool | None = None
    normal_form: str = ""
    lowercase: bool = True
    strip_accents: bool = True

    def fold(self, lowercase: bool, strip_accents: bool | None) -> None:
        self.lowercase = bool(lowercase)
        self.strip_accents = bool(lowercase if strip_accents is None else strip_accents)

    def keep_line_breaks(self) -> None:
        """Changes Unigram to SentencePiece where line breaks depend on byte fallback.

        llama.cpp's Unigram has no byte fallback, and merging by score is the smaller loss.
        """
        needs_bytes = TokenType.BYTE in self.types.values() and "\n" not in self.tokens.values()
        if self.model == UNIGRAM and needs_bytes:
            self.model = SENTENCEPIECE
