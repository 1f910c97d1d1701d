"""The commands that write a model or an imatrix."""

from typing import Any

import click

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.cli import printing
from ggufsmith.cli.options import choice, command, flag, mmproj, model, show
from ggufsmith.data.texts import CONTEXT
from ggufsmith.pipeline.convert import CONVERT_TYPES, convert_model
from ggufsmith.pipeline.imatrix import compute_imatrix
from ggufsmith.pipeline.options import GROUPS
from ggufsmith.pipeline.quantize import quantize_model


class MissedGate(GgufsmithError):
    """A result is worse than was asked for."""

    exit_code = 3


@command(quantize_model, *GROUPS)
@model
def quantize(as_json: bool, **options: Any) -> None:
    """Calibrate, quantize and validate a model."""
    file = quantize_model(**options)
    show(file, as_json, printing.model_file_text)
    if file.validation and file.passed is False:
        raise MissedGate(
            f"the KL divergence is {file.validation.kld:.6f}, above --max-kld {options['max_kld']:g}",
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
@click.argument("inputs", nargs=-1, required=True, metavar="MODEL...")
@click.option("-o", "--output", required=True, metavar="OUT", help="A name in .dat selects the older form.")
@click.option("-f", "--file", "texts", multiple=True, metavar="TEXT", help="Default: the built-in text.")
@click.option("--chunks", metavar="N", help="Default: the whole text, or 32 of the built-in one.")
@flag("--process-output", "Cover the output head too.")
@click.option("--context", type=int, default=CONTEXT, help="Tokens in a chunk.")
@mmproj
def imatrix(as_json: bool, **options: Any) -> None:
    """Measure a model's importance matrix, merge imatrix files, or both."""
    show(compute_imatrix(**options), as_json, printing.imatrix_text)
