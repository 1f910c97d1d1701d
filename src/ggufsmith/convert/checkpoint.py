"""Opens a Hugging Face checkpoint as a weight source. Nothing in it is ever run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf import size_label

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.registry import family_of_config, text_config
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import read_json
from ggufsmith.convert.hub import HubModel
from ggufsmith.convert.mapping import Mapper, pad_rows, text_weights
from ggufsmith.convert.weight_files import hub_weights, read_weights
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.huggingface import TOKENIZER_FILES, read_vocabulary
from ggufsmith.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Repairs:
    """What the user has agreed to, for a checkpoint that would otherwise be refused."""

    split_rule: str | None = None
    pad_embeddings: bool = False


_POOLING = "1_Pooling/config.json"
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_BY_TOKEN = Role.EMBEDDING.tensor(), Role.LAYER_EMBEDDING.tensor(), Role.OUTPUT.tensor(), "output.bias"


def _fetch(model: Path | HubModel, files: Sequence[str] = (*TOKENIZER_FILES, _POOLING)) -> Path:
    return model if isinstance(model, Path) else model.download(["config.json", *files])


def checkpoint_vocabulary(model: Path | HubModel) -> Vocabulary:
    """The tokenizer alone, whatever the model's family."""
    folder = _fetch(model)
    path = folder / "config.json"
    config = text_config(Config(str(path), read_json(path) if path.exists() else {}))
    return read_vocabulary(folder, config.values, 0)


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


def _read_config(folder: Path, label: str) -> tuple[Family, Config]:
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        raise InputError(
            f"{label} " + ("holds an adapter, not a model" if is_adapter else "has no config.json"),
            "Merge it into its base model first."
            if is_adapter
            else "Give a checkpoint's folder, or a GGUF file itself.",
        )
    config = Config(f"{label}/config.json", read_json(folder / "config.json"))
    family = family_of_config(text := text_config(config))
    if packing := config.section("quantization_config"):
        raise UnsupportedError(
            f"{label} is already quantized, by {packing.get('quant_method', 'an unnamed method')}",
            "Start from the model's 16-bit weights.",
        )
    return family, family.read_config(text)


def open_checkpoint(model: Path | HubModel, repairs: Repairs) -> WeightSource:
    label = str(model) if isinstance(model, Path) else model.id
    family, config = _read_config(_fetch(model, ()), label)
    folder = _fetch(model)
    keys = family.keys(
        config.plus({"pooling_type": _pooling_type(folder)} if family.stream.head == "none" else {})
    )
    rows = config.count("vocab_size")
    vocabulary = read_vocabulary(folder, config.values, rows, repairs.split_rule)
    tokens = len(vocabulary.tokens)

    metadata = Metadata()
    metadata.put("general.architecture", family.name)
    metadata.put("general.type", "model")
    for key, value in {**keys, "vocab_size": tokens}.items():
        metadata.put(f"{family.name}.{key}", value)
    stored = read_weights(folder) if isinstance(model, Path) else hub_weights(model, folder)
    mapper = Mapper(family, config, text_weights(stored))
    if extra := mapper.prediction_layers():
        metadata.put(f"{family.name}.block_count", config.layers + extra)
        metadata.put(f"{family.name}.nextn_predict_layers", extra)
    tensors = mapper.tensors(mapper.blueprint(Metadata(metadata | vocabulary.to_metadata())))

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
    name = f"{family.model_type} {size}" if isinstance(model, Path) else model.id.rpartition("/")[2]
    metadata.put("general.name", name)
    metadata.put("general.size_label", size)
    metadata |= vocabulary.to_metadata(name)
    files = tuple(
        path
        for path in folder.iterdir()
        if path.suffix in (".json", ".safetensors", ".bin", ".model", ".jinja", ".txt", ".tiktoken")
    )
    return WeightSource(label, metadata, tensors, files)
