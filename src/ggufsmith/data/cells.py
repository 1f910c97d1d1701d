"""What a record's field holds, whichever container it came from. A CSV has only text."""

import ast
import json
import math
import re
import warnings
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import check_nesting, check_surrogates, parse_json

_LABEL = "has a field that"
_HINT = "Correct it, or leave the record out."
_NESTED = re.compile(r"\s*[\[{]")
# What numpy prints that is no literal. Strings are matched too, so that nothing in them is changed.
_PRINTED = re.compile(
    r"""
    (?: (?P<kept> '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" | [\]})] )
      | (?P<word> \b(?:nan|inf|array)\b )
      | ,\s*dtype=\w+(?=\))
    )
    (?P<gap> \s+ (?=['"\[{]|array\() )?  # where it leaves out a comma
    """,
    re.VERBOSE,
)
_WORDS = {"nan": "None", "inf": "1e999", "array": ""}


def is_null(value: Any) -> bool:
    """Whether a value is None, or the NaN that pandas has for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Whether a value is an empty cell, as any container or pandas writes one."""
    if isinstance(value, str):
        return not value or value.isspace()
    return is_null(value) or value in ([], {})


def _as_literal(found: re.Match[str]) -> str:
    literal = found["kept"] or _WORDS.get(found["word"], "")
    return f"{literal}," if found["gap"] else literal


def _printed(text: str) -> Any:
    """A value as Python or numpy prints it, which is how pandas and `datasets` put lists in a CSV."""
    source = _PRINTED.sub(_as_literal, text)
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(source.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if not isinstance(value, list | dict):
        return text
    check_nesting(value, _LABEL, _HINT)
    check_surrogates(value, text, _LABEL, _HINT)
    return value


def unpacked(value: Any) -> Any:
    """The list or object that a text spells. Any other value is returned as it is."""
    if not (isinstance(value, str) and _NESTED.match(value)):
        return value
    try:
        return parse_json(value, _LABEL, _HINT)
    except InputError as error:
        if isinstance(error.__cause__, json.JSONDecodeError):
            return _printed(value)
        raise


def unpacked_items(value: Any) -> Any:
    """Like `unpacked`, for a list of objects, each of which may be spelled as a text too."""
    value = unpacked(value)
    return [unpacked(item) for item in value] if isinstance(value, list) else value
