"""The five stages of `quantize`. A stage is a value, which says what it needs before it runs."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log
from ggufsmith.base.records import key_of
from ggufsmith.base.unfinished_run import Fingerprint
from ggufsmith.cache.snapshot import Pace
from ggufsmith.data.datasets import Datasets
from ggufsmith.data.text_names import public_name
from ggufsmith.data.texts import Texts
from ggufsmith.evaluate.gate import Gate, lost_model
from ggufsmith.evaluate.scorers import find_scorer
from ggufsmith.export.writer import Destination, Provenance, file_layout
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import COMPUTED, Imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.recipe import write_recipe
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import Encoder
from ggufsmith.pipeline import measurements
from ggufsmith.pipeline.measurements import COSTS, HESSIANS, IMATRIX, REFERENCE, Measurement
from ggufsmith.pipeline.model_file import ModelFile, describe
from ggufsmith.pipeline.options import ValidationOptions
from ggufsmith.pipeline.partial_file import PartialFile
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.budget import Allocator, CostTables
from ggufsmith.quant.efforts import BALANCED, FAST, Effort, Reads
from ggufsmith.quant.fitting import Fit
from ggufsmith.quant.importance import Importance, fit_entries, for_both_layouts, match_imatrix
from ggufsmith.quant.rotation import rotation_marker
from ggufsmith.quant.rotation_choice import choose_rotation, costs_in_better_basis
from ggufsmith.quant.rounding import round_tensors
from ggufsmith.runtime.needs import Estimator, Needs

if TYPE_CHECKING:
    from ggufsmith.evaluate.validation import Reference
    from ggufsmith.runtime.follower import Follower


class Stage:
    @property
    def uses(self) -> list[Measurement]:
        """The measurements that the stage makes itself, unless they are in the cache."""
        return []

    def needs(self, estimator: Estimator, texts: Texts) -> Needs:
        """The stage's needs, apart from those of the measurements that it uses."""
        return Needs()


@dataclass(frozen=True)
class LoadTexts(Stage):
    texts: Texts
    purposes: list[str]

    def run(self, space: Workspace) -> Datasets:
        return space.load(self.texts, self.purposes) if self.purposes else Datasets()


@dataclass(frozen=True)
class MakePlan(Stage):
    """Chooses the types if there is an `allocator`, and which to rotate of the matrices that the `draft` may.

    Where it measures no types and rounds without `gptq`, rotation is judged by the imatrix. That is the given
    `imatrix`, or else the one that rounding will use.
    """

    draft: Plan
    allocator: Allocator | None
    gptq: bool
    imatrix: Imatrix | None = None

    @property
    def measures(self) -> bool:
        return bool(self.allocator or self.draft.rotation)

    @property
    def _needs_costs(self) -> bool:
        return bool(self.allocator or (self.draft.rotation and self.gptq))

    @property
    def uses(self) -> list[Measurement]:
        return [COSTS[self.gptq, bool(self.draft.rotation)]] if self._needs_costs else []

    def _costs(self, space: Workspace, datasets: Datasets) -> CostTables:
        draft = self.draft
        if self._needs_costs:
            return measurements.costs(space, datasets, draft, gptq=self.gptq, rotates=bool(draft.rotation))
        from ggufsmith.quant.imatrix_feedback import imatrix_costs

        imatrix = self.imatrix or measurements.imatrix(space, datasets, draft)
        return imatrix_costs(space.model, draft, fit_entries(imatrix, draft.tensors))

    def run(self, space: Workspace, datasets: Datasets) -> Plan:
        plan = self.draft
        if not self.measures:
            return plan
        costs = self._costs(space, datasets)
        off_grid = {name: row for name, row in costs.rotated.items() if name not in costs.grids}
        costs = costs._replace(rotated=off_grid)
        if self.allocator:
            plan = self.allocator.plan(costs_in_better_basis(plan, costs), costs.grids)
        return choose_rotation(space.source, plan, costs) if plan.rotation else plan


class Rounding(NamedTuple):
    """What is known of a file before any of it is rounded.

    `importance` is for the tensors that are rounded to nearest. The `fingerprint` covers all that the rounded
    bytes depend on, besides the file's header.
    """

    importance: Importance
    provenance: Provenance | None
    fingerprint: Fingerprint


def _digest(importance: Importance) -> str:
    digest = hashlib.sha256()
    for name, columns in importance.items():
        digest.update(name.encode() + columns.tobytes())
    return digest.hexdigest()


def provenance_of(imatrix: Imatrix, source: WeightSource) -> Provenance:
    origin = COMPUTED if imatrix.label == COMPUTED else "given imatrix"
    entries = for_both_layouts(imatrix, source.metadata.architecture).entries
    return Provenance(origin, public_name(imatrix.datasets), imatrix.chunks, len(entries))


@dataclass(frozen=True)
class RoundLayers(Stage):
    """Rounds the weights.

    A stage that does not calibrate goes by the `imatrix` that was given, if any. `importance` is what that
    imatrix gives the `draft`.
    """

    effort: Effort
    calibrates: bool
    imatrix: Imatrix | None
    importance: Importance
    draft: Plan

    @property
    def uses(self) -> list[Measurement]:
        """Statistics of the rounded model cannot be measured ahead."""
        by_reads = {Reads.IMATRIX: [IMATRIX], Reads.HESSIANS: [HESSIANS], Reads.UPSTREAM_ERROR: []}
        return by_reads[self.effort.reads] if self.calibrates else []

    def needs(self, estimator: Estimator, texts: Texts) -> Needs:
        return self.effort.needs(estimator, self.draft, texts.tokens("calibration"))

    def prepare(self, space: Workspace, plan: Plan, datasets: Datasets) -> Rounding:
        """Measures the imatrix, for an effort that rounds by one."""
        if self.effort.reads > Reads.IMATRIX:
            provenance = Provenance(COMPUTED, datasets.name, len(datasets.chunks))
            settings = key_of(space.model.key, datasets.chunks, self.effort.name, space.backend.activations)
            return Rounding({}, provenance, Fingerprint(settings))
        imatrix = measurements.imatrix(space, datasets, plan) if self.calibrates else self.imatrix
        is_matched = plan is self.draft and not self.calibrates
        importance = self.importance if is_matched else match_imatrix(plan, imatrix)
        provenance_or_none = provenance_of(imatrix, space.source) if imatrix else None
        # The model's files are known by their stamps, since hashing them could take as long as this rounding.
        scales = [low.scale for lows in space.source.merged.values() for low in lows]
        fingerprint = Fingerprint(key_of(_digest(importance), scales), space.source.files)
        return Rounding(importance, provenance_or_none, fingerprint)

    @property
    def can_share_a_pass(self) -> bool:
        """Whether the file can be rounded beside others, a layer at a time."""
        return self.effort == BALANCED or (self.effort == FAST and not self.draft.rotation)

    def run(
        self,
        space: Workspace,
        files: Sequence[PartialFile],
        datasets: Datasets,
        followers: "Sequence[Follower]",
    ) -> None:
        """Rounds every tensor that the files lack. Those that no text reaches are rounded to nearest.

        The first file is this stage's own, and any others share its pass.
        """
        is_shared = bool(followers or files[1:]) and self.can_share_a_pass
        if any(file.takes_hessians for file in files) or (is_shared and space.source.stream):
            from ggufsmith.pipeline.layer_loop import quantize_layers

            quantize_layers(space.models, datasets.chunks, files, followers)
        encoder = space.encoder(runs_model=bool(datasets.chunks or datasets.passages or datasets.sentences))
        for file in files:
            _round_the_rest(space, file, encoder)


def _round_the_rest(space: Workspace, file: PartialFile, encoder: Encoder) -> None:
    plan = file.plan
    quantized = file.quantized
    if plan.rotation and not file.takes_hessians:
        from ggufsmith.quant.imatrix_feedback import round_rotated

        round_rotated(space.model, plan, file.importance, quantized)
    for name, marker in rotation_marker(space.source).items() if plan.rotation else ():
        if name not in quantized:
            quantized.write(name, 0, marker.read_all())
    pace = Pace()
    with closing(round_tensors(space.source, plan, file.importance, encoder, quantized)) as tiles:
        for tile in tiles:
            quantized.write(*tile)
            if pace.is_due:
                with pace.saving():
                    quantized.commit()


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

    def report(self, space: Workspace, plan: Plan, *, written: bool) -> ModelFile:
        """Describes the file, and writes its recipe."""
        if self.recipe:
            write_recipe(plan, self.recipe, force=self.destination.force)
        report = describe(
            self.destination, plan, file_layout(space.source, plan, self.expected), written=written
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
        """Prepares the original's pass, which can then go along with calibration."""
        if not self.options.validate:
            return None
        if self.gate.counts_replies and not datasets.exchanges:
            raise OptionError(f"{self.gate.flags[-1]} counts replies, and --text has none", "Give chats.")
        scorer = find_scorer(self.options.scorer)
        reference = space.reference(datasets, thorough=self.gate.counts_replies, scorer=scorer)
        _ = reference.follower
        return reference

    def run(self, reference: "Reference | None", file: ModelFile, datasets: Datasets) -> ModelFile:
        file = replace(file, coverage=datasets.coverage)
        if not reference:
            return file
        log.info(f"{file.path} is complete; validating it")
        metrics = reference.evaluate(read_gguf(file.path))
        if self.gate.flags:
            file = replace(file, passed=not self.gate.miss(metrics))
        text = ", ".join(datasets.validation_names)
        if warning := lost_model(metrics):
            log.warning(warning)
        return replace(
            file, **metrics._asdict(), validation_text=text, sample=datasets.sample, warning=warning
        )


class Stages(NamedTuple):
    load_texts: LoadTexts
    make_plan: MakePlan
    round_layers: RoundLayers
    write_gguf: WriteGguf
    validate: Validate

    def needs(self, estimator: Estimator) -> Needs:
        """The needs of all stages, with nothing in the cache."""
        parts: list[Stage | Measurement] = [part for stage in self for part in (*stage.uses, stage)]
        return sum((part.needs(estimator, self.load_texts.texts) for part in parts), Needs())

    @property
    def passes(self) -> int:
        """How often all stages read the whole model, if it is streamed and nothing is in the cache."""
        rounding = self.round_layers
        measured = {*self.make_plan.uses, *rounding.uses} - {HESSIANS}
        is_followed = rounding.effort != FAST or rounding.can_share_a_pass
        reference = self.validate.options.validate and not is_followed
        return sum(each.passes for each in measured) + self.own_passes + reference

    @property
    def own_passes(self) -> int:
        """The passes besides the measurements: one to round, and one for an imatrix to judge a rotation."""
        return 1 + (self.make_plan.measures and not self.make_plan.uses)
