"""What a MODEL argument names: a GGUF file, or a checkpoint or adapter in a folder or on the Hub."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from ggufsmith.arch.drafting import require_fit
from ggufsmith.arch.parts.compressed import stacked_by_group
from ggufsmith.arch.registry import family_of_gguf
from ggufsmith.base.errors import InputError, OptionError, UnsupportedError
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.options import changed_flags, choose, one_or_many, option, options_of, refuse_unused
from ggufsmith.base.progress import log
from ggufsmith.convert.borrowed_mtp import refuse_rotated_mtp, with_mtp_of
from ggufsmith.convert.checkpoint import Repairs, Tuned, checkpoint_vocabulary, open_adapter, open_checkpoint
from ggufsmith.convert.drafter import drafter_family, open_drafter
from ggufsmith.convert.hub import HubModel, fetch, hub_commit, label_of, parse_hub_model
from ggufsmith.convert.hub_gguf import gguf_on_the_hub
from ggufsmith.convert.lora.adapter import CONFIG
from ggufsmith.convert.lora.reading import read_adapter
from ggufsmith.convert.naming import hub_name
from ggufsmith.convert.purpose import RerankOptions
from ggufsmith.convert.weight_index import weight_paths
from ggufsmith.convert.widening import widened_model
from ggufsmith.formats.blocks import MINIFLOATS
from ggufsmith.formats.gguf_reader import SHARD_SUFFIX, read_gguf
from ggufsmith.formats.imatrix import holds_imatrix
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.migration import migrated_model
from ggufsmith.formats.mtp import holds_only_mtp, is_drafter, mtp_tensors, only_mtp, without_mtp
from ggufsmith.formats.original import require_accepted
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.presets import NAMES
from ggufsmith.tokenizer.vocabulary import BYTE_LEVEL, refuse_duplicates

_PROJECTOR_TYPES = "f16", "bf16", "f32", "q8_0"
_OF_CONVERSION = (
    "answer_tokens",
    "rerank_prompt",
    "split_rule",
    "pad_embeddings",
    "accept_differences",
    "mmproj_type",
)
CHECKPOINT_OPTIONS = *_OF_CONVERSION, "mmproj"  # which have no effect on a GGUF
_OF_DRAFTING = "mtp", "mtp_from", "mtp_only", "drafts_for"
_GIVE_BASE = "Give the folder or Hub id of its base, with --base."
_TYPE_SUFFIX = re.compile(rf"[-._]({'|'.join(NAMES)}|fp16|fp32)$", re.IGNORECASE)


def _on_the_hub(model: StrPath, revision: str | None = None) -> HubModel | None:
    """The Hub model that an argument names, unless it is a path of this machine. A missing folder inside one
    that exists is a mistyped path."""
    # Path's own methods raise for a name that is too long.
    if not isinstance(model, str) or os.path.exists(as_path(model)):  # noqa: PTH110
        return None
    found = parse_hub_model(model, revision)
    if found and found.subfolder and model.startswith(found.id) and os.path.isdir(found.id):  # noqa: PTH112
        return None
    return found


def is_on_the_hub(model: StrPath) -> bool:
    return bool(gguf_on_the_hub(model) or _on_the_hub(model))


def locate(model: StrPath, revision: str | None = None) -> Path | HubModel:
    """A model's file or folder, or its place on the Hub. Only there does `revision` apply.

    A GGUF on the Hub is downloaded, and is then a file like any other.
    """
    if gguf := gguf_on_the_hub(model, revision):
        return gguf.download()
    if found := _on_the_hub(model, revision):
        return found
    path = as_path(model)
    if os.fspath(model) and os.path.exists(path):  # noqa: PTH110 (Path's own raises for a name too long)
        return path
    raise InputError(
        f"{os.fspath(model)!r} does not exist",
        "Give a GGUF file, a checkpoint's folder, or a Hugging Face id or address.",
    )


def _refuse_local_revision(model: StrPath, revision: str | None) -> None:
    if revision is not None and not is_on_the_hub(model):
        refuse_unused(["--revision"], f"{as_path(model)} is not on the Hub")


def _gguf_file(place: Path | HubModel) -> Path | None:
    """The path of a GGUF, or None for a checkpoint or an adapter."""
    return place if isinstance(place, Path) and not place.is_dir() else None


def _with_base(place: Path | HubModel, base: StrPath | None) -> tuple[Path | HubModel, Tuned | None]:
    """The base and the adapter, or a whole model and None."""
    if not (adapter := None if _gguf_file(place) else read_adapter(place)):
        if base is not None:
            raise OptionError(f"--base is for an adapter, and {label_of(place)} is not one", "Drop --base.")
        return place, None
    if base is not None:
        found = locate(base)
    elif isinstance(place, Path) and (place / "config.json").exists() and weight_paths(place):
        log.warning(f"{place} holds both a model and an adapter; as in transformers, the two are merged")
        found = place
    elif not adapter.base:
        raise InputError(f"{adapter.label} is an adapter that names no base", _GIVE_BASE)
    else:
        try:
            found = locate(adapter.base, adapter.revision)
            fetch(found)
        except InputError as error:
            raise InputError(
                f"the base of the adapter {adapter.label}: {error.message}", f"{_GIVE_BASE} {error.hint}"
            ) from error
    if _gguf_file(found):
        raise OptionError(f"the base {found} is a file, and not a checkpoint", _GIVE_BASE)
    if found != place and (fetch(found) / CONFIG).exists():
        raise UnsupportedError(f"the base {label_of(found)} is itself an adapter", _GIVE_BASE)
    return found, Tuned(place, adapter)


def open_model(
    model: StrPath,
    revision: str | None = None,
    repairs: Repairs | None = None,
    *,
    base: StrPath | None = None,
    wide: bool = False,
    stream: bool | None = False,
    target: WeightSource | None = None,
) -> WeightSource:
    """An adapter is merged into `base`, or into the one that it names. With `wide`, merged and decoded
    weights stay in float32. `stream` is the option of that name. `target` is the model that a drafter is for.
    """
    place, tuned = _with_base(locate(model, revision), base)
    if file := _gguf_file(place):
        return _open_gguf(file, wide=wide)
    if not (family := drafter_family(place)):
        return open_checkpoint(place, repairs or Repairs(), tuned, wide=wide, stream=stream)
    if tuned:
        raise UnsupportedError(
            f"{tuned.adapter.label} is an adapter of a drafter", "Merge it with PEFT first."
        )
    return open_drafter(place, family, target, wide=wide, stream=stream)


@dataclass
class ModelOptions:
    """How a model is opened, to be written as a file."""

    title: ClassVar[str] = "Reading the model"

    revision: str | None = option(None, "A branch, tag or commit of a Hub model.", "R")
    base: StrPath | None = option(
        None, "The base model of a LoRA adapter. Default: the base that the adapter names.", "MODEL"
    )
    split_rule: str | None = option(
        None, "llama.cpp's name for the pre-tokenizer, if ggufsmith does not recognise it.", "NAME"
    )
    pad_embeddings: bool = option(False, "Add embedding rows for tokens that have none.")
    accept_differences: Sequence[str] = option(
        (),
        "Write the file, though GGUF cannot express this setting of the checkpoint.",
        "NAME",
        flag="--accept-difference",
    )
    answer_tokens: Sequence[str] = option(
        (),
        "A reranker's answer tokens: first for a relevant passage, then for any other.",
        "TOKEN",
        flag="--answer-token",
    )
    rerank_prompt: str | None = option(None, "A reranker's prompt, with {query} and {document}.", "TEXT")
    mtp: bool = option(True, "Keep the layers for multi-token prediction (MTP).")
    mtp_from: StrPath | None = option(
        None, "Take the MTP layers from this base model, if a fine-tune lost them.", "MODEL"
    )
    mtp_only: bool = option(False, "Write only the MTP layers, as mtp-<Model>-<TYPE>.gguf.", scope="run")
    drafts_for: StrPath | None = option(
        None, "If MODEL is a drafter, the target model that it drafts for.", "MODEL", scope="run"
    )
    mmproj: bool = option(True, "Write a multimodal model's projector beside it.")
    mmproj_type: str | None = option(None, "The projector's type. Default: f16.", choices=_PROJECTOR_TYPES)
    stream: bool | None = option(
        None,
        "Stream a Hub model, and keep no copy. Default: only if it does not fit the disk.",
        scope="run",
    )

    def __post_init__(self) -> None:
        if self.mmproj_type is not None:
            self.mmproj_type = choose("mmproj_type", self.mmproj_type, *_PROJECTOR_TYPES)
        if not self.mmproj:
            self.refuse_unused("--no-mmproj leaves the projector out", "mmproj_type")
        if not self.mtp:
            self.refuse_unused("--no-mtp leaves the MTP layers out", "mtp_from", "mtp_only")
        if self.mtp_only:
            self.refuse_unused(
                "--mtp-only writes only the model's own MTP layers", "mmproj_type", "drafts_for"
            )

    def refuse_unused(self, cause: str, *names: str) -> None:
        """Refuses those of the named options that were given."""
        refuse_unused(changed_flags(options_of(ModelOptions), vars(self), *names), cause)

    def refuse_idle_stream(self, source: WeightSource) -> None:
        """Refuses --stream for a local model. A job does not, since its other models may be streamed."""
        if self.stream and not (source.original and any(map(hub_commit, source.files))):
            refuse_unused(["--stream"], f"{source.label} is not a checkpoint on the Hub")

    @property
    def _repairs(self) -> Repairs:
        accepted = one_or_many(self.accept_differences)
        without_projector = self.mtp_only or not self.mmproj
        return Repairs(self.split_rule, self.pad_embeddings, accepted, without_projector, not self.mtp)

    @cached_property
    def _target(self) -> WeightSource | None:
        if self.drafts_for is None:
            return None
        return open_model(self.drafts_for, repairs=replace(self._repairs, without_projector=True))

    def open(self, model: StrPath, *, wide: bool = False) -> WeightSource:
        """Opens a model. It refuses a checkpoint whose file would compute something else, and options that
        cannot apply to this kind of model."""
        place = locate(model, self.revision)
        _refuse_local_revision(model, self.revision)
        if _gguf_file(place):
            self.refuse_unused(f"{place} is already converted", *CHECKPOINT_OPTIONS)
        repairs = replace(self._repairs, rerank=RerankOptions.of(self.answer_tokens, self.rerank_prompt))
        source = open_model(
            model, self.revision, repairs, base=self.base, wide=wide, stream=self.stream, target=self._target
        )
        if source.projector is None:
            self.refuse_unused(f"{source.label} gives no projector", "mmproj_type")
        if source.metadata.find("tokenizer.ggml.model", str) != BYTE_LEVEL:
            self.refuse_unused(f"the tokenizer of {source.label} is not byte-level BPE", "split_rule")
        if source.original:
            require_accepted(source.label, source.original.differences, repairs.accepted)
        if self.mtp_from is not None:
            base = open_model(
                self.mtp_from, repairs=replace(self._repairs, without_projector=True), wide=wide
            )
            return with_mtp_of(source, base)
        return source if self.mtp else without_mtp(source)

    def with_target(self, source: WeightSource) -> tuple[WeightSource, WeightSource | None]:
        """What is to be written of an opened model and, if that is a drafter, the target if one is known."""
        if self.mtp_only and not holds_only_mtp(source):
            if not mtp_tensors(source):
                raise OptionError(
                    f"{source.label} has no MTP layers that llama.cpp can draft with",
                    "If its base has them, add --mtp-from BASE. Otherwise drop --mtp-only.",
                )
            refuse_rotated_mtp(source, "--mtp-only")
            return only_mtp(source), source
        self.refuse_unused(f"{source.label} holds only MTP layers already", "mtp_only")
        if not is_drafter(source):
            self.refuse_unused(f"{source.label} is not a drafter", "drafts_for")
        if not self._target:
            return source, None
        require_fit(source, self._target)
        inputs = *source.files, *self._target.files  # which no output may replace
        return replace(source, files=inputs), self._target

    def file_stem(self, model: StrPath) -> str:
        """The name that the output starts with. llama.cpp knows a file of MTP layers by its prefix."""
        return f"mtp-{model_name(model)}" if self.mtp_only else model_name(model)


def open_adapter_alone(model: StrPath, options: ModelOptions) -> WeightSource:
    options.refuse_unused("--adapter-only writes no model", *_OF_CONVERSION, *_OF_DRAFTING, "stream")
    located = locate(model, options.revision)
    _refuse_local_revision(model, options.revision)
    place, tuned = _with_base(located, options.base)
    if tuned is None:
        raise OptionError(f"{label_of(place)} is not a PEFT or MLX adapter", "Drop --adapter-only.")
    if tuned.adapter.towers and options.mmproj:
        raise UnsupportedError(
            f"{tuned.adapter.label} changes the projector too, and llama.cpp applies no adapter to that",
            "Drop --adapter-only to merge it, or pass --no-mmproj for an adapter that serves only text.",
        )
    return open_adapter(place, tuned)


def _projector_beside(model: Path) -> Callable[[], WeightSource] | None:
    paths = (model.with_name(f"mmproj-{model_name(model)}-{type.upper()}.gguf") for type in _PROJECTOR_TYPES)
    return next((partial(read_gguf, path) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def _open_gguf(place: Path, *, wide: bool) -> WeightSource:
    """A model's GGUF, checked as far as its family is known."""
    source = read_gguf(place)
    if holds_imatrix(source) or not source.tensors:
        content = "an imatrix" if holds_imatrix(source) else "no tensors"
        raise InputError(f"{place} holds {content}, and is not a model", "Give the model's own file.")
    if source.metadata.find("general.type", str) == "adapter":
        raise InputError(
            f"{place} holds an adapter, and is not a model", "Give the folder that it was made from."
        )
    if narrow := next((x.type for x in source.tensors.values() if x.type in MINIFLOATS), None):
        log.warning(f"{place} has weights in {narrow}, and that loss stays in whatever is made from them")
    source = widened_model(stacked_by_group(migrated_model(source)), wide=wide)
    refuse_duplicates(source.metadata.read("tokenizer.ggml.tokens", list, []))
    with suppress(UnsupportedError):  # what cannot be run can still be rewritten
        family_of_gguf(source.metadata).check(source)
    return replace(source, projector=_projector_beside(place))


def open_tokenizer(model: StrPath, revision: str | None = None) -> Metadata:
    located = locate(model, revision)
    _refuse_local_revision(model, revision)
    place, tuned = _with_base(located, None)
    file = _gguf_file(place)
    return read_gguf(file).metadata if file else checkpoint_vocabulary(place, tuned).to_metadata()


def model_name(model: StrPath) -> str:
    """The name that a model's output files start with. That of a GGUF is without its type or shard."""
    if gguf := gguf_on_the_hub(model):
        return gguf.name
    if found := _on_the_hub(model):
        return hub_name(found)
    path = Path(os.path.abspath(as_path(model)))  # noqa: PTH100 (a link keeps its own name)
    if os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a name too long)
        return _TYPE_SUFFIX.sub("", SHARD_SUFFIX.sub("", path.name).removesuffix(".gguf"))
    return path.name
