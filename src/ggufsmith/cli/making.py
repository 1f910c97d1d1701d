"""The commands that write a model or an imatrix."""

from typing import Any

import click

from ggufsmith.base.errors import OptionError
from ggufsmith.base.options import refuse_unused, take
from ggufsmith.batch.ladder import quantize_ladder, with_measured_types
from ggufsmith.cli import printing
from ggufsmith.cli.batching import report_batch
from ggufsmith.cli.options import (
    MissedGate,
    choice,
    command,
    delete_uploaded,
    flag,
    mmproj,
    model,
    models,
    show,
)
from ggufsmith.data.texts import CONTEXT
from ggufsmith.evaluate.gate import Gate
from ggufsmith.evaluate.score import Metrics
from ggufsmith.pipeline.convert import CONVERT_TYPES, convert_model
from ggufsmith.pipeline.imatrix import compute_imatrix
from ggufsmith.pipeline.options import GROUPS, OPTIONS
from ggufsmith.pipeline.quantize import quantize_model
from ggufsmith.quant.target import DEFAULT_PRESET


def _make_folder(presets: list[str], cause: str, as_json: bool, options: dict[str, Any]) -> None:
    """Runs `quantize` as a job. `cause` is what on the command line asks for that."""
    for name in ("size", "bpw", "fit", "recipe", "save_recipe"):
        if options.pop(name) is not None:
            raise OptionError(
                f"{cause} and {OPTIONS[name].flags[0]} exclude each other", "List them in a `batch` job."
            )
    for name in ("mtp_only", "drafts_for"):
        if options.pop(name):
            hint = "Make one drafter at a time. A `batch` job's `mtp_file` puts one beside its models."
            raise OptionError(f"{cause} and {OPTIONS[name].flags[0]} exclude each other", hint)
    if cause == "--ladder" or not presets:
        options = with_measured_types(options)
    chosen = presets or (None if cause == "--ladder" else [DEFAULT_PRESET])
    report_batch(quantize_ladder(presets=chosen, **options), as_json, dry_run=options["dry_run"])


@command(quantize_model, *GROUPS)
@model
@click.option(
    *OPTIONS["preset"].flags,
    "preset",
    multiple=True,
    metavar="PRESET",
    help=f"{OPTIONS['preset'].help} Several make a folder to publish.",
)
@flag("--ladder", "Make the usual sizes, or those of -t, with measured types, in a folder to publish.")
@flag("--upload", "Make a folder to publish, and send it to the Hub.")
@delete_uploaded
@click.option("--repo", metavar="OWNER/NAME", help="The repository on the Hub. Default: <Model>-GGUF.")
@click.option("--private/--no-private", default=None, help="Default: private, unless the source is public.")
def quantize(as_json: bool, preset: tuple[str, ...], ladder: bool, **options: Any) -> None:
    """Calibrate, quantize and validate a model."""
    presets = [name for given in preset for name in given.split(",")]
    publishing = {name: options.pop(name) for name in ("upload", "delete_uploaded", "repo", "private")}
    if ladder or publishing["upload"] or len(presets) > 1:
        cause = "--ladder" if ladder else "several -t" if presets[1:] else "--upload"
        _make_folder(presets, cause, as_json, options | publishing)
        return
    given = [f"--{name.replace('_', '-')}" for name, value in publishing.items() if value]
    given += ["--no-private"] if publishing["private"] is False else []
    refuse_unused(given, "one file is written, and no folder to publish", "Add --upload or --ladder")
    file = quantize_model(preset=presets[0] if presets else None, **options)
    show(file, as_json, printing.model_file_text)
    if file.passed is False:
        raise MissedGate(
            take(Gate, options).miss(Metrics.within(file)) or "",
            "The file was kept. For a closer one, allow a larger size or use --effort best.",
        )


@command(convert_model, *GROUPS)
@model
@choice("--type", [*CONVERT_TYPES], "auto keeps the checkpoint's own, and the last two its packed codes.")
@flag("--adapter-only", "Write a LoRA adapter for llama.cpp's --lora, and do not merge it.")
def convert(as_json: bool, **options: Any) -> None:
    """Write a model as a GGUF file, without calibration."""
    show(convert_model(**options), as_json, printing.model_file_text)


@command(compute_imatrix, *GROUPS)
@models("inputs")
@click.option("-o", "--output", required=True, metavar="OUT", help="A name in .dat selects the older form.")
@click.option("-f", "--file", "texts", multiple=True, metavar="TEXT", help="Default: the built-in text.")
@click.option("--chunks", metavar="N", help="Default: the whole text, or 32 of the built-in one.")
@flag("--process-output", "Cover the output head too.")
@click.option("--context", type=int, default=CONTEXT, help="Tokens in a chunk.")
@mmproj
def imatrix(as_json: bool, **options: Any) -> None:
    """Measure a model's importance matrix, merge imatrix files, or both."""
    show(compute_imatrix(**options), as_json, printing.imatrix_text)
