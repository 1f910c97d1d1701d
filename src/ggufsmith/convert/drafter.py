"""Opens a drafter's checkpoint, such as Gemma 4's assistant, as a weight source."""

from dataclasses import replace
from pathlib import Path

from gguf import size_label

from ggufsmith.arch.config import Config
from ggufsmith.arch.drafting import ASSISTANT_LAYERS, blueprint_of, drafter_of_config
from ggufsmith.arch.family import Family
from ggufsmith.arch.multimodal import text_config
from ggufsmith.base.errors import OptionError, UnsupportedError
from ggufsmith.base.inputs import read_json
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.convert.checkpoint import (
    description,
    family_metadata,
    own_tokenizer,
    small_files,
    weight_files,
)
from ggufsmith.convert.hub import HubModel, fetch, label_of
from ggufsmith.convert.mapping import Mapper
from ggufsmith.convert.packed.methods import packing_of, unpack
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.mtp import ASSISTANT
from ggufsmith.formats.original import Original
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.encoder import Tokenizer

_OWN_MASK = "mask_embedding.pt"
_SECTIONS = "rope.dimension_sections"


def _whole_config(place: Path | HubModel) -> Config:
    path = fetch(place) / "config.json"
    return Config(f"{label_of(place)}/config.json", read_json(path) if path.exists() else {})


def drafter_family(place: Path | HubModel) -> Family | None:
    """The family of a checkpoint, if that is a drafter."""
    return drafter_of_config(_whole_config(place))


def _for_target(config: Config, target: WeightSource) -> Config:
    """A DFlash config with what it leaves to its target. Gemma scales its embeddings as it looks them up."""
    blueprint = blueprint_of(target)
    implied = {"vocab_size": blueprint.settings.vocabulary}
    scale = (
        {"input_embedding_scale": blueprint.stream.embedding_scale} if blueprint.stream.root_scaled else {}
    )
    return replace(config, values={**scale, **config.values, **implied})


def _keys_of_target(name: str, config: Config, target: WeightSource) -> Metadata:
    """The target's tokenizer, with the token that fills a block.

    With M-RoPE, llama.cpp gives a token several positions, and a drafter must rotate by the first alone.
    """
    metadata = Metadata({key: x for key, x in target.metadata.items() if key.startswith("tokenizer.")})
    mask = config.values.get("mask_token_id")
    if type(mask) is not int or not 0 <= mask < config.count("vocab_size"):
        raise config.invalid("mask_token_id", f"a token of {target.label}")
    metadata.put("tokenizer.ggml.mask_token_id", mask)
    if f"{target.metadata.architecture}.{_SECTIONS}" in target.metadata:
        metadata.put(f"{name}.{_SECTIONS}", [config.head_dim // 2, 0, 0, 0])
    return metadata


def open_drafter(
    place: Path | HubModel, family: Family, target: WeightSource | None, *, wide: bool, stream: bool | None
) -> WeightSource:
    """A drafter's checkpoint as GGUF metadata and tensors. DFlash takes its target's tokenizer."""
    label = label_of(place)
    whole = _whole_config(place)
    config = family.read_config(replace(whole, values={**whole.values, **text_config(whole).values}))
    if (fetch(place, [_OWN_MASK]) / _OWN_MASK).exists():
        raise UnsupportedError(
            f"{label} has an embedding of its own for the mask token, which is not converted",
            "Convert it with llama.cpp's convert_hf_to_gguf.py.",
        )
    if family.name == ASSISTANT:
        vocabulary, original = own_tokenizer(place, config)
        added = vocabulary.to_metadata()
        added.put(ASSISTANT_LAYERS, config.layers)
    elif target:
        config = _for_target(config, target)
        original = Original((), lambda text: Tokenizer(target.metadata).encode(text, parse_control=True))
        added = _keys_of_target(family.name, config, target)
    else:
        raise OptionError(
            f"{label} is a DFlash drafter, which takes its tokenizer from the model that it drafts for",
            "Convert it with --drafts-for MODEL.",
        )
    log.info(f"{family.name} is a drafter, which llama.cpp is known to load since {family.since}")

    metadata = family_metadata(family, config)
    weights = weight_files(place, stream)
    stored = unpack(label, weights.tensors, packing_of(whole, fetch(place)), wide=wide)
    mapper = Mapper(family, config, stored)
    tensors = mapper.tensors(mapper.blueprint(metadata))
    differences = [*family.stream.differences(config), *family.differences(config), *original.differences]
    original = replace(original, differences=differences)
    metadata |= description(place, None, family)
    metadata.put("general.size_label", size_label(sum(x.weights for x in tensors.values()), 0, 0, 0))
    metadata |= original.to_metadata() | added

    def contents() -> dict[str, str]:
        return {"config": key_of(whole.values), **weights.contents()}

    files = small_files(place)
    return WeightSource(label, metadata, tensors, files, contents, original=original, remote=weights.remote)
