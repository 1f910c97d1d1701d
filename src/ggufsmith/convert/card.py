"""What a model's authors say of it: its name, licence, base models, languages, tags and sampling settings."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import read_json, read_text
from ggufsmith.base.progress import log
from ggufsmith.convert.hub import hub_commit
from ggufsmith.formats.metadata import Kind, Metadata, Value

CARD = "README.md"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(\n|$)", re.DOTALL)
_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)", re.ASCII)  # and not the path that a trainer may leave
_TRAINERS = re.compile(
    r"(outputs?|models?|checkpoints?|runs?|results|saves)/|.*/checkpoint-\d+$", re.IGNORECASE
)
# Tags that may hold a path, or that tell how the weights are stored.
_OF_THE_CHECKPOINT = re.compile(
    r"[:/\\]|^(transformers(\.js)?|safetensors|pytorch|onnx|mlx|peft|text-generation-inference)$"
)
_MOST_WORDS = 256
_LICENSE = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def _front_matter(path: Path) -> dict[str, Any]:
    """A card that cannot be read does not stop a conversion."""
    try:
        match = _FRONT_MATTER.match(read_text(path)) if path.is_file() else None
        card = yaml.load(match[1], yaml.BaseLoader) if match else {}  # which makes only texts and containers
    except (InputError, yaml.YAMLError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        log.warning(f"no licence or base model is taken from {path}: {cause}")
        return {}
    return card if isinstance(card, dict) else {}


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item.strip() for item in items if isinstance(item, str) and item.strip() not in ("", "null", "~")]


def _license(card: dict[str, Any]) -> Metadata:
    metadata = Metadata()
    for field, key in _LICENSE.items():
        if texts := _texts(card.get(field)):
            metadata.put(f"general.{key}", ",".join(texts))
    return metadata


def _listed(card: dict[str, Any], field: str, key: str) -> Metadata:
    metadata = Metadata()
    if words := [
        word for word in dict.fromkeys(_texts(card.get(field))) if not _OF_THE_CHECKPOINT.search(word)
    ]:
        metadata.put(f"general.{key}", words[:_MOST_WORDS])
    return metadata


def _bases(named: Any) -> Metadata:
    metadata = Metadata()
    bases = [
        found for text in _texts(named) if (found := _HUB_ID.fullmatch(text)) and not _TRAINERS.match(text)
    ]
    for index, base in enumerate(bases):
        metadata.put("general.base_model.count", len(bases))
        metadata.put(f"general.base_model.{index}.name", base[2])
        metadata.put(f"general.base_model.{index}.organization", base[1])
        metadata.put(f"general.base_model.{index}.repo_url", f"https://huggingface.co/{base[0]}")
    return metadata


def _sampling(path: Path) -> Metadata:
    metadata, settings = Metadata(), read_json(path) if path.exists() else {}
    for field, key in _SAMPLING.items():
        value = settings.get(field)
        if value is None or (settings.get("do_sample") is False and key != "penalty_repeat"):
            continue
        if type(value) not in (int, float) or not -1 <= value < 2**31:
            log.warning(f"{field} in {path} is {value!r}, and is left out")
        elif key == "top_k":
            metadata[f"general.sampling.{key}"] = Value(Kind.INT32, int(value))
        else:
            metadata.put(f"general.sampling.{key}", float(value))
    return metadata


def _name(card: dict[str, Any], folder: Path) -> str:
    """A trainer's checkpoint-N is named for the folder that it is in."""
    if names := _texts(card.get("model_name")):
        return names[0]
    if hub := hub_commit(folder / CARD):
        return hub[0].rpartition("/")[2]
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link keeps its own name)
    return folder.parent.name if re.fullmatch(r"checkpoint-\d+", folder.name) else folder.name


def card_metadata(folders: Sequence[Path], base: object = None) -> Metadata:
    """An adapter's folder comes before its base's. Each part comes from the first that has it, but for the
    name and the base models, which are the model's own. Unless its card names those, it has that `base`."""
    cards = [_front_matter(folder / CARD) for folder in folders]
    metadata = Metadata()
    metadata.put("general.name", os.fsencode(_name(cards[0], folders[0])).decode(errors="replace"))
    for found in (
        map(_license, cards),
        map(_bases, (cards[0].get("base_model"), base)),
        (_listed(card, "language", "languages") for card in cards),
        (_listed(card, "tags", "tags") for card in cards),
        (_sampling(folder / "generation_config.json") for folder in folders),
    ):
        metadata |= next(filter(None, found), {})
    return metadata
