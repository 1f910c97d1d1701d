"""The `convert` command."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

from ggufsmith.arch.registry import carried_tensors
from ggufsmith.base.disks import require_room
from ggufsmith.base.errors import OptionError
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import thread_count
from ggufsmith.base.options import choose, options_of, take, taking
from ggufsmith.base.outputs import claimed
from ggufsmith.base.unfinished_run import Fingerprint, UnfinishedRun
from ggufsmith.export.edits import FILE_EDITS, Edits
from ggufsmith.export.writer import Destination, file_layout, refuse_modelfile_for_drafter
from ggufsmith.formats.blocks import F8_E4M3, NVFP4, BlockType
from ggufsmith.formats.plan import Choice, Plan
from ggufsmith.formats.roles import model_order
from ggufsmith.formats.shards import Splitting
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import Encoder
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.model_file import ModelFile, describe
from ggufsmith.pipeline.opening import ModelOptions, model_name, open_adapter_alone
from ggufsmith.pipeline.output_paths import output_folder, output_path
from ggufsmith.pipeline.projector import Projector
from ggufsmith.pipeline.room import file_claims, removing_windows, source_claims
from ggufsmith.quant.planner import Overrides, make_plan
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.rounding import round_tensors
from ggufsmith.quant.target import refuse_requantizing

_FILE_TYPES = {NVFP4: 39, F8_E4M3: 42}
_PACKED = {type.name.lower(): type for type in _FILE_TYPES}
CONVERT_TYPES = "auto", "f32", "f16", "bf16", "q8_0", *_PACKED


def _own_type(source: WeightSource) -> str:
    weights = Counter[BlockType]()
    carried = carried_tensors(source)
    for name, tensor in source.tensors.items():
        weights[tensor.type] += 0 if name in carried else tensor.weights
    commonest = weights.most_common(1)[0][0]
    return "f16" if commonest.quantized else commonest.name


def _model_plan(source: WeightSource, type: str) -> Plan:
    if type == "q8_0":
        refuse_requantizing(source, "Or use `quantize --allow-requantize`.")
    preset = find_preset(_own_type(source) if type == "auto" else type)
    return make_plan(source, preset, Overrides(carried=carried_tensors(source)), has_imatrix=False)


def _with_its_codes(source: WeightSource, type: BlockType) -> tuple[WeightSource, Plan]:
    if not (kept := source.repacked(type) if source.repacked else {}):
        raise OptionError(
            f"{source.label} has no matrix that llama.cpp runs in {type}",
            "That type keeps a checkpoint's own codes, in some families, and rounds nothing. Drop --type.",
        )
    choices = {name: Choice(x.shape, x.type, "carried over as published") for name, x in kept.items()}
    choices = {**_model_plan(source, "auto").tensors, **choices}
    plan = Plan(
        type.name, _FILE_TYPES[type], {name: choices[name] for name in sorted(choices, key=model_order)}
    )
    return replace(source, tensors={**source.tensors, **kept}), plan


def _adapter_plan(source: WeightSource, type: str) -> Plan:
    if type not in ("auto", "f32", "f16", "bf16"):
        raise OptionError(f"an adapter's rows are too short for {type}", "Use f16, bf16 or f32.")
    preset = find_preset("f32" if type == "auto" else type)
    choices = {name: Choice(tensor.shape, preset.base, "adapter") for name, tensor in source.tensors.items()}
    return Plan(preset.name, preset.file_type, choices)


@taking_objects()
@taking(options_of(ModelOptions) | FILE_EDITS)
def convert_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    type: str = "auto",
    adapter_only: bool = False,
    split_max_size: int | str | None = None,
    modelfile: bool = False,
    system: str | None = None,
    threads: int | None = None,
    force: bool = False,
    **given: Any,
) -> ModelFile:
    """Writes a model as a GGUF in f32, f16, bf16 or q8_0. "auto" keeps the type that it is stored in, and
    nvfp4 or f8_e4m3 a quantized checkpoint's codes.

    An adapter is merged into `base` or the base that it names or, with `adapter_only`, written as a GGUF
    adapter. `metadata` holds KEY=VALUE rules.
    """
    type = choose("type", type, *CONVERT_TYPES)
    threads = thread_count(threads)
    opening = take(ModelOptions, given)
    edits = take(Edits, given)
    splitting = Splitting.of(split_max_size)
    if adapter_only and (splitting or modelfile):
        raise OptionError("an adapter is one file, and no model", "Drop --split-max-size and --modelfile.")
    if adapter_only:
        source = open_adapter_alone(model, opening)
        plan = _adapter_plan(source, type)
    else:
        source, _ = opening.with_target(opening.open(model, wide=type not in ("auto", *_PACKED)))
        refuse_modelfile_for_drafter(source, modelfile)
        if type in _PACKED:
            source, plan = _with_its_codes(source, _PACKED[type])
        else:
            plan = _model_plan(source, type)
    opening.refuse_idle_stream(source)
    source = edits.apply(source)
    layout = file_layout(source, plan)
    suffix = f"LoRA-{plan.preset}" if adapter_only else plan.preset
    path = output_path(output, f"{opening.file_stem(model)}-{suffix}.gguf")
    projector = Projector.of(source, opening.mmproj_type, model_name(model))
    inputs = [*source.files, *edits.files]
    run = UnfinishedRun(
        path, Fingerprint(repr((model, opening, edits, type, splitting, modelfile, system)), inputs)
    )
    projector_name = projector.name if projector else None
    destination = Destination(path, inputs, force, splitting, modelfile, projector_name, system, run)
    with output_folder(output), removing_windows(source):
        destination.check(layout)
        claims = file_claims(destination, destination.size(layout), projector)
        require_room([*source_claims(source, claims, passes=1), *claims])
        with claimed(path):
            if projector:
                projector.check(destination, threads)
            if not destination.is_written(layout):
                with closing(round_tensors(source, plan, {}, Encoder(threads))) as tensors:
                    destination.write(layout, tensors)
            if projector:
                projector.write(destination, threads)
            destination.finish()
    file = describe(destination, plan, layout, written=True)
    return projector.added_to(file) if projector else file
