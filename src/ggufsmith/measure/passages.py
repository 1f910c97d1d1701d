"""Which tokens of a text are scored: the second half of each chunk, as in llama.cpp, or a chat's replies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import log
from ggufsmith.measure.corpus import Chat, Ids, cut_chunks, is_json_lines, json_lines, text_files, with_bos
from ggufsmith.tokenizer.chat import encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer


@dataclass(frozen=True, slots=True)
class Passage:
    """Tokens that are run from an empty cache, and those among them whose prediction is `scored`."""

    tokens: Ids
    scored: Sequence[slice]


def second_halves(chunks: Ids) -> list[Passage]:
    half = (slice(chunks.shape[-1] // 2 + 1, None),)
    return [Passage(chunk, half) for chunk in chunks]


def chats_in(paths: Sequence[Path]) -> Iterator[Chat]:
    for file in (file for path in paths for file in text_files(path) if is_json_lines(file)):
        yield from (record for record in json_lines(file) if not isinstance(record, str))


def read_passages(
    tokenizer: Tokenizer, paths: Sequence[Path], context: int, count: int | None
) -> list[Passage]:
    """Chats, each cut to `context`, and then chunks of the plain text, until they fill `count` chunks."""
    passages, chats, cut, room = [], 0, 0, (count or 0) * context
    for chat in chats_in(paths):
        ids = _encode(tokenizer, chat)
        chats, cut = chats + 1, cut + (len(ids) > context)
        if replies := list(_replies(tokenizer, chat, ids, context)):
            passages.append(Passage(np.array(ids[: min(context, replies[-1].stop)]), replies))
            room -= len(passages[-1].tokens)
        if count and room <= 0:
            break
    if not count or room >= context:
        chunks = cut_chunks(tokenizer, paths, context, count and room // context, chats=not chats)
        passages += second_halves(with_bos(tokenizer, chunks))
    if not passages:
        raise InputError(
            f"no chat in {', '.join(map(str, paths))} has a reply in its first {context} tokens",
            'Only messages with the role "assistant" are scored. If they come later, raise --context.',
        )
    if cut:
        log.warning(f"{cut} of {chats} chats are longer than the context, and are cut to {context} tokens")
    return passages


def _encode(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    return tokenizer.with_prefix(encode_chat(tokenizer, chat, prompt_reply=False))


def _alike(rows: list[list[int]]) -> int:
    """How many tokens they all begin with."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*rows, strict=False))))


def _replies(tokenizer: Tokenizer, chat: Chat, ids: list[int], context: int) -> Iterator[slice]:
    """A reply is the tokens that change when it is replaced, and the token that ends its turn.

    Rendering a chat's beginning would not find it: many templates write the last turn differently.
    """
    for index in (index for index, message in enumerate(chat) if message.get("role") == "assistant"):
        others = [
            _encode(tokenizer, [*chat[:index], {"role": "assistant", "content": word}, *chat[index + 1 :]])
            for word in ("A", "z")
        ]
        start = _alike([ids, *others])
        if start == len(ids):  # the template leaves it out
            continue
        if start >= context:
            return
        stop = len(ids) - _alike([each[start:][::-1] for each in (ids, *others)])
        ends = [
            token in tokenizer.stop_ids or tokenizer.vocabulary.types[token] == TokenType.CONTROL
            for token in ids[stop : stop + 2]  # some templates put a space first
        ]
        stop += ends.index(True) + 1 if any(ends) else 0
        if stop > max(start, 1):
            yield slice(max(start, 1), stop)
