"""The names of a model's files, as tags for llama.cpp's `-hf REPO:TAG`. convert/hub_gguf.py has its rule."""

import re
from collections.abc import Iterable
from typing import Any

from ggufsmith.convert.hub_gguf import matches
from ggufsmith.formats.gguf_reader import SHARD_SUFFIX

RECIPE_LABEL = "recipe"


def target_label(key: str, value: Any) -> str:
    """The name of the file for one item of `presets`, `sizes`, `bpws`, `fits` or `recipes`.

    A budget is not named for a preset as well, since that preset's own file may join it in the repository. A
    recipe is not named for its file, since that name may be private.
    """
    if key == "recipe":
        return RECIPE_LABEL
    if key == "bpw":
        return f"{value:g}bpw"
    text = "".join(str(value).split()).replace(",", "+")
    return f"fit{text}" if key == "fit" else text


def distinct_label(label: str, others: Iterable[str]) -> str:
    """A budget's label, with as many zeros after its decimal point as it needs to match no other label."""
    filenames = [f"{other}.gguf" for other in others]
    while matches(label, filenames):
        label = re.sub(
            r"\d+(\.\d*)?", lambda number: number[0] + ("0" if number[1] else ".0"), label, count=1
        )
    return label


def tag_of(label: str, filename: str, filenames: Iterable[str]) -> str:
    """The tag that takes a file: its label, or its whole name where the label takes another file first."""
    if matches(label, filenames)[0] == filename:
        return label
    return SHARD_SUFFIX.sub("", filename).removesuffix(".gguf")
