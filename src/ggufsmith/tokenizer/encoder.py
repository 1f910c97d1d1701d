"""A working tokenizer, made from GGUF metadata alone, so that it gives llama.cpp's ids."""

import re
from collections.abc import Container

from gguf import TokenType

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.formats.metadata import Metadata
from ggufsmith.tokenizer.pieces import ByteLevel, SentencePiece
from ggufsmith.tokenizer.split_rules import split_rule
from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, SENTENCEPIECE, Vocabulary


class Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        self.vocabulary = vocabulary = Vocabulary.from_metadata(metadata)
        if vocabulary.model not in (SENTENCEPIECE, BYTE_LEVEL):
            raise UnsupportedError(
                f"the tokenizer model {vocabulary.model!r} is not supported",
                "SentencePiece BPE and byte-level BPE are.",
            )
        is_sentencepiece = vocabulary.model == SENTENCEPIECE
        self._pieces = SentencePiece(vocabulary) if is_sentencepiece else ByteLevel(vocabulary)
        add_bos = vocabulary.add_bos
        if add_bos is None:
            add_bos = is_sentencepiece or split_rule(vocabulary.split_rule).whole_words
        ids = vocabulary.special_ids
        self.prefix = [ids["bos"]] if add_bos else []
        self.suffix = [ids["eos"]] if vocabulary.add_eos else []
        self.stop_ids = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
        self._literal = self._tokens_of({TokenType.USER_DEFINED})
        self._control = self._tokens_of({TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNKNOWN})

    def _tokens_of(self, types: Container[int]) -> tuple[re.Pattern[str], dict[str, int]]:
        pairs = enumerate(zip(self.vocabulary.tokens, self.vocabulary.types, strict=True))
        ids = {token: index for index, (token, type) in pairs if type in types and token}
        longest_first = sorted(ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})"), ids

    def encode(self, text: str, *, parse_control: bool = False) -> list[int]:
        """Without BOS or EOS. The spelling of a control token is plain text unless `parse_control`."""
        pattern, special = self._control if parse_control else self._literal
        ids = []
        for index, part in enumerate(pattern.split(text)):
            if part:
                ids += [special[part]] if index % 2 else self._pieces(part)
        return ids

    def with_prefix(self, ids: list[int]) -> list[int]:
        """Adds the model's BOS, unless a chat template has put it there."""
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids
