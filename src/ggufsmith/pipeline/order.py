"""All that can be decided, or refused, about a quantized file before the model runs."""

from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.base.errors import OptionError
from ggufsmith.base.inputs import as_path
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import log
from ggufsmith.data.files import text_files
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.imatrix import COMPUTED, Imatrix
from ggufsmith.formats.imatrix_file import read_imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.needs import Estimator, Needs
from ggufsmith.pipeline.budget import Allocator
from ggufsmith.pipeline.destination import Destination
from ggufsmith.pipeline.opening import is_encoder, output_path
from ggufsmith.pipeline.options import CONTEXT, as_paths, dataset_names
from ggufsmith.pipeline.request import Request
from ggufsmith.pipeline.writing import carried_tensors, file_layout
from ggufsmith.quant.importance import Importance, match_imatrix


@dataclass(frozen=True)
class Order:
    """With an `allocator`, the plan is not final, and `size` is an upper bound. If the run `calibrates`,
    `imatrix` is a stand-in from which the file's size follows. Otherwise it is the one given, if any, and
    `importance` is from it."""

    request: Request
    source: WeightSource
    plan: Plan
    allocator: Allocator | None
    effort: str
    calibrates: bool
    imatrix: Imatrix | None
    importance: Importance
    destination: Destination
    size: int

    @property
    def purposes(self) -> list[str]:
        """Those that the model runs for, unless it is a dry run."""
        wanted = {"calibration": self.calibrates or self.allocator, "validation": self.request.validate}
        return [purpose for purpose in wanted if wanted[purpose]]

    @property
    def reads_hessians(self) -> bool:
        """Of the original model. Those of `best` are of the rounded one."""
        return bool(self.allocator) or self.effort == "balanced"

    def writing_needs(self, estimator: Estimator, hessians: Needs) -> Needs:
        """`hessians` is what it takes to have those."""
        needs = Needs(self.size) + estimator.rounding(self.plan, feedback=self.effort != "fast")
        if self.effort == "best":
            measuring = estimator.hessians(self.request.texts.tokens("calibration"))
            return needs + Needs(0, 2 * measuring.memory, 4 * measuring.seconds)
        return needs + hessians if self.effort == "balanced" else needs

    def needs(self) -> Needs:
        """With nothing in the cache."""
        request, estimator = self.request, self.request.estimator(self.source)
        tokens = request.texts.tokens("calibration")
        needs = self.writing_needs(estimator, estimator.hessians(tokens))
        unwritten = [purpose for purpose in self.purposes if not request.paths(purpose)]
        if unwritten and not is_encoder(self.source):
            needs += estimator.own_text(sum(map(request.texts.tokens, unwritten)))
        if self.allocator:
            needs += estimator.costs(tokens) + estimator.hessians(tokens)
        if self.calibrates and self.effort == "fast":
            needs += estimator.in_eight_bits(tokens)
        if request.validate:
            tokens = request.texts.tokens("validation")
            needs += estimator.reference(tokens) + estimator.in_eight_bits(tokens)
        return needs


def _gains_from_calibration(plan: Plan) -> bool:
    return any(choice.type.quantized and choice.type != Q8_0 for choice in plan.tensors.values())


def _destination(request: Request, source: WeightSource, plan: Plan) -> Destination:
    path = output_path(request.output, request.model, plan.preset)
    given = *request.paths("calibration"), *request.paths("validation"), *as_paths(request.imatrix)
    read: list[Path] = [file for path in given for file in text_files(path)]
    read += [*source.files, *request.target.files, *request.edits.files]
    for recipe in as_paths(request.save_recipe):
        if recipe.resolve() == path.resolve():
            raise OptionError(
                f"--save-recipe and the output are both {recipe}", "Give the recipe a name in .toml."
            )
        check_output(recipe, read, force=request.force)
    return Destination(path, read, request.force, request.splitting, request.modelfile)


def make_order(request: Request, source: WeightSource) -> Order:
    target, effort = request.target, request.chosen_effort
    if not request.allow_requantize:
        target = replace(target, overrides=replace(target.overrides, carried=carried_tensors(source)))
    if request.max_kld is not None and is_encoder(source):
        raise OptionError("--max-kld compares predictions, and an encoder makes none", "Drop it.")
    imatrix = None if request.imatrix is None else read_imatrix(as_path(request.imatrix))
    plan, allocator = target.plan(source, has_imatrix=not request.without_data), None
    calibrates = imatrix is None and not request.without_data
    if calibrates and not target.is_budget and not _gains_from_calibration(plan):
        log.info("types of 8 bits and more need no calibration")
        calibrates, effort = False, "fast"
    importance = {} if calibrates else match_imatrix(plan, imatrix)
    if calibrates:
        imatrix = Imatrix(COMPUTED, {}, dataset_names(request.paths("calibration")), 0, CONTEXT)
    if target.is_budget:
        plan, allocator = target.allocator(
            source, plan, imatrix, request.splitting.overhead(len(plan.tensors))
        )

    destination, layout = _destination(request, source, plan), file_layout(source, plan, imatrix)
    size = allocator.expected_size if allocator else destination.size(layout)
    if allocator and not request.dry_run:
        destination.check_ahead(size)
    elif not request.dry_run:
        destination.check(layout)
    return Order(request, source, plan, allocator, effort, calibrates, imatrix, importance, destination, size)
