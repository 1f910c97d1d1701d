"""The five stages of `quantize`. A stage is a value, which says what it needs before it runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ggufsmith.base.errors import OptionError
from ggufsmith.base.options import as_paths
from ggufsmith.base.progress import log
from ggufsmith.data.datasets import Datasets
from ggufsmith.data.texts import Texts, dataset_names, public_name
from ggufsmith.evaluate.gate import Gate, lost_model
from ggufsmith.export.writer import Destination, Provenance, file_layout
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.gguf_writer import TensorRows
from ggufsmith.formats.imatrix import COMPUTED, Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.recipe import write_recipe
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline import measurements
from ggufsmith.pipeline.measurements import COSTS, HESSIANS, IMATRIX, REFERENCE, Measurement
from ggufsmith.pipeline.model_file import ModelFile, describe
from ggufsmith.pipeline.options import ValidationOptions
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.budget import Allocator
from ggufsmith.quant.efforts import Effort
from ggufsmith.quant.fitting import Fit
from ggufsmith.quant.importance import Importance, for_both_layouts, match_imatrix
from ggufsmith.quant.method import Reads
from ggufsmith.quant.rounding import round_tensors
from ggufsmith.runtime.needs import Estimator, Needs

if TYPE_CHECKING:
    from ggufsmith.evaluate.validation import Reference


class Stage:
    @property
    def uses(self) -> list[Measurement]:
        """It makes these itself, unless they are in the cache."""
        return []

    def needs(self, estimator: Estimator, texts: Texts) -> Needs:
        """Apart from what it uses."""
        return Needs()


@dataclass(frozen=True)
class LoadTexts(Stage):
    texts: Texts
    purposes: list[str]
    draft: Plan

    def run(self, space: Workspace) -> Datasets:
        return space.load(self.texts, self.purposes, self.draft) if self.purposes else Datasets()


@dataclass(frozen=True)
class MakePlan(Stage):
    """Without an `allocator`, the `draft` is final."""

    draft: Plan
    allocator: Allocator | None
    gptq: bool

    @property
    def uses(self) -> list[Measurement]:
        return [COSTS[self.gptq]] if self.allocator else []

    def run(self, space: Workspace, datasets: Datasets) -> Plan:
        if not self.allocator:
            return self.draft
        return self.allocator.plan(measurements.costs(space, datasets, gptq=self.gptq))


class Tensors(NamedTuple):
    """The `rows` are rounded as they are asked for."""

    rows: Iterator[TensorRows]
    provenance: Provenance | None


def provenance_of(imatrix: Imatrix, source: WeightSource) -> Provenance:
    origin = COMPUTED if imatrix.label == COMPUTED else "given imatrix"
    entries = for_both_layouts(imatrix, source.metadata.architecture).entries
    return Provenance(origin, public_name(imatrix.datasets), imatrix.chunks, len(entries))


@dataclass(frozen=True)
class RoundLayers(Stage):
    """Unless it `calibrates`, it goes by the `imatrix` that was given, if any. `importance` is what that
    gives the `draft`."""

    effort: Effort
    calibrates: bool
    imatrix: Imatrix | None
    importance: Importance
    draft: Plan

    @property
    def uses(self) -> list[Measurement]:
        """Statistics of the rounded model cannot be measured ahead."""
        by_reads = {Reads.IMATRIX: [IMATRIX], Reads.HESSIANS: [HESSIANS], Reads.DRIFT: []}
        return by_reads[self.effort.reads] if self.calibrates else []

    def needs(self, estimator: Estimator, texts: Texts) -> Needs:
        tokens = texts.tokens("calibration")
        needs = sum((method.needs(estimator, self.draft, tokens) for method in self.effort.methods), Needs())
        if self.effort.reads > Reads.IMATRIX:
            needs += estimator.journal(self.draft, tokens)
        return needs

    @contextmanager
    def run(self, space: Workspace, plan: Plan, datasets: Datasets) -> Iterator[Tensors]:
        if self.effort.reads > Reads.IMATRIX:
            from ggufsmith.quant.layerwise import round_layers

            with round_layers(space.model, space.backend, datasets.chunks, plan, self.effort) as rows:
                yield Tensors(rows, Provenance(COMPUTED, datasets.name, len(datasets.chunks)))
            return
        imatrix, importance = self.imatrix, self.importance
        if self.calibrates:
            imatrix = measurements.imatrix(space, datasets)
        if self.calibrates or plan is not self.draft:
            importance = match_imatrix(plan, imatrix)
        with closing(
            round_tensors(space.source, plan, importance, space.encoder, effort=self.effort)
        ) as rows:
            yield Tensors(rows, provenance_of(imatrix, space.source) if imatrix else None)


@dataclass(frozen=True)
class WriteGguf(Stage):
    """`size` is exact, or for a budget an upper bound. `expected` stands for the provenance until that is
    known. `effort`, `calibration` and `fit` are for the report."""

    destination: Destination
    size: int
    expected: Provenance | None
    recipe: Path | None
    effort: str
    calibration: str | None
    fit: Fit | None

    def needs(self, estimator: Estimator, texts: Texts) -> Needs:
        return Needs(disk=self.size)

    def run(self, space: Workspace, plan: Plan, tensors: Tensors) -> ModelFile:
        layout = file_layout(space.source, plan, tensors.provenance)
        self.destination.check(layout)
        self.destination.write(layout, tensors.rows)
        return replace(self.rehearse(space, plan), written=True)

    def rehearse(self, space: Workspace, plan: Plan) -> ModelFile:
        """Writes only the recipe."""
        if self.recipe:
            write_recipe(plan, self.recipe, force=self.destination.force)
        report = describe(
            self.destination, plan, file_layout(space.source, plan, self.expected), written=False
        )
        if self.fit:
            projector = self.destination.projector
            command = self.fit.command(report.path, report.path.with_name(projector) if projector else None)
            report = replace(report, command=command)
        return replace(report, effort=self.effort, calibration=self.calibration)


@dataclass(frozen=True)
class Validate(Stage):
    options: ValidationOptions
    gate: Gate

    @property
    def uses(self) -> list[Measurement]:
        return [REFERENCE] if self.options.validate else []

    def needs(self, estimator: Estimator, texts: Texts) -> Needs:
        return estimator.in_eight_bits(texts.tokens("validation")) if self.options.validate else Needs()

    def start(self, space: Workspace, datasets: Datasets) -> "Reference | None":
        """The original runs while calibration has each layer in memory."""
        if not self.options.validate:
            return None
        if self.gate.counts_replies and not datasets.exchanges:
            raise OptionError(f"{self.gate.flags[-1]} counts replies, and --text has none", "Give chats.")
        reference = space.reference(datasets, thorough=self.gate.counts_replies)
        reference.follow(space.model)
        return reference

    def run(self, reference: "Reference | None", file: ModelFile, datasets: Datasets) -> ModelFile:
        file = replace(file, coverage=datasets.coverage)
        if not reference:
            return file
        log.info(f"{file.path} is complete; validating it")
        verdict = reference.judge(read_gguf(file.path))
        if self.gate.flags:
            file = replace(file, passed=not self.gate.miss(verdict))
        [text] = dataset_names(as_paths(self.options.text))
        if warning := lost_model(verdict):
            log.warning(warning)
        return replace(
            file, **verdict._asdict(), validation_text=text, sample=datasets.sample, warning=warning
        )


class Stages(NamedTuple):
    load_texts: LoadTexts
    make_plan: MakePlan
    round_layers: RoundLayers
    write_gguf: WriteGguf
    validate: Validate

    def needs(self, estimator: Estimator) -> Needs:
        """With nothing in the cache."""
        parts: list[Stage | Measurement] = [part for stage in self for part in (*stage.uses, stage)]
        return sum((part.needs(estimator, self.load_texts.texts) for part in parts), Needs())
