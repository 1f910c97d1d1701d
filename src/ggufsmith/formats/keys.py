"""The types of the standard metadata keys."""

import inspect
import re
from contextlib import suppress
from functools import cache

from gguf import GGUFWriter, PoolingType

from ggufsmith.formats.metadata import Kind

SHARD_KINDS = {"split.no": Kind.UINT16, "split.count": Kind.UINT16, "split.tensors.count": Kind.INT32}

HADAMARD = "prism.hadamard."  # the prefix of the keys of a rotated file

# An array under such a key has an entry for each layer.
BY_LAYER = re.compile(
    r"\.(head_count(_kv)?|(expert_)?feed_forward_length|sliding_window_pattern|recurrent_layers|compress_ratios)$"
)
_LOADED = "general.architecture", "general.type", "general.name", "general.file_type", "general.alignment"


@cache
def standard_kinds(architecture: str) -> dict[str, Kind]:
    """The kind of each standard key with a single value.

    The gguf package states the kinds only in its writer's methods, so each method is called.
    """
    writer = GGUFWriter(None, architecture)
    for name, add in inspect.getmembers(writer, inspect.ismethod):
        if name.startswith("add_") and name != "add_architecture":
            with suppress(TypeError):  # it takes an array, or more than one argument
                add(PoolingType.MEAN)  # which passes for a number and for any enumeration
    kinds = {key: value.type for key, value in writer.kv_data[0].items()}
    return kinds | {"tokenizer.chat_template": Kind.STRING} | SHARD_KINDS


def required_kind(architecture: str, key: str) -> Kind | None:
    """The type that llama.cpp insists on. Keys that only describe a model may have any."""
    describes = key.startswith("general.") and key not in _LOADED
    return None if describes else standard_kinds(architecture).get(key)
