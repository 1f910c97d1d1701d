"""Recipes: the type of each tensor, as TOML that people can edit, or as another GGUF file has them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.base.errors import InputError, OptionError, UnsupportedError, nearest
from ggufsmith.base.inputs import read_toml
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.sizes import format_size
from ggufsmith.formats.blocks import BlockType, block_type
from ggufsmith.formats.gguf_reader import is_gguf, read_gguf
from ggufsmith.formats.plan import ORIGINS, RECIPE, TYPES_KEY, Plan
from ggufsmith.formats.roles import is_quantizable

_VERSION = 1
_KEYS = "version", "preset", "types", "tensors"


@dataclass(frozen=True)
class Recipe:
    """The types of a model's tensors, in a form that can be saved and applied again.

    `preset` is what to call the file: a name, a GGUF's file type, or None. `origin` is how the types were
    chosen, which a file made from the recipe states too.
    """

    path: Path
    types: Mapping[str, BlockType]
    preset: str | int | None
    origin: str


def write_recipe(plan: Plan, path: Path, *, force: bool) -> None:
    """Writes the plan's types. The same recipe, as a stopped run leaves it, is not in the way."""
    lines = [
        "# A ggufsmith recipe. Change any type, and pass this file to `quantize --recipe`.",
        f"version = {_VERSION}",
        f'preset = "{plan.preset}"  # names the file, and chooses no type',
        f'types = "{plan.types}"  # how those below were chosen; remove it if you change them',
        "",
        "[tensors]",
    ]
    for name, choice in plan.tensors.items():
        if is_quantizable(name, choice.shape):
            entry = f'{json.dumps(name, ensure_ascii=False)} = "{choice.type}"'
            lines.append(f"{entry:<44}  # {' x '.join(map(str, choice.shape))}, {format_size(choice.bytes)}")
    content = "\n".join([*lines, ""]).encode(errors="replace")
    if not (path.is_file() and path.read_bytes() == content):
        write_atomically(path, content, force=force)


def read_recipe(path: Path) -> Recipe:
    if not is_gguf(path):
        return _from_toml(path)
    other = read_gguf(path)
    types = {
        name: tensor.type for name, tensor in other.tensors.items() if is_quantizable(name, tensor.shape)
    }
    origin = other.metadata.find(TYPES_KEY, str) or RECIPE
    return Recipe(path, types, other.metadata.find("general.file_type", int), origin)


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a name without quotes as tables within tables."""
    for key, value in table.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _from_toml(path: Path) -> Recipe:
    example = 'Under [tensors], each line is like: "blk.0.attn_q.weight" = "Q4_K".'
    content = read_toml(path, example)
    version = str(content.get("version", _VERSION))
    if version != str(_VERSION):
        raise UnsupportedError(
            f"{path} is a recipe of version {version}, not {_VERSION}", "Upgrade ggufsmith."
        )
    if unknown := [key for key in content if key not in _KEYS]:
        raise InputError(
            f"{path} has the unknown key {unknown[0]!r}", f"{nearest(unknown[0], _KEYS)} {example}"
        )
    if not isinstance(content.get("tensors"), dict):
        raise InputError(f"{path} has no table of tensors", example)
    origin = str(content.get("types", RECIPE)).strip().lower()
    if origin not in ORIGINS:
        raise InputError(f"{path} says that its types are {origin!r:.60}", nearest(origin, ORIGINS))
    types: dict[str, BlockType] = {}
    for name, value in _flatten(content["tensors"]):
        if name in types:
            raise InputError(f"{path} lists {name} twice", "Keep one.")
        try:
            types[name] = block_type(str(value))
        except OptionError as error:
            raise InputError(f"{path}, {name}: {error.message}", error.hint) from error
    return Recipe(path, types, str(content.get("preset", "")).strip() or None, origin)
