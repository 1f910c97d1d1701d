"""The one reader of texts and chats, for every command."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.data.files import PIECE, container_suffix, is_table, read_pieces, read_rows, text_files
from ggufsmith.data.shapes import COLUMNS, as_record, is_message
from ggufsmith.tokenizer.chat import Chat

_RECORDS_AS_TEXT = re.compile(r'\s*\[?\s*\{\s*"(messages|conversations|instruction)"\s*:')


@dataclass(frozen=True, slots=True)
class Text:
    """A document comes in pieces, so that none is large. The first `starts` it."""

    text: str
    starts: bool = True


Record = Text | Chat


def read_table(path: Path) -> Iterator[str | Chat]:
    """A .json file that is one list of messages is one chat."""
    rows = read_rows(path, COLUMNS)
    for place, value in rows:
        if place == "record 1" and is_message(value) and container_suffix(path).startswith(".json"):
            value = [value, *(message for _, message in rows)]
        if record := as_record(value, f"{path}, {place}", path.parent):
            yield record


def read_running_text(path: Path) -> Iterator[str]:
    """Without its last line end."""
    pieces = filter(None, read_pieces(path))
    if _RECORDS_AS_TEXT.match(held := next(pieces, "")):
        raise InputError(
            f"{path} holds chats in JSON, but is not named so", "Give it a name in .json or .jsonl."
        )
    for piece in pieces:
        yield held
        held = piece
    yield held.removesuffix("\n")


def _document(pieces: Iterable[str]) -> Iterator[Text]:
    return (Text(piece, not index) for index, piece in enumerate(pieces))


def _file_records(path: Path) -> Iterator[Record]:
    if not is_table(path):
        yield from _document(read_running_text(path))
        return
    for record in read_table(path):
        if isinstance(record, Chat):
            yield record
        else:
            text = record + "\n"
            yield from _document(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def read_records(path: Path) -> Iterator[Record]:
    """Of a file, or of a folder's files in order of name."""
    return chain.from_iterable(map(_file_records, text_files(path)))


def picture_files(path: Path) -> list[Path]:
    """Those that the chats of a file or a folder refer to."""
    records = chain.from_iterable(map(read_table, filter(is_table, text_files(path))))
    return [file for record in records if isinstance(record, Chat) for file in record.pictures]


def shared_system_prompt(paths: Iterable[Path]) -> str | None:
    """The one that every chat in them starts with."""
    shared = None
    for chat in (record for path in paths for record in read_records(path) if isinstance(record, Chat)):
        first = chat.messages[0]
        if first["role"] not in ("system", "developer") or shared not in (None, first["content"]):
            return None
        shared = first["content"]
    return shared
