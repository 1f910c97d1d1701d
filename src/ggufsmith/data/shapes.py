"""The shapes that records come in: OpenAI's messages, ShareGPT, Alpaca, prompts with completions, and texts.

Nothing here knows the container, and a field that is empty means the same as one that is absent.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError, listing
from ggufsmith.base.inputs import plain_lines
from ggufsmith.base.progress import log
from ggufsmith.data import attachments
from ggufsmith.data.cells import is_empty, unpacked, unpacked_items
from ggufsmith.data.messages import by_name, has_content, is_message, is_part, read_messages, text_of
from ggufsmith.tokenizer.chat import Chat, Message

Fields = Mapping[str, Any]

# In each, the first that a record has counts.
_CHATS = "messages", "conversations", "conversation", "chat"
_PROMPTS = "instruction", "prompt", "question", "problem", "query", "input"
_REPLIES = "output", "completion", "response", "answer", "chosen", "solution"
_TEXTS = "text", "content", "sentence"
_SYSTEMS = "system", "system_prompt"
_VARIABLES = "tools", "documents", "chat_template_kwargs"
_MAIN = *_CHATS, *_PROMPTS, *_REPLIES, *_TEXTS
COLUMNS = {*_MAIN, *_SYSTEMS, *_VARIABLES, *attachments.LISTS, "history", "context"}

_SHAPES = (
    'A record needs "messages", "conversations", "instruction" and "output", "prompt" and "completion", or '
    '"text", which a CSV names in its first line. To read the file as plain text, give it a name in .txt.'
)
_SURVEYED = 10_000  # records
_SPELLS_OBJECTS = re.compile(r"""\s*\[?\s*['"]?\{""")
_SPELLS_TURNS = re.compile(r"""(?i)\b(role|from|type)\\?['"]\s*:""")


def _filled(record: dict[Any, Any]) -> dict[str, Any]:
    """The fields that are not empty. A CSV spells an empty list, and may have changed its line ends."""
    fields = {}
    for key, value in by_name(record).items():
        is_empty_list = value in ("[]", "{}") and key not in (*_PROMPTS, *_REPLIES, *_TEXTS)
        if not (is_empty(value) or is_empty_list):
            fields[key] = plain_lines(value) if isinstance(value, str) else value
    return fields


def _first(keys: Iterable[str], fields: Fields) -> str | None:
    return next((key for key in keys if key in fields), None)


def _holds_turns(value: Any) -> bool:
    """Whether a value is messages with their contents, or the parts of one content.

    {"role": "user", "id": 7} is neither, and may be the answer to a task of extraction.
    """
    items = value if isinstance(value, list) else [value]
    return any(is_message(item) and has_content(item) for item in items) or all(map(is_part, items))


def _turns_or_text(value: Any) -> Any:
    """A prompt or a reply. A text that spells messages is those messages, and any other JSON stays a text."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str) and _SPELLS_OBJECTS.match(first) and _SPELLS_TURNS.search(first):
        spelled = unpacked_items(value)
        if _holds_turns(spelled):
            return spelled
    return value


def _turns(role: str, key: str, given: Any) -> list[Message]:
    """The messages of the field `key`, which is a text of that role, a message or several."""
    value = _turns_or_text(given)
    if is_message(value):
        return read_messages([value])
    if isinstance(value, list) and any(map(is_message, value)):
        return read_messages(value)
    if isinstance(value, list) and len(value) > 1 and not any(isinstance(item, dict) for item in value):
        raise InputError(
            f"has a list of {len(value)} values as its {key}",
            "Give one text there, or a list of messages, each with a role.",
        )
    return [{"role": role, "content": text_of(value)}]


def _history(given: Any) -> list[Message]:
    """Alpaca's earlier turns, which are pairs of a question and an answer, or else messages."""
    history = unpacked_items(given)
    if isinstance(history, list) and any(map(is_message, history)):
        return read_messages(history)
    messages = []
    for pair in history if isinstance(history, list) else [history]:
        if not (isinstance(pair, list) and len(pair) == 2):
            raise InputError("has a history that is not pairs of a question and an answer", _SHAPES)
        messages += _turns("user", "history", pair[0])
        messages += _turns("assistant", "history", pair[1])
    return messages


def _asked(fields: Fields, prompt: str) -> list[Message]:
    """A prompt's messages. Alpaca's input follows its instruction, and so does each passage of a context."""
    messages = _turns("user", prompt, fields[prompt])
    for key in ("input", "context"):
        if key in fields and key != prompt:
            passages = fields[key] if isinstance(fields[key], list) else [fields[key]]
            messages[-1]["content"] += "".join(f"\n\n{text_of(passage)}" for passage in passages)
    return messages


def _has_user(messages: Iterable[Message]) -> bool:
    return any(message["role"] == "user" for message in messages)


def _answered(asked: list[Message], fields: Fields) -> list[Message]:
    """Some messages, and then the record's reply. A preferred reply often repeats the chat before it."""
    key = _first(_REPLIES, fields)
    if key is None:
        return asked
    replies = _turns("assistant", key, fields[key])
    if not (_has_user(asked) and _has_user(replies) and replies[0]["role"] != "assistant"):
        return asked + replies
    lacks_system = asked[0]["role"] == "system" and replies[0]["role"] != "system"
    return asked[:1] + replies if lacks_system else replies


def _variables(fields: Fields) -> dict[str, Any]:
    """What a chat template gets beside the messages."""
    variables: dict[str, Any] = {}
    for key in filter(fields.__contains__, _VARIABLES):
        value = unpacked_items(fields[key]) if key == "tools" else unpacked(fields[key])
        if not isinstance(value, dict if key == "chat_template_kwargs" else list):
            raise InputError(f"has {key} that cannot be read: {value!r:.40}", "Write them as JSON.")
        variables[key] = value
    return {**variables.pop("chat_template_kwargs", {}), **variables}


def _is_column(value: Any) -> bool:
    """Whether a value is a field's values for many records: a list, or pandas' object by row number."""
    if isinstance(value, dict):
        return all(str(key).isdecimal() for key in value)
    return isinstance(value, list) and not any(isinstance(_turns_or_text(item), dict) for item in value)


def split_columns(value: object) -> list[object]:
    """The records in a value: itself, or many if it is an object of equally long columns."""
    if not isinstance(value, dict) or is_message(value):
        return [value]
    named = {key: item for key, item in by_name(value).items() if not is_empty(item)}
    known = [item for key, item in named.items() if key in COLUMNS]
    if not (_first(_MAIN, named) and all(map(_is_column, known)) and len({*map(len, known)}) == 1):
        return [value]
    size = len(known[0])
    columns = {
        key: [*item.values()] if isinstance(item, dict) else item
        for key, item in named.items()
        if _is_column(item) and len(item) == size
    }
    return [{key: column[index] for key, column in columns.items()} for index in range(size)]


def is_lone_message(value: object) -> bool:
    """Whether a record is a message, and no chat or prompt."""
    if not (isinstance(value, dict) and is_message(value)):
        return False
    return _first((*_CHATS, *_PROMPTS), _filled(value)) is None


@dataclass
class _Survey:
    """The `columns` that a file's records name, and those that are `filled` in a record of a known shape."""

    columns: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)

    @property
    def has_prompts(self) -> bool:
        """Whether a column holds the prompts. Alpaca's "input" does not, if it follows an unknown column."""
        return any(key in self.columns for key in _PROMPTS if key != "input") or "input" in self.filled


class ShapeReader:
    """Reads the records of one file.

    A record that lacks a part has either an empty cell, or that part under a name that we do not know. Only
    the file's `other_records` can tell, and they are read when the first such record comes.
    """

    def __init__(self, path: Path, other_records: Callable[[], Iterator[object]]) -> None:
        self._path = path
        self._other_records = other_records
        self._said_unanswered = False

    @cached_property
    def _survey(self) -> _Survey:
        survey = _Survey()
        for record in islice(self._other_records(), _SURVEYED):
            if isinstance(record, dict):
                survey.columns.update(by_name(record))
                fields = _filled(record)
                if _first(_MAIN, fields):
                    survey.filled.update(fields)
        return survey

    def _check_unanswered(self, fields: Fields, prompt: str) -> None:
        """Refuses a question whose reply may be in a field that we do not know."""
        unknown = sorted(fields.keys() - COLUMNS)
        if not unknown or self._survey.columns.intersection(_REPLIES):
            return
        if prompt != "prompt":
            raise InputError(
                f"has {prompt}, but no reply that is known among {listing(unknown)}",
                f'Rename the reply\'s field to "completion" or, if there is none, {prompt} to "prompt".',
            )
        if not self._said_unanswered:
            log.info(f"{self._path} has no known field for replies, so {listing(unknown)} is left out")
            self._said_unanswered = True

    def _chat(self, fields: Fields, messages: list[Message], place: str, plain: str = "") -> Chat:
        system = _first(_SYSTEMS, fields)
        if system and messages[0]["role"] != "system":
            messages = _turns("system", system, fields[system]) + messages
        listed = _first(attachments.LISTS, fields)
        images = unpacked(fields[listed]) if listed else []
        chat = Chat(attachments.with_images(messages, images, self._path.parent), _variables(fields), place)
        return chat if chat.images else replace(chat, plain=plain)

    def _of_fields(self, fields: Fields, place: str) -> str | Chat:
        if chat := _first(_CHATS, fields):
            messages = read_messages(fields[chat])
            is_answered = messages[-1]["role"] == "assistant"
            return self._chat(fields, messages if is_answered else _answered(messages, fields), place)

        prompt = _first(_PROMPTS, fields)
        reply = _first(_REPLIES, fields)
        text = _first(_TEXTS, fields)
        if prompt and (reply or not text):
            if not reply:
                self._check_unanswered(fields, prompt)
            messages = _history(fields.get("history", [])) + _answered(_asked(fields, prompt), fields)
            return self._chat(fields, messages, place, "".join(message["content"] for message in messages))

        if is_message(fields):
            raise InputError(
                "is a single message, and not a chat", 'Put each chat\'s turns in a list of "messages".'
            )
        if text:
            return plain_lines(text_of(fields[text]))

        unknown = fields.keys() - COLUMNS
        if reply:
            messages = _answered([], fields)
            if _has_user(messages):
                return self._chat(fields, messages, place)
            if not unknown or self._survey.has_prompts:  # it completes an empty prompt
                return "".join(message["content"] for message in messages)
        elif not unknown or unknown <= self._survey.filled:
            return ""
        names = listing(sorted(map(repr, fields)))
        raise InputError(f"is neither a text nor a chat: it has {names}", _SHAPES)

    def read(self, value: object, place: str) -> str | Chat:
        """A record as a text or a chat, and an empty one as "". `place` names the file and the line."""
        try:
            if is_empty(value):
                return ""
            if isinstance(value, str):
                return plain_lines(value)
            if isinstance(value, list):
                return self._chat({}, read_messages(value), place)
            if isinstance(value, dict):
                return self._of_fields(_filled(value), place)
            raise InputError(f"holds {value!r:.40}, which is neither a text nor a chat", _SHAPES)
        except InputError as error:
            raise InputError(f"{place}, {error.message}", error.hint) from None
