"""Writes texts and chats that a program holds in memory as a file, so that one reader serves both."""

import json
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import OptionError, listing, writing
from ggufsmith.data.files import is_data_name
from ggufsmith.data.shapes import COLUMNS

_ACCEPTED = "Give a path, a list of chats or texts, a datasets.Dataset or a pandas DataFrame."


def _is_like_a_path(item: object) -> bool:
    """A mistyped path must be refused as missing, and not be taken for a text."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    is_one_word = item.isascii() and len(item.split()) == 1
    is_file_name = is_data_name(item) and "\n" not in item
    return is_one_word or is_file_name or os.path.exists(item)  # noqa: PTH110 (Path's raises for a long name)


def is_list_of_paths(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_like_a_path, value))


def _as_json(value: Any) -> Any:
    """The JSON for a value that has none of its own, such as numpy's array in a DataFrame's cell."""
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if hasattr(value, "tolist"):
        return value.tolist()
    raise OptionError(
        f"a record holds a {type(value).__name__}, which is neither text nor JSON",
        "Leave that field out. Give an image by its Path, or in a datasets.Dataset.",
    )


def write_records(data: Any, stem: Path) -> Path:
    """Writes the data under a name that starts with `stem`, and returns its path."""
    if isinstance(data, Mapping) and not COLUMNS.isdisjoint(data):
        data = [dict(data)]  # one record, or the columns that a slice of a Dataset gives
    if isinstance(data, Mapping):
        raise OptionError(
            f"`{stem.name}` is a {type(data).__name__} with the keys {listing([*map(repr, data)])}",
            'Choose one split, as in dataset["train"], or give a list of records.',
        )
    if not (isinstance(data, Sized) and isinstance(data, Iterable)) or isinstance(data, bytes):
        raise OptionError(f"`{stem.name}` cannot be a {type(data).__name__}", _ACCEPTED)
    if not len(data):
        raise OptionError(f"`{stem.name}` is empty", _ACCEPTED)
    if hasattr(data, "to_parquet"):  # a Dataset or a DataFrame
        path = stem.with_name(f"{stem.name} in memory.parquet")
        with writing(path):
            data.to_parquet(str(path))
        return path
    path = stem.with_name(f"{stem.name} in memory.json")
    with writing(path), path.open("w", encoding="utf-8") as file:
        json.dump([*data], file, default=_as_json)
    return path
