"""From options to stages: all that can be decided, or refused, before the model runs."""

from dataclasses import replace
from pathlib import Path

from ggufsmith.arch.registry import is_encoder
from ggufsmith.base.errors import OptionError
from ggufsmith.base.inputs import as_path
from ggufsmith.base.options import as_paths, refuse_unused
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import log
from ggufsmith.base.unfinished_run import Fingerprint, UnfinishedRun
from ggufsmith.data.files import text_files
from ggufsmith.data.text_names import dataset_names
from ggufsmith.export.writer import Destination, Provenance, file_layout
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.gguf_writer import ALIGNMENT, aligned
from ggufsmith.formats.imatrix import COMPUTED, read_imatrix
from ggufsmith.formats.plan import MEASURED, Plan
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.output_paths import output_path
from ggufsmith.pipeline.projector import Projector
from ggufsmith.pipeline.stages import (
    LoadTexts,
    MakePlan,
    RoundLayers,
    Stages,
    Validate,
    WriteGguf,
    provenance_of,
)
from ggufsmith.quant.efforts import BALANCED, BEST, FAST, Reads
from ggufsmith.quant.importance import match_imatrix
from ggufsmith.quant.rotation import NAME_SUFFIX, possible_rotation, rotating


def prepare_stages(
    source: WeightSource,
    options: QuantizeOptions,
    projector: Projector | None = None,
    *,
    resumable: bool = False,
) -> Stages:
    """The stages of one file, made without reading weights. A `resumable` run records that its file is its
    own, which a job does with receipts."""
    target = options.target
    texts = options.texts
    effort = options.effort
    output = options.output
    flags = options.gate.flags
    if flags and is_encoder(source):
        raise OptionError(f"{flags[0]} compares predictions, and an encoder makes none", "Drop it.")
    given = options.calibration.imatrix
    without_data = options.calibration.without_data
    imatrix = None if given is None else read_imatrix(as_path(given))
    plan = target.plan(source, has_imatrix=not without_data)
    calibrates = imatrix is None and not without_data
    measures = options.measures_types and (target.is_budget or bool(target.free_tensors(source)))
    if target.is_default and not calibrates:
        log.info(f"types cannot be measured without a calibration text, so they are those of {plan.preset}")
    if target.rotate and not (measures or _benefits_from_calibration(plan)):
        refuse_unused(["--rotate"], "types of 8 bits and more gain nothing by it")
    if calibrates and not measures and not _benefits_from_calibration(plan):
        log.info("types of 8 bits and more need no calibration")
        calibrates = False
        effort = FAST
    if effort == BEST and _has_experts(source):
        log.info("a model with experts comes closest at --effort balanced, so that is used")
        effort = BALANCED
    importance = {} if calibrates else match_imatrix(plan, imatrix)

    provenance = None
    calibration = None
    allocator = None
    if calibrates:
        provenance = Provenance(COMPUTED, texts.public_name)
        calibration = ", ".join(dataset_names(texts.calibration))
    elif imatrix:
        provenance = provenance_of(imatrix, source)
        calibration = Path(imatrix.label).name
    layout = file_layout(source, plan, provenance)
    if target.rotate:  # after the layout, since a preset's size has no rotation's keys
        plan = replace(plan, rotation=possible_rotation(source))
    if target.rotate and not calibrates:
        plan = rotating(plan, frozenset(importance))
    fit = target.fitting(source, projector.layout.size if projector else 0)
    if measures:
        measured = file_layout(source, replace(plan, types=MEASURED), provenance)
        unplanned = [tensor for name, tensor in measured.tensors.items() if name not in plan.tensors]
        header = min(measured.offsets.values()) + sum(aligned(x.bytes, ALIGNMENT) for x in unplanned)
        shards = output.splitting.overhead(len(measured.tensors))
        allocator = target.allocator(source, plan, header + shards, layout.size + shards, fit)
        plan = allocator.draft
    elif plan.rotation:
        layout = file_layout(source, plan, provenance)

    destination = _destination(source, options, plan, projector.name if projector else None, resumable)
    size = allocator.expected_size if allocator else destination.size(layout)
    if allocator and not output.dry_run:
        destination.check_ahead(size)
    elif not output.dry_run:
        destination.check(layout)
    recipe = None if output.save_recipe is None else as_path(output.save_recipe)
    wanted = {"calibration": calibrates or measures, "validation": options.validation.validate}
    return Stages(
        LoadTexts(texts, [purpose for purpose in wanted if wanted[purpose]]),
        MakePlan(plan, allocator, gptq=effort.reads > Reads.IMATRIX, imatrix=imatrix),
        RoundLayers(effort, calibrates, imatrix, importance, plan),
        WriteGguf(destination, size, provenance, recipe, effort.name, calibration, fit),
        Validate(options.validation, options.gate),
    )


def _has_experts(source: WeightSource) -> bool:
    return any(name == Role.ROUTER.tensor(layer_of(name)) for name in source.tensors)


def _benefits_from_calibration(plan: Plan) -> bool:
    return any(choice.type.quantized and choice.type != Q8_0 for choice in plan.tensors.values())


def _destination(
    source: WeightSource, options: QuantizeOptions, plan: Plan, projector: str | None, resumable: bool
) -> Destination:
    output = options.output
    texts = options.texts
    suffix = NAME_SUFFIX if options.target.rotate else ""
    path = output_path(
        output.output, f"{options.opening.file_stem(options.model)}-{plan.preset}{suffix}.gguf"
    )
    given = *texts.calibration, *as_paths(options.calibration.imatrix)
    calibrating = [file for path in given for file in text_files(path)]
    inputs = [*calibrating, *source.files, *as_paths(options.target.recipe), *options.edits.files]
    run = None
    if resumable:
        # Where one text serves both purposes, calibration holds a part of it out, which changes the file.
        run = UnfinishedRun(
            path, Fingerprint(f"{options.file_settings} {calibrating} {texts.overlap}", inputs)
        )
    read = [*inputs, *(file for text in texts.validation for file in text_files(text))]
    for recipe in as_paths(output.save_recipe):
        if recipe.resolve() == path.resolve():
            raise OptionError(
                f"--save-recipe and the output are both {recipe}", "Give the recipe a name in .toml."
            )
        check_output(recipe, read, force=output.force or bool(run and run.stopped_files))
    return Destination(
        path, read, output.force, output.splitting, output.modelfile, projector, output.system, run
    )
