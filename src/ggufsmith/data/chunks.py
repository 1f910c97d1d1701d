"""From records to tokens, and to chunks as llama.cpp cuts them."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, groupby, tee
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import log
from ggufsmith.data.images import Images
from ggufsmith.data.records import Record, Text
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.chat import Chat, render_chat, reply_marker
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.merging import Encode

Chunks = list[list[int]]
Ids = NDArray[np.int64]

_PIECE = 1 << 16
_REMEMBERED_PIECE = 1 << 11  # characters
_REMEMBERED_TEXTS = 1 << 12  # a piece takes three
_MARGIN = 256
_LONGEST_WORD = 1 << 20  # characters
_WORD_END = re.compile(r"(?<=\S)\s")


@dataclass(frozen=True)
class TextEncoder:
    """Turns texts and chats into a model's tokens.

    `original` is a checkpoint's own tokenizer. Without a value for `parse_special`, the spellings of control
    tokens are parsed in a text that is plainly chats.
    """

    tokenizer: Tokenizer
    images: Images
    original: Encode | None = None
    parse_special: bool | None = None
    piece_size: int = _PIECE  # characters of a rendered chat that are encoded at once

    @classmethod
    def of(cls, source: WeightSource, parse_special: bool | None = None) -> "TextEncoder":
        return cls(Tokenizer(source.metadata), Images(source), source.own_tokenizer, parse_special)

    @cached_property
    def _marker(self) -> str:
        return reply_marker(self.tokenizer)

    def is_rendered(self, text: str) -> bool:
        return bool(self._marker) and self._marker in text

    def parses(self, records: Iterable[Record]) -> bool:
        if self.parse_special is not None:
            return self.parse_special
        texts = (record.text for record in records if isinstance(record, Text))
        if found := any(map(self.is_rendered, texts)):
            log.info(
                "a text holds rendered chats, so its control tokens are parsed; --no-parse-special stops that"
            )
        return found

    def fitted(self, records: Iterable[Record]) -> Iterator[Record]:
        """A prompt and its completion are one text if they are rendered already, or there is no template."""
        for record in records:
            plain = record.plain if isinstance(record, Chat) else ""
            is_text = plain and (not self.tokenizer.vocabulary.templates or self.is_rendered(plain))
            yield Text(plain + "\n") if is_text else record

    @property
    def _encode_rendered(self) -> Encode:
        return self.original or partial(self.tokenizer.encode, parse_control=True)

    def remembering(self) -> "TextEncoder":
        """An encoder for many chats that begin alike, which encodes each piece of a beginning only once."""
        remembered = lru_cache(_REMEMBERED_TEXTS)(self._encode_rendered)
        return replace(self, original=remembered, piece_size=_REMEMBERED_PIECE)

    def rendered(self, text: str) -> list[int]:
        """The tokens of a rendered chat. Control tokens are parsed, and nothing is added."""
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        return [*chain.from_iterable(_encode_in_pieces(self._encode_rendered, pieces, self.piece_size))]

    def chat(self, chat: Chat, *, prompt_reply: bool = False) -> list[int]:
        if chat.images:
            self.images.require_projector()  # a model without one has no template for them either
        text = render_chat(self.tokenizer.vocabulary, chat, prompt_reply=prompt_reply)
        return self.images.encode(chat, text, self.rendered) if chat.images else self.rendered(text)

    def texts(self, records: Iterable[Record], parse: bool) -> Iterator[list[int]]:
        """The tokens of all that is no chat, a few at a time. Each document starts with the model's BOS."""
        encode = partial(self.tokenizer.encode, parse_control=parse)
        texts, starts = tee(record for record in records if isinstance(record, Text))
        numbered = zip(accumulate(text.starts for text in starts), texts, strict=True)
        for _, document in groupby(numbered, lambda pair: pair[0]):
            pieces = _encode_in_pieces(encode, (text.text for _, text in document))
            yield self.tokenizer.with_prefix(next(pieces))
            yield from pieces


def _encode_in_pieces(encode: Encode, pieces: Iterable[str], size: int = _PIECE) -> Iterator[list[int]]:
    """The tokens of a whole text, without the hundreds of bytes for each character that one call would take.

    The text is cut after about `size` characters. A cut can change only the tokens near it, so it is made
    where it changes none of those, and the rest is read with the margin before it.
    """
    text = ""
    known = 0
    cut = 0
    for piece in pieces:
        text += piece
        while found := _WORD_END.search(text, cut + size, len(text) - _MARGIN):
            cut = found.start()
            before = encode(text[cut - _MARGIN : cut])
            if encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
                yield encode(text[:cut])[known:]
                text = text[cut - _MARGIN :]
                known = len(before)
                cut = _MARGIN
        if len(text) > _LONGEST_WORD:
            yield encode(text)[known:]
            text = ""
            known = 0
            cut = 0
    yield encode(text)[known:]


def beginning(encode: Encode, text: str, tokens: int) -> str:
    """A text, or of a very long one a beginning that has more than its first `tokens`."""
    size = max(_PIECE, 8 * tokens)
    while size < len(text) and len(encode(text[:size])) <= tokens + _MARGIN:
        size *= 2
    return text[:size]


def gathered(pieces: Iterable[list[int]], most: int | None = None) -> NDArray[np.intc]:
    """The pieces' tokens in one array. Reading stops once there are `most` of them."""
    ids = array("i")
    for piece in pieces:
        ids.fromlist(piece)
        if most and len(ids) >= most:
            break
    return np.frombuffer(ids, np.intc)


def cut(ids: NDArray[np.intc], context: int) -> NDArray[np.intc]:
    """The remainder is dropped."""
    return ids[: len(ids) // context * context].reshape(-1, context)


def with_bos(tokenizer: Tokenizer, chunks: NDArray[np.integer]) -> Ids:
    """The chunks with a BOS in place of each one's first token, if the model takes a BOS."""
    changed = chunks.astype(np.int64)
    changed[:, : len(tokenizer.prefix)] = tokenizer.prefix
    return changed


def too_short(paths: Sequence[Path], tokens: int, context: int) -> InputError:
    names = ", ".join(map(str, paths))
    return InputError(
        f"{names} has {max(0, tokens)} tokens, but one chunk needs {context}", "Give a longer text."
    )
