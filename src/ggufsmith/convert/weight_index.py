"""Which of a checkpoint's files hold its weights."""

import re
from pathlib import Path

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import read_json

# In the order in which transformers looks for them.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PLAIN_NAME = re.compile(r"(?!\.+$)[^/\\*?\0]+")


def _is_plain_name(name: object) -> bool:
    """Whether this names a file in the checkpoint's own folder. The Hub would take a wildcard for a
    pattern."""
    return isinstance(name, str) and bool(_PLAIN_NAME.fullmatch(name)) and len(name.encode()) < 256


def entry_points(folder: Path) -> tuple[str, ...]:
    """The names that a checkpoint's weight file or index may have. Its config may give the only one."""
    config = folder / "config.json"
    name = read_json(config).get("transformers_weights") if config.exists() else None
    if name is None:
        return _ENTRY_POINTS
    if not _is_plain_name(name):
        raise InputError(
            f"{config} has transformers_weights = {name!r}, which is not a file in its own folder",
            "Correct it there.",
        )
    return (name,)


def shard_names(entry: Path) -> list[str]:
    """The files that an index lists, or a weight file's own name."""
    if entry.suffix != ".json":
        return [entry.name]
    names = read_json(entry).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise InputError(f"{entry} does not map tensors to files", "Save the model again.")
    for name in names.values():
        if not _is_plain_name(name):
            raise InputError(
                f"{entry} names {name!r}, which is not a file in its own folder", "Save the model again."
            )
    return sorted(set(names.values()))


def weight_paths(folder: Path) -> list[Path]:
    """The weight files of a local checkpoint. The list is empty for a folder without any."""
    for entry in entry_points(folder):
        if (folder / entry).exists():
            return [folder / name for name in shard_names(folder / entry)]
    return []
