"""The `quantize` command."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import log
from ggufsmith.convert.checkpoint import Repairs
from ggufsmith.formats.blocks import Q8_0, block_type
from ggufsmith.formats.imatrix import COMPUTED, Imatrix
from ggufsmith.formats.imatrix_file import read_imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.kernels.codec import Encoder
from ggufsmith.measure.corpus import text_files
from ggufsmith.pipeline.opening import as_path, open_model, output_path
from ggufsmith.pipeline.options import (
    CALIBRATION_CHUNKS,
    CONTEXT,
    VALIDATION_CHUNKS,
    Paths,
    Resources,
    as_paths,
    choose,
    dataset_names,
)
from ggufsmith.pipeline.writing import ModelFile, describe, file_layout, refuse_requantizing, write_model
from ggufsmith.quant.importance import match_imatrix
from ggufsmith.quant.planner import Overrides, TypeOverride, make_plan
from ggufsmith.quant.presets import find_preset


def _gains_from_calibration(plan: Plan) -> bool:
    return any(choice.type.quantized and choice.type != Q8_0 for choice in plan.tensors.values())


def quantize_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    preset: str = "Q4_K_M",
    effort: str | None = None,
    imatrix: StrPath | None = None,
    calibration: Paths | None = None,
    chunks: int | None = None,
    tensor_types: Sequence[str] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    leave_output_tensor: bool = False,
    pure: bool = False,
    strict: bool = False,
    allow_requantize: bool = False,
    validate: bool = True,
    text: StrPath | None = None,
    activations: str = "int8",
    dry_run: bool = False,
    revision: str | None = None,
    split_rule: str | None = None,
    pad_embeddings: bool = False,
    threads: int | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    seed: int = 0,
    force: bool = False,
) -> ModelFile:
    """Calibrates a model, writes it as a quantized GGUF, and measures that file against the original.

    `calibration` is one or more texts, or "none" to round without data. Where it or `text` is absent,
    the model writes its own. `chunks` replaces both defaults: 32 to calibrate and 8 to validate.
    `tensor_types` holds REGEX=TYPE rules.
    """
    resources = Resources.of(threads, device, memory, activations)
    choose("effort", effort or "fast", "fast")
    require_at_least(1, chunks=chunks)
    require_at_least(0, seed=seed)
    chosen = find_preset(preset)
    tensor_types = [tensor_types] if isinstance(tensor_types, str) else tensor_types
    overrides = Overrides(
        [TypeOverride.parse(rule) for rule in tensor_types],
        block_type(token_embedding_type) if token_embedding_type else None,
        block_type(output_tensor_type) if output_tensor_type else None,
        leave_output_tensor,
        pure,
    )
    texts, held_out = as_paths(calibration), as_paths(text)
    without_data = any(str(path).lower() == "none" for path in texts)
    if (texts and imatrix is not None) or (without_data and len(texts) > 1):
        raise OptionError(
            "--imatrix, --calibration FILE and `--calibration none` exclude each other", "Give one."
        )
    if held_out and not validate:
        log.warning("--text is not used, since --no-validate turns validation off")

    source = open_model(model, revision, Repairs(split_rule, pad_embeddings))
    if not allow_requantize:
        refuse_requantizing(source, "Or pass --allow-requantize.")
    statistics = None if imatrix is None else read_imatrix(as_path(imatrix))
    plan = make_plan(source, chosen, overrides, has_imatrix=not without_data, strict=strict)
    calibrate = statistics is None and not without_data
    if calibrate and not _gains_from_calibration(plan):
        log.info("types of 8 bits and more need no calibration")
        calibrate = False
    if calibrate:  # a stand-in, from which the file's size follows
        statistics = Imatrix(COMPUTED, {}, dataset_names(texts), 0, CONTEXT)
    else:
        importance = match_imatrix(plan, statistics)

    path = output_path(output, model, chosen.name)
    layout = file_layout(source, plan, statistics)
    report = describe(path, plan, layout, written=not dry_run)
    if statistics is not None:
        origin = ", ".join(statistics.datasets) if calibrate else Path(statistics.label).name
        report = replace(report, calibration=origin)
    if dry_run:
        return report
    read = [file for given in (*texts, *held_out, *as_paths(imatrix)) for file in text_files(given)]
    check_output(path, [*source.files, *read], force=force, size=layout.size)

    wanted: dict[str, tuple[Sequence[Path], int | None]] = {}
    if calibrate:
        wanted["calibration"] = texts, chunks or CALIBRATION_CHUNKS
    if validate:
        wanted["validation"] = held_out, chunks or VALIDATION_CHUNKS
    with ExitStack() as stack:
        encoder = Encoder(resources.threads)
        if wanted or resources.device not in ("auto", "cpu"):  # only now is torch imported
            from ggufsmith.pipeline.session import open_session
            from ggufsmith.pipeline.trial import Trial

            session = stack.enter_context(open_session(resources))
            encoder = session.encoder
        if wanted:
            trial = Trial(session, source, wanted, CONTEXT, seed)
        if calibrate:
            statistics = trial.calibrate(dataset_names(texts), head=True)
            importance, layout = match_imatrix(plan, statistics), file_layout(source, plan, statistics)
        write_model(path, source, plan, layout, importance, encoder)
        if validate:
            log.info(f"{path} is complete; validating it")
            report = replace(
                report, validation=trial.validate(path), validation_text=dataset_names(held_out)[0]
            )
    return report
