"""The `quantize` command."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.outputs import check_output
from ggufsmith.base.progress import log
from ggufsmith.convert.checkpoint import Repairs
from ggufsmith.convert.lora.merging import merge_additions
from ggufsmith.formats.blocks import Q8_0, block_type
from ggufsmith.formats.imatrix import COMPUTED, Imatrix
from ggufsmith.formats.imatrix_file import read_imatrix
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.recipe import write_recipe
from ggufsmith.formats.shards import Splitting
from ggufsmith.kernels.codec import Encoder
from ggufsmith.measure.corpus import text_files
from ggufsmith.pipeline.changes import Changes
from ggufsmith.pipeline.destination import Destination
from ggufsmith.pipeline.edits import Edits
from ggufsmith.pipeline.opening import as_path, is_encoder, open_model, output_path
from ggufsmith.pipeline.options import (
    CALIBRATION_CHUNKS,
    CONTEXT,
    EFFORTS,
    VALIDATION_CHUNKS,
    Paths,
    Resources,
    as_paths,
    choose,
    dataset_names,
)
from ggufsmith.pipeline.target import Target
from ggufsmith.pipeline.writing import (
    ModelFile,
    carried_tensors,
    describe,
    file_layout,
    refuse_requantizing,
    write_model,
)
from ggufsmith.quant.importance import match_imatrix
from ggufsmith.quant.planner import Overrides, TypeOverride


def _gains_from_calibration(plan: Plan) -> bool:
    return any(choice.type.quantized and choice.type != Q8_0 for choice in plan.tensors.values())


def _effort(effort: str | None, target: Target, texts: int, *, given: bool, without_data: bool) -> str:
    """`given` is whether there is an imatrix file."""
    if (without_data and (given or texts > 1)) or (given and texts and not target.is_budget):
        raise OptionError(
            "--imatrix, --calibration FILE and `--calibration none` exclude each other", "Give one."
        )
    if without_data and target.is_budget:
        raise OptionError("a budget is spent by what the model does on a text", "Drop `--calibration none`.")
    effort = choose("effort", effort or ("fast" if given or without_data else "balanced"), *EFFORTS)
    if effort != "fast" and (given or without_data):
        option = "--imatrix" if given else "`--calibration none`"
        raise OptionError(
            f"--effort {effort} measures how a matrix's inputs vary together, which {option} cannot tell it",
            f"Drop {option}, or use --effort fast.",
        )
    return effort


def _check_validation(validate: bool, texts: Sequence[Path], max_kld: float | None) -> None:
    if texts and not validate:
        log.warning("--text is not used, since --no-validate turns validation off")
    if max_kld is not None and not validate:
        raise OptionError("--max-kld needs the validation that --no-validate turns off", "Drop one.")
    if max_kld is not None and not max_kld >= 0:
        raise OptionError(f"--max-kld is {max_kld}, but a KL divergence is 0 or more", "Try 0.05.")


def _check_recipe_path(path: Path, output: Path, inputs: Sequence[Path], force: bool) -> None:
    if path.resolve() == output.resolve():
        raise OptionError(f"--save-recipe and the output are both {path}", "Give the recipe a name in .toml.")
    check_output(path, inputs, force=force)


def quantize_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    preset: str | None = None,
    size: int | str | None = None,
    bpw: float | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    recipe: StrPath | None = None,
    save_recipe: StrPath | None = None,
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
    max_kld: float | None = None,
    activations: str = "int8",
    dry_run: bool = False,
    base: StrPath | None = None,
    lora: Paths = (),
    override_kv: Sequence[str] = (),
    rope_freq_base: float | None = None,
    rope_freq_scale: float | None = None,
    revision: str | None = None,
    split_rule: str | None = None,
    pad_embeddings: bool = False,
    mtp: bool = True,
    name: str | None = None,
    metadata: Sequence[str] = (),
    chat_template: StrPath | None = None,
    split_max_size: int | str | None = None,
    modelfile: bool = False,
    threads: int | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    seed: int = 0,
    force: bool = False,
) -> ModelFile:
    """Calibrates a model, writes it as a quantized GGUF, and measures that file against the original.

    Its types come from one of `preset` (by default Q4_K_M), `recipe`, and the budgets `size`, `bpw` and
    `fit`. `effort` is "balanced", or "fast" where there is an `imatrix` or no calibration. A file that misses
    `max_kld` is kept, and the result's `passed` is False.

    `calibration` is one or more texts, or "none" to round without data. Where it or `text` is absent,
    the model writes its own. `chunks` replaces both defaults: 32 to calibrate and 8 to validate.
    `tensor_types` holds REGEX=TYPE rules, and `metadata` KEY=VALUE ones.
    """
    resources = Resources.of(threads, device, memory, activations)
    require_at_least(1, chunks=chunks)
    require_at_least(0, seed=seed)
    tensor_types = [tensor_types] if isinstance(tensor_types, str) else tensor_types
    overrides = Overrides(
        [TypeOverride.parse(rule) for rule in tensor_types],
        block_type(token_embedding_type) if token_embedding_type else None,
        block_type(output_tensor_type) if output_tensor_type else None,
        leave_output_tensor,
        pure,
    )
    target = Target.of(preset, recipe, size, bpw, fit, context, overrides, strict)
    texts, held_out = as_paths(calibration), as_paths(text)
    without_data = any(str(path).lower() == "none" for path in texts)
    effort = _effort(effort, target, len(texts), given=imatrix is not None, without_data=without_data)
    _check_validation(validate, held_out, max_kld)
    edits, splitting = Edits.of(name, metadata, chat_template), Splitting.of(split_max_size)

    source = open_model(model, revision, Repairs(split_rule, pad_embeddings), mtp=mtp, base=base)
    source = Changes.of(lora, override_kv, rope_freq_base, rope_freq_scale).apply(edits.apply(source))
    if not allow_requantize:
        refuse_requantizing(source, "Or pass --allow-requantize.")
        target = replace(target, overrides=replace(overrides, carried=carried_tensors(source)))
    source = merge_additions(source)
    if max_kld is not None and is_encoder(source):
        raise OptionError("--max-kld compares predictions, and an encoder makes none", "Drop it.")
    statistics = None if imatrix is None else read_imatrix(as_path(imatrix))
    plan = target.plan(source, has_imatrix=not without_data)
    calibrate = statistics is None and not without_data
    if calibrate and not target.is_budget and not _gains_from_calibration(plan):
        log.info("types of 8 bits and more need no calibration")
        calibrate, effort = False, "fast"
    importance = {} if calibrate else match_imatrix(plan, statistics)
    if calibrate:  # a stand-in, from which the file's size follows
        statistics = Imatrix(COMPUTED, {}, dataset_names(texts), 0, CONTEXT)
    spare = splitting.overhead(len(plan.tensors))
    plan, allocator = target.allocator(source, plan, statistics, spare) if target.is_budget else (plan, None)

    path, recipe_path = (
        output_path(output, model, plan.preset),
        None if save_recipe is None else as_path(save_recipe),
    )
    read = [file for given in (*texts, *held_out, *as_paths(imatrix)) for file in text_files(given)]
    read += [*source.files, *target.files, *edits.files]
    destination = Destination(path, read, force, splitting, modelfile)
    if recipe_path:
        _check_recipe_path(recipe_path, path, read, force)
    if allocator and not dry_run:
        destination.check_ahead(allocator.expected_size)
    elif not dry_run:
        destination.check(file_layout(source, plan, statistics))

    wanted: dict[str, tuple[Sequence[Path], int | None]] = {}
    if allocator or (calibrate and not dry_run):
        wanted["calibration"] = texts, chunks or CALIBRATION_CHUNKS
    if validate and not dry_run:
        wanted["validation"] = held_out, chunks or VALIDATION_CHUNKS
    with ExitStack() as stack:
        encoder = Encoder(resources.threads)
        if wanted or not (dry_run or resources.device in ("auto", "cpu")):  # only now is torch imported
            from ggufsmith.pipeline.session import open_session
            from ggufsmith.pipeline.trial import Trial

            session = stack.enter_context(open_session(resources))
            encoder = session.encoder
        if wanted:
            trial = Trial(session, source, wanted, CONTEXT, seed)
        if allocator:
            plan = allocator.plan(trial.costs(feedback=effort != "fast"))
            importance = {} if calibrate else match_imatrix(plan, statistics)
            if not dry_run:
                destination.check(file_layout(source, plan, statistics))
        if recipe_path:
            write_recipe(plan, recipe_path)

        report = describe(destination, plan, file_layout(source, plan, statistics), written=not dry_run)
        if statistics is not None:
            origin = ", ".join(statistics.datasets) if calibrate else Path(statistics.label).name
            report = replace(report, calibration=origin)
        report = replace(report, effort=effort)
        if dry_run:
            return report

        if statistics and effort != "fast":
            layout = file_layout(source, plan, replace(statistics, chunks=trial.calibration_chunks))
            with_feedback = partial(trial.round, plan, correcting=effort == "best")
            write_model(destination, source, plan, layout, {}, encoder, with_feedback)
        else:
            if calibrate:
                statistics = trial.calibrate(dataset_names(texts), head=True)
                importance = match_imatrix(plan, statistics)
            write_model(destination, source, plan, file_layout(source, plan, statistics), importance, encoder)
        if not validate:
            return report
        log.info(f"{report.path} is complete; validating it")
        if is_encoder(source):
            return replace(
                report, similarity=trial.compare(report.path), validation_text=dataset_names(held_out)[0]
            )
        score = trial.validate(report.path)
    passed = None if max_kld is None else score.kld is not None and score.kld <= max_kld
    return replace(report, validation=score, validation_text=dataset_names(held_out)[0], passed=passed)
