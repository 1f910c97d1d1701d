"""Carries out a plan, and reports on the file."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import GGML_QUANT_VERSION

from ggufsmith.arch.registry import FAMILIES
from ggufsmith.base.errors import OptionError
from ggufsmith.data.coverage import Coverage
from ggufsmith.formats.gguf_writer import GgufLayout, WriteRows
from ggufsmith.formats.imatrix import COMPUTED, Imatrix
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.original import stated_differences
from ggufsmith.formats.plan import Plan, bits_per_weight
from ggufsmith.formats.shards import as_one_file
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import Encoder
from ggufsmith.measure.score import Score, Similarity
from ggufsmith.pipeline.destination import Destination
from ggufsmith.pipeline.options import public_name
from ggufsmith.quant.importance import Importance, for_both_layouts
from ggufsmith.quant.rounding import round_tensors


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class ModelFile:
    """A GGUF that was written or, if not `written`, only planned. `path` is its first shard, and `files` are
    all shards and any Modelfile. `size` is exact, in bytes, for the shards together.
    `calibration` and `validation_text` name the texts used, and `validation` is against the original.
    `passed` is whether it met a `max_kld`, and `effort` is how a quantized file is rounded. An encoder
    has a `similarity` in place of a `validation`. `coverage` is how much of a given text calibration used,
    and `differences` are what the file computes unlike its checkpoint, apart from rounding."""

    path: Path
    preset: str
    size: int
    bpw: float
    tensors: tuple[PlannedTensor, ...]
    written: bool
    calibration: str | None = None
    validation: Score | None = None
    validation_text: str | None = None
    effort: str | None = None
    passed: bool | None = None
    similarity: Similarity | None = None
    files: tuple[Path, ...] = ()
    coverage: Coverage | None = None
    differences: tuple[str, ...] = ()


def describe(destination: Destination, plan: Plan, layout: GgufLayout, *, written: bool) -> ModelFile:
    tensors = tuple(
        PlannedTensor(name, choice.shape, choice.type.name, choice.bytes, choice.reason)
        for name, choice in plan.tensors.items()
    )
    files, size = destination.files(layout), destination.size(layout)
    return ModelFile(
        files[0],
        plan.preset,
        size,
        bits_per_weight(plan.tensors),
        tensors,
        written,
        files=files,
        differences=stated_differences(layout.metadata),
    )


def carried_tensors(source: WeightSource) -> set[str]:
    """Those that the model was published with in blocks, and that would only lose by any other type."""
    types = {family.carried for family in FAMILIES if family.name == source.metadata.architecture}
    return {name for name, tensor in source.tensors.items() if tensor.type in types and tensor.matrices > 1}


def refuse_requantizing(source: WeightSource, hint: str) -> None:
    carried = carried_tensors(source)
    for name, tensor in source.tensors.items():
        if tensor.type.quantized and name not in carried:
            raise OptionError(
                f"{source.label} is already quantized ({name} is {tensor.type})",
                f"Rounding twice loses much more, so start from the original model. {hint}",
            )


def file_layout(source: WeightSource, plan: Plan, imatrix: Imatrix | None = None) -> GgufLayout:
    """An imatrix without entries serves to plan the file, and to stand for Hessians, which cover every
    quantized tensor."""
    kept = as_one_file(source.metadata).items()
    metadata = Metadata({key: value for key, value in kept if not key.startswith("quantize.imatrix.")})
    metadata.put("general.quantization_version", GGML_QUANT_VERSION)
    metadata.put("general.file_type", plan.file_type)
    if imatrix is not None:
        quantized = sum(choice.type.quantized for choice in plan.tensors.values())
        metadata.put("quantize.imatrix.file", COMPUTED if imatrix.label == COMPUTED else "given imatrix")
        metadata.put("quantize.imatrix.dataset", public_name(imatrix.datasets))
        metadata.put(
            "quantize.imatrix.entries_count",
            len(for_both_layouts(imatrix, metadata.architecture).entries) or quantized,
        )
        metadata.put("quantize.imatrix.chunks_count", imatrix.chunks)
    return GgufLayout(metadata, plan.tensors)


def write_model(
    destination: Destination,
    source: WeightSource,
    plan: Plan,
    layout: GgufLayout,
    importance: Importance,
    encoder: Encoder,
    first: Callable[[WriteRows], Container[str]] = lambda write: (),
) -> None:
    """`first` may write some tensors its own way, and says which."""
    next(iter(source.tensors.values())).read(0, 1)  # any download happens here, and not in a worker
    with destination.writer(layout) as write:
        done = first(write)
        rest = {name: tensor for name, tensor in source.tensors.items() if name not in done}
        round_tensors(replace(source, tensors=rest), plan, importance, encoder, write)
