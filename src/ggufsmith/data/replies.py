"""Where a chat's replies are among its tokens, in time that grows only as the chat does."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.tokenizer.chat import IMAGES, Chat, Message

_SHORT_CHAT = 9  # messages: an excerpt of so few saves nothing


def shared_start(rows: list[list[int]]) -> int:
    """How many tokens all the rows begin with."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*rows, strict=False))))


def find_reply(encoder: TextEncoder, chat: Chat, index: int, ids: list[int]) -> slice | None:
    """A reply is the tokens that change when it is replaced, and the token that ends its turn.

    Rendering a chat's beginning would not find it: many templates write the last turn differently.
    """
    tokenizer = encoder.tokenizer
    calls = chat.messages[index].get("tool_calls")
    after = [*chat.messages[index + 1 :]]
    if calls:
        # A template may refuse a tool's result that follows no call. It may also show reasoning only after
        # the user's last message, so a user speaks here if one does later.
        user_follows = any(message["role"] == "user" for message in after)
        after = [{"role": "user", "content": "?"}] if user_follows else []
    others = [
        encoder.chat(
            replace(chat, messages=[*chat.messages[:index], {"role": "assistant", "content": word}, *after])
        )
        for word in ("A", "z")
    ]
    start = shared_start([ids, *others])
    if start == len(ids) or others[0] == others[1]:  # the template leaves it out
        return None
    if calls:
        ending = next((at for at in range(start, len(ids)) if ids[at] in tokenizer.ending_ids), None)
        stop = shared_start([ids, encoder.chat(chat.up_to(index + 1))]) if ending is None else ending + 1
    else:
        stop = len(ids) - shared_start([each[start:][::-1] for each in (ids, *others)])
        ends = [
            token in tokenizer.stop_ids
            or (token >= 0 and tokenizer.vocabulary.types[token] == TokenType.CONTROL)
            for token in ids[stop : stop + 2]  # some templates put a space first
        ]
        stop += ends.index(True) + 1 if any(ends) else 0
    return slice(max(start, 1), stop) if stop > max(start, 1) else None


def _find_role(messages: Sequence[Message], role: str, indices: range) -> int | None:
    return next((index for index in indices if messages[index]["role"] == role), None)


def sequel(messages: Sequence[Message], index: int) -> list[Message]:
    """The few later messages that make a template write message `index` as it does in the whole chat.

    They reach to the next reply, and include a user's if the chat has one: templates tell the last turn, and
    those after the user's last, from the others.
    """
    later = range(index + 1, len(messages))
    next_reply = _find_role(messages, "assistant", later)
    if next_reply is None:
        return [*messages[index + 1 :]]
    following = [*messages[index + 1 : next_reply + 1]]
    next_user = _find_role(messages, "user", later)
    if next_user is not None and next_user > next_reply:
        following.append(messages[next_user])
    return following


def _excerpt(chat: Chat, previous: int | None, index: int) -> tuple[Chat, int]:
    """A chat that has only the messages around two replies, and the index that the second has in it."""
    messages = chat.messages
    if previous is None:
        before = [*messages[:index]]
    else:
        before = [*takewhile(lambda message: message["role"] in ("system", "developer"), messages)]
        question = _find_role(messages, "user", range(previous, -1, -1))
        if question is not None:
            before.append(messages[question])
        before += messages[previous:index]
    return replace(chat, messages=[*before, messages[index], *sequel(messages, index)]), len(before)


def _find_by_excerpt(
    encoder: TextEncoder, chat: Chat, ids: list[int], index: int, previous: int | None, position: int
) -> slice | None:
    """A reply, found in an excerpt. The `previous` reply ends at `position` of the whole chat's `ids`.

    None unless the whole chat has the excerpt's very tokens from that position to the reply's end.
    """
    excerpt, own_index = _excerpt(chat, previous, index)
    with suppress(InputError):  # a template may refuse the excerpt
        own_ids = encoder.chat(excerpt)
        reply = find_reply(encoder, excerpt, own_index, own_ids)
        if reply is None:
            return None
        for start in [0] if previous is None else range(reply.start - 1, -1, -1):
            shift = position - start
            may_match = ids[position : position + 1] == own_ids[start : start + 1]
            if may_match and ids[position : reply.stop + shift] == own_ids[start : reply.stop]:
                return slice(reply.start + shift, reply.stop + shift)
    return None


def find_replies(encoder: TextEncoder, chat: Chat, ids: list[int]) -> Iterator[tuple[int, slice]]:
    """The index of each reply that the template prints, and its place among the chat's `ids`.

    The whole chat is rendered again only for a reply that an excerpt cannot place, as under a template that
    numbers its turns.
    """
    previous = None
    position = 0
    for index in chat.replies:
        if IMAGES in chat.messages[index]:
            continue
        reply = None
        if len(chat.messages) > _SHORT_CHAT:
            reply = _find_by_excerpt(encoder, chat, ids, index, previous, position)
        reply = reply or find_reply(encoder, chat, index, ids)
        if reply:
            yield index, reply
            previous = index
            position = reply.stop
