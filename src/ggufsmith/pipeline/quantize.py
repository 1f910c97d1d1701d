"""Runs the stages of `quantize` for one file."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ggufsmith.base.digests import hashing
from ggufsmith.base.disks import require_room
from ggufsmith.base.errors import OptionError, OutputError
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.outputs import claimed
from ggufsmith.base.progress import log
from ggufsmith.base.system.allocator import keeping_freed_memory
from ggufsmith.data.datasets import Datasets
from ggufsmith.export.writer import file_layout
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.acceptance import own_acceptance
from ggufsmith.pipeline.drafter import calibrated_stages, with_acceptance
from ggufsmith.pipeline.hub_texts import with_local_texts
from ggufsmith.pipeline.model_file import ModelFile
from ggufsmith.pipeline.opening import model_name
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.output_paths import output_folder
from ggufsmith.pipeline.partial_file import PartialFile
from ggufsmith.pipeline.preparation import prepare_stages
from ggufsmith.pipeline.projector import Projector
from ggufsmith.pipeline.room import file_claims, removing_windows, scratch_claim, source_claims
from ggufsmith.pipeline.stages import Stages
from ggufsmith.pipeline.workspace import Workspace
from ggufsmith.quant.efforts import Reads
from ggufsmith.runtime.memory_limit import require_memory
from ggufsmith.runtime.needs import Needs

if TYPE_CHECKING:
    from ggufsmith.runtime.follower import Follower


def write_models(
    space: Workspace,
    planned: Sequence[tuple[Stages, Plan]],
    datasets: Datasets,
    followers: "Sequence[Follower | None]",
) -> list[ModelFile]:
    """Rounds the model into one file, or into several in one pass, as far as no stopped run has done so."""
    with ExitStack() as stack:
        unwritten = []
        for stages, plan in planned:
            destination = stages.write_gguf.destination
            rounding = stages.round_layers.prepare(space, plan, datasets)
            layout = file_layout(space.source, plan, rounding.provenance)
            destination.check(layout)
            if not destination.is_written(layout):
                quantized = stack.enter_context(destination.quantized_model(layout, rounding.fingerprint))
                unwritten.append(
                    PartialFile(plan, stages.round_layers.effort, rounding.importance, quantized)
                )
        if unwritten:
            planned[0][0].round_layers.run(space, unwritten, datasets, [each for each in followers if each])
    return [stages.write_gguf.report(space, plan, written=True) for stages, plan in planned]


def quantize(space: Workspace, stages: Stages, projector: Projector | None = None) -> ModelFile:
    """Runs the stages of one file, in turn."""
    destination = stages.write_gguf.destination
    with claimed(destination.path):
        datasets = stages.load_texts.run(space)
        if projector:
            projector.check(destination, space.threads)
        reference = stages.validate.start(space, datasets)
        plan = stages.make_plan.run(space, datasets)
        [file] = write_models(space, [(stages, plan)], datasets, [reference.follower if reference else None])
        if projector:
            projector.write(destination, space.threads)
            file = projector.added_to(file, space if reference else None)
        file = stages.validate.run(reference, file, datasets)
        if reference:
            file = replace(file, acceptance=own_acceptance(space, file.path, datasets))
        destination.finish()
        return file


def quantize_drafter(space: Workspace, target: Workspace, stages: Stages) -> ModelFile:
    """Calibrates and writes the drafter of `space`, and measures how often the target accepts its token."""
    destination = stages.write_gguf.destination
    with claimed(destination.path):
        datasets = stages.load_texts.run(target)
        if stages.round_layers.calibrates:
            stages = calibrated_stages(target, space.source, stages, datasets)
        [file] = write_models(space, [(stages, stages.make_plan.draft)], Datasets(), [])
        if stages.validate.options.validate:
            file = with_acceptance(target, space.source, stages, file, datasets)
        destination.finish()
        return replace(file, coverage=datasets.coverage)


def plan_only(space: Workspace, stages: Stages) -> ModelFile:
    """A dry run. The model runs only if its types or its rotation are to be measured."""
    datasets = Datasets()
    if stages.make_plan.measures and "calibration" in stages.load_texts.purposes:
        datasets = replace(stages.load_texts, purposes=["calibration"]).run(space)
    file = stages.write_gguf.report(space, stages.make_plan.run(space, datasets), written=False)
    return replace(file, coverage=datasets.coverage)


def _checked_needs(
    space: Workspace, stages: Stages, projector: Projector | None, options: QuantizeOptions
) -> Needs:
    """What the whole run needs, which is refused where the machine lacks it.

    A dry run only warns of that, since it may be planning for another machine.
    """
    resources = options.resources
    dry_run = options.output.dry_run
    runs_model = bool(stages.load_texts.purposes or stages.make_plan.draft.rotation)
    estimator = space.estimator(opened=runs_model and not dry_run)
    needs = stages.needs(estimator)
    files = file_claims(stages.write_gguf.destination, stages.write_gguf.size, projector)
    claims = [*source_claims(space.source, [*files, scratch_claim(needs.scratch)], stages.passes), *files]

    def peak(allowed: Resources) -> int:
        return stages.needs(replace(estimator, memory=allowed.working_memory)).memory

    uses_hessians = stages.round_layers.effort.reads > Reads.IMATRIX
    try:
        require_memory(peak, resources, "--effort fast needs less." if uses_hessians else "")
        require_room([*claims, scratch_claim(needs.scratch)])
    except (OptionError, OutputError) as error:
        if not dry_run:
            raise
        log.warning(f"a real run would be refused: {error.message}. {error.hint}")
    return replace(needs, disk=sum(claim.size for claim in claims))


def _make_drafter(source: WeightSource, target: WeightSource, options: QuantizeOptions) -> ModelFile:
    """The target has the run's device. The drafter is small, and is rounded on the CPU."""
    on_cpu = replace(options.resources, device="cpu")
    with Workspace(target, options.resources) as running, Workspace(source, on_cpu) as space:
        stages = prepare_stages(source, options, resumable=True)
        options.refuse_unused_for(stages.load_texts.purposes)
        if options.output.dry_run:
            return plan_only(space, stages)
        files = file_claims(stages.write_gguf.destination, stages.write_gguf.size, None)
        passes = 1 + len(stages.load_texts.purposes)
        require_room([*source_claims(source, files, passes), *files])
        return quantize_drafter(space, running, stages)


def quantize_file(model: StrPath, output: StrPath | None = None, **given: Any) -> ModelFile:
    """Makes one file, with the options of `quantize`."""
    options = QuantizeOptions({"model": model, "output": output, **with_local_texts(given)})
    options.check()
    source, target = options.open_with_target()
    options.opening.refuse_idle_stream(source)
    if target:
        with output_folder(output), removing_windows(source):
            return _make_drafter(source, target, options)
    resources = options.resources
    dry_run = options.output.dry_run
    projector = Projector.of(source, options.opening.mmproj_type, model_name(model))
    with output_folder(output), removing_windows(source), Workspace(source, resources) as space:
        stages = prepare_stages(source, options, projector, resumable=True)
        options.refuse_unused_for(stages.load_texts.purposes)
        if stages.load_texts.purposes and not dry_run:  # the cache's keys, while torch and the texts load
            space.enter_context(hashing(source.files, space.threads))
        needs = _checked_needs(space, stages, projector, options)
        log.info(f"{'a real run' if dry_run else 'this'} needs {needs}")
        if not dry_run:
            if "calibration" in stages.load_texts.purposes:
                space.enter_context(keeping_freed_memory(resources.memory_budget, needs.memory))
            return quantize(space, stages, projector)
        if options.target.is_default and stages.make_plan.allocator and not stages.write_gguf.recipe:
            log.info(
                "a real run measures its types. This plan has the preset's types, which give the size; "
                "add `--types measured` to see the measured ones"
            )
            file = stages.write_gguf.report(space, stages.make_plan.draft, written=False)
        else:
            file = plan_only(space, stages)
        return projector.added_to(file) if projector else file
