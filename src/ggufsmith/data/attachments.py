"""The images that a record's messages refer to: files beside the data, data URLs, or a table's bytes."""

import base64
import binascii
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from ggufsmith.base.errors import InputError
from ggufsmith.tokenizer.chat import IMAGES, MARK, ImageSource, Message

LISTS = "images", "image"  # the fields of a record that list its images
_KINDS = "image", "image_url", "input_image"
# In order of preference: `datasets` keeps a file's old path beside its bytes.
_SOURCES = "bytes", "image", "image_url", "url", "path", "source"
_LONGEST_PATH = 4096
_TAG = re.compile(r"<image>\n?")


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


def _named(value: Any) -> Any:
    """What a part of a content names or holds, however deep. None if it only marks a place."""
    match value:
        case {"type": "base64", "data": str(data)}:  # Anthropic's
            return f"data:;base64,{data}"
        case dict():
            return next((_named(value[key]) for key in _SOURCES if value.get(key)), None)
    return value


def _decoded(url: str) -> bytes:
    """The content of a data URL."""
    header, _, data = url.partition(",")
    content = unquote_to_bytes(data)
    if not header.lower().endswith(";base64"):
        return content
    try:
        return base64.urlsafe_b64decode(content + b"==")  # it takes both alphabets, and spare padding
    except binascii.Error as error:
        raise InputError(f"has an image whose data URL is damaged: {error}", "Encode it again.") from error


def _image(name: Any, folder: Path) -> ImageSource:
    if isinstance(name, bytes):
        return name
    if isinstance(name, str) and re.match(r"(?i)\s*data:", name):
        return _decoded(name)
    if (
        not isinstance(name, str)
        or re.match(r"(?i)https?:", name)
        or "\0" in name
        or len(name) > _LONGEST_PATH
    ):
        raise InputError(
            f"has an image that is not a file: {name!r:.60}",
            "Save it beside the data and give its path, or give it as a data URL.",
        )
    if name.startswith("file://"):
        from urllib.request import url2pathname

        name = url2pathname(name.removeprefix("file://"))
    path: Path = folder / name
    return path if os.path.exists(path) else Path(folder, name.strip().replace("\\", "/"))  # noqa: PTH110


def named_in(content: Any) -> list[Any]:
    """What names each image among a content's parts."""
    return [_named(part) for part in (content if isinstance(content, list) else [content]) if is_image(part)]


def with_images(messages: Sequence[Message], listed: Any, folder: Path) -> list[Message]:
    """The `listed` images go to the parts that name none or else to `<image>` tags, as LLaVA's data has
    them. Without either, they lead the user's first message."""
    names = [*map(_named, listed if isinstance(listed, list) else [listed])]
    messages = [*map(dict, messages)]
    if names and not any(IMAGES in message for message in messages):
        asking = next((message for message in messages if message["role"] == "user"), messages[0])
        if not any(_TAG.search(message["content"]) for message in messages):
            asking["content"] = "<image>" * len(names) + asking["content"]
        for message in messages:
            message["content"], count = _TAG.subn(MARK, message["content"].replace(MARK, ""))
            message.update({IMAGES: [None] * count} if count else {})
    placeholders = sum(name is None for message in messages for name in message.get(IMAGES, ()))
    if placeholders and placeholders != len(names):
        raise InputError(
            f"has placeholders for {placeholders} images, and lists {len(names)}",
            'List a path for each under "images".',
        )
    for message in (message for message in messages if IMAGES in message):
        message[IMAGES] = [_image(name or names.pop(0), folder) for name in message[IMAGES]]
    return messages
