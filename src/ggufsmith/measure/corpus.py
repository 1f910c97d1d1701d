"""The user's texts, cut into chunks of tokens as llama.cpp cuts them."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import parse_json, plain_lines, read_text
from ggufsmith.base.progress import log
from ggufsmith.tokenizer.chat import encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer

Chunks = list[list[int]]
Ids = NDArray[np.int64]
Chat = list[dict[str, Any]]

_PIECE, _MARGIN = 1 << 16, 256  # characters
_HIDDEN = "desktop.ini", "thumbs.db"  # by Windows, which does not mark them with a dot
_WORD_END = re.compile(r"(?<=\S)\s")


def text_files(path: Path) -> list[Path]:
    """A file, or the visible files under a folder."""
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.is_file() and file.name.lower() not in _HIDDEN)
    return sorted(
        file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)


def _with_plain_lines(message: dict[str, Any]) -> dict[str, Any]:
    return {key: plain_lines(value) if isinstance(value, str) else value for key, value in message.items()}


def json_lines(path: Path) -> Iterator[str | Chat]:
    hint = 'Each line must be a JSON object with a "text" string or a "messages" list with roles.'
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        match parse_json(line, f"{path}, line {number},", hint):
            case {"messages": list(messages)} if messages and all(map(_is_message, messages)):
                yield [_with_plain_lines(message) for message in messages]
            case {"text": str(content)}:
                yield plain_lines(content)
            case _:
                raise InputError(f"{path}, line {number}, has neither text nor messages", hint)


def read_chunks(tokenizer: Tokenizer, paths: Sequence[Path], context: int, count: int | None) -> Chunks:
    chunks: Chunks = with_bos(tokenizer, cut_chunks(tokenizer, paths, context, count)).tolist()
    return chunks


def with_bos(tokenizer: Tokenizer, chunks: Ids) -> Ids:
    """Where the model takes a BOS, it replaces each chunk's first token."""
    chunks = chunks.copy()
    chunks[:, : len(tokenizer.prefix)] = tokenizer.prefix
    return chunks


def cut_chunks(
    tokenizer: Tokenizer, paths: Sequence[Path], context: int, count: int | None, *, chats: bool = True
) -> Ids:
    """Up to `count` chunks, taken from the texts in turn. A text's remainder is dropped, unless none
    is a chunk long. Without `chats`, those are left out, and there may be no chunk."""
    streams = [_tokens(tokenizer, path, count and count * context, chats) for path in paths]
    if short := [stream for stream in streams if len(stream) < context]:
        streams = [stream for stream in streams if len(stream) >= context] + [np.concatenate(short)]
    cut = [stream[: len(stream) // context * context].reshape(-1, context) for stream in streams]
    in_turn = (chunk for chunk in chain.from_iterable(zip_longest(*cut)) if chunk is not None)
    chunks = np.array(list(islice(in_turn, count)), np.int64).reshape(-1, context)
    names = ", ".join(map(str, paths))
    if chats and not len(chunks):
        found = max(0, sum(map(len, streams)) - len(paths) * len(tokenizer.prefix))
        raise InputError(f"{names} has {found} tokens, but one chunk needs {context}", "Give a longer text.")
    if chats and count and len(chunks) < count:
        log.info(f"{names} has only {len(chunks)} of {count} chunks of {context} tokens")
    return chunks


def _tokens(tokenizer: Tokenizer, path: Path, wanted: int | None, chats: bool) -> NDArray[np.intc]:
    ids = array("i")
    for piece in chain.from_iterable(_pieces(tokenizer, file, wanted, chats) for file in text_files(path)):
        ids.fromlist(piece)
        if wanted and len(ids) >= wanted:
            break
    return np.frombuffer(ids, np.intc)


def _pieces(tokenizer: Tokenizer, path: Path, wanted: int | None, chats: bool) -> Iterator[list[int]]:
    if not is_json_lines(path):
        pieces = _encode_long(tokenizer, read_text(path).removesuffix("\n"), wanted)
        yield tokenizer.with_prefix(next(pieces))
        yield from pieces
        return
    for record in json_lines(path):
        if isinstance(record, str):
            yield tokenizer.with_prefix(tokenizer.encode(record + "\n"))
        elif chats:
            yield tokenizer.with_prefix(encode_chat(tokenizer, record, prompt_reply=False))


def _encode_long(tokenizer: Tokenizer, text: str, wanted: int | None) -> Iterator[list[int]]:
    """The whole text's tokens, a piece at a time. A cut can change only the tokens near it, so it is made
    where it changes none of those, and the next piece is read with the margin before it."""
    start = known = cut = 0
    while found := _WORD_END.search(text, cut + _PIECE):
        cut = found.start()
        before = tokenizer.encode(text[cut - _MARGIN : cut])
        if tokenizer.encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            yield _encode_start(tokenizer, text[start:cut], wanted)[known:]
            start, known = cut - _MARGIN, len(before)
    yield _encode_start(tokenizer, text[start:], wanted)[known:]


def _encode_start(tokenizer: Tokenizer, text: str, wanted: int | None) -> list[int]:
    """Tokenizes little more than is wanted."""
    length = 8 * wanted + 8192 if wanted else len(text)
    while True:
        ids = tokenizer.encode(text[:length])
        if not wanted or length >= len(text) or len(ids) >= wanted + 2048:
            return ids
        length *= 2
