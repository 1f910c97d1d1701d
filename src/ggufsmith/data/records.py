"""The one reader of texts and chats, for every command."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import without_notes
from ggufsmith.data.files import PIECE, Rows, is_table, read_pieces, read_rows, text_files
from ggufsmith.data.shapes import COLUMNS, ShapeReader, is_lone_message, split_columns
from ggufsmith.tokenizer.chat import Chat

_LOOKED_AT = 64  # files of a folder, and records of a file
_RECORDS_AS_TEXT = re.compile(r'\s*\[?\s*\{\s*"(messages|conversations|instruction)"\s*:')


@dataclass(frozen=True, slots=True)
class Text:
    """A document comes in pieces, so that none is large. The first `starts` it."""

    text: str
    starts: bool = True


Record = Text | Chat


def _values(path: Path) -> Rows:
    """Each record of a table, with its place. A .json file that is one list of messages is one chat."""
    rows = read_rows(path, COLUMNS)
    for place, value in rows:
        if place == "record 1" and is_lone_message(value):
            value = [value, *(message for _, message in rows)]
        try:
            records = split_columns(value)
        except InputError as error:
            raise InputError(f"{path}, {place}, {error.message}", error.hint) from None
        for number, record in enumerate(records, 1):
            yield (f"{place}, item {number}" if len(records) > 1 else place), record


def read_placed_records(path: Path) -> Iterator[tuple[str, str | Chat]]:
    """The texts and chats of a file that holds records, each after its place. Empty records are skipped."""

    def read_again() -> Iterator[object]:
        """Up to any fault, which the first reading reports in its turn."""
        if path.is_file():  # a pipe can be read only once
            with suppress(InputError):
                yield from (value for _, value in _values(path))

    reader = ShapeReader(path, read_again)
    for place, value in _values(path):
        if record := reader.read(value, f"{path}, {place}"):
            yield f"{path}, {place}", record


def read_table(path: Path) -> Iterator[str | Chat]:
    return (record for _, record in read_placed_records(path))


def read_running_text(path: Path) -> Iterator[str]:
    """A running text in pieces, without its last line end."""
    pieces = filter(None, read_pieces(path))
    held = next(pieces, "")
    if _RECORDS_AS_TEXT.match(held):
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
    """The records of a file, or of a folder's files in order of name."""
    return chain.from_iterable(map(_file_records, text_files(path)))


def image_files(path: Path) -> list[Path]:
    """The image files that the chats of a file or a folder refer to."""
    records = chain.from_iterable(map(read_table, filter(is_table, text_files(path))))
    images = (image for record in records if isinstance(record, Chat) for image in record.images)
    return [image for image in images if isinstance(image, Path)]


def _first_chats(path: Path) -> Iterator[Chat]:
    """The chats among the first records of each table. A pipe can be read only once, so it is left out."""
    tables = (file for file in text_files(path) if is_table(file) and file.is_file())
    for table in islice(tables, _LOOKED_AT):
        yield from (record for record in islice(read_table(table), _LOOKED_AT) if isinstance(record, Chat))


def starts_with_chats(path: Path, count: int = 1, *, answered: bool = False) -> bool:
    """Whether a file or folder has so many chats among its first records, which end in a reply if `answered`.

    It reads only until it has found them. A fault is left to the reading that follows.
    """
    with suppress(InputError), without_notes():
        chats = (chat for chat in _first_chats(path) if chat.ends_in_a_reply or not answered)
        return len([*islice(chats, count)]) == count
    return False
