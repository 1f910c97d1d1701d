"""Finds the records of a .json file of any size, for the parser that reads JSON lines too.

The streaming parsers on PyPI refuse what Python's `json` writes, such as NaN and integers over 64 bits.
"""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import MOST_JSON_BYTES, parse_json

_DECODER = json.JSONDecoder()
_NOT_BLANK = re.compile(r"\S")
_LONGEST_LITERAL = 16  # characters, such as "-Infinity" or a pair of escapes
_HINT = "Correct it. Lines and columns count from the record's start."


class _Cursor:
    """A position in a text that is read in pieces. Only the record that it is in stays in memory."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text = ""
        self._position = 0

    def _read_more(self) -> bool:
        """Doubles the text that lies ahead, so that a long record is scanned only a few times."""
        ahead = self._text[self._position :]
        added = []
        size = 0
        for piece in self._pieces:
            added.append(piece)
            size += len(piece)
            if size > len(ahead):
                break
        self._text = "".join([ahead, *added])
        self._position = 0
        return size > 0

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found.group()

    def take(self, character: str) -> bool:
        """Steps over the character, if it comes next."""
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def _value_end(self) -> int | None:
        """Where the next value ends, or None if more text is needed. A faulty value takes all the rest."""
        try:
            return _DECODER.raw_decode(self._text, self._position)[1]
        except json.JSONDecodeError as error:
            is_at_end = error.pos >= len(self._text) - _LONGEST_LITERAL
            return None if is_at_end or error.msg.startswith("Unterminated string") else len(self._text)
        except (RecursionError, ValueError):
            return len(self._text)

    def value(self, label: str) -> object:
        self.peek()
        while (end := self._value_end()) is None:
            if len(self._text) - self._position > MOST_JSON_BYTES:
                raise InputError(
                    f"{label} has over {MOST_JSON_BYTES:,} bytes",
                    "Save the records as an array, or as lines.",
                )
            if not self._read_more():
                end = len(self._text)
                break
        source = self._text[self._position : end]
        self._position = end
        return parse_json(source, label, _HINT)


def json_values(pieces: Iterator[str], path: Path) -> Iterator[object]:
    """The items of a file's arrays or, if it starts with no array, its values one after another."""
    cursor = _Cursor(pieces)
    labels = (f"{path}, record {number}," for number in count(1))
    in_arrays = cursor.peek() == "["
    while cursor.peek():
        if not (in_arrays and cursor.take("[")):
            yield cursor.value(next(labels))
        elif not cursor.take("]"):
            yield cursor.value(next(labels))
            while cursor.take(","):
                yield cursor.value(next(labels))
            if not cursor.take("]"):
                raise InputError(
                    f"{next(labels)} is not valid JSON: a comma or a ] is missing", "Correct it."
                )
