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
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TRAINERS = re.compile(
    r"(outputs?|models?|checkpoints?|runs?|results|saves)/|.*/checkpoint-\d+$", re.IGNORECASE
)
# Tags that may hold a path, or that tell how the weights are stored.
_OF_THE_CHECKPOINT = re.compile(
    r"[:/\\]|^(transformers(\.js)?|safetensors|pytorch|onnx|mlx|peft|text-generation-inference)$"
)
_PUBLIC_LINK = re.compile(r"https?://.*|[^/\\]+")  # an address, or a file beside the card
_MOST_WORDS = 256
_LICENSE = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def front_matter(path: Path) -> dict[str, Any]:
    """The fields at the top of a card. A card that cannot be read has none, and stops no conversion."""
    try:
        match = _FRONT_MATTER.match(read_text(path)) if path.is_file() else None
        card = yaml.load(match[1], yaml.BaseLoader) if match else {}  # which makes only texts and containers
    except (InputError, yaml.YAMLError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        log.warning(f"no licence or base model is taken from {path}: {cause}")
        return {}
    return card if isinstance(card, dict) else {}


def card_texts(value: Any) -> list[str]:
    """The texts of a field that holds one or a list of them."""
    items = value if isinstance(value, list) else [value]
    return [item.strip() for item in items if isinstance(item, str) and item.strip() not in ("", "null", "~")]


def _license(card: dict[str, Any]) -> Metadata:
    metadata = Metadata()
    for field, key in _LICENSE.items():
        texts = card_texts(card.get(field))
        if field == "license_link":
            texts = [link for link in texts if _PUBLIC_LINK.fullmatch(link)]
        if texts:
            metadata.put(f"general.{key}", ",".join(texts))
    return metadata


def _listed(card: dict[str, Any], field: str, key: str) -> Metadata:
    metadata = Metadata()
    if words := [
        word for word in dict.fromkeys(card_texts(card.get(field))) if not _OF_THE_CHECKPOINT.search(word)
    ]:
        metadata.put(f"general.{key}", words[:_MOST_WORDS])
    return metadata


def _is_local_folder(name: str, near: Path) -> bool:
    """Whether a trainer could have meant a folder by that name, from any working folder that we know of."""
    starts = [Path.cwd(), *near.absolute().parents]
    return any(os.path.isdir(start / name) for start in starts)  # noqa: PTH112 (Path's own can raise)


def _base_ids(folders: Sequence[Path], card: dict[str, Any]) -> list[str]:
    """The Hub ids of the models that this one was trained from.

    A relative path such as clients/acme looks like a Hub id, and must not be published as one. PEFT writes
    whatever it was given into its card, so a local adapter's base counts only if it was opened from the Hub.
    """
    own = folders[0]
    base = folders[-1]
    named = [text for text in card_texts(card.get("base_model")) if _HUB_ID.fullmatch(text)]
    named = [text for text in named if not _TRAINERS.match(text)]
    is_published = hub_commit(own / CARD) is not None
    if is_published and named:
        return named
    if base != own and (on_hub := hub_commit(base / CARD)):
        return [on_hub[0]]
    if len(folders) > 1 or card.get("library_name") == "peft":
        return []
    return [text for text in named if not _is_local_folder(text, own)]


def _bases(ids: Sequence[str]) -> Metadata:
    metadata = Metadata()
    for index, base in enumerate(ids):
        organization, _, name = base.rpartition("/")
        metadata.put("general.base_model.count", len(ids))
        metadata.put(f"general.base_model.{index}.name", name)
        if organization:
            metadata.put(f"general.base_model.{index}.organization", organization)
        metadata.put(f"general.base_model.{index}.repo_url", f"https://huggingface.co/{base}")
    return metadata


def _sampling(path: Path) -> Metadata:
    metadata = Metadata()
    settings = read_json(path) if path.exists() else {}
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


def card_metadata(folders: Sequence[Path]) -> Metadata:
    """An adapter's folder comes before its base's. Each part comes from the first that has it, but for the
    base models, which are the model's own."""
    cards = [front_matter(folder / CARD) for folder in folders]
    metadata = Metadata()
    for found in (
        map(_license, cards),
        [_bases(_base_ids(folders, cards[0]))],
        (_listed(card, "language", "languages") for card in cards),
        (_listed(card, "tags", "tags") for card in cards),
        (_sampling(folder / "generation_config.json") for folder in folders),
    ):
        metadata |= next(filter(None, found), {})
    return metadata
