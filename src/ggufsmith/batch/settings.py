"""The arguments of `quantize_model` that a job can give, and how each is written in TOML."""

import os
from enum import Enum
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import as_path

Options = dict[str, Any]


class Kind(Enum):
    """A value is how to say it in a message."""

    FLAG = "true or false, without quotes"
    INTEGER = "a whole number, without quotes"
    COUNT = 'a whole number without quotes, or "all"'
    NUMBER = "a number, without quotes"
    NUMBERS = "a list of numbers"
    TEXT = "a string in quotes"
    TEXTS = "a list of strings"
    SIZE = 'a size such as "4.5GB"'
    SIZES = 'a list of sizes such as "4.5GB"'
    PATH = "a path in quotes"
    PATHS = "a list of paths"
    MODEL = "a path or a Hub id in quotes"
    TABLES = "tables, each under its own [[…]] line"


MODEL = {
    "calibration": Kind.PATHS,
    "chunks": Kind.COUNT,
    "imatrix": Kind.PATH,
    "text": Kind.PATH,
    "validate": Kind.FLAG,
    "validation_chunks": Kind.COUNT,
    "parse_special": Kind.FLAG,
    "activations": Kind.TEXT,
    "seed": Kind.INTEGER,
    "base": Kind.MODEL,
    "lora": Kind.PATHS,
    "revision": Kind.TEXT,
    "allow_requantize": Kind.FLAG,
    "split_rule": Kind.TEXT,
    "pad_embeddings": Kind.FLAG,
    "accept_differences": Kind.TEXTS,
    "mtp": Kind.FLAG,
    "name": Kind.TEXT,
    "metadata": Kind.TEXTS,
    "chat_template": Kind.PATH,
    "override_kv": Kind.TEXTS,
    "rope_freq_base": Kind.NUMBER,
    "rope_freq_scale": Kind.NUMBER,
}
FILE = {
    "effort": Kind.TEXT,
    "context": Kind.INTEGER,
    "tensor_types": Kind.TEXTS,
    "output_tensor_type": Kind.TEXT,
    "token_embedding_type": Kind.TEXT,
    "leave_output_tensor": Kind.FLAG,
    "pure": Kind.FLAG,
    "strict": Kind.FLAG,
    "max_kld": Kind.NUMBER,
    "split_max_size": Kind.SIZE,
    "modelfile": Kind.FLAG,
}
TARGETS = {"preset": Kind.TEXT, "size": Kind.SIZE, "bpw": Kind.NUMBER, "fit": Kind.SIZE, "recipe": Kind.PATH}
JUDGING = "text", "validate", "validation_chunks", "max_kld"  # which change no byte of a file

_ITEMS = {Kind.NUMBERS: Kind.NUMBER, Kind.TEXTS: Kind.TEXT, Kind.SIZES: Kind.SIZE, Kind.PATHS: Kind.PATH}
LISTS = {f"{key}s": many for key, kind in TARGETS.items() for many, one in _ITEMS.items() if one == kind}

_TYPES: dict[Kind, list[type]] = {
    Kind.FLAG: [bool],
    Kind.INTEGER: [int],
    Kind.COUNT: [int],
    Kind.NUMBER: [int, float],
    Kind.SIZE: [int, str],
}


def without(options: Options, *keys: str) -> Options:
    return {key: value for key, value in options.items() if key not in keys}


def _tables(value: Any) -> list[Any]:
    """[[variants]] with a name in each, [variants.NAME], or [variants] for just one."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if value and all(isinstance(table, dict) for table in value.values()):
        return [{"name": name} | table for name, table in value.items()]
    return [value]


def read_setting(kind: Kind, value: Any, label: str, folder: Path) -> Any:
    """One value serves where a list is expected. Paths start at `folder`."""
    if kind in _ITEMS:
        items = value if isinstance(value, list) else [value]
        return [read_setting(_ITEMS[kind], item, label, folder) for item in items]
    if kind == Kind.COUNT and str(value).strip().lower() == "all":
        return "all"
    if kind == Kind.TABLES and all(isinstance(table, dict) for table in _tables(value)):
        return _tables(value)
    if kind == Kind.TABLES or type(value) not in _TYPES.get(kind, [str]):
        raise InputError(f"{label} is {value!r:.60}", f"It must be {kind.value}.")
    if not isinstance(value, str):
        return value
    if kind not in (Kind.PATH, Kind.MODEL):
        return value.strip()
    if not value.strip() or any(character < " " for character in value):
        raise InputError(f"{label} is {value!r}", "In double quotes a backslash is an escape: use / instead.")
    path = folder / as_path(value)
    if os.path.exists(path):  # noqa: PTH110 (Path's own raises for a name too long)
        return str(path)
    if os.path.exists(value):  # noqa: PTH110
        raise InputError(
            f"{label} is {value!r}, which is not in {folder}", "Paths start at the job's folder."
        )
    is_word = value.lower() == "none" if kind == Kind.PATH else not value.startswith((".", "~"))
    return value if is_word else str(path)
