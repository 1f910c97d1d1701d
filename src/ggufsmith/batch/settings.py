"""The settings of a job. Most are options of `quantize`, and take their types from those."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import as_path
from ggufsmith.base.options import Option, options_of
from ggufsmith.data.hub_datasets import dataset_on_the_hub
from ggufsmith.evaluate.gate import Gate
from ggufsmith.evaluate.scorers import function_in_a_file
from ggufsmith.pipeline.options import OPTIONS, ValidationOptions

Options = dict[str, Any]

MODEL, FILE, TARGETS = (
    {name: option for name, option in OPTIONS.items() if option.scope == scope}
    for scope in ("model", "file", "target")
)
LISTS = {
    f"{name}s": replace(option, annotation=option.annotation | Sequence[str])
    for name, option in TARGETS.items()
}
BUDGETS = {"size", "bpw", "fit"}
FORM = "split_max_size", "metadata_shard", "modelfile", "system"  # which change no tensor
GATE = options_of(Gate)
VALIDATION = options_of(ValidationOptions, Gate)  # which change no byte of a file

_WORDS = {
    bool: "true or false without quotes",
    int: "a whole number without quotes",
    float: "a number without quotes",
    str: "a string in quotes",
}


class Table(NamedTuple):
    """The settings of one table of a job, and `where` that is, in words."""

    where: str
    settings: Options


def without(options: Options, *keys: str) -> Options:
    return {key: value for key, value in options.items() if key not in keys}


def read_tables(value: Any, label: str) -> list[Options]:
    """[[variants]] with a name in each, [variants.NAME], or [variants] for just one."""
    if isinstance(value, dict):
        named = value and all(isinstance(table, dict) for table in value.values())
        value = [{"name": name} | table for name, table in value.items()] if named else [value]
    tables: list[Options] = _convert(value, list[Options], label, "tables, each under its own [[…]] line.")
    return tables


def _convert(value: Any, type: Any, label: str, expected: str) -> Any:
    try:
        return msgspec.convert(value, type)
    except msgspec.ValidationError as error:
        raise InputError(f"{label} is {value!r:.60}", f"It must be {expected}".strip()) from error


def read_setting(option: Option, value: Any, label: str, folder: Path) -> Any:
    """A setting's checked value. A single value is accepted for a list, and paths start at `folder`."""
    if not option.is_list:
        return _one(option, value, label, folder)
    return [_one(option, item, label, folder) for item in (value if isinstance(value, list) else [value])]


def _one(option: Option, value: Any, label: str, folder: Path) -> Any:
    expected = f"{', or '.join(_WORDS[type] for type in option.scalars)}. {option.help}"
    value = _convert(value, reduce(or_, option.scalars), label, expected)
    if not isinstance(value, str):
        return value
    if option.name == "scorer" and (located := function_in_a_file(value.strip())):
        file, name = located
        return f"{as_path(file, folder)}:{name}"
    if not option.is_path:
        return value.strip()
    if not value.strip() or any(character < " " for character in value):
        raise InputError(f"{label} is {value!r}", "In double quotes a backslash is an escape: use / instead.")
    dataset = dataset_on_the_hub(value, folder) if option.name in ("calibration", "text") else None
    if dataset:
        return dataset.address  # which no folder of the same name can hide
    path = as_path(value, folder)
    if os.path.exists(path):  # noqa: PTH110 (Path's own raises for a name too long)
        return str(path)
    if os.path.exists(value):  # noqa: PTH110
        raise InputError(
            f"{label} is {value!r}, which is not in {folder}", "Paths start at the job's folder."
        )
    is_word = not value.startswith((".", "~")) if option.metavar == "MODEL" else value.lower() == "none"
    return value if is_word else str(path)
