"""The shapes that records come in: OpenAI's messages, ShareGPT, Alpaca, prompts with completions, and
texts."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError, listing
from ggufsmith.base.inputs import plain_lines
from ggufsmith.data import attachments
from ggufsmith.tokenizer.chat import MARK, PICTURES, Chat, Message

# In each, the first that a record has counts.
_CHATS = "messages", "conversations", "conversation", "chat"
_PROMPTS = "instruction", "prompt", "question", "input"
_REPLIES = "output", "completion", "response", "answer", "chosen"
_TEXTS = "text", "content", "sentence"
_VARIABLES = "tools", "documents", "chat_template_kwargs"
COLUMNS = {*_CHATS, *_PROMPTS, *_REPLIES, *_TEXTS, *_VARIABLES, "system", "history", "context", "role"}
COLUMNS |= {*attachments.LISTS}

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_CONTENTS = "content", "value", "parts"
_SHAPES = (
    'A record needs "messages", "conversations", "instruction" and "output", "prompt" and "completion", or '
    '"text", which a CSV names in its first line. To read the file as plain text, give it a name in .txt.'
)


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python prints it."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _text_of(content: Any) -> str:
    match content:
        case str():
            return content
        case list():
            return "".join(map(_text_of, content))
        case {"text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(
                f"has content of the type {kind!r:.40}", "Only text and pictures can be run. Leave it out."
            )
    raise InputError(f"has the content {content!r:.40}, which is not text", "Put it in quotes.")


def _calls(content: str) -> list[dict[str, Any]]:
    """ShareGPT's "function_call" turn holds one call or several."""
    calls = found if isinstance(found := _unpacked(content), list) else [found]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError("has a function_call without a name", 'Write it as {"name": …, "arguments": …}.')
    return [{"type": "function", "function": call} for call in calls]


def is_message(value: object) -> bool:
    return isinstance(value, dict) and any(str(key).strip().lower() in ("role", "from") for key in value)


def _message(given: Any) -> Message:
    """Fields that only a template knows, such as a model's reasoning, pass through."""
    if not is_message(given):
        raise InputError(
            f"has a message without a role: {given!r:.60}", 'Each needs a "role" and a "content".'
        )
    fields = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    stated = str(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
    if stated not in _ROLES:
        raise InputError(f"has the role {stated!r:.40}", "The roles are system, user, assistant and tool.")
    contents = [fields.pop(key) for key in _CONTENTS if key in fields]
    if not (contents or fields.get("tool_calls")):
        raise InputError(
            f"has a message of the {_ROLES[stated]} without content", "Fill it in, or leave it out."
        )
    if contents and (pictures := attachments.named_in(contents[0])):
        parts, fields[PICTURES] = contents[0] if isinstance(contents[0], list) else contents[:1], pictures
        contents = [[MARK if attachments.is_picture(x) else _text_of(x).replace(MARK, "") for x in parts]]
    content = _text_of(contents[:1])
    if stated == "function_call":
        content, fields["tool_calls"] = "", _calls(content)
    return {"role": _ROLES[stated], "content": content, **fields}


def _messages(given: Any) -> list[Message]:
    if not isinstance(messages := _unpacked(given), list) or not messages:
        raise InputError(f"has {given!r:.40} in place of a list of messages", _SHAPES)
    return [*map(_message, messages)]


def _turns(role: str, value: Any) -> list[Message]:
    """A prompt or a completion is a text, or messages."""
    if isinstance(value, list) and all(map(is_message, value)):
        return _messages(value)
    return [{"role": role, "content": _text_of(str(value) if type(value) in (int, float) else value)}]


def _exchange(fields: Mapping[str, Any], asking: str, replying: str | None) -> list[Message]:
    """Alpaca's input follows its instruction, and its history is pairs of turns."""
    history = _unpacked(fields.get("history", []))
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise InputError("has a history that is not pairs of a question and an answer", _SHAPES)
    messages = [m for asked, reply in history for m in _turns("user", asked) + _turns("assistant", reply)]
    asked = _turns("user", fields[asking])
    for key in (key for key in ("input", "context") if key in fields and key != asking):
        asked[-1]["content"] += "\n\n" + _turns("user", fields[key])[0]["content"]
    replies = _turns("assistant", fields[replying]) if replying else []
    return messages + (replies if replies[:1] and replies[0]["role"] != "assistant" else asked + replies)


def _chat(fields: Mapping[str, Any], messages: list[Message], place: str, plain: str = "") -> Chat:
    if "system" in fields and messages[0]["role"] != "system":
        messages = _turns("system", fields["system"]) + messages
    variables = {key: _unpacked(fields[key]) for key in _VARIABLES if key in fields}
    for key, value in variables.items():
        if not isinstance(value, dict if key == "chat_template_kwargs" else list):
            raise InputError(f"has {key} that cannot be read: {value!r:.40}", "Write them as JSON.")
    return Chat(messages, variables.pop("chat_template_kwargs", {}) | variables, place, plain)


def _record(value: object, place: str) -> str | Chat:
    if isinstance(value, str):
        return plain_lines(value)
    if isinstance(value, list):
        return Chat(_messages(value), place=place)
    if not isinstance(value, dict):
        raise InputError(f"holds {value!r:.40}, which is neither a text nor a chat", _SHAPES)
    named = {str(key).strip().lower(): item for key, item in value.items()}
    fields = {key: item for key, item in named.items() if item not in (None, "", [])}
    chat, asking, replying, text = (
        next((key for key in keys if key in fields), None) for keys in (_CHATS, _PROMPTS, _REPLIES, _TEXTS)
    )
    if chat:
        return _chat(fields, _messages(fields[chat]), place)
    if asking and (replying or not text):
        if not replying and (others := fields.keys() - COLUMNS) and not named.keys() & {*_REPLIES, "prompt"}:
            raise InputError(
                f"has {asking}, but no reply that is known among {listing(sorted(others))}", _SHAPES
            )
        messages = _exchange(fields, asking, replying)
        return _chat(fields, messages, place, "".join(message["content"] for message in messages))
    if is_message(value):
        raise InputError(
            "is a single message, and not a chat", 'Put each chat\'s turns in a list of "messages".'
        )
    if text or named.keys() & {*_TEXTS}:
        return plain_lines(_text_of(fields[text])) if text else ""
    raise InputError(
        f"is neither a text nor a chat: it has {listing([*map(repr, fields)]) or 'nothing'}", _SHAPES
    )


def as_record(value: object, place: str, folder: Path) -> str | Chat:
    """`place` names the file and the line, and paths of pictures start at `folder`."""
    try:
        if isinstance(record := _record(value, place), str):
            return record
        fields = value.items() if isinstance(value, dict) else ()
        listed: Any = next(
            (x for key, x in fields if str(key).strip().lower() in attachments.LISTS and x), []
        )
        listed = found if isinstance(found := _unpacked(listed), list) else listed
        chat = replace(record, messages=attachments.with_pictures(record.messages, listed, folder))
        return replace(chat, plain="") if chat.pictures else chat
    except InputError as error:
        raise InputError(f"{place}, {error}", error.hint) from None
