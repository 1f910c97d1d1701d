"""The messages of a chat, from the roles and fields of each dialect to those that chat templates take."""

import json
import re
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.data import attachments
from ggufsmith.data.cells import is_empty, is_null, unpacked_items
from ggufsmith.tokenizer.chat import IMAGES, MARK, Message

_CALLERS = "function_call", "tool_call", "tool_calls"  # roles whose content is the assistant's calls
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "tool_result"), "tool"),
}
_CONTENTS = "content", "value", "parts"


def by_name(value: dict[Any, Any]) -> dict[str, Any]:
    """The fields of a record or a message, under their names in lower case."""
    return {str(key).strip().lower(): item for key, item in value.items()}


def _stated_role(fields: dict[str, Any]) -> str:
    role = fields.get("role") or fields.get("from") or ""
    return re.sub("[- ]", "_", str(role).strip().lower())


def is_message(value: object) -> bool:
    """Whether a value is meant as a message, and is no other object with a "role" or a "from"."""
    if not isinstance(value, dict):
        return False
    fields = by_name(value)
    if _stated_role(fields) in _ROLES:
        return True
    return not is_empty(fields.get("role")) and not is_empty(fields.get("content"))


def has_content(message: dict[Any, Any]) -> bool:
    return not by_name(message).keys().isdisjoint((*_CONTENTS, "tool_calls"))


def is_part(value: object) -> bool:
    """Whether a value is one of the parts that a content may be a list of."""
    is_text = isinstance(value, dict) and value.get("type") == "text" and "text" in value
    return is_text or attachments.is_image(value)


def text_of(content: Any) -> str:
    """The text of a content. A number is the text that a CSV has for it."""
    match content:
        case str():
            return content
        case int() | float():
            return str(content)
        case list():
            return "".join(map(text_of, content))
        case {"text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(
                f"has content of the type {kind!r:.40}", "Only text and images can be run. Leave it out."
            )
    raise InputError(f"has the content {content!r:.40}, which is not text", "Put it in quotes.")


def _calls(content: Any, role: str) -> list[dict[str, Any]]:
    """The one call or several that a caller's turn holds, in OpenAI's form."""
    listed = unpacked_items(content)
    calls = []
    for call in listed if isinstance(listed, list) else [listed]:
        match call:
            case {"function": {"name": _}}:
                calls.append(call)
            case {"name": _}:
                calls.append({"type": "function", "function": call})
            case _:
                raise InputError(f"has a {role} without a name", 'Write it as {"name": …, "arguments": …}.')
    return calls


def _is_structured(content: Any) -> bool:
    """Whether a tool's result is data, and not text or parts of text."""
    items = content if isinstance(content, list) else [content]
    return not all(
        isinstance(item, str) or is_part(item) or (isinstance(item, dict) and item.keys() == {"text"})
        for item in items
    )


def _message(given: Any) -> tuple[Message, bool]:
    """A message, and whether its role was a caller's. Fields that only a template knows, such as a model's
    reasoning, pass through."""
    named = by_name(given) if isinstance(given, dict) else {}
    stated = _stated_role(named)
    if not stated:
        raise InputError(
            f"has a message without a role: {given!r:.60}", 'Each needs a "role" and a "content".'
        )
    if stated not in _ROLES:
        raise InputError(f"has the role {stated!r:.40}", "The roles are system, user, assistant and tool.")
    role = _ROLES[stated]

    fields = {key: value for key, value in named.items() if not is_null(value)}
    content = next((fields[key] for key in _CONTENTS if key in fields), None)
    calls = unpacked_items(fields.get("tool_calls"))
    for key in ("role", "from", *_CONTENTS, "tool_calls"):
        fields.pop(key, None)
    if is_empty(calls) and content is None:
        raise InputError(f"has a message of the {role} without content", "Fill it in, or leave it out.")
    if is_empty(calls) and stated in _CALLERS:
        calls = _calls(content, stated)
        content = None
    if not is_empty(calls):
        if not isinstance(calls, list):
            raise InputError(f"has tool_calls that are no list: {calls!r:.40}", "Write them as a JSON list.")
        fields["tool_calls"] = calls

    if content is None:
        text = ""
    elif images := attachments.named_in(content):
        fields[IMAGES] = images
        parts = content if isinstance(content, list) else [content]
        text = "".join(
            MARK if attachments.is_image(part) else text_of(part).replace(MARK, "") for part in parts
        )
    elif role == "tool" and _is_structured(content):
        text = json.dumps(content, ensure_ascii=False, default=str)
    else:
        text = text_of(content)
    return {"role": role, "content": text, **fields}, stated in _CALLERS


def read_messages(given: Any) -> list[Message]:
    """A list of messages. Callers' turns that follow the assistant's are calls of that one turn."""
    listed = unpacked_items(given)
    if not isinstance(listed, list) or not listed:
        raise InputError(
            f"has {given!r:.40} in place of a list of messages",
            'Write them as [{"role": …, "content": …}, …].',
        )
    messages: list[Message] = []
    for message, is_caller in map(_message, listed):
        if is_caller and not message["content"] and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages
