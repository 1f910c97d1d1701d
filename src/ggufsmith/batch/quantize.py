"""The `quantize` command, which makes either one file or a folder to publish."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from ggufsmith.base.errors import OptionError
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.options import flags_of, one_or_many, refuse_unused, taking
from ggufsmith.batch.ladder import quantize_ladder, with_measured_types
from ggufsmith.batch.results import Batch
from ggufsmith.pipeline.in_memory import taking_objects
from ggufsmith.pipeline.model_file import ModelFile
from ggufsmith.pipeline.options import OPTIONS
from ggufsmith.pipeline.quantize import quantize_file
from ggufsmith.quant.target import DEFAULT_PRESET


def _make_folder(presets: list[str], cause: str, options: dict[str, Any]) -> Batch:
    """Runs `quantize` as a job. `cause` is the option that asks for that."""
    for name in ("size", "bpw", "fit", "recipe", "save_recipe"):
        if options.pop(name, None) is not None:
            raise OptionError(
                f"{cause} and {OPTIONS[name].flags[0]} exclude each other", "List them in a `batch` job."
            )
    for name in ("mtp_only", "drafts_for"):
        if options.pop(name, None):
            hint = "Make one drafter at a time. A `batch` job's `mtp_file` puts one beside its models."
            raise OptionError(f"{cause} and {OPTIONS[name].flags[0]} exclude each other", hint)
    if cause == "--ladder" or not presets:
        options = with_measured_types(options)
    chosen = presets or (None if cause == "--ladder" else [DEFAULT_PRESET])
    return quantize_ladder(presets=chosen, **options)


@overload
def quantize_model(
    model: Any, output: StrPath | None = None, *, ladder: Literal[True], **given: Any
) -> Batch: ...
@overload
def quantize_model(
    model: Any, output: StrPath | None = None, *, upload: Literal[True], **given: Any
) -> Batch: ...
@overload
def quantize_model(
    model: Any, output: StrPath | None = None, *, preset: list[str], **given: Any
) -> ModelFile | Batch: ...
@overload
def quantize_model(model: Any, output: StrPath | None = None, **given: Any) -> ModelFile: ...
@taking_objects(data=["text"], lists=["calibration"])
@taking(OPTIONS)
def quantize_model(
    model: StrPath,
    output: StrPath | None = None,
    *,
    preset: str | Sequence[str] | None = None,
    ladder: bool = False,
    upload: bool = False,
    delete_uploaded: bool = False,
    repo: str | None = None,
    private: bool | None = None,
    **given: Any,
) -> ModelFile | Batch:
    """Calibrates a model, writes it as a quantized GGUF, and measures that file against the original.

    Its types come from one of `preset`, `recipe`, and the budgets `size`, `bpw` and `fit`. With `types` of
    "measured", a preset gives only its size and name, and so does Q4_K_M by default. `effort` is "balanced",
    or "fast" where there is an `imatrix` or no calibration. A file that misses a gate, such as
    `max_kld`, is kept, and the result's `passed` is False. With `rotate`, the file is
    closer to the original, and needs the llama.cpp that the result `requires`.

    `calibration` is one or more texts, or "none" to round without data. Without it, a built-in text
    serves. Validation reads `text`, or else a fifth of the calibration's chats, or else the built-in text.
    `chunks`, a number or "all", replaces both defaults, 32 to calibrate and 8 to
    validate, and `validation_chunks` the second. `tensor_types` holds REGEX=TYPE rules, and `metadata`
    KEY=VALUE ones.

    With `mtp_only`, or for a drafter that `drafts_for` a model, the result has an `acceptance` in place of a
    `validation`. A model with MTP layers has both.

    Several presets, `ladder` or `upload` make a folder to publish, as `quantize_ladder` does, and return its
    `Batch`.
    """
    listed = () if preset is None else one_or_many(preset)
    presets = [name for names in listed for name in names.split(",")]
    if ladder or upload or len(presets) > 1:
        cause = "--ladder" if ladder else "several -t" if presets[1:] else "--upload"
        publishing = {"upload": upload, "delete_uploaded": delete_uploaded, "repo": repo, "private": private}
        return _make_folder(presets, cause, {"model": model, "output": output, **given, **publishing})
    unused = flags_of(
        delete_uploaded=delete_uploaded, repo=bool(repo), private=private is True, no_private=private is False
    )
    refuse_unused(unused, "one file is written, and no folder to publish", "Add --upload or --ladder")
    return quantize_file(model, output, preset=presets[0] if presets else None, **given)
