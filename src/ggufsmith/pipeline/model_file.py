"""What the commands that write a model report."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.errors import OptionError
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.sizes import format_size
from ggufsmith.base.system import host
from ggufsmith.base.tables import Rows, Table
from ggufsmith.data.text_names import display_name
from ggufsmith.data.texts import Coverage, Sample
from ggufsmith.evaluate.drafts import Acceptance
from ggufsmith.evaluate.reply_results import Replies
from ggufsmith.evaluate.score import Ordering, Score, Similarity
from ggufsmith.export.writer import Destination
from ggufsmith.formats.gguf_writer import GgufLayout
from ggufsmith.formats.keys import HADAMARD
from ggufsmith.formats.original import stated_differences
from ggufsmith.formats.plan import Plan, bits_per_weight
from ggufsmith.formats.tensor_rows import tensor_cells, type_counts
from ggufsmith.quant.rotation import REQUIRED_BUILD


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int
    reason: str
    rotated: bool = False

    def cells(self) -> list[str]:
        reason = f"{self.reason}; rotated" if self.rotated else self.reason
        return [*tensor_cells(self.name, self.shape, self.type, self.bytes), reason]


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

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, repr=False)
class ModelFile(Result):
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

    _main_fields = ("path", "preset", "size", "validation", "similarity", "ordering", "replies", "passed")

    def __fspath__(self) -> str:
        if not self.written:
            raise OptionError(f"{self.path} was only planned, by a dry run", "Make it without `dry_run`.")
        return str(self.path)

    def _file_rows(self) -> Rows:
        for path in self.files:
            yield "file" if self.written else "would write", host.readable(str(path))
        yield "preset", f"{self.preset} ({type_counts(tensor.type for tensor in self.tensors)})"
        yield "size", f"{format_size(self.size)} ({self.size:,} bytes)"
        yield "bits per weight", f"{self.bpw:.2f}"
        if self.types:
            yield "types", self.types
        if self.effort:
            yield "effort", self.effort
        if rotated := sum(tensor.rotated for tensor in self.tensors):
            yield "rotated", f"{rotated} matrices"
        if self.requires:
            yield "requires", self.requires
        if self.calibration:
            text = display_name(self.calibration)
            yield "calibration", f"{self.coverage} of {text}" if self.coverage else text

    def _validation_rows(self) -> Rows:
        text = self.validation_text and display_name(self.validation_text)
        for figures in (self.validation, self.acceptance, self.similarity, self.ordering):
            if figures:
                yield from figures.rows(text)
        if self.replies:
            yield from self.replies.rows()
        if self.passed is not None:
            yield "gate", "met" if self.passed else "missed"
        if self.sample:
            yield "sample", f"{self.sample}; --validation-chunks all takes the whole text"

    def _remark_rows(self) -> Rows:
        projector = self.projector
        if projector:
            yield (
                "projector",
                f"{' and '.join(projector.kinds)}, {projector.type}, {format_size(projector.size)}",
            )
        if projector and projector.error is not None:
            yield "projector error", f"{projector.error:.6f} on generated images"
        for difference in (*self.differences, *(projector.differences if projector else ())):
            yield "difference", difference
        if self.command:
            yield "run it with", self.command
        if self.warning:
            yield "warning", self.warning

    def _sections(self) -> Sections:
        if not self.written:
            headings = "tensor", "shape", "type", f"{'bytes':>13}", "reason"
            yield Table((tensor.cells() for tensor in self.tensors), headings)
        yield Table([*self._file_rows(), *self._validation_rows(), *self._remark_rows()])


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
