"""The text that serves where the user gives none: model-written passages, in the files beside this one."""

import tomllib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

import numpy as np

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import log
from ggufsmith.data.chunks import Chunks
from ggufsmith.tokenizer.chat import Chat, Message, encode_chat
from ggufsmith.tokenizer.encoder import Tokenizer


def _chat(passage: dict[str, Any]) -> Chat:
    """Templates that show a reply's reasoning look for it under one of two names."""
    turns = [turn.strip() for turn in passage["chat"]]
    messages: list[Message] = [
        {"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)
    ]
    if reasoning := passage.get("reasoning", "").strip():
        messages[-1] |= {"reasoning_content": reasoning, "thinking": reasoning}
    plain = (f"{label}: {turn}" for label, turn in zip(cycle(("Question", "Answer")), turns))
    return Chat(messages, plain="\n".join(plain))


def _passages(purpose: str) -> list[str | Chat]:
    passages = tomllib.loads((files(__name__) / f"{purpose}.toml").read_text("utf-8"))["passages"]
    return [each["text"] if "text" in each else _chat(each) for each in passages]


def _plain(passage: str | Chat) -> str:
    return passage if isinstance(passage, str) else passage.plain


def built_in_lines(purpose: str) -> list[str]:
    """The lines of the built-in text, for an encoder.

    Short lines, which are mostly code and headings, are left out.
    """
    return [line for each in _passages(purpose) for line in _plain(each).splitlines() if len(line) > 100]


def _can_chat(tokenizer: Tokenizer) -> bool:
    try:
        return bool(encode_chat(tokenizer, Chat.asking("Hello"), prompt_reply=True))
    except InputError as error:
        if tokenizer.vocabulary.templates:
            log.warning(f"{error.message}; the built-in chats are read as plain text")
        return False


def _encoded(tokenizer: Tokenizer, passage: str | Chat, chats: bool) -> list[int]:
    if chats and isinstance(passage, Chat):
        with suppress(InputError):  # a template may take only one exchange
            return tokenizer.with_prefix(encode_chat(tokenizer, passage, prompt_reply=False))
    return tokenizer.with_prefix(tokenizer.encode(_plain(passage))) + tokenizer.suffix


def _packed(passages: Iterable[list[int]], context: int) -> Iterator[list[int]]:
    """A chunk starts where a passage does, as a model's real input would. What one has beyond a chunk fills
    later ones."""
    waiting = iter(passages)
    rests = deque[list[int]]()
    while chunk := next(waiting, None) or (rests.popleft() if rests else None):
        while len(chunk) < context and (more := rests.popleft() if rests else next(waiting, None)):
            chunk = chunk + more
        if len(chunk) >= context:
            yield chunk[:context]
        if chunk[context:]:
            rests.append(chunk[context:])


def built_in_chunks(tokenizer: Tokenizer, purpose: str, count: int, context: int, seed: int) -> Chunks:
    """Up to `count` chunks of the built-in text for "calibration" or "validation".

    The seed chooses the first passage.
    """
    passages = deque(_passages(purpose))
    chats = _can_chat(tokenizer)
    passages.rotate(-seed)
    encoded = [_encoded(tokenizer, passage, chats) for passage in passages]
    chunks = [*islice(_packed(encoded, context), count)] or [
        np.resize(np.concatenate(encoded), context).tolist()
    ]
    if len(chunks) < count:
        log.warning(
            f"the built-in {purpose} text fills {len(chunks)} chunks, and not {count}; give a text for more"
        )
    return [[*tokenizer.prefix, *chunk[len(tokenizer.prefix) :]] for chunk in chunks]
