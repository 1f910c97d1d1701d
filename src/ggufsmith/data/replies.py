"""Where a reply lies among a chat's tokens."""

from dataclasses import replace
from itertools import takewhile

from gguf import TokenType

from ggufsmith.data.chunks import TextEncoder
from ggufsmith.tokenizer.chat import Chat, Message


def _alike(rows: list[list[int]]) -> int:
    """How many tokens they all begin with."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*rows, strict=False))))


def find_reply(encoder: TextEncoder, chat: Chat, index: int, ids: list[int]) -> slice | None:
    """A reply is the tokens that change when it is replaced, and the token that ends its turn.

    Rendering a chat's beginning would not find it: many templates write the last turn differently.
    """
    tokenizer, calls = encoder.tokenizer, chat.messages[index].get("tool_calls")
    # A template may refuse a tool's result that follows no call, so then a user speaks in its place.
    after: list[Message] = [{"role": "user", "content": "?"}] if calls else [*chat.messages[index + 1 :]]
    others = [
        encoder.chat(
            replace(chat, messages=[*chat.messages[:index], {"role": "assistant", "content": word}, *after])
        )
        for word in ("A", "z")
    ]
    if (start := _alike([ids, *others])) == len(ids) or others[0] == others[1]:  # the template leaves it out
        return None
    if calls:
        stop = next((at + 1 for at in range(start, len(ids)) if ids[at] in tokenizer.ending_ids), len(ids))
    else:
        stop = len(ids) - _alike([each[start:][::-1] for each in (ids, *others)])
        ends = [
            token in tokenizer.stop_ids or tokenizer.vocabulary.types[token] == TokenType.CONTROL
            for token in ids[stop : stop + 2]  # some templates put a space first
        ]
        stop += ends.index(True) + 1 if any(ends) else 0
    return slice(max(start, 1), stop) if stop > max(start, 1) else None
