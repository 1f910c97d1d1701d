"""What a MODEL argument names: a GGUF file, a checkpoint's folder or a model on the Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ggufsmith.arch.registry import FAMILIES, family_of_gguf
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import StrPath
from ggufsmith.convert.checkpoint import Repairs, checkpoint_vocabulary, open_checkpoint
from ggufsmith.convert.hub import HubModel
from ggufsmith.formats.gguf_reader import SHARD_SUFFIX, read_gguf
from ggufsmith.formats.imatrix_file import holds_imatrix
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.prediction import without_prediction
from ggufsmith.formats.source import WeightSource
from ggufsmith.quant.presets import PRESETS
from ggufsmith.tokenizer.vocabulary import refuse_duplicates

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.gguf)", re.ASCII | re.IGNORECASE)
_TYPE_SUFFIX = re.compile(rf"[-._]({'|'.join(PRESETS)}|fp16|fp32)$", re.IGNORECASE)


def as_path(path: StrPath) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def locate(model: StrPath, revision: str | None = None) -> Path | HubModel:
    path = as_path(model)
    if os.fspath(model) and os.path.exists(path):  # noqa: PTH110 (Path's own raises for a name too long)
        return path
    if isinstance(model, str) and _HUB_ID.fullmatch(model):
        return HubModel(model, revision)
    raise InputError(
        f"{os.fspath(model)!r} does not exist",
        "Give a GGUF file, a checkpoint's folder or a Hugging Face id.",
    )


def open_model(
    model: StrPath, revision: str | None = None, repairs: Repairs | None = None, *, mtp: bool = True
) -> WeightSource:
    """Without `mtp`, any layers for multi-token prediction are dropped."""
    place = locate(model, revision)
    if isinstance(place, HubModel) or place.is_dir():
        source = open_checkpoint(place, repairs or Repairs())
    else:
        source = _open_gguf(place)
    return source if mtp else without_prediction(source)


def is_encoder(source: WeightSource) -> bool:
    return any(f.name == source.metadata.architecture and f.stream.head == "none" for f in FAMILIES)


def _open_gguf(place: Path) -> WeightSource:
    """It is checked as far as its family is known."""
    source = read_gguf(place)
    if holds_imatrix(source) or not source.tensors:
        content = "an imatrix" if holds_imatrix(source) else "no tensors"
        raise InputError(f"{place} holds {content}, and is not a model", "Give the model's own file.")
    refuse_duplicates(source.metadata.read("tokenizer.ggml.tokens", list, []))
    with suppress(UnsupportedError):  # what cannot be run can still be rewritten
        family_of_gguf(source.metadata).check(source)
    return source


def open_tokenizer(model: StrPath, revision: str | None = None) -> Metadata:
    place = locate(model, revision)
    if isinstance(place, HubModel) or place.is_dir():
        return checkpoint_vocabulary(place).to_metadata()
    return read_gguf(place).metadata


def output_path(output: StrPath | None, model: StrPath, preset: str) -> Path:
    """The file named, or <Model>-<PRESET>.gguf in the folder named or the current one."""
    folder = Path() if output is None else as_path(output)
    if not folder.is_dir() and not os.fspath(output or "").endswith(os.sep):
        return folder
    path = Path(os.path.abspath(as_path(model)))  # noqa: PTH100 (a link keeps its own name)
    name = path.name
    if path.is_file():
        name = _TYPE_SUFFIX.sub("", SHARD_SUFFIX.sub("", name).removesuffix(".gguf"))
    return folder / f"{name}-{preset}.gguf"
