"""Opens a Hugging Face checkpoint as a weight source. Nothing in it is ever run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from gguf import size_label

from ggufsmith.arch.blueprint import Blueprint
from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.multimodal import text_config
from ggufsmith.arch.parts.pooling import RANK, FoldedRanker
from ggufsmith.arch.registry import family_of_config
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.base.inputs import read_json
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.convert.card import CARD, card_metadata
from ggufsmith.convert.embedding_prompt import for_embedding
from ggufsmith.convert.hub import HubModel, fetch, label_of
from ggufsmith.convert.hub_weights import hub_weights
from ggufsmith.convert.lora.adapter import Adapter
from ggufsmith.convert.lora.export import adapter_tensors
from ggufsmith.convert.lora.factors import MERGE_INSTEAD
from ggufsmith.convert.lora.merging import merge_by_name, merge_by_rule, merge_towers, resized
from ggufsmith.convert.mapping import Mapper, end_names, pad_rows
from ggufsmith.convert.naming import checkpoint_name
from ggufsmith.convert.packed.methods import MODELOPT_FILE, packing_of, unpack
from ggufsmith.convert.projector import PROCESSOR_FILES, Multimodal
from ggufsmith.convert.purpose import Purpose, RerankOptions, read_purpose
from ggufsmith.convert.repacking import repacked
from ggufsmith.convert.reranker import answer_ids, for_pairs, scoring_tensors
from ggufsmith.convert.sentence_modules import SENTENCE_FILES
from ggufsmith.convert.stored import CheckpointTensor, widened
from ggufsmith.convert.tensor_names import short_name, text_weights
from ggufsmith.convert.weight_files import WeightFiles, read_weights
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.mtp import add_mtp_layers
from ggufsmith.formats.original import Difference, Original, require_accepted
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.tokenizer.files import READERS
from ggufsmith.tokenizer.huggingface import TOKENIZER_FILES, read_tokenizer
from ggufsmith.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Repairs:
    """What the user has agreed to, for a checkpoint that would otherwise be refused."""

    split_rule: str | None = None
    pad_embeddings: bool = False
    accepted: Sequence[str] = ()
    without_projector: bool = False
    without_mtp: bool = False
    rerank: RerankOptions | None = None


@dataclass(frozen=True)
class Tuned:
    """An adapter, and where it came from."""

    place: Path | HubModel
    adapter: Adapter


_HADAMARD_FILE = "hadamard_packing.json"
_SMALL_FILES = (*TOKENIZER_FILES, *SENTENCE_FILES, *PROCESSOR_FILES, MODELOPT_FILE, CARD)
# Keys of a config that change no tensor. What they say of tokens is in the metadata.
_IDLE_KEYS = {"transformers_version", "_name_or_path", "use_cache", "eos_token_id"}
_MLX_SHIFTS_NORMS = "qwen3next", "qwen35", "qwen35moe", "qwen4exp"
_BY_TOKEN = Role.EMBEDDING.tensor(), Role.LAYER_EMBEDDING.tensor(), Role.OUTPUT.tensor(), "output.bias"


def _tokenizer(
    folder: Path, tuned: Tuned | None, config: Config, rows: int, split_rule: str | None, **traits: bool
) -> tuple[Vocabulary, Original]:
    """An adapter's own tokenizer comes before its base's. Trainers leave the generation settings with the
    base."""
    own = fetch(tuned.place, _SMALL_FILES) if tuned else folder
    candidates = own / "generation_config.json", folder / "generation_config.json"
    settings = next((path for path in candidates if path.exists()), None)
    own = own if any(path for pattern in READERS for path in own.glob(pattern)) else folder
    generation = read_json(settings) if settings else {}
    return read_tokenizer(own, config.values, generation, rows, split_rule, **traits)


def _folders(model: Path | HubModel, tuned: Tuned | None) -> list[Path]:
    """An adapter's comes first."""
    return [fetch(place, _SMALL_FILES) for place in ([tuned.place, model] if tuned else [model])]


def own_tokenizer(model: Path | HubModel, config: Config) -> tuple[Vocabulary, Original]:
    """The tokenizer of a checkpoint that only a recent llama.cpp loads, with a token for each row."""
    [folder] = _folders(model, None)
    return _tokenizer(folder, None, config, config.count("vocab_size"), None, writes=True, recent=True)


def _writes(family: Family, purpose: Purpose) -> bool:
    return not (family.stream.head == "none" or purpose.pooling or purpose.headless)


def checkpoint_vocabulary(model: Path | HubModel, tuned: Tuned | None = None) -> Vocabulary:
    """The tokenizer alone, whatever the model's family."""
    folders = _folders(model, tuned)
    path = folders[-1] / "config.json"
    traits = {}
    whole = Config(str(path), read_json(path) if path.exists() else {})
    config = text_config(whole)
    with suppress(UnsupportedError):
        family = family_of_config(config)
        purpose = read_purpose(folders, family, config, whole)
        traits = {"writes": _writes(family, purpose), "recent": bool(family.since)}
    return _tokenizer(folders[-1], tuned, config, 0, None, **traits)[0]


def _refuse_without_config(model: Path | HubModel) -> None:
    label = label_of(model)
    if isinstance(model, HubModel):
        saved = model.model_folders()
    else:
        saved = [str(path) for path in model.glob("checkpoint-*")]
    if not saved:
        raise InputError(f"{label} has no config.json", "Give a checkpoint's folder, or a GGUF file itself.")
    saved.sort(key=lambda name: (len(name), name), reverse=True)
    names = [Path(name).name for name in saved]
    raise InputError(
        f"{label} holds no model itself, but a trainer's checkpoints: {listing(names, 8)}",
        f"Give one of them, such as {saved[0]}.",
    )


def _refuse_rotated(model: Path | HubModel) -> None:
    """Refuses a checkpoint with rotated weights, which has the names and shapes of an ordinary one."""
    if (fetch(model, [_HADAMARD_FILE]) / _HADAMARD_FILE).exists():
        raise UnsupportedError(
            f"{label_of(model)} has {_HADAMARD_FILE}: its weights are stored after a Hadamard rotation, "
            "which is not converted",
            "Convert it with llama.cpp's convert_hf_to_gguf.py and give that GGUF, or start from the "
            "unrotated weights.",
        )


def _read_config(model: Path | HubModel) -> tuple[Family, Config, Config]:
    """The family, the text model's settings, and the file as it is."""
    path = fetch(model) / "config.json"
    if not path.exists():
        _refuse_without_config(model)
    _refuse_rotated(model)
    config = Config(f"{label_of(model)}/config.json", read_json(path))
    text = text_config(config)
    family = family_of_config(text)
    return family, family.read_config(text), config


def family_metadata(family: Family, config: Config) -> Metadata:
    metadata = Metadata()
    metadata.put("general.architecture", family.name)
    metadata.put("general.type", "model")
    keys = family.keys(config)
    for key, value in {**keys, "vocab_size": config.count("vocab_size")}.items():
        metadata.put(f"{family.name}.{key}", value)
    return metadata


def _token_keys(family: Family, config: Config, model: Path | HubModel) -> Metadata:
    keys = family.token_keys(config, fetch(model, TOKENIZER_FILES)) if family.token_keys else {}
    return Metadata({f"{family.name}.{key}": value for key, value in keys.items()})


def small_files(*places: Path | HubModel) -> tuple[Path, ...]:
    kinds = ".json", ".safetensors", ".bin", ".model", ".jinja", ".txt", ".md", ".tiktoken"
    return tuple(path for place in places for path in fetch(place).iterdir() if path.suffix in kinds)


def weight_files(model: Path | HubModel, stream: bool | None = False) -> WeightFiles:
    return read_weights(model) if isinstance(model, Path) else hub_weights(model, stream)


def _dense_weights(purpose: Purpose, places: Sequence[Path | HubModel]) -> WeightFiles:
    """The weights of a model's dense modules, as dense.0.weight and so on."""
    for place in places if purpose.dense else ():
        fetch(place, [f"{folder.name}/model.safetensors" for folder in purpose.dense])
    modules = {f"dense.{index}": read_weights(folder) for index, folder in enumerate(purpose.dense)}
    return WeightFiles(
        {name.replace("linear", key): x for key, each in modules.items() for name, x in each.tensors.items()},
        lambda: {key: key_of(each.contents()) for key, each in modules.items()},
    )


@contextmanager
def _unless_mlx(label: str, family: Family, weights: WeightFiles) -> Iterator[None]:
    """MLX keeps transformers' names and layout for some families, and has its own for others."""
    refusal = UnsupportedError(
        f"{label} was saved by MLX, in a layout of its own",
        "Start from the model that it was made from. An MLX adapter can be merged into that.",
    )
    if weights.format == "mlx" and family.name in _MLX_SHIFTS_NORMS:
        raise refusal
    try:
        yield
    except InputError as error:
        if weights.format == "mlx":
            raise refusal from error
        raise


def _as_stored(adapter: Adapter, family: Family) -> Adapter:
    return adapter.renamed({name: family.renamed(name) for name in adapter.names})


def open_adapter(model: Path | HubModel, tuned: Tuned) -> WeightSource:
    """An adapter as the tensors of a GGUF adapter.

    The base's weights are read only to compare them with a copy.
    """
    family, config, whole = _read_config(model)
    _refuse_rotated(tuned.place)
    described = [fetch(place, SENTENCE_FILES) for place in (tuned.place, model)]
    is_foldable = isinstance(family.stream.ranker, FoldedRanker)
    if is_foldable and read_purpose(described, family, config, whole).pooling == RANK:
        raise UnsupportedError(
            "a GGUF adapter would not fit this reranker's transformed weights", MERGE_INSTEAD
        )
    if family.stream.head == "none":
        raise UnsupportedError(f"a GGUF adapter is not written for the encoder {family.name}", MERGE_INSTEAD)
    mapper = Mapper(
        family, config, text_weights(weight_files(model).tensors) if family.constants(config) else {}
    )
    constants = mapper.constants() | _token_keys(family, config, model)
    blueprint = mapper.blueprint(Metadata(family_metadata(family, config) | constants))
    metadata = Metadata()
    metadata.put("general.architecture", family.name)
    metadata.put("general.type", "adapter")
    metadata.put("general.name", f"{family.model_type} adapter")
    metadata.put("adapter.type", "lora")
    metadata.put("adapter.lora.alpha", 0.0)  # llama.cpp then applies no scale of its own
    tensors = adapter_tensors(
        _as_stored(tuned.adapter, family),
        family,
        config,
        mapper,
        blueprint,
        lambda: text_weights(weight_files(model).tensors),
    )
    return WeightSource(
        tuned.adapter.label, metadata, tensors, small_files(model, tuned.place), tuned.adapter.contents
    )


def _without_head(
    label: str, family: Family, config: Config, purpose: Purpose, stored: Mapping[str, CheckpointTensor]
) -> Config:
    """An embedder needs none, and its embedding takes that place in the file."""
    names = {*map(short_name, stored)}
    if (
        family.stream.head == "none"
        or config.flag("tie_word_embeddings")
        or end_names(family, config, names)[1] in names
    ):
        return config
    if not purpose.pooling:
        raise UnsupportedError(
            f"{label} was saved without its head, and does not say how to pool its states",
            "Save it from its class for causal language modelling or, if "
            "it embeds, by sentence-transformers.",
        )
    return config.plus({"tie_word_embeddings": True})


def _mapped(
    family: Family,
    config: Config,
    stored: Mapping[str, CheckpointTensor],
    metadata: Metadata,
    vocabulary: Vocabulary,
) -> tuple[Mapper, Blueprint, Metadata, dict[str, LazyTensor]]:
    """The tensors in GGUF layout, and the metadata with what the weights tell. MTP layers are optional, so
    faulty ones are left out if the rest is sound."""
    mapper = Mapper(family, config, stored)
    complete = Metadata(metadata | mapper.constants())
    extra = mapper.mtp_layers()
    if extra:
        add_mtp_layers(complete, extra)
    blueprint = mapper.blueprint(Metadata(complete | vocabulary.to_metadata()))
    try:
        tensors = mapper.tensors(blueprint)
    except InputError as error:
        if not extra:
            raise
        mapped = _mapped(replace(family, mtp_layer=None), config, stored, metadata, vocabulary)
        log.warning(f"the MTP layers are left out, since {error.message}")
        return mapped
    if extra and family.mtp_since:
        log.info(
            f"llama.cpp is known to load these MTP layers since {family.mtp_since}; --no-mtp leaves them out"
        )
    return mapper, blueprint, complete, tensors


def description(model: Path | HubModel, tuned: Tuned | None, family: Family) -> Metadata:
    """The model's name, and what its cards say. A subfolder on the Hub may have its licence at the top."""
    place = tuned.place if tuned else model
    base = model if tuned else None
    metadata = Metadata()
    metadata.put("general.name", checkpoint_name(place, base, family.model_type))
    metadata |= card_metadata(_folders(model, tuned))
    if isinstance(model, HubModel) and model.subfolder and "general.license" not in metadata:
        of_repository = card_metadata([fetch(model.repository, [CARD])])
        metadata |= {key: value for key, value in of_repository.items() if key.startswith("general.license")}
    return metadata


def open_checkpoint(
    model: Path | HubModel,
    repairs: Repairs,
    tuned: Tuned | None = None,
    *,
    wide: bool = False,
    stream: bool | None = False,
) -> WeightSource:
    """A checkpoint as GGUF metadata and tensors.

    With `wide`, weights that are decoded or merged are not rounded to the checkpoint's own type.
    `stream` is as in `HubWeights`.
    """
    place = tuned.place if tuned else model
    family, config, whole = _read_config(model)
    _refuse_rotated(place)
    family = replace(family, mtp_layer=None) if repairs.without_mtp else family
    if family.since:
        log.info(f"{family.name} is a recent family, which llama.cpp is known to load since {family.since}")
    folders = _folders(model, tuned)
    label = label_of(place)
    packing = packing_of(whole, folders[-1])
    hub_ids = [each.label for each in (place, model) if isinstance(each, HubModel)]
    purpose = read_purpose(folders, family, config, whole, hub_ids, repairs.rerank)
    config = config.plus(purpose.settings)
    ranker = family.stream.ranker if purpose.pooling == RANK else None
    require_accepted(label, (each for each in purpose.differences if not each.followed), repairs.accepted)
    config = resized(config, family, tuned.adapter) if tuned else config
    metadata = family_metadata(family, config)
    rows = config.count("vocab_size")
    vocabulary, original = _tokenizer(
        folders[-1],
        tuned,
        config,
        rows,
        repairs.split_rule,
        writes=_writes(family, purpose),
        recent=bool(family.since),
    )
    of_prompt: list[Difference] = []
    if ranker:
        vocabulary, of_prompt = for_pairs(label, family, vocabulary, config, purpose)
        config = config.plus({"answer_ids": answer_ids(ranker, vocabulary, purpose, label)})
    elif purpose.pooling:
        vocabulary, of_prompt = for_embedding(label, vocabulary, purpose.sentence)
    differences = [*family.differences(config), *purpose.differences, *original.differences]
    if set(vocabulary.tokens[rows:]) <= set(family.spare_tokens):
        vocabulary = vocabulary.first(rows)
    tokens = len(vocabulary.tokens)
    metadata.put(f"{family.name}.vocab_size", tokens)
    metadata |= _token_keys(family, config, model)

    weights = weight_files(model, stream)
    dense = _dense_weights(purpose, (place, model))
    stored = unpack(label_of(model), text_weights(weights.tensors), packing, wide=wide) | dense.tensors
    if tuned:
        stored = {name: widened(tensor) for name, tensor in stored.items()} if wide else stored
        stored, updates = merge_by_name(_as_stored(tuned.adapter, family), family, config, stored)
    if purpose.headless or purpose.pooling:
        config = _without_head(label, family, config, purpose, stored)
    with _unless_mlx(label, family, weights):
        mapper, blueprint, metadata, tensors = _mapped(family, config, stored, metadata, vocabulary)
    if tuned and updates:
        merge_by_rule(tuned.adapter, updates, mapper, blueprint, tensors)

    if ranker:
        tensors = scoring_tensors(label, tensors, config.numbers("answer_ids"), wide=wide)
    if tokens > rows:
        if not repairs.pad_embeddings:
            raise InputError(
                f"the token {vocabulary.tokens[rows]!r} has the id {rows}, "
                f"but {label} has only {rows} embedding rows",
                "Resize the model's embeddings, or pass --pad-embeddings to add untrained rows.",
            )
        if family.fixed_vocabulary:
            raise UnsupportedError(
                f"--pad-embeddings cannot add tokens to a model of the family {family.name}",
                "Restore the model's own tokenizer.",
            )
        for name in tensors.keys() & _BY_TOKEN:
            tensors[name] = pad_rows(tensors[name], tokens)

    @cache
    def by_short_name() -> dict[str, CheckpointTensor]:
        """The tensors by their short names.

        Where two collide, transformers loads the one with the shorter prefix.
        """
        of_text = text_weights(weights.tensors)
        others = {name: tensor for name, tensor in weights.tensors.items() if name not in of_text}
        everything = stored | unpack(label, others, packing, wide=wide)
        short = {short_name(name): everything[name] for name in sorted(everything, key=len, reverse=True)}
        return merge_towers(tuned.adapter.towers, short) if tuned and tuned.adapter.towers else short

    multimodal = Multimodal(label, folders, whole, config, vocabulary.tokens, weights.tensors, by_short_name)
    towers, of_towers = multimodal.convertible_towers(wanted=not repairs.without_projector)
    original = replace(original, differences=[*differences, *of_towers, *of_prompt])

    metadata |= description(model, tuned, family)
    metadata.put(
        "general.size_label", size_label(sum(tensor.weights for tensor in tensors.values()), 0, 0, 0)
    )
    metadata |= original.to_metadata() | vocabulary.to_metadata(metadata.read("general.name", str))

    def contents() -> dict[str, str]:
        """What the other files say is in the metadata."""
        return {
            "config": key_of({key: value for key, value in whole.values.items() if key not in _IDLE_KEYS}),
            **weights.contents(),
            **dense.contents(),
            **({"answers": key_of(config.numbers("answer_ids"))} if ranker else {}),
            **(tuned.adapter.contents() if tuned else {}),
        }

    files = small_files(*dict.fromkeys((place, model)))
    source = WeightSource(label, metadata, tensors, files, contents, original=original, remote=weights.remote)
    if packing and not tuned:
        source = replace(source, repacked=partial(repacked, mapper, blueprint))
    if towers:
        projector = replace(multimodal.projector(towers), files=files, contents=contents)
        source = replace(source, projector=lambda: projector)
    return source
