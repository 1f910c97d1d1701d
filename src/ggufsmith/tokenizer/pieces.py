"""The ways of cutting plain text into tokens, one for each of llama.cpp's tokenizer models."""

import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.base.waiting import interruptibly
from ggufsmith.tokenizer.charsmap import CharsMap
from ggufsmith.tokenizer.merging import Encode, by_words, merged
from ggufsmith.tokenizer.split_rules import isolating, split_rule
from ggufsmith.tokenizer.vocabulary import (
    BYTE_LEVEL,
    BYTE_TOKENS,
    GEMMA4,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    WORDPIECE,
    Vocabulary,
    in_byte_alphabet,
)

_IDEOGRAPH = (
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


def _indices(items: Sequence[str]) -> dict[str, int]:
    """The first index of each item."""
    return dict(zip(reversed(items), reversed(range(len(items))), strict=True))


def by_patterns(patterns: Sequence[str], encode: Encode) -> Encode:
    for pattern in reversed(patterns):
        encode = by_words(isolating(pattern), encode)
    return encode


def _by_spaces(tokens: Sequence[str], encode: Encode) -> Encode:
    """Cuts before each space that no merge can cross, since no token has it after that character."""
    spanning = (token for token in tokens if SPACE in token[1:])
    joined = {left for token in spanning for left, right in pairwise(token) if right == SPACE}
    return by_words(re.compile(f"(?<![{SPACE}{re.escape(''.join(joined))}])(?={SPACE})").split, encode)


def _byte_level(vocabulary: Vocabulary) -> Encode:
    rule = split_rule(vocabulary.split_rule)
    ids = _indices(vocabulary.tokens)
    ranks = _indices(vocabulary.merges)

    def encode(word: str) -> list[int]:
        word = in_byte_alphabet(word.encode())
        if rule.whole_words and word in ids:
            return [ids[word]]
        found = []
        for piece in merged(word, ranks, " "):
            if piece in ids:
                found.append(ids[piece])
            else:  # llama.cpp keeps only its ASCII
                found += [ids[byte] for byte in piece if byte in ids and byte.isascii()]
        return found

    return by_patterns(rule.approximation or rule.patterns, encode)


def _with_bytes(pieces: Iterable[str], ids: dict[str, int]) -> list[int]:
    found = []
    for piece in pieces:
        if piece in ids:
            found.append(ids[piece])
            continue
        try:
            found += [ids[BYTE_TOKENS[byte]] for byte in piece.encode()]
        except KeyError:
            raise InputError(
                f"the tokenizer has no token and no byte tokens for {piece!r}",
                "llama.cpp cannot encode such text either. Remove that character.",
            ) from None
    return found


def _sentencepiece(vocabulary: Vocabulary) -> Encode:
    ids = _indices(vocabulary.tokens)
    order = np.unique(-np.array(vocabulary.scores, np.float32), return_inverse=True)[1]
    ranks = dict(zip(vocabulary.tokens, order.tolist(), strict=True))
    encode = _by_spaces(vocabulary.tokens, lambda word: _with_bytes(merged(word, ranks), ids))
    space = " " if vocabulary.add_space_prefix else ""
    return lambda text: encode((space + text).replace(" ", SPACE))


def _gemma4(vocabulary: Vocabulary) -> Encode:
    ids = _indices(vocabulary.tokens)
    ranks = _indices(vocabulary.merges)
    words = _by_spaces(vocabulary.tokens, lambda word: _with_bytes(merged(word, ranks, " "), ids))
    lines = by_words(
        re.compile("(\n+)").split, lambda run: [ids[run]] if run[0] == "\n" and run in ids else words(run)
    )
    return lambda text: lines(text.replace(" ", SPACE))


def _folded(character: str, lowercase: bool, strip_accents: bool) -> str:
    """A character as WordPiece normalizes it, between spaces if it is a word of its own."""
    character = unicodedata.normalize("NFD", character)[0] if strip_accents else character
    category = unicodedata.category(character)
    if category[0] == "Z" or character in "\t\n\v\f\r\x85":
        return " "
    if (
        category in ("Cc", "Cf", "Co", "Cs")
        or character == "\ufffd"
        or (strip_accents and category[0] == "M")
    ):
        return ""
    if category[0] == "P" or character in string.punctuation or re.match(_IDEOGRAPH, character):
        return f" {character} "
    return character.lower()[0] if lowercase else character


class _Folding(dict[int, str]):
    """A table of `_folded` for `str.translate`, which is filled as characters are met."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._vocabulary = vocabulary

    def __missing__(self, code: int) -> str:
        self[code] = _folded(chr(code), self._vocabulary.lowercase, self._vocabulary.strip_accents)
        return self[code]


def _wordpiece(vocabulary: Vocabulary) -> Encode:
    ids = _indices(vocabulary.tokens)
    longest = max(map(len, vocabulary.tokens))
    unknown = vocabulary.special_id("unknown")

    def longest_first(word: str) -> list[int]:
        word = SPACE + word
        found = []
        start = 0
        while start < len(word):
            piece = word[start : start + longest]
            while piece not in ids and piece:
                piece = piece[:-1]
            if not piece:
                return [unknown]
            found.append(ids[piece])
            start += len(piece)
        return found

    folding = _Folding(vocabulary)
    encode_run = by_words(lambda run: run.translate(folding).split(" "), longest_first)
    return by_words(lambda text: text.replace("\n", " ").split(" "), encode_run)


def _unigram(vocabulary: Vocabulary) -> Encode:
    from tokenizers import Tokenizer, models

    # A token that plain text never gives is spelled with a space, which no text has by then.
    entries = enumerate(zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True))
    pieces = [
        (token, score) if type == TokenType.NORMAL else (f" {index}", 0.0)
        for index, (token, type, score) in entries
    ]
    model = Tokenizer(models.Unigram(pieces, vocabulary.special_id("unknown"), False))
    normalize = CharsMap(vocabulary.charsmap) if vocabulary.charsmap else str

    def encode(text: str) -> list[int]:
        text = normalize(text)
        if vocabulary.squeeze_spaces:
            text = "".join(f" {word}" for word in text.split(" ") if word)
        elif vocabulary.add_space_prefix and text.strip(" "):
            text = " " + text
        batch = [text.replace(" ", SPACE)]  # the batch form releases the GIL
        return list(interruptibly(lambda: model.encode_batch_fast(batch, add_special_tokens=False))[0].ids)

    return encode


MODELS = {
    SENTENCEPIECE: _sentencepiece,
    BYTE_LEVEL: _byte_level,
    GEMMA4: _gemma4,
    WORDPIECE: _wordpiece,
    UNIGRAM: _unigram,
}
