"""Opens a Hugging Face checkpoint as a weight source. Nothing in it is ever run."""

from dataclasses import dataclass
from pathlib import Path

from gguf import size_label

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.registry import family_of_config, text_config
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import read_json
from ggufsmith.convert.card import CARD, card_metadata
from ggufsmith.convert.hub import HubModel, fetch, label_of
from ggufsmith.convert.lora.adapter import Adapter
from ggufsmith.convert.lora.export import adapter_tensors
from ggufsmith.convert.lora.factors import MERGE_INSTEAD
from ggufsmith.convert.lora.merging import merge_by_name, merge_by_rule, resized
from ggufsmith.convert.mapping import Mapper, pad_rows, text_weights
from ggufsmith.convert.packed.methods import packing_of, unpack
from ggufsmith.convert.stored import widened
from ggufsmith.convert.weight_files import hub_weights, read_weights
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.files import READERS
from ggufsmith.tokenizer.huggingface import TOKENIZER_FILES, read_vocabulary
from ggufsmith.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Repairs:
    """What the user has agreed to, for a checkpoint that would otherwise be refused."""

    split_rule: str | None = None
    pad_embeddings: bool = False


@dataclass(frozen=True)
class Tuned:
    """An adapter, and where it came from."""

    place: Path | HubModel
    adapter: Adapter


_POOLING = "1_Pooling/config.json"
_SMALL_FILES = (*TOKENIZER_FILES, _POOLING, CARD)
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_BY_TOKEN = Role.EMBEDDING.tensor(), Role.LAYER_EMBEDDING.tensor(), Role.OUTPUT.tensor(), "output.bias"


def _vocabulary(
    folder: Path, tuned: Tuned | None, config: Config, rows: int, split_rule: str | None = None
) -> Vocabulary:
    """An adapter's own tokenizer comes before its base's. Trainers leave the stop tokens with the base."""
    own = fetch(tuned.place, _SMALL_FILES) if tuned else folder
    if own == folder or not any(path for pattern in READERS for path in own.glob(pattern)):
        return read_vocabulary(folder, config.values, rows, split_rule)
    path = folder / "generation_config.json"
    stops = read_json(path).get("eos_token_id") if path.exists() else None
    return read_vocabulary(
        own, config.plus({"eos_token_id": stops} if stops else {}).values, rows, split_rule
    )


def checkpoint_vocabulary(model: Path | HubModel, tuned: Tuned | None = None) -> Vocabulary:
    """The tokenizer alone, whatever the model's family."""
    folder = fetch(model, _SMALL_FILES)
    path = folder / "config.json"
    return _vocabulary(
        folder, tuned, text_config(Config(str(path), read_json(path) if path.exists() else {})), 0
    )


def _pooling_type(folder: Path) -> int:
    """As sentence-transformers saves it, or 0 for a state for each token."""
    if not (folder / _POOLING).exists():
        return 0
    pooling = Config(str(folder / _POOLING), read_json(folder / _POOLING))
    flags = {
        key.removeprefix("pooling_mode_").split("_token")[0]
        for key, on in pooling.values.items()
        if on is True and "mode" in key
    }
    pooling = pooling.plus(
        {"pooling_mode": pooling.values.get("pooling_mode") or " and ".join(sorted(flags))}
    )
    return _POOLING_TYPES[pooling.one_of("pooling_mode", *_POOLING_TYPES)]


def _read_config(folder: Path, label: str) -> tuple[Family, Config, Config]:
    """The family, the text model's settings, and the file as it is."""
    if not (folder / "config.json").exists():
        raise InputError(f"{label} has no config.json", "Give a checkpoint's folder, or a GGUF file itself.")
    config = Config(f"{label}/config.json", read_json(folder / "config.json"))
    family = family_of_config(text := text_config(config))
    return family, family.read_config(text), config


def _metadata(family: Family, config: Config, folder: Path, tokens: int) -> Metadata:
    pooling = {"pooling_type": _pooling_type(folder)} if family.stream.head == "none" else {}
    metadata = Metadata()
    metadata.put("general.architecture", family.name)
    metadata.put("general.type", "model")
    for key, value in {**family.keys(config.plus(pooling)), "vocab_size": tokens}.items():
        metadata.put(f"{family.name}.{key}", value)
    return metadata


def _files(*places: Path | HubModel) -> tuple[Path, ...]:
    kinds = ".json", ".safetensors", ".bin", ".model", ".jinja", ".txt", ".md", ".tiktoken"
    return tuple(path for place in places for path in fetch(place).iterdir() if path.suffix in kinds)


def open_adapter(model: Path | HubModel, tuned: Tuned) -> WeightSource:
    """As the tensors of a GGUF adapter. Of its base, only the config is read."""
    family, config, _ = _read_config(folder := fetch(model), label_of(model))
    if family.stream.head == "none":
        raise UnsupportedError(f"a GGUF adapter is not written for the encoder {family.name}", MERGE_INSTEAD)
    mapper = Mapper(family, config, {})
    blueprint = mapper.blueprint(_metadata(family, config, folder, config.count("vocab_size")))
    metadata = Metadata()
    metadata.put("general.architecture", family.name)
    metadata.put("general.type", "adapter")
    metadata.put("adapter.type", "lora")
    metadata.put("adapter.lora.alpha", 0.0)  # llama.cpp then applies no scale of its own
    tensors = adapter_tensors(tuned.adapter, family, config, mapper, blueprint)
    return WeightSource(tuned.adapter.label, metadata, tensors, _files(model, tuned.place))


def open_checkpoint(
    model: Path | HubModel, repairs: Repairs, tuned: Tuned | None = None, *, wide: bool = False
) -> WeightSource:
    """With `wide`, weights that are decoded or merged are not rounded to the checkpoint's own type."""
    place = tuned.place if tuned else model
    family, config, whole = _read_config(fetch(model), label_of(model))
    packing, folder, label = packing_of(whole), fetch(model, _SMALL_FILES), label_of(place)
    config = resized(config, family, tuned.adapter) if tuned else config
    metadata = _metadata(family, config, folder, rows := config.count("vocab_size"))
    vocabulary = _vocabulary(folder, tuned, config, rows, repairs.split_rule)
    if set(vocabulary.tokens[rows:]) <= set(family.spare_tokens):
        vocabulary = vocabulary.first(rows)
    metadata.put(f"{family.name}.vocab_size", tokens := len(vocabulary.tokens))

    stored = text_weights(read_weights(folder) if isinstance(model, Path) else hub_weights(model, folder))
    stored = unpack(label_of(model), stored, packing, wide=wide)
    if tuned:
        stored = {name: widened(tensor) for name, tensor in stored.items()} if wide else stored
        stored, updates = merge_by_name(tuned.adapter, family, config, stored)
    mapper = Mapper(family, config, stored)
    if extra := mapper.prediction_layers():
        metadata.put(f"{family.name}.block_count", config.layers + extra)
        metadata.put(f"{family.name}.nextn_predict_layers", extra)
    tensors = mapper.tensors(blueprint := mapper.blueprint(Metadata(metadata | vocabulary.to_metadata())))
    if tuned and updates:
        merge_by_rule(tuned.adapter, updates, mapper, blueprint, tensors)

    if tokens > rows:
        if not repairs.pad_embeddings:
            raise InputError(
                f"the token {vocabulary.tokens[rows]!r} has the id {rows}, "
                f"but {label} has only {rows} embedding rows",
                "Resize the model's embeddings, or pass --pad-embeddings to add untrained rows.",
            )
        for name in tensors.keys() & _BY_TOKEN:
            tensors[name] = pad_rows(tensors[name], tokens)

    # A folder's name is no part of a model, so only the Hub gives one.
    size = size_label(sum(tensor.weights for tensor in tensors.values()), 0, 0, 0)
    name = f"{family.model_type} {size}" if isinstance(place, Path) else place.id.rpartition("/")[2]
    metadata.put("general.name", name)
    metadata.put("general.size_label", size)
    metadata |= card_metadata([fetch(place, _SMALL_FILES), folder] if tuned else [folder])
    metadata |= vocabulary.to_metadata(name)
    return WeightSource(label, metadata, tensors, _files(*{model, place}))
