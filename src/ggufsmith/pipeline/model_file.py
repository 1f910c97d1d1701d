"""What the commands that write a model report."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.data.texts import Coverage, Sample
from ggufsmith.evaluate.drafts import Acceptance
from ggufsmith.evaluate.score import Ordering, Replies, Score, Similarity
from ggufsmith.export.writer import Destination
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.keys import HADAMARD
from ggufsmith.formats.original import stated_differences
from ggufsmith.formats.plan import Plan, bits_per_weight
from ggufsmith.quant.rotation import REQUIRED_BUILD


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int
    reason: str
    rotated: bool = False


@dataclass(frozen=True)
class ProjectorFile:
    """`kinds` are llama.cpp's names for its towers. `error` is the relative root mean square by which its
    embeddings of the built-in images differ from the original's."""

    path: Path
    kinds: tuple[str, ...]
    type: str
    size: int
    differences: tuple[str, ...] = ()
    error: float | None = None


@dataclass(frozen=True)
class ModelFile:
    """A GGUF that was written or, if not `written`, only planned. `path` is its first shard, and `files` are
    all shards and any Modelfile and `projector`. `size` is exact, in bytes, for the shards together.
    `calibration` and `validation_text` name the texts used, and `validation` is against the original.
    `passed` is whether it met its gate, and `effort` is how a quantized file is rounded. In place of a
    `validation`, an embedder has a `similarity` and a reranker an `ordering`. `coverage` is how much of a
    given text calibration used, and `differences` are what the file computes unlike its checkpoint, apart
    from rounding. `types` is how a quantized file's were chosen: "measured", "preset" or "recipe".
    `replies` are counted on chats. `command` starts llama.cpp as a `fit` assumed. `sample` is the part of a
    given text that validation used, unless that was all of it. A file that is far from its original has a
    `warning`. A rotated file says which llama.cpp it `requires`. `acceptance` is that of a
    drafter, or of a model's MTP layers."""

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
    types: str | None = None
    ordering: Ordering | None = None
    projector: ProjectorFile | None = None
    replies: Replies | None = None
    command: str | None = None
    sample: Sample | None = None
    warning: str | None = None
    requires: str | None = None
    acceptance: Acceptance | None = None


def describe(destination: Destination, plan: Plan, layout: GgufLayout, *, written: bool) -> ModelFile:
    tensors = tuple(
        PlannedTensor(name, choice.shape, choice.type.name, choice.bytes, choice.reason, plan.rotates(name))
        for name, choice in plan.tensors.items()
    )
    files = destination.files(layout)
    size = destination.size(layout)
    return ModelFile(
        files[0],
        plan.preset,
        size,
        bits_per_weight(plan.tensors),
        tensors,
        written,
        files=files,
        differences=stated_differences(layout.metadata),
        types=plan.types,
        requires=REQUIRED_BUILD if HADAMARD + "version" in layout.metadata else None,
    )
