"""Chats, rendered by a model's own template as transformers renders them."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gguf import TokenType

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import parse_json
from ggufsmith.tokenizer.encoder import Tokenizer
from ggufsmith.tokenizer.renderer import render_template
from ggufsmith.tokenizer.vocabulary import SPECIAL_TOKENS, Vocabulary

Message = dict[str, Any]
ImageSource = Path | bytes  # an image's file, or the content that a record holds in its place
# A message with images has their sources under IMAGES, and a MARK in its content for each.
IMAGES = "image files"
MARK = "\ufffc"


@dataclass(frozen=True)
class Chat:
    """A list of messages.

    `variables` are for the template, such as its tools. `place` names the chat in error messages. A prompt
    with its completion is also one `plain` text.
    """

    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    place: str = ""
    plain: str = ""

    @classmethod
    def asking(cls, text: str) -> "Chat":
        return cls([{"role": "user", "content": text}])

    def is_answer(self, index: int) -> bool:
        """Whether a message answers the user.

        An opening greeting does not, and some templates refuse to prompt for it.
        """
        return IMAGES not in self.messages[index] and any(x["role"] == "user" for x in self.messages[:index])

    def up_to(self, count: int) -> "Chat":
        return replace(self, messages=self.messages[:count], plain="")

    @property
    def ends_in_a_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"

    @property
    def prompt(self) -> "Chat":
        """The chat without the reply that it ends in, if it ends in one."""
        return self.up_to(len(self.messages) - 1) if self.ends_in_a_reply else self

    @property
    def images(self) -> list[ImageSource]:
        return [path for message in self.messages for path in message.get(IMAGES, ())]

    @property
    def replies(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]


def _with_parsed_arguments(value: Any) -> Any:
    """OpenAI writes a call's arguments as a string of JSON, which some templates cannot take."""
    match value:
        case {"arguments": str(arguments)}:
            with suppress(InputError):
                return {**value, "arguments": parse_json(arguments, "arguments", "")}
        case dict():
            return {key: _with_parsed_arguments(item) for key, item in value.items()}
        case list():
            return [*map(_with_parsed_arguments, value)]
    return value


def _in_parts(message: Message) -> Message:
    first, *others = message["content"].split(MARK) if IMAGES in message else [message["content"]]
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    content = [part for part in parts if part.get("text") != ""] or parts
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": content}


def render_chat(vocabulary: Vocabulary, chat: Chat, *, prompt_reply: bool) -> str:
    """A chat as text, by the model's template.

    Some templates for images print a content only if it is a list of parts.
    """
    if not chat.images:
        text = _render(vocabulary, chat, prompt_reply)
        if any(message["content"].strip() in text for message in chat.messages):
            return text
        with suppress(InputError):
            parted = render_in_parts(vocabulary, chat, prompt_reply=prompt_reply)
            return parted if any(message["content"].strip() in parted for message in chat.messages) else text
        return text
    return render_in_parts(vocabulary, chat, prompt_reply=prompt_reply)


def render_in_parts(vocabulary: Vocabulary, chat: Chat, *, prompt_reply: bool) -> str:
    """A chat as text, with each content given to the template as a list of parts."""
    return _render(vocabulary, replace(chat, messages=[*map(_in_parts, chat.messages)]), prompt_reply)


def _render(vocabulary: Vocabulary, chat: Chat, prompt_reply: bool) -> str:
    templates = vocabulary.templates
    ids = vocabulary.special_ids
    name = "tool_use" if chat.variables.get("tools") and "tool_use" in templates else "default"
    if name not in templates:
        raise InputError("the model has no chat template", "Give plain text instead of messages.")
    known = {
        name: ids[own]
        for own, name in SPECIAL_TOKENS.items()
        if ids.get(own, math.inf) < len(vocabulary.tokens)
    }
    variables = {
        **{f"{name}_token": vocabulary.tokens[token] for name, token in known.items()},
        **{"tools": None, "documents": None, **chat.variables},
        **{"messages": [*chat.messages], "add_generation_prompt": prompt_reply},
    }
    try:
        return render_template(templates[name], variables)
    except InputError as error:
        parsed = _with_parsed_arguments(variables["messages"])
        if parsed != variables["messages"]:
            return _render(vocabulary, replace(chat, messages=parsed), prompt_reply)
        if chat.place:
            raise InputError(
                f"{chat.place}: {error.message}", "Correct that chat, or leave it out."
            ) from error
        raise


def encode_chat(tokenizer: Tokenizer, chat: Chat, *, prompt_reply: bool) -> list[int]:
    text = render_chat(tokenizer.vocabulary, chat, prompt_reply=prompt_reply)
    return tokenizer.encode(text, parse_control=True)


def turn_joints(vocabulary: Vocabulary) -> list[str]:
    """What the template prints before, between and after the messages of a chat with two exchanges. Empty if
    it prints no such chat."""
    chat = Chat([{"role": role, "content": "ZqZ"} for role in ("user", "assistant") * 2])
    with suppress(InputError):
        joints = render_chat(vocabulary, chat, prompt_reply=False).split("ZqZ")
        if len(joints) == 5:
            return joints
    return []


def reply_marker(tokenizer: Tokenizer) -> str:
    """What leads from a question to any reply, if that has a control token. Only a rendered chat holds it."""
    joints = turn_joints(tokenizer.vocabulary)
    if not joints:
        return ""
    marker = os.path.commonprefix(joints[1::2]).strip()  # noqa: RUF071 (these are no paths)
    types = (tokenizer.vocabulary.types[token] for token in tokenizer.encode(marker, parse_control=True))
    return marker if TokenType.CONTROL in types else ""
